"""Shortlisting rows that neither the sources nor the network have seen, and training on those pairs."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import torch
from scipy import sparse
from scipy.special import expit
from threadpoolctl import threadpool_limits

from slp_lightning.data.formats import Rows
from slp_lightning.evaluation.scores import Scores
from slp_lightning.evaluation.top_logits import (
    TOP_K,
    Logits,
    SparseMask,
    TopLogits,
    as_dense,
    join_logits,
    keep_top,
    top_k_for,
)
from slp_lightning.reranking.sources import Source, Training
from slp_lightning.reranking.stage import Fallback, Pairs, Reranker, shortlist
from slp_lightning.reranking.views import Views
from slp_lightning.utils.logging import progress
from slp_lightning.utils.matrices import dense, in_threads, rows_at_once, slices, thread_count
from slp_lightning.utils.splitter import Splitter

# The reranker is small, and gains little from more rows than this.
_MOST_ROWS, _MOST_ROWS_IN_A_FOLD = 24_000, 12_000
# With fewer, the sources of a fold would be much weaker than the final ones.
_FOLDS = 8
# Each thread holds a few matrices of rows x labels, and more would mostly wait for Python's lock.
_MOST_THREADS = 16

_MEMBERS, _HIDDEN, _INITIAL_BIAS = 3, 64, -3.0
_EPOCHS, _MIN_BATCHES, _BATCH_SIZE = 8, 40, 512
_LR, _WEIGHT_DECAY, _BETAS = 0.01, 0.1, (0.9, 0.999)
# The features are standardised on a sample, and a constant one is not blown up.
_SCALING_PAIRS, _MIN_SPREAD = 50_000, 0.02
# Negatives are sampled: at first uniformly, and from these epochs on by how high they score.
RANDOM_NEGATIVES, _MIN_FIRST_CHANCE = 30_000, 0.1
_RESAMPLING_EPOCHS, _EASY_NEGATIVE_CHANCE, _HARD_NEGATIVE_FACTOR = (1, 4), 0.03, 8


@dataclass(frozen=True)
class HeldOut:
    """Held-out rows with their shortlists.

    Attributes:
        positions: Where the rows stand in their split, ascending.
        groups: The number of each row's group.
        mask: A label that no row outside the fold has counts as unknown, as a tag with no training row would.
        network: The network's held-out logits.
    """

    positions: np.ndarray
    groups: np.ndarray
    pairs: Pairs
    targets: sparse.csr_array
    mask: SparseMask
    network: Logits | None

    @cached_property
    def hits(self) -> np.ndarray:
        return self._at_pairs(self.targets)

    @cached_property
    def known(self) -> np.ndarray:
        return ~self._at_pairs(self.mask.unknown) & self.mask.known_rows[self.pairs.rows]

    @property
    def recall(self) -> float:
        """The share of the rows' labels that are on their shortlists."""
        positives = (self.targets > self.mask.unknown)[self.mask.known_rows].nnz
        return float((self.hits & self.known).sum() / max(positives, 1))

    def scores(self, fallback: Fallback, reranked: np.ndarray) -> Scores:
        """The rows' scores, given a logit for each pair."""
        (count, num_labels), rows, parts = self.targets.shape, self.pairs.rows, []
        top_k = TOP_K if isinstance(self.network, TopLogits) else top_k_for(count, num_labels)
        for piece in slices(count, rows_at_once(num_labels)):
            network = None if self.network is None else as_dense(self.network[piece])
            logits = fallback.logits(piece.stop - piece.start, network)
            pairs = slice(*rows.searchsorted([piece.start, piece.stop]))
            fallback.overlay(logits, rows[pairs] - piece.start, self.pairs.labels[pairs], reranked[pairs])
            parts.append(keep_top(logits, top_k))
        return self.scores_of(join_logits(parts))

    def scores_of(self, logits: Logits) -> Scores:
        is_all_known = self.mask.known_rows.all() and not self.mask.unknown.nnz
        return Scores.of(logits, self.targets, None if is_all_known else self.mask)

    def _at_pairs(self, matrix: sparse.csr_array) -> np.ndarray:
        return dense(matrix[self.pairs.rows, self.pairs.labels]).astype(bool)


@contextmanager
def _on_every_core() -> Iterator[None]:
    """Give torch's threads to `in_threads`. BLAS gets one, as its rounding may depend on their number."""
    outer = thread_count.set(min(torch.get_num_threads(), _MOST_THREADS))
    try:
        with threadpool_limits(1, "blas"):
            yield
    finally:
        thread_count.reset(outer)


