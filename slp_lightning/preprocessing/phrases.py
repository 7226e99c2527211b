"""Phrases and parts of words, as hashes, so that they are counted and found with array operations."""

import re
from dataclasses import replace
from itertools import pairwise
from string import punctuation
from typing import NamedTuple
from unicodedata import normalize
from zlib import crc32

import numpy as np
from scipy import sparse

from slp_lightning.preprocessing.privacy import MIN_ROWS, is_shared, keeps_rows
from slp_lightning.preprocessing.words import WORD_PATTERN, Corpus, split_words
from slp_lightning.utils.matrices import (
    csr,
    ends_of,
    in_threads,
    only_entries,
    slices_of_work,
    stacked,
    transposed,
)

# Stored models depend on all of these. A stem is a word's first five or eight characters, or all of it.
_STEM_LENGTHS, _MOST_WORDS, _ROW_BITS = (5, 8, None), 3, 24
# Each shape of phrase: its kind of stem, and a number for each of its words. Words with the same number may
# change places, and one with 0 may be any word. The more general shapes come first.
_SHAPES = ((0, [1]), (1, [2]), (2, [3]), (0, [4, 4]), (0, [5, 0, 5]), (1, [6, 7]), (0, [8, 9, 10]))
LENGTHS = np.array([len(numbers) for _, numbers in _SHAPES])
# Shapes x the stems of three words in a row. A phrase's hash is the sum of its stems' hashes times these.
_FACTORS = np.zeros((len(_SHAPES), _MOST_WORDS * len(_STEM_LENGTHS)), dtype=np.int64)
for _own, (_stem, _numbers) in zip(_FACTORS, _SHAPES, strict=True):
    _own[_stem :: len(_STEM_LENGTHS)][: len(_numbers)] = np.power(0x1E3779B97F4A7C15, _numbers) * np.sign(
        _numbers
    )
_PART_SIZES, _PART_HASHES = (5, 8), 2**30
_NO_ACCENTS = dict.fromkeys(range(0x300, 0x370))
_WORDS_AT_ONCE = 50_000


def _is_read(word: str) -> bool:
    """Phrases run across ASCII's punctuation."""
    return word not in punctuation


def _without_accents(word: str) -> str:
    return word if word.isascii() else normalize("NFD", word).translate(_NO_ACCENTS)


def hash_stems(corpus: Corpus) -> np.ndarray:
    """An array with an item for each text: its words x the hashes of their stems, without accents."""
    words = map(_without_accents, corpus.words)
    hashes = [crc32(word[:length].encode(errors="replace")) for word in words for length in _STEM_LENGTHS]
    kept = np.fromiter(map(_is_read, corpus.words), bool).take(corpus.tokens)
    stems = np.array(hashes, np.uint32).reshape(-1, len(_STEM_LENGTHS)).take(corpus.tokens[kept], axis=0)
    ends = pairwise(corpus.rows[kept].searchsorted(np.arange(corpus.num_rows + 1)).tolist())
    return np.fromiter((stems[start:end] for start, end in ends), object, corpus.num_rows)


def word_spans(text: str) -> tuple[np.ndarray, np.ndarray]:
    """A text's `hash_stems`, and for each of those words, its start and end in the text as it is written."""
    found = [(word, at.span()) for at in re.finditer(WORD_PATTERN, text) for word in split_words(at[0])]
    found = [(word, span) for word, span in found if _is_read(word)]
    stems = hash_stems(Corpus.of([" ".join(word for word, _ in found)]))
    return stems, np.array([span for _, span in found], int).reshape(-1, 2)


class Matches(NamedTuple):
    """For each text and known phrase that it has: how often, and the first one's place and length."""

    rows: np.ndarray
    phrases: np.ndarray
    counts: np.ndarray
    places: np.ndarray
    lengths: np.ndarray


def hash_phrases(stems: np.ndarray, shapes: slice | list[int]) -> tuple[np.ndarray, np.ndarray]:
    """Words x shapes, the phrases that start at each word or -1 where its text ends; and each word's text."""
    sizes = np.fromiter(map(len, stems), int)
    rows, padding = np.arange(len(sizes)).repeat(sizes), np.zeros((_MOST_WORDS, len(_STEM_LENGTHS)), np.int64)
    # Squared, since the sums of two 32-bit numbers would collide.
    words = np.square(np.concatenate([*stems, padding]))
    runs = np.ndarray((len(rows), _FACTORS.shape[1]), np.int64, words, strides=words.strides)
    hashes = runs @ _FACTORS[shapes].T >> _ROW_BITS
    hashes[(sizes.cumsum().take(rows) - np.arange(len(rows)))[:, None] < LENGTHS[shapes]] = -1
    return hashes, rows


