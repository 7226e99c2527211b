"""Evidence from one place in a text, however long it is: a telling phrase, or a part of a word."""

from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np
from scipy import sparse
from scipy.special import logit

from slp_lightning.preprocessing.inputs import MixedRow, cells_of
from slp_lightning.preprocessing.phrases import (
    find_phrases,
    least_rows,
    matching_parts,
    pieces_of,
    shared_parts,
    shared_phrases,
    word_spans,
)
from slp_lightning.preprocessing.privacy import is_shared
from slp_lightning.reranking.sources.base import Evidence, Lead, Source, Training
from slp_lightning.reranking.views import Views
from slp_lightning.utils.matrices import (
    Matrix,
    csr,
    in_threads,
    largest_per_row,
    only_entries,
    products,
    row_of_entries,
    row_sizes,
    slices_of_work,
    stacked,
    take_rows,
    transposed,
    with_values,
)

# More than a few phrases of a label with two rows would spell out what those have in common.
_PHRASES_PER_LABEL, _PHRASES_PER_RARE_LABEL = 30, 5
_LEAST_PRECISION, _LEAST_CHANCE = 0.1, 0.003
# The leak is the chance that a row has a label for no phrase's sake.
_STEPS, _LEAK = 8, 0.02
# A phrase is a reason if its strength and its chance add up to this.
_LEAST_TELLING = 0.3
_MARGIN_WORDS, _MOST_PASSAGES = 4, 24
_ENTRIES_AT_ONCE = 100_000
# A phrase counts half at this place.
_EARLY_WORDS = 200
# A norm of this order is near the largest entry, and a little more if several are large.
_NORM = 8


class _NoisyOr(Source):
    """The phrases that give a label away. One is enough, and nothing is divided by the text's length.

    A phrase's strength is the geometric mean of its precision and recall for the label. A label's strongest
    phrases then compete for its rows in a noisy-OR model, where each has a chance of causing the label. So a
    synonym gets a high chance, and a phrase that only accompanies a better one gets none.

    Attributes:
        strengths: Like `chances` and `strays`, the phrases in `hashes` x labels.
        best: The strength of each label's strongest phrase.
        text_lengths: A usual text's number of words, and the most that the model can be said to have seen.
    """

    def _start(self, stems: np.ndarray, shared: tuple[np.ndarray, np.ndarray, sparse.csr_array]) -> None:
        self.text_lengths = np.quantile(list(map(len, stems)), [0.5, 0.99]).round() * [1, 2] + _MARGIN_WORDS
        self._hashes, self._lengths, self._rows_by_phrase = shared

    def _overlength(self, stems: np.ndarray) -> np.ndarray:
        """What a text's sums are divided by, as chance phrases add up in one far longer than any seen."""
        return np.maximum(np.fromiter(map(len, stems), np.float32) / float(self.text_lengths[1]), 1)[:, None]

    def fit(self, training: Training, rows: np.ndarray) -> None:
        is_used = np.bincount(rows, minlength=training.views.num_rows) > 0
        if training.is_distinct_text is not None:
            is_used &= training.is_distinct_text
        targets = only_entries(training.targets, is_used[row_of_entries(training.targets)])
        tags: sparse.csr_array = transposed(targets)
        sizes = self._rows_by_phrase @ is_used.astype(np.float32)
        counts = np.where(is_shared(row_sizes(tags)), _PHRASES_PER_LABEL, _PHRASES_PER_RARE_LABEL)
        chosen = self._strongest(targets, sizes, counts)
        labels, having = row_of_entries(chosen), self._rows_by_phrase[chosen.indices]
        known = sizes[chosen.indices] + 1
        if training.unknown is not None:
            known -= having.multiply(transposed(training.unknown)[labels]) @ is_used
        # Each of a label's phrases x those of the label's tags whose rows have it.
        numbered = csr(np.arange(1.0, tags.nnz + 1), tags.indices, tags.indptr, tags.shape)
        hits = having.multiply(numbered[labels])
        hits = csr(np.ones(hits.nnz), hits.data.astype(np.int32) - 1, hits.indptr, (chosen.nnz, tags.nnz))
        strengths = row_sizes(hits) / np.sqrt(known * (row_sizes(tags)[labels] + 1))
        chances = strengths / 3
        for _ in range(_STEPS):  # Expectation maximisation.
            accounted = 1 - (1 - _LEAK) * np.exp(hits.T @ np.log1p(-chances))
            chances = np.minimum(chances * (hits @ (1 / accounted)) / known, 0.99)

        chosen = only_entries(chosen, is_kept := chances >= _LEAST_CHANCE)
        self.hashes, columns = np.unique(self._hashes[chosen.indices], return_inverse=True)
        table = csr(chosen.data, columns.astype(np.int32), chosen.indptr, (tags.shape[0], len(self.hashes)))
        # The rows that have a phrase without its label. A weak phrase may have been spared one by luck.
        strays = known - row_sizes(hits) - strengths**2
        self.strengths, self.chances, self.strays = (
            transposed(with_values(table, one[is_kept])) for one in (strengths, chances, strays)
        )
        self.best = np.zeros(tags.shape[0], np.float32)
        np.maximum.at(self.best, labels, strengths.astype(np.float32))

    def _strongest(
        self, targets: sparse.csr_array, sizes: np.ndarray, counts: np.ndarray
    ) -> sparse.csr_array:
        """Labels x phrases: so many of the strongest for each label, given each phrase's number of rows."""
        # Two of a label's rows must have the phrase, or it would tie that label to one row.
        least_hits = np.maximum(_LEAST_PRECISION * sizes, least_rows(self._lengths).clip(max=2), dtype="f")
        least_hits[sizes < least_rows(self._lengths)] = np.inf
        # Ties, which are slow to sort out, go to the more general shape.
        scales = np.linspace(1, 0.99, len(sizes), dtype=np.float32) / np.sqrt(sizes + 1)

        def strengths(phrases: slice) -> sparse.csr_array:
            hits = self._rows_by_phrase[phrases] @ targets
            hits = only_entries(hits, hits.data >= least_hits[phrases].repeat(row_sizes(hits)))
            return with_values(hits, hits.data * scales[phrases].repeat(row_sizes(hits)))

        pieces = list(slices_of_work(self._rows_by_phrase.indptr, _ENTRIES_AT_ONCE)) or [slice(0)]
        found = in_threads(strengths, pieces, "Choosing each label's phrases")
        return largest_per_row(transposed(stacked(found)), counts)


