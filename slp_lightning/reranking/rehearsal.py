"""Learning how far a name and a few examples can be trusted, by treating known labels as if they were new."""

from dataclasses import replace

import numpy as np
from scipy import optimize, sparse
from scipy.special import expit, logit

from slp_lightning.inputs import Meaning, take_inputs
from slp_lightning.progress import progress
from slp_lightning.reranking.newcomers import Newcomers, Sketches
from slp_lightning.reranking.reading import Labelled, fit_terms, read, read_wording
from slp_lightning.reranking.scorer import Reranked
from slp_lightning.reranking.stage import Fallback, Stage
from slp_lightning.reranking.views import Views

_EXAMPLES = np.array([0, 1, 2, 3, 5, 10, 20, 50])
_MOST_TEACHERS, _MOST_TURNS, _LEAST_ROWS = 200, 5, 5
_TAGGED_ROWS, _OTHER_ROWS = 4000, 2000
_USUAL_BIAS, _WEIGHT_SPREAD = -6.0, 2.0
# However common the known labels are, a new one is not taken to be on more rows than this.
MOST_SHARE = 0.1


def add_newcomers(scorer: Reranked, train: Labelled, seed: int = 0) -> None:
    """Let the stage score the new labels. With no stage so far, the others keep the network's logits."""
    rng, labels = np.random.default_rng(seed), np.flatnonzero(train.is_new)
    if scorer.terms is None:
        fit_terms(scorer, train)
    ordinary = _views(scorer, train, np.sort(rng.permutation(len(train.inputs))[:_OTHER_ROWS]))
    is_described = np.array([bool(one.description) for one in _meanings(train, labels)])
    sketches = _sketches(scorer, train, labels, train.targets[:, labels], is_described, ordinary)

    usual = np.array([_USUAL_BIAS, *(clue.usual_weight for clue in sketches.clues(ordinary[:1]))])
    counts = train.targets.sum(axis=0)
    most = counts[~train.is_new].max() // 2
    steps = _EXAMPLES.searchsorted(np.minimum(counts[labels] + is_described, most), "right") - 1
    learned = {
        step: _rehearse(scorer, train, _EXAMPLES[step], ordinary, usual, rng)
        for step in progress(np.unique(steps), "Rehearsing the new labels")
    }
    weights = np.stack([learned[step] for step in steps], axis=1, dtype=np.float32)
    if not hasattr(scorer, "stage"):
        scorer.stage = Stage([], None, Fallback(1.0, np.zeros(len(counts), dtype=np.float32)), counts)
    scorer.set_stage(replace(scorer.stage, newcomers=Newcomers(labels, sketches, weights)))


def _rehearse(
    scorer: Reranked,
    train: Labelled,
    count: int,
    ordinary: Views,
    usual: np.ndarray,
    rng: np.random.Generator,
) -> np.ndarray:
    """The weights that best find the other rows of a known label, from its name and `count` of its rows."""
    teachers, turns = _teachers(train, count, rng)
    if not len(teachers):
        return usual
    truth = train.targets[:, teachers]
    shown = _some_of_each(truth, count, rng)
    sketches = _sketches(scorer, train, teachers, shown, np.zeros(len(teachers), dtype=bool), ordinary)

    is_tagged = np.diff(truth.indptr) > 0
    rates = np.where(is_tagged, _TAGGED_ROWS / is_tagged.sum(), _OTHER_ROWS / max((~is_tagged).sum(), 1))
    rows = np.flatnonzero(rng.random(len(rates)) < rates)
    hits, known = truth[rows].toarray(), ~shown[rows].toarray()
    if train.unknown is not None:
        known &= ~train.unknown[rows][:, teachers].toarray()
    clues = np.stack(
        [np.ones_like(hits), *(one.values for one in sketches.clues(_views(scorer, train, rows)))]
    )
    # Most negatives are plain. Few of those are drawn, and each then stands for many.
    chance = np.where(hits, 1, 30_000 / hits.size + 8 * expit(np.tensordot(usual, clues, 1))).clip(max=1)
    drawn = known & (rng.random(hits.shape) < chance)
    stands_for = (1 / (chance * rates[rows, None].clip(max=1) * turns))[drawn]
    return _fit(clues[:, drawn].T.astype(np.float64), hits[drawn], stands_for, usual)


def _teachers(train: Labelled, count: int, rng: np.random.Generator) -> tuple[np.ndarray, int]:
    """Known labels with rows to spare, and how often each is listed, to be shown other rows each time."""
    counts = train.targets.sum(axis=0) * ~train.is_new
    able = np.flatnonzero(counts >= max(2 * count, _LEAST_ROWS))
    # A label that is added late is seldom among the commonest.
    able = able[np.argsort(counts[able], kind="stable")[: len(able) - len(able) // 10]]
    turns = min(max(_MOST_TEACHERS // max(len(able), 1), 1), _MOST_TURNS if count else 1)
    return np.tile(rng.permutation(able)[:_MOST_TEACHERS], turns), turns


def _some_of_each(truth: sparse.csr_array, count: int, rng: np.random.Generator) -> sparse.csr_array:
    """`count` entries of each column."""
    by_label = truth.tocsc()
    rows = [rng.permutation(own)[:count] for own in np.split(by_label.indices, by_label.indptr[1:-1])]
    places = np.concatenate(rows), np.repeat(np.arange(len(rows)), count)
    return sparse.csr_array((np.ones(len(places[0]), dtype=bool), places), truth.shape)


def _fit(clues: np.ndarray, hits: np.ndarray, stands_for: np.ndarray, usual: np.ndarray) -> np.ndarray:
    """Logistic regression that keeps the usual weight of a clue on which the known labels are silent."""

    def loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
        logits, departure = clues @ weights, (weights - usual) / _WEIGHT_SPREAD**2
        value = stands_for @ (np.logaddexp(0, logits) - hits * logits) + departure @ (weights - usual) / 2
        return value, (stands_for * (expit(logits) - hits)) @ clues + departure

    bounds = [(None, None), *[(0, None)] * (len(usual) - 1)]
    weights: np.ndarray = optimize.minimize(loss, usual, jac=True, method="L-BFGS-B", bounds=bounds).x
    share = (stands_for @ hits + 0.5) / (stands_for.sum() + 1)
    weights[0] -= max(logit(share) - logit(MOST_SHARE), 0)
    return weights


def _sketches(
    scorer: Reranked,
    train: Labelled,
    labels: np.ndarray,
    examples: sparse.csr_array,
    is_described: np.ndarray,
    ordinary: Views,
) -> Sketches:
    # The first row is always read, so that there is one.
    rows = np.union1d(examples.nonzero()[0], [0])
    wording = read_wording(scorer, [train.label_names[label] for label in labels], train.meanings)
    targets = examples[rows].astype(np.float32)
    return Sketches.of(_views(scorer, train, rows), targets, wording, is_described, ordinary)


def _meanings(train: Labelled, labels: np.ndarray) -> list[Meaning]:
    return [train.meanings.get(train.label_names[label], Meaning()) for label in labels]


def _views(scorer: Reranked, train: Labelled, rows: np.ndarray) -> Views:
    return read(scorer, take_inputs(train.inputs, rows))
