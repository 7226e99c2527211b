"""What the sources of evidence see of some rows, and of the labels' names."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from slp_lightning.preprocessing.phrases import hash_parts, hash_stems
from slp_lightning.preprocessing.tfidf import Bag, Terms
from slp_lightning.preprocessing.words import Corpus, tokenise_once
from slp_lightning.utils.matrices import (
    Matrix,
    products,
    side_by_side,
    stacked,
    transposed,
    unit_rows,
    with_values,
)

# Wider features stay sparse, if under this share of them is set.
_MOST_DENSE_COLUMNS, _SPARSE_SHARE = 2048, 0.1
# A text with more than this share of a name's 4-grams has that name.
_MATCH_SHARE = 0.8
# The feature columns are a space of their own, and also join the vector of their text, whose length is 1.
_COLUMNS_LENGTH = 0.4


@dataclass
class Views:
    """The same rows in several forms. Indexing takes rows.

    Attributes:
        spaces: Unit vectors, for similarities: of the `text`, `opening`, `columns` and `features`.
        bags: All the terms of the `text` and of its `opening`, for matching names.
        logits: The network's, rows x labels.
        stems: For each text, the hashes of its words in order, for matching phrases.
        parts: For long texts, rows x the hashes of parts of words.
    """

    num_rows: int
    spaces: dict[str, Matrix] = field(default_factory=dict)
    bags: dict[str, Bag] = field(default_factory=dict)
    logits: np.ndarray | None = None
    stems: np.ndarray | None = None
    parts: sparse.csr_array | None = None

    def __getitem__(self, rows: Any) -> "Views":
        return Views(
            len(range(self.num_rows)[rows] if isinstance(rows, slice) else rows),
            {name: vectors[rows] for name, vectors in self.spaces.items()},
            {name: (words[rows], grams[rows]) for name, (words, grams) in self.bags.items()},
            None if self.logits is None else self.logits[rows],
            None if self.stems is None else self.stems[rows],
            None if self.parts is None else self.parts[rows],
        )

    @classmethod
    def of_texts(cls, texts: Sequence[str], terms: Terms) -> "Views":
        with tokenise_once():
            bags, corpus = terms.bags(texts), Corpus.of(texts)
        parts = hash_parts(corpus) if terms.has_parts else None
        spaces = {name: terms.vectors(bag) for name, bag in bags.items()}
        if terms.columns:
            columns = _COLUMNS_LENGTH * terms.columns.vectors(texts)
            spaces["columns"] = unit_rows(columns)
            spaces["text"] = unit_rows(side_by_side(spaces["text"], columns))
        return cls(len(texts), spaces, bags, stems=hash_stems(corpus), parts=parts)

    @classmethod
    def joined(cls, pieces: Sequence["Views"]) -> "Views":
        spaces = {name: stacked([one.spaces[name] for one in pieces]) for name in pieces[0].spaces}
        bags = {name: zip(*(one.bags[name] for one in pieces), strict=True) for name in pieces[0].bags}
        whole_bags = {name: (stacked(words), stacked(grams)) for name, (words, grams) in bags.items()}
        stems = np.concatenate([one.stems for one in pieces if one.stems is not None])
        parts = None if pieces[0].parts is None else stacked([one.parts for one in pieces])
        return cls(len(stems), spaces, whole_bags, stems=stems, parts=parts)


@dataclass
class FeatureSpace:
    """From an encoder's features to unit vectors. A column that is seldom set counts for more.

    Attributes:
        centre: The mean row, or None where the vectors are sparse.
    """

    weights: np.ndarray
    centre: np.ndarray | None

    @classmethod
    def fit(cls, sample: np.ndarray) -> "FeatureSpace":
        is_set = sample != 0
        weights = (1 + np.log((1 + len(sample)) / (1 + is_set.sum(0)))).astype(np.float32)
        if sample.shape[1] > _MOST_DENSE_COLUMNS and is_set.mean() < _SPARSE_SHARE:
            return cls(weights, None)
        return cls(weights, unit_rows(sample * weights).mean(0))

    def vectors(self, features: np.ndarray) -> Matrix:
        vectors = unit_rows(features * self.weights)
        return sparse.csr_array(vectors) if self.centre is None else unit_rows(vectors - self.centre)


class NameIndex(NamedTuple):
    """Matches rows with names. Each match is rows x labels: the best of a label's name and its synonyms.

    Attributes:
        words: Words x names, as shares of the name.
        grams: The same for 4-grams.
        vectors: 4-grams x names, of unit length.
        embeddings: Features x names, where there is a sentence encoder.
        starts: Where each label's own name stands, before its synonyms; None if no label has a synonym.
    """

    words: Matrix
    grams: Matrix
    vectors: Matrix
    embeddings: Matrix | None = None
    starts: np.ndarray | None = None

    @classmethod
    def of(cls, names: Views, starts: np.ndarray | None) -> "NameIndex":
        words, grams = names.bags["text"]
        embeddings = transposed(names.spaces["features"]) if "features" in names.spaces else None
        shares = transposed(unit_rows(words, 1)), transposed(unit_rows(grams, 1))
        return cls(*shares, transposed(grams), embeddings, starts)

    def word_share(self, words: sparse.csr_array) -> np.ndarray:
        return self._best(products(_present(words), self.words))

    def gram_share(self, grams: sparse.csr_array) -> np.ndarray:
        return self._best(products(_present(grams), self.grams))

    def has_name(self, grams: sparse.csr_array) -> np.ndarray:
        return self.gram_share(grams) > _MATCH_SHARE

    def gram_cosine(self, grams: sparse.csr_array) -> np.ndarray:
        return self._best(products(grams, self.vectors))

    def embedding_cosine(self, views: Views) -> np.ndarray:
        return self._best(products(views.spaces["features"], self.embeddings))

    def _best(self, scores: np.ndarray) -> np.ndarray:
        return scores if self.starts is None else np.maximum.reduceat(scores, self.starts, axis=1)


def _present(terms: sparse.csr_array) -> sparse.csr_array:
    return with_values(terms, np.sign(terms.data))