def find_phrases(stems: np.ndarray, known: np.ndarray, shapes: slice | list[int] = slice(None)) -> Matches:
    """Where the phrases with these sorted hashes occur."""
    hashes, text_of_word = hash_phrases(stems, shapes)
    positions = known.searchsorted(hashes)
    words, kinds = (known.take(positions, mode="clip") == hashes if len(known) else positions).nonzero()
    rows, phrases = text_of_word.take(words), positions[words, kinds]
    _, first, counts = np.unique(rows * len(known) + phrases, return_index=True, return_counts=True)
    places = words[first] - text_of_word.searchsorted(rows[first])
    return Matches(rows[first], phrases[first], counts, places, LENGTHS[kinds[first]])


def pieces_of(stems: np.ndarray) -> list[slice]:
    """A few texts at a time, as their phrases take far more memory than their words."""
    return list(slices_of_work(ends_of(np.fromiter(map(len, stems), int)), _WORDS_AT_ONCE))


def least_rows(lengths: np.ndarray) -> np.ndarray:
    """How many different rows must have a phrase of so many words."""
    return np.minimum(lengths, 2) if keeps_rows() else np.full_like(lengths, MIN_ROWS)


def shared_phrases(stems: np.ndarray) -> tuple[np.ndarray, np.ndarray, sparse.csr_array]:
    """The hashes and lengths of the phrases that may be stored, and those x the texts that have them."""

    def keys_of(piece: slice, shape: int) -> np.ndarray:
        """With its text's number in the last bits of each phrase, a sort both groups and counts them."""
        hashes, rows = hash_phrases(stems[piece], [shape])
        keys = np.sort((hashes[:, 0] << _ROW_BITS | rows + piece.start)[hashes[:, 0] != -1])
        return keys[_run_starts(keys)]

    def of_shape(shape: int) -> tuple[np.ndarray, sparse.csr_array]:
        keys = np.concatenate([keys_of(piece, shape) for piece in pieces])
        keys.sort()
        starts = _run_starts(keys >> _ROW_BITS)
        is_kept = (sizes := np.diff(starts, append=len(keys))) >= least[shape]
        rows = keys.astype(np.int32)[is_kept.repeat(sizes)] & (2**_ROW_BITS - 1)
        ones, ends = np.ones(len(rows), np.float32), ends_of(sizes[is_kept])
        return keys[starts[is_kept]] >> _ROW_BITS, csr(ones, rows, ends, (len(ends) - 1, len(stems)))

    pieces, least = pieces_of(stems), least_rows(LENGTHS)
    hashes, matrices = zip(*in_threads(of_shape, range(len(_SHAPES)), "Counting the phrases"), strict=True)
    return np.concatenate(hashes), LENGTHS.repeat(list(map(len, hashes))), stacked(matrices)


def hash_parts(corpus: Corpus) -> sparse.csr_array:
    """Texts x hashes: ones for the character n-grams of their words, without accents."""
    spelling = replace(corpus, words=list(map(_without_accents, corpus.words)))
    counts, parts = spelling.ngram_counts(_PART_SIZES)
    hashes = np.array([crc32(part.encode(errors="replace")) % _PART_HASHES for part in parts], np.int32)
    ones, shape = np.ones(counts.nnz, np.float32), (corpus.num_rows, _PART_HASHES)
    found = csr(ones, hashes[counts.indices], counts.indptr, shape)
    # This also sorts them, so that no rounding depends on how the batch numbers its words.
    found.sum_duplicates()
    return found.sign()


def matching_parts(parts: sparse.csr_array, known: np.ndarray) -> sparse.csr_array:
    """Texts x these sorted hashes, from `hash_parts`."""
    found = only_entries(parts, np.isin(parts.indices, known))
    columns = known.searchsorted(found.indices).astype(np.int32)
    return csr(found.data, columns, found.indptr, (parts.shape[0], len(known)))


def shared_parts(parts: sparse.csr_array) -> tuple[np.ndarray, np.ndarray, sparse.csr_array]:
    """As `shared_phrases`, with each part of a word as a phrase of one."""
    hashes, sizes = np.unique(parts.indices, return_counts=True)
    hashes = hashes[is_shared(sizes)]
    return hashes, np.ones(len(hashes), int), transposed(matching_parts(parts, hashes))


def _run_starts(ordered: np.ndarray) -> np.ndarray:
    return np.append(len(ordered) > 0, ordered[1:] != ordered[:-1]).nonzero()[0]
