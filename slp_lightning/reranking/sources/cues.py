"""Single words that give a label away."""

import numpy as np
from scipy import sparse

from slp_lightning.reranking.matrices import (
    Matrix,
    largest_per_row,
    row_of_entries,
    slices_of_work,
    stacked,
    with_values,
)
from slp_lightning.reranking.sources.base import Evidence, Lead, Source, Training
from slp_lightning.reranking.views import Views

_LABELS_FOR_A_WORD = 6
_LEAST_SHARE = 0.1
_ENTRIES_AT_ONCE = 1_000_000


class Cues(Source):
    """For each word of a text, the share of its training rows that have the label.

    A similarity weighs a word against all the others in both texts. Here one word is enough, however long the
    texts are, if it has seldom been seen without the label.
    """

    stored = ("together", "word_rows", "label_rows")

    def setup(self, training: Training) -> bool:
        # A network learns this by itself.
        return bool(training.views.bags) and not training.has_network

    def fit(self, training: Training, rows: np.ndarray) -> None:
        rows_by_word, targets = training.views.bags["text"][0][rows].sign().T.tocsr(), training.targets[rows]
        self.word_rows, self.label_rows = rows_by_word.sum(axis=1), targets.sum(axis=0)
        pieces = []
        for words in slices_of_work(rows_by_word.indptr, _ENTRIES_AT_ONCE):
            counts = rows_by_word[words] @ targets
            is_cue = counts.data >= _LEAST_SHARE * self.word_rows[words][row_of_entries(counts)]
            pieces.append(largest_per_row(with_values(counts, counts.data * is_cue), _LABELS_FOR_A_WORD))
        self.together: sparse.csr_array = stacked(pieces)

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
            [Lead(largest(np.sqrt(precision * recall), 4), 10)],
            [largest(precision, 2), largest(precision, 8)],
        )
