"""Evidence from a text's own words: the label's name, and single words that give a label away."""

import numpy as np
from scipy import sparse

from slp_lightning.errors import InputError
from slp_lightning.preprocessing.phrases import Matches, find_phrases, hash_phrases, pieces_of
from slp_lightning.reranking.sources.base import Evidence, Lead, Source, Training
from slp_lightning.reranking.views import NameIndex, Views
from slp_lightning.utils.logging import progress
from slp_lightning.utils.matrices import (
    Matrix,
    csr,
    in_threads,
    largest_per_row,
    products,
    row_of_entries,
    rows_at_once,
    slices,
    stacked,
    transposed,
    true_entries,
    unit_rows,
    with_values,
)

# In texts with fewer words, it matters little where and how often a name occurs.
_LONG_TEXT_WORDS = 400
# A match counts half at such a place, or if it occurs once and then once more in every so many words.
_EARLY_WORDS, _WORDS_PER_MENTION = (50, 1000), (2000, 150)
# A name is matched by its short and its long stems, alone and in pairs.
_NAME_SHAPES, _NAMES_PER_ROW = [0, 1, 3, 5], 200
_LEAST_SPREAD, _SPREADS_SEEN = 0.03, (-3, 15)


class Cues(Source):
    """Single words that give a label away. Only stored models have this source, which `Phrases` replaced."""

    stored = ("together", "word_rows", "label_rows")
    together: sparse.csr_array
    word_rows: np.ndarray
    label_rows: np.ndarray

    def fit(self, training: Training, rows: np.ndarray) -> None:
        raise InputError("Cues can no longer be fitted. In --rerank.sources, put Phrases in its place.")

    def look(self, views: Views, guess: Matrix | None) -> Evidence:
        words = views.bags["text"][0]
        counts = self.together[words.indices]
        precision = counts.data / (self.word_rows[words.indices][row_of_entries(counts)] + 1)
        recall = counts.data / (self.label_rows[counts.indices] + 1)
        entries = np.arange(words.nnz)
        of_rows = sparse.csr_array(
            (np.ones(words.nnz, np.float32), entries, words.indptr), (views.num_rows, words.nnz)
        )

        def largest(values: np.ndarray, power: int) -> sparse.csr_array:
            """Near the largest value of a row's words, and a little more if several are large."""
            sums = of_rows @ with_values(counts, values**power)
            return with_values(sums, sums.data ** (1 / power))

        return Evidence(
            [Lead(largest(np.sqrt(precision * recall), 4), candidates=10)],
            [largest(precision, 2), largest(precision, 8)],
        )


class Names(Source):
    """The shares of the name's words and 4-grams that a text has, and the similarity of their embeddings.

    With them come the precision and recall of a match on the training rows.
    A synonym matches as the name does, and a description is compared with the text as another row would be.
    """

    stored = ("words", "grams", "vectors", "embeddings", "precision", "facts", "starts", "descriptions")
    starts: np.ndarray | None = None
    descriptions: dict[str, Matrix] | None = None

    def setup(self, training: Training) -> bool:
        if (names := training.names) is None:
            return False
        index = NameIndex.of(names, training.name_starts)
        self.words, self.grams, self.vectors, self.embeddings, self.starts = index
        if training.descriptions:
            spaces = training.descriptions.spaces.items()
            self.descriptions = {
                space: transposed(vectors) for space, vectors in spaces if space not in ("opening", "columns")
            }
        self._lengths = np.log1p([np.diff(terms.indptr) for terms in names.bags["text"]])
        self._lengths = self._lengths if self.starts is None else self._lengths[:, self.starts]
        texts = training.views.bags["text"][1]
        pieces = progress(slices(texts.shape[0], rows_at_once(names.num_rows)), "Matching the labels' names")
        self._matches = stacked([true_entries(index.has_name(texts[rows])) for rows in pieces])
        return True

    def fit(self, training: Training, rows: np.ndarray) -> None:
        matches, targets = self._matches[rows], training.targets[rows]
        matched, hits = matches.sum(axis=0), matches.multiply(targets).sum(axis=0)
        if (unknown := training.unknown_on(rows)) is not None:
            matched = matched - matches.multiply(unknown).sum(axis=0)
        self.precision = ((hits + 0.1) / (matched + 2)).astype(np.float32)
        recall = (hits + 0.5) / (targets.sum(axis=0) + 1)
        self.facts = np.array([recall, np.log1p(matched), *self._lengths], dtype=np.float32)

    def look(self, views: Views, guess: Matrix | None) -> Evidence:
        index = NameIndex(self.words, self.grams, self.vectors, self.embeddings, self.starts)
        by_grams = [index.gram_share(grams) for _, grams in views.bags.values()]
        by_words = [index.word_share(words) for words, _ in views.bags.values()]
        # A near-whole match in the text and its opening, weighted by how often a match meant the label.
        trusted = np.square(np.square(0.7 * by_grams[0] + 0.3 * by_grams[-1])) * np.sqrt(self.precision)
        leads = [Lead(trusted, candidates=20), Lead(index.gram_cosine(views.bags["text"][1]), 10)]
        if self.embeddings is not None:
            leads.append(Lead(index.embedding_cosine(views), 15))
        for space, by_column in (self.descriptions or {}).items():
            leads.append(Lead(products(views.spaces[space], by_column), 10))
        return Evidence(leads, [*by_grams, *by_words, self.precision], list(self.facts))


