"""LIFT: label-specific features from clustering (Zhang and Wu, TPAMI 2015). See docs/dela.md.

For each label, on the rows where it is known:

1. Run k-means on the positives and on the negatives. Each side gets ceil(ratio x the smaller side's rows)
   clusters, or as many as it has distinct rows.
2. Describe a row by its Euclidean distances from those centres.
3. Fit a linear SVM with the hinge loss. Above 8,000 rows LIBLINEAR stands in for LIBSVM: it solves less
   exactly, and puts a slight penalty on the intercept.
4. Fit Platt's sigmoid to five-fold cross-validated decision values, or to in-sample ones if either side has
   fewer than five rows.

The logit is the calibrated log-odds. A label that is constant in training gets -30 or 30.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from slp_lightning.errors import InputError
from slp_lightning.models.heads.base import DirectHead
from slp_lightning.models.heads.checks import require_positive
from slp_lightning.models.heads.chunks import map_rows
from slp_lightning.models.heads.layers import full_precision


class LIFT(DirectHead):
    """For each label, a calibrated linear SVM on the distances to clusters of its positives and negatives.

    Args:
        ratio: The number of clusters on each side, as a share of the rows on the smaller side.
        cost: The SVM's C, the cost of a margin violation.
    """

    origin: Tensor
    """The training rows' mean. Distances are measured around it, where float32 is most exact."""
    centres: Tensor
    """The centres of all labels, one after another, less `origin`."""
    owners: Tensor
    """The label of each centre."""
    weight: Tensor
    """What a unit of distance from each centre adds to its label's logit, calibration included."""
    bias: Tensor

    def __init__(self, ratio: float = 0.1, cost: float = 1.0) -> None:
        super().__init__()
        if not 0 < ratio <= 1:
            raise InputError(f"LIFT's ratio must be above 0 and at most 1, but is {ratio}.")
        require_positive(cost=cost)
        self.ratio = ratio
        self.cost = cost

    def build(self, in_features: int, num_labels: int) -> None:
        self.register_buffer("origin", torch.zeros(in_features))
        self.register_buffer("centres", torch.zeros(0, in_features))
        self.register_buffer("owners", torch.zeros(0, dtype=torch.long))
        self.register_buffer("weight", torch.zeros(0))
        self.register_buffer("bias", torch.zeros(num_labels))

    def fit(self, features: np.ndarray, targets: np.ndarray, mask: np.ndarray | None) -> None:
        from slp_lightning.models.heads.lift_fitting import fit_labels  # scikit-learn is slow to import

        origin = features.mean(axis=0, dtype=np.float64)
        seed = int(torch.randint(2**31, ()))
        fitted = fit_labels(features - origin, targets, mask, self.ratio, self.cost, seed)
        state = {
            "origin": origin,
            "centres": np.concatenate([label.centres for label in fitted]),
            "owners": np.repeat(np.arange(len(fitted)), [len(label.centres) for label in fitted]),
            "weight": np.concatenate([label.weight for label in fitted]),
            "bias": np.array([label.bias for label in fitted]),
        }
        self.load_state_dict({name: torch.from_numpy(values) for name, values in state.items()})

    def forward(self, features: Tensor) -> Tensor:
        with torch.autocast(features.device.type, enabled=False):
            rows = full_precision(features) - self.origin
            return map_rows(self._logits, rows, floats_per_row=len(self.centres), min_rows=256)

    def _logits(self, rows: Tensor) -> Tensor:
        centres = self.centres.to(rows.dtype)
        squares = rows.square().sum(1, keepdim=True) - 2 * rows @ centres.T + centres.square().sum(1)
        terms = squares.clamp(min=0).sqrt() * self.weight
        totals = terms.new_zeros(rows.shape[0], len(self.bias))
        return totals.scatter_add(1, self.owners.expand_as(terms), terms) + self.bias

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        # Only fitting tells how many centres there are, so make room for those that arrive.
        for name in "centres", "owners", "weight":
            if prefix + name in state_dict:
                empty = getattr(self, name)
                setattr(self, name, empty.new_zeros(len(state_dict[prefix + name]), *empty.shape[1:]))
        super()._load_from_state_dict(state_dict, prefix, *args)