@_on_every_core()
def hold_out(
    sources: Sequence[Source],
    training: Training,
    rows: Rows,
    views: Views,
    network: Scores | None,
    seed: int,
) -> HeldOut:
    """Shortlist a sample of `rows`, and leave the sources fitted on all the training rows.

    Args:
        views: Those of `rows`. If they are the training views, the sources are fitted again for each fold.
        network: The network's held-out scores of `rows`; or if folds go by time, of those that they hold out.
    """
    everything, in_folds = np.arange(training.views.num_rows), views is training.views
    count = views.num_rows if network is None or in_folds else len(network.logits)
    splitter = Splitter(count, None if rows.groups is None else rows.groups[:count], seed)
    if in_folds and rows.times is not None:
        folds = splitter.later_folds(rows.times)
    else:
        # Not stratified: a new row meets a label with however many training rows chance has left it.
        fold_rows = min(-(-count // _FOLDS), _MOST_ROWS_IN_A_FOLD) if in_folds else _MOST_ROWS
        # A last fold of a few rows would cost as much to fit as a whole one.
        most_rows = min(round(_MOST_ROWS / fold_rows) * fold_rows, _MOST_ROWS)
        folds = splitter.against_the_rest(splitter.sampled_folds(fold_rows, most_rows))
    positions = np.sort(np.concatenate([fold.held_out for fold in folds]))
    if network is not None and len(network.logits) > len(positions):
        network = network.take(positions)
    targets = sparse.csr_array(rows.targets[positions], dtype=bool)
    found, unseen = [], sparse.csr_array(targets.shape, dtype=bool)

    def shortlisted(label_counts: np.ndarray, piece: np.ndarray) -> Pairs:
        seen, places = views[piece], positions.searchsorted(piece)
        seen.logits = None if network is None else as_dense(network.logits[places])
        pairs = shortlist(sources, seen, label_counts)
        return Pairs(places[pairs.rows], pairs.labels, torch.from_numpy(pairs.features).half().numpy())

    for fitted, fold in progress(folds, "Holding out each fold"):
        label_counts = _fit(sources, training, fitted if in_folds else everything)
        pieces = [fold[piece] for piece in slices(len(fold), rows_at_once(len(label_counts)))]
        found += in_threads(partial(shortlisted, label_counts), pieces, "Shortlisting")
        unseen += sparse.csr_array(targets * np.isin(positions, fold)[:, None] * (label_counts == 0))
    pairs = _in_row_order(found)
    if in_folds:
        _fit(sources, training, everything)

    unknown = unseen if rows.unknown is None else unseen + rows.unknown[positions]
    unknown.eliminate_zeros()
    known_rows = np.ones(len(positions), dtype=bool)
    if network is not None and network.mask is not None:
        known = network.mask
        known_rows[:] = known.known_rows if isinstance(known, SparseMask) else known.any(axis=1)
    logits = None if network is None else network.logits
    mask = SparseMask(unknown, known_rows)
    return HeldOut(positions, splitter.group_of_row[positions], pairs, targets, mask, logits)


def _in_row_order(pieces: list[Pairs]) -> Pairs:
    """The pieces as one. It empties the list as it goes, since the features take much memory."""
    rows = np.concatenate([one.rows for one in pieces])
    labels = np.concatenate([one.labels for one in pieces])
    order = np.argsort(rows, kind="stable")
    places, end = np.argsort(order), len(rows)
    features = np.empty((len(rows), pieces[0].features.shape[1]), dtype=np.float16)
    while pieces:
        piece = pieces.pop().features
        features[places[end - len(piece) : end]] = piece
        end -= len(piece)
    return Pairs(rows[order], labels[order], features)


def _fit(sources: Sequence[Source], training: Training, rows: np.ndarray) -> np.ndarray:
    """Fit the sources on these rows, and count each label's."""
    for source in sources:
        source.fit(training, rows)
    return training.label_counts(rows)


@_on_every_core()
def cross_fit(
    features: np.ndarray, hits: np.ndarray, known: np.ndarray, groups: np.ndarray, seed: int
) -> tuple[Reranker, np.ndarray]:
    """The mean of a few rerankers, and each pair's logit from the one that has not seen its row.

    Args:
        features: Pairs x features.
        hits: Whether the row has the label.
        known: Whether that is known.
        groups: The number of each pair's row, or of its group of rows.
    """
    rng, logits = np.random.default_rng(seed), np.empty(len(features), dtype=np.float32)
    folds = Splitter(len(groups), groups, rng).random_folds(_MEMBERS)

    def member(job: tuple[np.ndarray, np.random.Generator]) -> Reranker:
        (fold, own_rng), used = job, known.copy()
        used[fold] = False
        reranker = _train(features, hits, used, own_rng)
        logits[fold] = _logits(reranker, features, fold)
        return reranker

    members = in_threads(member, zip(folds, rng.spawn(_MEMBERS), strict=False), "Training the reranker")
    return Reranker.mean_of(members), logits


def sampling_chance(hits: np.ndarray, logits: np.ndarray, floor: float) -> np.ndarray:
    """The chance of training on each pair: 1 for a positive, and little for a negative that scores low."""
    return np.where(hits, 1, (floor + _HARD_NEGATIVE_FACTOR * expit(logits)).clip(max=1))


def _train(features: np.ndarray, hits: np.ndarray, used: np.ndarray, rng: np.random.Generator) -> Reranker:
    """AdamW on weighted cross-entropy. It is written out, as autograd would take several times as long."""
    sample = _rows(features, np.arange(0, len(features), max(len(features) // _SCALING_PAIRS, 1)))
    mean, spread, width = sample.mean(axis=0), sample.std(axis=0) + _MIN_SPREAD, features.shape[1]
    bounds = np.repeat([width**-0.5, _HIDDEN**-0.5], [(width + 1) * _HIDDEN, _HIDDEN])
    parameters = np.append(rng.uniform(-bounds, bounds), _INITIAL_BIAS).astype(np.float32)
    (weights, biases, output_weights), moments = _layers(parameters), np.zeros((2, len(parameters)), "f")

    def reranker() -> Reranker:
        scaled = weights / spread[:, None]
        return Reranker(scaled, biases - mean @ scaled, output_weights.copy(), float(parameters[-1]))

    pairs, steps = np.flatnonzero(used), 0
    chance = np.where(hits[pairs], 1, np.clip(RANDOM_NEGATIVES / max(len(pairs), 1), _MIN_FIRST_CHANCE, 1))
    for epoch in range(_EPOCHS):
        if epoch in _RESAMPLING_EPOCHS:
            chance = sampling_chance(hits[pairs], _logits(reranker(), features, pairs), _EASY_NEGATIVE_CHANCE)
        drawn = rng.permutation(np.flatnonzero(rng.random(len(pairs)) < chance))
        rows, importance = pairs[drawn], (1 / chance[drawn]).astype(np.float32)
        batches = list(slices(len(drawn), min(_BATCH_SIZE, len(drawn) // _MIN_BATCHES + 16)))
        for step, batch in enumerate(batches):
            inputs = (_rows(features, rows[batch]) - mean) / spread
            # The constant keeps the moments of a dead unit from becoming denormal, and slow.
            gradient = loss_gradient(parameters, inputs, hits[rows[batch]], importance[batch]) + 1e-12
            moments[0] += (1 - _BETAS[0]) * (gradient - moments[0])
            moments[1] += (1 - _BETAS[1]) * (gradient * gradient - moments[1])
            steps, rate = steps + 1, _LR * (1 - (epoch + step / len(batches)) / _EPOCHS)
            size = np.sqrt(moments[1] / (1 - _BETAS[1] ** steps)) + 1e-8
            parameters -= rate * (moments[0] / (1 - _BETAS[0] ** steps) / size + _WEIGHT_DECAY * parameters)
    return reranker()


def _layers(parameters: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Views of a reranker's weights, biases and output weights. The output's bias is the last parameter."""
    rows = parameters[:-1].reshape(-1, _HIDDEN)
    return rows[:-2], rows[-2], rows[-1]


def loss_gradient(
    parameters: np.ndarray, inputs: np.ndarray, hits: np.ndarray, importance: np.ndarray
) -> np.ndarray:
    """The gradient of the mean of each pair's cross-entropy times its `importance`."""
    weights, biases, output_weights = _layers(parameters)
    hidden = inputs @ weights
    hidden += biases
    is_on = (hidden > 0).astype(np.float32)
    hidden *= is_on
    errors = (expit(hidden @ output_weights + parameters[-1]) - hits) * importance / len(hits)
    by_weight, by_bias = (inputs * errors[:, None]).T @ is_on, errors @ is_on
    parts = by_weight * output_weights, by_bias * output_weights, errors @ hidden, errors.sum()
    return np.concatenate(parts, axis=None)


def _rows(features: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """In float32. NumPy converts half precision ten times more slowly."""
    return torch.from_numpy(features.take(pairs, axis=0)).float().numpy()


def _logits(reranker: Reranker, features: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    pieces = [reranker(_rows(features, pairs[piece])) for piece in slices(len(pairs), _BATCH_SIZE)]
    return np.concatenate([np.empty(0, dtype=np.float32), *pieces])
