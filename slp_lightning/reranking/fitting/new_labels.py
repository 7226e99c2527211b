"""Fitting the model of new labels, by simulating new labels with known ones.

A known label stands in as a proxy: the model sees its name and a few of its rows, and must find the others.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import scipy
from scipy import sparse
from scipy.special import expit, logit

from slp_lightning.data.formats import Rows
from slp_lightning.models.reranked import Reranked
from slp_lightning.preprocessing.inputs import Meaning, take_inputs
from slp_lightning.preprocessing.privacy import distinct_rows, shared_labels
from slp_lightning.reranking.fitting.held_out import RANDOM_NEGATIVES, sampling_chance
from slp_lightning.reranking.fitting.reading import fit_terms, read, with_label_views
from slp_lightning.reranking.new_labels import NewLabelModel, Prototypes
from slp_lightning.reranking.stage import Fallback, Stage
from slp_lightning.reranking.views import Views
from slp_lightning.utils.logging import progress

MOST_SHARE = 0.1
"""However common the known labels are, a new one is not taken to be on more of the rows than this."""

_EXAMPLE_COUNTS = np.array([0, 1, 2, 3, 5, 10, 20, 50])
_MAX_PROXIES, _MAX_REPEATS, _MIN_PROXY_ROWS = 200, 5, 5
_TAGGED_ROWS, _OTHER_ROWS = 4000, 2000
_PRIOR_BIAS, _PRIOR_SPREAD = -6.0, 2.0


def add_new_label_model(scorer: Reranked, train: Rows, seed: int = 0) -> None:
    """Let the stage score the new labels. With no stage so far, the others keep the network's logits."""
    if scorer.terms is None:
        fit_terms(scorer, train)
    new_labels = _Simulation(scorer, train, np.random.default_rng(seed)).model()
    if not hasattr(scorer, "stage"):
        counts = train.targets.sum(axis=0)
        scorer.stage = Stage([], None, Fallback(1.0, np.zeros(len(counts), dtype=np.float32)), counts)
    scorer.set_stage(replace(scorer.stage, new_labels=new_labels))