class Phrases(_NoisyOr):
    """Telling phrases of one to three words or stems."""

    stored = ("hashes", "strengths", "chances", "strays", "best", "text_lengths")

    def setup(self, training: Training) -> bool:
        if (stems := training.views.stems) is not None:
            self._start(stems, shared_phrases(stems))
        return stems is not None

    def look(self, views: Views, guess: Matrix | None) -> Evidence:
        assert views.stems is not None
        shape = views.num_rows, len(self.best)
        strongest, earliest, misses, squares = sums = np.zeros((4, shape[0] * shape[1]), np.float32)
        for piece in pieces_of(views.stems):
            found = find_phrases(views.stems[piece], self.hashes)
            strengths, chances = (take_rows(one, found.phrases) for one in (self.strengths, self.chances))
            sizes, lateness = row_sizes(strengths), 1 + found.places.astype(np.float32) / _EARLY_WORDS
            cells = ((found.rows + piece.start) * shape[1]).repeat(sizes) + strengths.indices
            np.maximum.at(strongest, cells, strengths.data)
            np.maximum.at(earliest, cells, strengths.data / lateness.repeat(sizes))
            np.subtract.at(misses, cells, np.log1p(-chances.data))
            np.add.at(squares, cells, np.square(strengths.data))
        strongest, earliest, misses, squares = by_row = sums.reshape(-1, *shape)
        by_row[2:] /= self._overlength(views.stems)
        leads = [Lead(strongest, candidates=35), Lead(1 - np.exp(-misses), 10)]
        return Evidence(leads, [earliest, 1 - np.exp(-squares), self.best])

    def log_odds(self, views: Views) -> np.ndarray:
        """Rows x labels, by the noisy-OR model alone."""
        return logit(self.look(views, None).leads[1].scores)

    def located(self, text: str, context: int = 0) -> Iterator[tuple[int, slice, float]]:
        """Labels, the likeliest first, each with its most telling phrase.

        That is its place, with so many words on each side, and how many rows had it without the label.
        """
        stems, spans = word_spans(text)
        found = find_phrases(stems, self.hashes)
        strengths, chances, strays = (
            take_rows(one, found.phrases) for one in (self.strengths, self.chances, self.strays)
        )
        weights, matches = strengths.data + chances.data, row_of_entries(strengths)
        best = np.argsort(-weights, kind="stable")[: np.count_nonzero(weights >= _LEAST_TELLING)]
        for entry in best[np.sort(np.unique(strengths.indices[best], return_index=True)[1])]:
            first, length = found.places[matches[entry]], found.lengths[matches[entry]]
            words = spans[max(first - context, 0) : first + length + context].tolist()
            yield int(strengths.indices[entry]), slice(words[0][0], words[-1][1]), strays.data[entry]

    def passages(self, views: Views, texts: Sequence[str]) -> Iterator[tuple[int, int, str, float]]:
        """For texts far longer than those of training: a row, a label, its phrase's passage, and a doubt.

        The doubt is in log-odds. A phrase that occurs without its label does so more often in a longer text.
        """
        usual, longest = self.text_lengths.astype(int).tolist()
        for row, words in enumerate(() if views.stems is None else views.stems):
            if len(words) > longest:
                for label, span, strays in islice(self.located(texts[row], usual // 2), _MOST_PASSAGES):
                    doubt = np.log((1 + strays * len(words) / usual) / (1 + strays))
                    yield row, label, MixedRow(texts[row][span], cells_of(texts[row])), doubt


class WordParts(_NoisyOr):
    """For long texts: telling parts of words, such as the `cardi` of `miocardio` and of `taquicardia`."""

    stored = ("hashes", "strengths", "chances", "text_lengths")

    def setup(self, training: Training) -> bool:
        if (stems := training.views.stems) is None or training.views.parts is None:
            return False
        self._start(stems, shared_parts(training.views.parts))
        return True

    def look(self, views: Views, guess: Matrix | None) -> Evidence:
        assert views.stems is not None and views.parts is not None
        found = matching_parts(views.parts, self.hashes)
        powers, logs = np.power(self.strengths.data, _NORM), np.log1p(np.negative(self.chances.data))
        strongest = products(found, with_values(self.strengths, powers)) ** (1 / _NORM)
        misses = products(found, with_values(self.chances, logs))
        return Evidence([Lead(strongest, 15), Lead(1 - np.exp(misses / self._overlength(views.stems)), 10)])
