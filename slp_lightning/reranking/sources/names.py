"""How well a text matches the label's name, and how far that name can be trusted."""

import numpy as np
from scipy import sparse

from slp_lightning.progress import progress
from slp_lightning.reranking.matrices import (
    Matrix,
    dense,
    products,
    rows_at_once,
    slices,
    stacked,
    transposed,
    unit_rows,
)
from slp_lightning.reranking.sources.base import Evidence, Lead, Source, Training
from slp_lightning.reranking.views import Views
from slp_lightning.reranking.wording import best_name, present

_MATCH = 0.8


class Names(Source):
    """The shares of the name's words and 4-grams that a text has, and the similarity of their embeddings.

    Beside them stands the name's record: how often a match meant the label, and the label came with a match.
    A synonym matches as the name does, and a description is compared with the text as another row would be.
    """

    stored = ("words", "grams", "vectors", "embeddings", "precision", "facts", "starts", "descriptions")
    starts: np.ndarray | None = None
    descriptions: dict[str, Matrix] | None = None

    def setup(self, training: Training) -> bool:
        if (names := training.names) is None:
            return False
        self.starts = training.name_starts
        if training.descriptions:
            spaces = training.descriptions.spaces.items()
            self.descriptions = {
                space: transposed(vectors) for space, vectors in spaces if space != "opening"
            }
        words, grams = names.bags["text"]
        self.words, self.grams = transposed(unit_rows(words, 1)), transposed(unit_rows(grams, 1))
        self.vectors = transposed(grams)
        self.embeddings = transposed(names.spaces["features"]) if "features" in names.spaces else None
        self._lengths = np.log1p([np.diff(words.indptr), np.diff(grams.indptr)])
        self._lengths = self._lengths if self.starts is None else self._lengths[:, self.starts]
        texts = training.views.bags["text"][1]
        pieces = progress(slices(texts.shape[0], rows_at_once(names.num_rows)), "Matching the labels' names")
        self._matches = stacked(
            [_above(self._best(present(texts[rows]), self.grams), _MATCH) for rows in pieces]
        )
        return True

    def fit(self, training: Training, rows: np.ndarray) -> None:
        matches, targets = self._matches[rows], training.targets[rows]
        matched, hits = matches.sum(axis=0), matches.multiply(targets).sum(axis=0)
        self.precision = ((hits + 0.1) / (matched + 2)).astype(np.float32)
        recall = (hits + 0.5) / (targets.sum(axis=0) + 1)
        self.facts = np.array([recall, np.log1p(matched), *self._lengths], dtype=np.float32)

    def look(self, views: Views, guess: Matrix | None) -> Evidence:
        by_grams = [self._best(present(grams), self.grams) for _, grams in views.bags.values()]
        by_words = [best_name(present(words) @ self.words, self.starts) for words, _ in views.bags.values()]
        trusted = np.square(np.square(0.7 * by_grams[0] + 0.3 * by_grams[-1])) * np.sqrt(self.precision)
        leads = [Lead(trusted, 20), Lead(self._best(views.bags["text"][1], self.vectors), 10)]
        if self.embeddings is not None:
            leads.append(Lead(self._best(views.spaces["features"], self.embeddings), 15))
        for space, by_column in (self.descriptions or {}).items():
            leads.append(Lead(products(views.spaces[space], by_column), 10))
        return Evidence(leads, [*by_grams, *by_words, self.precision], list(self.facts))

    def _best(self, rows: Matrix, by_name: Matrix) -> np.ndarray:
        return dense(best_name(products(rows, by_name), self.starts))


def _above(shares: np.ndarray, least: float) -> sparse.csr_array:
    places = np.divmod(np.flatnonzero(shares > least), shares.shape[1])
    return sparse.csr_array((np.ones(len(places[0]), dtype=bool), places), shares.shape)
