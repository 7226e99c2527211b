"""Scoring labels of which little is known: a name, perhaps a description, and perhaps a few rows."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import sparse

from slp_lightning.reranking.sources import Training
from slp_lightning.reranking.sources.similarity import centroids
from slp_lightning.reranking.views import NameIndex, Views
from slp_lightning.utils.matrices import Matrix, dense, products, stacked, transposed


class Feature(NamedTuple):
    """Rows x labels values, 0 where nothing speaks for the label, and the mean of their weight's prior."""

    values: np.ndarray
    prior_weight: float


@dataclass
class Prototypes:
    """What there is to compare a row with, for each of some labels. The matrices are columns x labels.

    Attributes:
        centroids: By space, the mean of the label's examples. A description counts as one.
        backgrounds: By space, the similarity of an average row to that.
        names: For texts: the matrices of a `NameIndex`.
        starts: As in `NameIndex`.
        named_shares: The share of each label's examples that have its name in them.
    """

    centroids: dict[str, Matrix]
    backgrounds: dict[str, np.ndarray]
    names: dict[str, Matrix]
    starts: np.ndarray | None
    named_shares: np.ndarray

    @classmethod
    def of(cls, examples: Training, is_described: np.ndarray, background: Views) -> "Prototypes":
        """From the labels' names and `examples`, and a random sample of all rows."""
        views, targets = examples.views, examples.targets
        prototypes = cls({}, {}, {}, None, np.zeros(targets.shape[1], dtype=np.float32))
        if examples.names:
            index = NameIndex.of(examples.names, examples.name_starts)
            prototypes.names = index._asdict()
            prototypes.starts = prototypes.names.pop("starts")
            named = targets.multiply(index.has_name(views.bags["text"][1])).sum(axis=0) + is_described / 2
            prototypes.named_shares[:] = named / (targets.sum(axis=0) + is_described).clip(min=1)
        descriptions = examples.descriptions if is_described.any() else None
        owners = stacked([targets, _diagonal(is_described)]) if descriptions else targets
        # A row has few of a description's words, which matters where nothing else can speak for the label.
        is_alone = is_described & (targets.sum(axis=0) == 0) & ~prototypes.is_named_in(background)
        for space, vectors in views.spaces.items():
            vectors = stacked([vectors, descriptions.spaces[space]]) if descriptions else vectors
            means = centroids(vectors, owners)
            means = _diagonal(1 + is_alone) @ means if sparse.issparse(means) else means
            prototypes.centroids[space] = transposed(means)
            prototypes.backgrounds[space] = means @ background.spaces[space].mean(axis=0)
        return prototypes

    @property
    def index(self) -> NameIndex:
        return NameIndex(**self.names, starts=self.starts)

    def features(self, views: Views) -> Iterator[Feature]:
        """The same kinds of feature for any labels, so that weights learned on some suit the others."""
        whole_name = np.zeros((views.num_rows, len(self.named_shares)), dtype=np.float32)
        if self.names:
            for place, (words, grams) in views.bags.items():
                share, is_whole = self.index.gram_share(grams), place == "text"
                whole_name = share**4 if is_whole else whole_name
                yield Feature(share, 3 * is_whole)
                yield Feature(share**4, 0.5)
                yield Feature(dense(self.index.word_share(words)) ** 2, 0.5)
                yield Feature(np.sqrt(self.index.gram_cosine(grams)), 3 * is_whole)
            if self.index.embeddings is not None:
                yield Feature(self.index.embedding_cosine(views).clip(min=0), 0)
            yield Feature(whole_name * self.named_shares, 2)
            yield Feature((1 - whole_name) * -self.named_shares, 1)
        for space, by_column in self.centroids.items():
            similarity = (products(views.spaces[space], by_column) - self.backgrounds[space]).clip(min=0)
            yield Feature(similarity, 6 / len(self.centroids))
            yield Feature(np.sqrt(similarity) * (1 - whole_name), 3 / len(self.centroids))
            yield Feature(similarity * (1 - self.named_shares), 0)

    def is_named_in(self, views: Views) -> np.ndarray:
        """For each label, whether any of these rows has its name."""
        if not self.names:
            return np.zeros(len(self.named_shares), bool)
        return np.asarray(self.index.has_name(views.bags["text"][1]).any(axis=0))


def _diagonal(values: np.ndarray) -> sparse.csr_array:
    return sparse.diags_array(values.astype(np.float32), format="csr")


@dataclass
class NewLabelModel:
    """A logistic model of those features, for the labels that are too new to have been learned from rows.

    Attributes:
        labels: Their positions among all labels.
        weights: A bias, and then a weight for each feature, x these labels.
    """

    labels: np.ndarray
    prototypes: Prototypes
    weights: np.ndarray

    def logits(self, views: Views) -> np.ndarray:
        """Rows x these labels."""
        terms = zip(self.prototypes.features(views), self.weights[1:], strict=True)
        return np.asarray(sum((feature.values * weight for feature, weight in terms), start=self.weights[0]))
