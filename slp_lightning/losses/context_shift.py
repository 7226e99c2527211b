"""A shift that keeps a model from leaning on the labels that usually come with a label."""

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from slp_lightning.losses.checks import number
from slp_lightning.losses.labels import TrainingLabels
from slp_lightning.losses.parts import BaseLoss, Perturbation

MAX_LOG_ODDS_RATIO = 4.0
HALF_TRUST_ROWS = 5
"""A pair of labels that shares this many rows counts half."""


class ContextShift(Perturbation):
    """Raise a label's logit on the rows that have a label which goes with it, and lower it on the others.

    The shift explains the co-occurrence, so the model need not. A row with only the companion is then a
    harder negative, and a row with only the label a harder positive. With a the number of training rows
    that have both c and j, and OR their odds ratio:

        D_cj = clip(log OR_cj, 0, 4) a / (a + 5)
        O_ic = tau max of D_cj over the row's labels j != c, less log(the training rows' mean of exp(that))

    Only the pairs that share a row are stored, and nothing changes in training.

    Args:
        tau: The strength. More of it lowers the errors beside a companion further, and costs some mAP.
    """

    starts: Tensor
    partners: Tensor
    strengths: Tensor
    centres: Tensor

    def __init__(self, tau: float = 0.3) -> None:
        super().__init__()
        self.tau = number(self, "tau", tau, at_least=0, at_most=10)

    def setup(self, labels: TrainingLabels) -> None:
        ties = _ties(labels) * self.tau
        table = [torch.tensor(ties.indptr).long(), torch.tensor(ties.indices).long(), torch.tensor(ties.data)]
        totals = torch.zeros(labels.num_labels, dtype=torch.float64)
        for targets, known in labels.blocks("Setting up ContextShift"):
            totals += _strongest(targets, *table).expm1_().mul_(known).sum(0)
        known_counts = np.maximum(labels.label_counts + labels.negative_counts, 1)

        self.register_buffer("starts", table[0].to(self._placement.device), persistent=False)
        self.register_buffer("partners", table[1].to(self._placement.device), persistent=False)
        self.register_constant("strengths", ties.data)
        self.register_constant("centres", np.log1p(totals.numpy() / known_counts))

    def shifts(self, targets: Tensor) -> Tensor:
        """O, B x C: what is added to the logits of rows with these targets."""
        return _strongest(targets, self.starts, self.partners, self.strengths) - self.centres

    def forward(self, base: BaseLoss, logits: Tensor, targets: Tensor) -> Tensor:
        return base(logits + self.shifts(targets), targets)


def _ties(labels: TrainingLabels) -> sparse.csr_array:
    """D, which is symmetric. A pair is counted on the rows where both of its labels are known."""
    positives, unknown = labels.positives.astype(np.int64), labels.unknown.astype(np.int64)
    together = sparse.triu(positives.T @ positives, k=1, format="coo")
    (first, second), both = together.coords, together.data
    hidden = sparse.csr_array(positives.T @ unknown)
    only_first = labels.label_counts[first] - both - _at(hidden, first, second)
    only_second = labels.label_counts[second] - both - _at(hidden, second, first)
    unknown_counts = unknown.sum(axis=0)
    both_unknown = _at(sparse.csr_array(unknown.T @ unknown), first, second)
    known = positives.shape[0] - unknown_counts[first] - unknown_counts[second] + both_unknown
    neither = known - both - only_first - only_second

    odds_ratios = (both + 0.5) * (neither + 0.5) / ((only_first + 0.5) * (only_second + 0.5))
    values = np.log(odds_ratios).clip(0, MAX_LOG_ODDS_RATIO) * both / (both + HALF_TRUST_ROWS)
    upper = sparse.csr_array((values.astype(np.float32), (first, second)), shape=together.shape)
    return sparse.csr_array(upper + upper.T)


def _at(matrix: sparse.csr_array, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    # SciPy answers an empty index with a sparse matrix.
    return matrix[rows, columns] if len(rows) else np.zeros(0)


def _strongest(targets: Tensor, starts: Tensor, partners: Tensor, strengths: Tensor) -> Tensor:
    """B x C: each label's strongest tie with one of the row's labels. The ties are in CSR form."""
    rows, labels = targets.nonzero(as_tuple=True)
    counts = starts[labels + 1] - starts[labels]
    owners = torch.repeat_interleave(counts)
    entries = (starts[labels] + counts - counts.cumsum(0))[owners]
    entries += torch.arange(len(owners), device=owners.device)
    cells = rows[owners] * targets.shape[1] + partners[entries]
    strongest = strengths.new_zeros(targets.numel()).scatter_reduce_(0, cells, strengths[entries], "amax")
    return strongest.view(targets.shape)
