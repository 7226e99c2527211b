"""`evaluate` as a torchmetrics metric, for any LightningModule or training loop."""

import logging
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributed
from torchmetrics import Metric

from slp_lightning.errors import InputError
from slp_lightning.evaluation.groups import frequency_groups
from slp_lightning.evaluation.metrics import evaluate
from slp_lightning.evaluation.scores import Scores
from slp_lightning.evaluation.top_logits import keep_top

__all__ = ["LongTailMetrics"]

log = logging.getLogger(__name__)


class LongTailMetrics(Metric):
    """mAP, F1 and all other metrics of `evaluate`, overall and for head, medium and tail labels.

    The rows are kept in host memory, and scored together in `compute`. So the result depends neither on the
    batches nor on how the rows are split over processes. Call `reset` after each pass.

    Args:
        label_counts: Each label's number of training rows.
        groups: The positions of the labels in each named group. By default, `frequency_groups(label_counts)`.
        thresholds: A cut for each label's logit. By default 0, which is a probability of 0.5.
        top_k: Keep only this many logits of each row, where rows x labels would not fit in memory.
        kwargs: Options of `torchmetrics.Metric`. Give `sync_on_compute=False` if each process sees all rows.

    >>> metrics = LongTailMetrics(label_counts=[500, 3])
    >>> metrics.update(torch.tensor([[2.0, -1.0], [-3.0, -2.0]]), torch.tensor([[1, 1], [0, 0]]))
    >>> values = metrics.compute()
    >>> values["head/macro_f1"].item(), values["tail/macro_f1"].item(), values["tail/map"].item()
    (1.0, 0.0, 1.0)
    """

    is_differentiable = False

    def __init__(
        self,
        label_counts: Tensor | np.ndarray | Sequence[int],
        groups: Mapping[str, Sequence[int]] | None = None,
        thresholds: Tensor | np.ndarray | Sequence[float] | None = None,
        top_k: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.label_counts = _array(label_counts)
        if self.label_counts.ndim != 1:
            raise InputError(
                f"label_counts has shape {self.label_counts.shape}: give one count for each label, such as "
                "train_targets.sum(0)."
            )
        self.groups = frequency_groups(self.label_counts) if groups is None else groups
        self.thresholds = None if thresholds is None else _array(thresholds)
        self.top_k = top_k
        # Not torchmetrics' own states, which are dense, live on the device, and cannot gather an empty shard.
        self._batches: list[tuple[Scores, np.ndarray | None]] = []

    def update(
        self, logits: Tensor, targets: Tensor, mask: Tensor | None = None, index: Tensor | None = None
    ) -> None:
        """Add a batch.

        Args:
            logits: B x C raw scores, not probabilities.
            targets: B x C. A soft target counts as a positive from 0.5 up.
            mask: B x C, true where the target is known.
            index: B row numbers. With them, a row counts once though a `DistributedSampler` repeats it.
        """
        rows = None if index is None else _array(index)
        self._batches.append((self._scores_of(logits, targets, mask), rows))

    def forward(
        self, logits: Tensor, targets: Tensor, mask: Tensor | None = None, index: Tensor | None = None
    ) -> dict[str, Tensor]:
        """Add a batch, and return the metrics of that batch alone."""
        self.update(logits, targets, mask, index)
        return self._tensors(self.evaluate(self._batches[-1][0]))

    def compute(self) -> dict[str, Tensor]:
        """The metrics of all rows so far, ready for `log_dict`. One that is undefined is NaN."""
        logits = (scores := self.scores()).logits
        if isinstance(logits, np.ndarray) and logits.size and 0 <= logits.min() < logits.max() <= 1:
            log.warning("LongTailMetrics got only scores from 0 to 1. It needs logits, not probabilities.")
        return self._tensors(self.evaluate(scores))

    def reset(self) -> None:
        super().reset()
        self._batches = []

    def scores(self) -> Scores:
        """The rows of all processes, in the order of `index` if it was given. Every process must call it."""
        batches = self._batches
        if self.sync_on_compute and self.distributed_available_fn():
            shards: list[Any] = [None] * distributed.get_world_size(self.process_group)
            distributed.all_gather_object(shards, batches, self.process_group)
            batches = [batch for shard in shards for batch in shard]
        if not batches:
            return Scores.empty(len(self.label_counts))
        parts, indices = zip(*batches, strict=True)
        scores = Scores.join(parts)
        if all(index is None for index in indices):
            return scores
        if any(index is None for index in indices):
            raise InputError("LongTailMetrics got an index for only some batches: give it for all or none.")
        return scores.take(np.unique(np.concatenate(indices), return_index=True)[1])

    def evaluate(self, scores: Scores) -> dict[str, float | None]:
        """The metrics of `scores` as Python numbers, and None where undefined."""
        return evaluate(
            scores.logits, scores.targets, thresholds=self.thresholds, groups=self.groups, mask=scores.mask
        )

    def _scores_of(self, logits: Tensor, targets: Tensor, mask: Tensor | None) -> Scores:
        shape = (len(logits), len(self.label_counts))
        for name, tensor in (("logits", logits), ("targets", targets), ("mask", mask)):
            if tensor is not None and tensor.shape != shape:
                raise InputError(
                    f"LongTailMetrics got {name} of shape {tuple(tensor.shape)}: give rows x labels, {shape}."
                )
        known = targets if mask is None else targets[mask.bool()]
        if len(wrong := known[~((known >= 0) & (known <= 1))]):
            raise InputError(
                f"LongTailMetrics got a target of {wrong[0]:g}: give values from 0 to 1, and a mask that is "
                "false where a target is unknown."
            )
        kept = keep_top(_array(logits.float()), self.top_k)
        return Scores.of(kept, _array(targets >= 0.5), None if mask is None else _array(mask.bool()))

    def _tensors(self, values: dict[str, float | None]) -> dict[str, Tensor]:
        numbers = [math.nan if value is None else value for value in values.values()]
        dtype = torch.float32 if self.device.type == "mps" else torch.float64
        return dict(zip(values, torch.tensor(numbers, dtype=dtype, device=self.device), strict=True))


def _array(values: Tensor | np.ndarray | Sequence[float]) -> np.ndarray:
    """A copy on the host, since the caller may use its memory again."""
    return values.detach().cpu().numpy().copy() if isinstance(values, Tensor) else np.array(values)