@dataclass
class _Simulation:
    scorer: Reranked
    train: Rows
    rng: np.random.Generator

    @cached_property
    def background(self) -> Views:
        return self._views(np.sort(self.rng.permutation(len(self.train.inputs))[:_OTHER_ROWS]))

    def model(self) -> NewLabelModel:
        """Each new label gets the weights learned on proxies with about as many examples as it has."""
        train, labels = self.train, np.flatnonzero(self.train.is_new)
        is_usable = ~train.is_new | shared_labels(train.targets, distinct_rows(train.inputs, train.kind))
        targets = train.targets.multiply(is_usable).tocsr()
        names, counts = [train.label_names[label] for label in labels], targets.sum(axis=0)
        is_described = np.array([bool(train.meanings.get(name, Meaning()).description) for name in names])
        prototypes = self._prototypes(names, targets[:, labels], is_described)
        features = prototypes.features(self.background[:1])
        prior = np.array([_PRIOR_BIAS, *(feature.prior_weight for feature in features)])

        examples = np.minimum(counts[labels] + is_described, counts[~train.is_new].max() // 2)
        examples = _EXAMPLE_COUNTS[_EXAMPLE_COUNTS.searchsorted(examples, "right") - 1]
        # Where names match well, examples get little weight. A code such as T17 must not be judged so.
        has_name = (examples == 0) | prototypes.is_named_in(self.background)
        has_name |= prototypes.named_shares * (counts[labels] + is_described) >= 0.99
        cases = list(zip(examples.tolist(), has_name.tolist(), strict=True))
        todo = progress(sorted(set(cases)), "Fitting the new labels")
        learned = {case: self._weights(*case, prior) for case in todo}
        weights = np.stack([learned[case] for case in cases], 1, dtype=np.float32)
        has_no_row = train.targets.sum(axis=0)[labels] == 0
        weights[0, has_no_row] += np.log(train.layout.get("unused_label_odds", 1))
        return NewLabelModel(labels, prototypes, weights)

    def _weights(self, count: int, has_name: bool, prior: np.ndarray) -> np.ndarray:
        """The weights that best find the other rows of a known label, from `count` of its rows."""
        train, (proxy_labels, repeats) = self.train, self._proxy_labels(count)
        if not len(proxy_labels):
            return prior
        targets = train.targets[:, proxy_labels]
        shown = _sample_columns(targets, count, self.rng)
        names = [train.label_names[label] if has_name else "" for label in proxy_labels]
        prototypes = self._prototypes(names, shown, np.zeros(len(proxy_labels), dtype=bool))

        is_tagged = np.diff(targets.indptr) > 0
        rates = np.where(is_tagged, _TAGGED_ROWS / is_tagged.sum(), _OTHER_ROWS / max((~is_tagged).sum(), 1))
        rows = np.flatnonzero(self.rng.random(len(rates)) < rates)
        hits, known = targets[rows].toarray(), ~shown[rows].toarray()
        if train.unknown is not None:
            known &= ~train.unknown[rows][:, proxy_labels].toarray()
        values = (feature.values for feature in prototypes.features(self._views(rows)))
        features = np.stack([np.ones_like(hits), *values])
        prior_logits = np.tensordot(prior.astype(np.float32), features, 1)
        chance = sampling_chance(hits, prior_logits, RANDOM_NEGATIVES / hits.size)
        drawn = known & (self.rng.random(hits.shape) < chance)
        sample_weight = (1 / (chance * rates[rows, None].clip(max=1) * repeats))[drawn]
        return _logistic_regression(
            features[:, drawn].T.astype(np.float64), hits[drawn], sample_weight, prior
        )

    def _proxy_labels(self, count: int) -> tuple[np.ndarray, int]:
        """Known labels with rows to spare, and how often each is used, with other examples each time."""
        counts = self.train.targets.sum(axis=0) * ~self.train.is_new
        eligible = np.flatnonzero(counts >= max(2 * count, _MIN_PROXY_ROWS))
        # A label that is added late is seldom among the commonest.
        eligible = eligible[
            np.argsort(counts[eligible], kind="stable")[: len(eligible) - len(eligible) // 10]
        ]
        repeats = min(max(_MAX_PROXIES // max(len(eligible), 1), 1), _MAX_REPEATS if count else 1)
        return np.tile(self.rng.permutation(eligible)[:_MAX_PROXIES], repeats), repeats

    def _prototypes(
        self, names: list[str], examples: sparse.csr_array, is_described: np.ndarray
    ) -> Prototypes:
        # Read first, since the first rows to be read fit the feature space.
        background = self.background
        # Row 0 is there so that the list is never empty.
        rows = np.union1d(examples.nonzero()[0], [0])
        targets = examples[rows].astype(np.float32)
        shown = with_label_views(self.scorer, self._views(rows), targets, names, self.train.meanings)
        return Prototypes.of(shown, is_described, background)

    def _views(self, rows: np.ndarray) -> Views:
        return read(self.scorer, take_inputs(self.train.inputs, rows))


def _sample_columns(targets: sparse.csr_array, count: int, rng: np.random.Generator) -> sparse.csr_array:
    """`count` random entries of each column."""
    by_label = targets.tocsc()
    rows = [rng.permutation(own)[:count] for own in np.split(by_label.indices, by_label.indptr[1:-1])]
    places = np.concatenate(rows), np.repeat(np.arange(len(rows)), count)
    return sparse.csr_array((np.ones(len(places[0]), dtype=bool), places), targets.shape)


def _logistic_regression(
    features: np.ndarray, hits: np.ndarray, sample_weight: np.ndarray, prior: np.ndarray
) -> np.ndarray:
    """A bias and non-negative weights, with a Gaussian prior around the given ones."""

    def loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
        logits, pull = features @ weights, (weights - prior) / _PRIOR_SPREAD**2
        value = sample_weight @ (np.logaddexp(0, logits) - hits * logits) + pull @ (weights - prior) / 2
        return value, (sample_weight * (expit(logits) - hits)) @ features + pull

    bounds = [(None, None), *[(0, None)] * (len(prior) - 1)]
    weights: np.ndarray = scipy.optimize.minimize(loss, prior, jac=True, method="L-BFGS-B", bounds=bounds).x
    share = (sample_weight @ hits + 0.5) / (sample_weight.sum() + 1)
    weights[0] -= max(logit(share) - logit(MOST_SHARE), 0)
    return weights
