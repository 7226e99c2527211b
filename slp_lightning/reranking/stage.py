"""The fitted second stage: it shortlists each row's labels, and scores each (row, label) pair."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from slp_lightning.reranking.new_labels import NewLabelModel
from slp_lightning.reranking.sources import Evidence, Phrases, Source
from slp_lightning.reranking.views import Views
from slp_lightning.utils.matrices import (
    ENTRIES_IN_CACHE,
    Matrix,
    dense,
    largest_per_row,
    row_of_entries,
    rows_at_once,
    slices,
    stacked,
)

# A row on which no source has anything to say still gets this many of the commonest labels.
_COMMON_CANDIDATES = 4


@dataclass(frozen=True)
class Reranker:
    """Turns a pair's features into a logit, with one hidden layer of ReLUs. All labels share it."""

    weights: np.ndarray
    biases: np.ndarray
    output_weights: np.ndarray
    output_bias: float

    def __call__(self, features: np.ndarray) -> np.ndarray:
        hidden = features.astype(np.float32, copy=False) @ self.weights
        hidden += self.biases
        return np.maximum(hidden, 0, out=hidden) @ self.output_weights + np.float32(self.output_bias)

    @classmethod
    def mean_of(cls, members: "list[Reranker]") -> "Reranker":
        """One wider layer that gives the mean of the members' logits."""
        return cls(
            np.hstack([member.weights for member in members]),
            np.hstack([member.biases for member in members]),
            np.hstack([member.output_weights for member in members]) / len(members),
            float(np.mean([member.output_bias for member in members])),
        )


@dataclass(frozen=True)
class Pairs:
    """Shortlisted (row, label) pairs in the order of their rows, and the sources' features of each."""

    rows: np.ndarray
    labels: np.ndarray
    features: np.ndarray


def shortlist(sources: Sequence[Source], views: Views, label_counts: np.ndarray) -> Pairs:
    """The union of the sources' best labels, of those with a training row. Rows are independent."""
    evidence = Evidence(facts=[np.log1p(label_counts)])
    for source in sources:
        found = source.look(views, evidence.leads[0].scores if evidence.leads else None)
        evidence.leads += found.leads
        evidence.shares += found.shares
        evidence.facts += found.facts
    leads, shape = [dense(lead.scores) for lead in evidence.leads], (views.num_rows, len(label_counts))
    is_chosen = np.zeros(shape, dtype=bool)
    is_chosen[:, largest_per_row(label_counts[None], _COMMON_CANDIDATES).indices] = True
    # For a few rows, one search of all leads takes little longer than that of one.
    for group in slices(len(leads), max(ENTRIES_IN_CACHE // is_chosen.size, 1)):
        counts = np.array([lead.candidates for lead in evidence.leads[group]]).repeat(views.num_rows)
        best = largest_per_row(stacked(leads[group]), counts)
        is_chosen[row_of_entries(best) % views.num_rows, best.indices] = True
    cells = (is_chosen & (label_counts > 0)).ravel().nonzero()[0]
    rows, labels = np.divmod(cells, shape[1])

    def of_pairs(matrix: Matrix) -> np.ndarray:
        if (matrix := dense(matrix)).shape == shape[1:]:
            return matrix.take(labels)
        return matrix.take(cells) if matrix.shape == shape else np.broadcast_to(matrix, shape)[rows, labels]

    numbers = np.array(list(map(of_pairs, [*evidence.facts, *leads, *evidence.shares])), dtype=np.float32)
    facts, shares = numbers[: len(evidence.facts)], numbers[len(evidence.facts) :]
    positive = np.maximum(shares, 0)
    scaled = _interleaved(shares / np.sqrt(np.abs(shares) + 1e-3), np.log(positive + 3e-3))
    features = np.concatenate([facts, scaled, _among_candidates(positive[: len(leads)], rows)])
    return Pairs(rows.astype(np.int32), labels.astype(np.int32), features.T.copy())


def _among_candidates(scores: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """For leads x pairs: the row's best score, a score over that, and its soft share, in place of a rank.

    A rank would jump when two scores swap by a rounding error, and results would depend on the batch.
    """
    sizes = np.bincount(rows)
    starts = sizes.cumsum() - sizes
    best = np.maximum.reduceat(scores, starts, axis=1).repeat(sizes, axis=1)
    relative = scores / (best + 1e-4)
    sharp = np.square(np.square(relative))
    soft_share = sharp / (np.add.reduceat(sharp, starts, axis=1) + 1e-4).repeat(sizes, axis=1)
    return _interleaved(np.sqrt(best), relative, np.sqrt(soft_share))


def _interleaved(*parts: np.ndarray) -> np.ndarray:
    """The first row of each part, then the second of each, and so on."""
    return np.concatenate(parts, axis=1).reshape(len(parts) * len(parts[0]), parts[0].shape[1])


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
            return self.offsets[None].repeat(num_rows, axis=0)
        return np.float32(self.slope) * network + self.offsets

    def overlay(self, logits: np.ndarray, rows: np.ndarray, labels: np.ndarray, reranked: np.ndarray) -> None:
        """Write the shortlist's logits over these."""
        if self.share:
            reranked = reranked + self.share * (logits[rows, labels].clip(min=-30) - reranked)
        logits[rows, labels] = reranked


@dataclass(frozen=True)
class Stage:
    """Sources of evidence, the reranker, and what the other labels get.

    Attributes:
        reranker: None where the stage is there for the `new_labels` alone.
    """

    sources: list[Source]
    reranker: Reranker | None
    fallback: Fallback
    label_counts: np.ndarray
    new_labels: NewLabelModel | None = None

    def logits(self, views: Views) -> np.ndarray:
        """Rows x labels."""
        logits = self.fallback.logits(views.num_rows, views.logits)
        for piece in slices(views.num_rows, rows_at_once(len(self.label_counts))):
            own = views if piece == slice(0, views.num_rows) else views[piece]
            if self.reranker:
                pairs = shortlist(self.sources, own, self.label_counts)
                # A row at a time, since BLAS rounds a pair differently according to its place in a matrix.
                ends = pairwise(pairs.rows.searchsorted(np.arange(own.num_rows + 1)).tolist())
                reranked = np.concatenate([self.reranker(pairs.features[start:end]) for start, end in ends])
                self.fallback.overlay(logits[piece], pairs.rows, pairs.labels, reranked)
            if self.new_labels:
                logits[piece, self.new_labels.labels] = self.new_labels.logits(own)
        return logits

    def with_passages(self, views: Views, texts: Any, view: Callable[[list[str]], Views]) -> np.ndarray:
        """The logits, where a text far longer than those of training is also judged by its best passages.

        Args:
            view: From texts to their views.
        """
        logits, phrases = self.logits(views), [one for one in self.sources if isinstance(one, Phrases)]
        found = list(phrases[0].passages(views, texts)) if phrases else []
        for piece in slices(len(found), rows_at_once(len(self.label_counts))):
            rows, labels, passages, doubts = map(list, zip(*found[piece], strict=True))
            seen = view(passages)
            # The reranker may have learnt that every text has a label, but a passage need not have one.
            own = np.minimum(self.logits(seen), phrases[0].log_odds(seen))[np.arange(len(rows)), labels]
            logits[rows, labels] = np.maximum(logits[rows, labels], own - doubts)
        return logits