class Mentions(Source):
    """For long texts: how often and how early they have the label's name, as words and as a phrase.

    Some names are in most texts, so a match is also measured in `spreads` from the label's usual one.
    """

    stored = ("hashes", "shares", "starts", "precisions", "means", "spreads")

    def setup(self, training: Training) -> bool:
        stems, names = training.views.stems, training.names.stems if training.names else None
        if stems is None or names is None or sum(map(len, stems)) < _LONG_TEXT_WORDS * len(stems):
            return False
        self.hashes = np.setdiff1d(hash_phrases(names, _NAME_SHAPES)[0], -1)
        self.starts, pieces = training.name_starts, [stems[piece] for piece in pieces_of(stems)]
        found, named = in_threads(self._matches, pieces, "Finding the labels' names"), self._matches(names)
        sizes = np.bincount(np.concatenate([one.phrases for one in found]), minlength=len(self.hashes))
        rarity = 0.3 + np.log((len(stems) + 2) / (sizes + 1))
        self.shares = transposed(unit_rows(self._matrix(named, rarity[named.phrases], len(names)), 1))
        whole, sums, squares = [], np.float32(0), np.float32(0)
        for scores in map(self._scores, found, pieces):
            whole.append([largest_per_row(one**3, _NAMES_PER_ROW) for one in scores])
            sums, squares = sums + scores.sum(axis=1), squares + np.square(scores).sum(axis=1)
        self.means = np.asarray(sums / len(stems))
        self.spreads = np.sqrt((squares / len(stems) - self.means**2).clip(min=0)) + _LEAST_SPREAD
        self._whole = list(map(stacked, zip(*whole, strict=True)))
        return True

    def fit(self, training: Training, rows: np.ndarray) -> None:
        targets, unknown, self.precisions = training.targets[rows], training.unknown_on(rows), []
        for whole in (one[rows] for one in self._whole):
            matched = whole.sum(axis=0) - (0 if unknown is None else whole.multiply(unknown).sum(axis=0))
            self.precisions.append((whole.multiply(targets).sum(axis=0) + 0.1) / (matched + 1))

    def look(self, views: Views, guess: Matrix | None) -> Evidence:
        assert views.stems is not None
        pieces = [views.stems[piece] for piece in pieces_of(views.stems)]
        scores = np.concatenate([self._scores(self._matches(one), one) for one in pieces], axis=1)
        trusted = scores**3 * np.sqrt(self.precisions)[:, None]
        standardised = ((scores - self.means[:, None]) / self.spreads[:, None]).clip(*_SPREADS_SEEN)
        return Evidence([Lead(one, 10) for one in trusted], [*scores], [*standardised])

    def _matches(self, stems: np.ndarray) -> Matches:
        return find_phrases(stems, self.hashes, _NAME_SHAPES)

    def _matrix(self, found: Matches, values: np.ndarray, num_rows: int) -> sparse.csr_array:
        ends, shape = found.rows.searchsorted(np.arange(num_rows + 1)), (num_rows, len(self.hashes))
        return csr(values.astype(np.float32), found.phrases.astype(np.int32), ends, shape)

    def _scores(self, found: Matches, stems: np.ndarray) -> np.ndarray:
        """4 x rows x labels: the share of the name that a text has, weighted by how often and how early."""
        lengths = np.fromiter(map(len, stems), int)[found.rows]
        weights = [found.counts / (found.counts + 1 + lengths / words) for words in _WORDS_PER_MENTION]
        weights += [1 / (1 + found.places / place) for place in _EARLY_WORDS]
        scores = np.array([products(self._matrix(found, one, len(stems)), self.shares) for one in weights])
        return scores if self.starts is None else np.maximum.reduceat(scores, self.starts, axis=2)
