"""The fitted second stage: from views of some rows to a logit for every label."""

from dataclasses import dataclass

import numpy as np

from slp_lightning.reranking.matrices import rows_at_once, slices
from slp_lightning.reranking.newcomers import Newcomers
from slp_lightning.reranking.reranker import Reranker
from slp_lightning.reranking.shortlist import shortlist
from slp_lightning.reranking.sources import Source
from slp_lightning.reranking.views import Views


@dataclass(frozen=True)
class Fallback:
    """The logits of the labels that are not on the shortlist: slope x the network's logit + offset.

    Attributes:
        offsets: One for each label. With no network they are all there is, and follow the labels' counts.
        share: How much of a shortlisted label's logit comes from here too.
    """

    slope: float
    offsets: np.ndarray
    share: float = 0.0

    def logits(self, num_rows: int, network: np.ndarray | None) -> np.ndarray:
        if network is None:
            return np.tile(self.offsets, (num_rows, 1))
        return np.float32(self.slope) * network + self.offsets

    def overlaid(
        self, logits: np.ndarray, rows: np.ndarray, labels: np.ndarray, reranked: np.ndarray
    ) -> None:
        """Write the shortlist's logits over these."""
        if self.share:
            reranked = reranked + self.share * (logits[rows, labels].clip(min=-30) - reranked)
        logits[rows, labels] = reranked


@dataclass(frozen=True)
class Stage:
    """Sources of evidence, the reranker, and what the other labels get.

    Attributes:
        reranker: None where the stage is there for the `newcomers` alone.
    """

    sources: list[Source]
    reranker: Reranker | None
    fallback: Fallback
    label_counts: np.ndarray
    newcomers: Newcomers | None = None

    def logits(self, views: Views) -> np.ndarray:
        """Rows x labels."""
        logits = self.fallback.logits(views.num_rows, views.logits)
        for piece in slices(views.num_rows, rows_at_once(len(self.label_counts))):
            if self.reranker:
                pairs = shortlist(self.sources, views[piece], self.label_counts)
                self.fallback.overlaid(logits[piece], pairs.rows, pairs.labels, self.reranker(pairs.numbers))
            if self.newcomers:
                logits[piece, self.newcomers.labels] = self.newcomers.logits(views[piece])
        return logits
