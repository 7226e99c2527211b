"""Finding the words of each label's name and description in texts."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from slp_lightning.inputs import Inputs
from slp_lightning.models.words import WORD_PATTERN, Corpus, count_terms, split_words

MATCHES = ("exact", "stem", "whole", "repeated", "opening", "description")
"""For the share of a name's words that a text has: as they are; by stem; whether that is all of them; half
the logarithm of their counts; by stem in its opening. Last, the weighted share of the description's words."""

OPENING_LENGTH = 12
_CAMEL_HUMP = re.compile(r"(?<=[a-z])(?=[A-Z])")


def name_words(name: str) -> list[str]:
    """The distinct words of a name, without its punctuation.

    >>> name_words("billing/LateFee_2")
    ['billing', 'late', 'fee', '2']
    """
    words = split_words(_CAMEL_HUMP.sub(" ", name))
    return list(dict.fromkeys(word for word in words if word[0].isalnum() or ord(word[0]) > 0x2100))


def stem(word: str) -> str | None:
    """What a text's word must start with to match. A word of one or two characters matches only itself.

    >>> stem("acq"), stem("shipping"), stem("us")
    ('acq', 'shippi', None)
    """
    return word[: max(4, len(word) - 2)] if len(word) > 2 else None


def weigh_words(names: Sequence[str], descriptions: Sequence[str], texts: Inputs) -> dict[str, Any]:
    """For each label, the shares of its name's words, and of its description's by rarity in the texts."""
    corpus = Corpus.of(texts)
    rows_with = dict(zip(corpus.words, corpus.word_counts().count_nonzero(axis=0).tolist(), strict=True))

    def shares(weights: dict[str, float]) -> dict[str, float]:
        return {word: weight / sum(weights.values()) for word, weight in weights.items()}

    def rarity(word: str) -> float:
        return float(np.log((2 + corpus.num_rows) / (1 + rows_with.get(word, 0))))

    return {
        "names": [shares(dict.fromkeys(name_words(name), 1.0)) for name in names],
        "descriptions": [shares({word: rarity(word) for word in name_words(text)}) for text in descriptions],
    }


class NameMatcher:
    """Turns texts into rows x `MATCHES` x labels, given what `weigh_words` returned."""

    def __init__(self, shares: dict[str, Any]) -> None:
        self.shares, self.num_labels = shares, len(shares["names"])
        labels = [*shares["names"], *shares["descriptions"]]
        self.column = {word: n for n, word in enumerate(dict.fromkeys(w for label in labels for w in label))}
        self.with_stem: dict[str, list[str]] = defaultdict(list)
        for word in self.column:
            if start := stem(word):
                self.with_stem[start].append(word)
        self.stem_lengths = sorted(set(map(len, self.with_stem)))
        self.names, self.descriptions = self._matrix(shares["names"]), self._matrix(shares["descriptions"])

    def prepare(self, texts: Inputs) -> "MatchStore":
        corpus = Corpus.of(texts)
        same = count_terms(zip(corpus.words), self.column)[0]
        alike = count_terms(map(self._matched_by, corpus.words), self.column)[0]
        counts = corpus.word_counts()
        found = counts @ alike
        repeats = found.copy()
        repeats.data = np.log(repeats.data) / 2
        by_stem = found.sign() @ self.names
        matches = [
            (counts @ same).sign() @ self.names,
            by_stem,
            (by_stem > 0.999).astype(np.float32),
            repeats @ self.names,
            (corpus.word_counts(OPENING_LENGTH) @ alike).sign() @ self.names,
            found.sign() @ self.descriptions,
        ]
        return MatchStore(sparse.hstack(matches, format="csr"))

    def description(self) -> dict[str, Any]:
        """What another program needs to compute the matches."""
        stems = {word: stem(word) for word in self.column}
        settings = {"word_pattern": WORD_PATTERN, "opening_length": OPENING_LENGTH}
        return {"matches": list(MATCHES), **settings, **self.shares, "stems": stems}

    def _matched_by(self, word: str) -> list[str]:
        if len(word) <= 2:
            return [word]
        starts = (word[:length] for length in self.stem_lengths if length <= len(word))
        return [match for start in starts for match in self.with_stem.get(start, ())]

    def _matrix(self, labels: list[dict[str, float]]) -> sparse.csr_array:
        """Words x labels."""
        matrix = sparse.dok_array((len(self.column), len(labels)), dtype=np.float32)
        for label, shares in enumerate(labels):
            for word, share in shares.items():
                matrix[self.column[word], label] = share
        return matrix.tocsr()


class MatchStore:
    """The matches of a split, kept sparse until a batch needs them."""

    def __init__(self, matches: sparse.csr_array) -> None:
        self.matches = matches

    def take(self, indices: np.ndarray, seeds: np.ndarray | None = None) -> Tensor:
        """Rows x `MATCHES` x labels."""
        return torch.from_numpy(self.matches[indices].toarray()).view(len(indices), len(MATCHES), -1)
