"""Finding exact and near copies among texts, feature vectors and images, in about linear time.

Locality-sensitive hashing (MinHash, or SimHash for images) proposes pairs, and each pair is then measured.
"""

from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any

import numpy as np
from scipy import sparse

from slp_lightning.preprocessing.inputs import FeatureTable, Inputs, Kind
from slp_lightning.preprocessing.words import Corpus
from slp_lightning.utils.matrices import slices

# Copies share this much of the larger row's words or values, each weighted by its IDF.
_LEAST_OVERLAP = 0.8
_LONG_TEXT_WORDS, _LEAST_RUNS = 200, 0.25
_BANDS, _MINHASHES_IN_A_BAND, _BITS_IN_A_BAND = 16, 3, 20
# A wider table is judged by a sample of its columns.
_VALUES_IN_A_ROW = 64
# Thumbnails of copies differ by at most this share of their contrast.
_THUMBNAIL_SIDE, _MOST_DIFFERENCE = 16, 0.15
_PAIRS_AT_ONCE = 4096


def copy_pairs(inputs: Inputs, kind: Kind) -> np.ndarray:
    """Pairs x 2 positions, of an earlier and a later row, the most alike first. Not every pair is listed.

    A blank text is nobody's copy, and nor is a table's row whose values are all so common that it could recur
    by chance.

    >>> copy_pairs(["Ticket 4711: no refund yet", "", "Login fails", "", "ticket 815 no refund yet!"], "text")
    array([[0, 4]])
    """
    if not len(inputs):
        pairs, likeness = np.empty((0, 2), dtype=int), np.empty(0)
    elif isinstance(inputs, FeatureTable):
        pairs, likeness = _overlapping(_values(inputs))
    else:
        pairs, likeness = _like_texts(inputs) if kind == "text" else _like_images(inputs)
    return pairs[np.argsort(-likeness, kind="stable")]


def _like_texts(texts: Sequence[Any]) -> tuple[np.ndarray, np.ndarray]:
    corpus = Corpus.of(texts)
    # Punctuation, and ticket numbers and their like, do not tell copies apart.
    is_word = [word[0].isalnum() and sum(map(str.isdigit, word)) < min(len(word), 3) for word in corpus.words]
    near, overlaps = _overlapping(corpus.word_counts()[:, np.flatnonzero(is_word)].sign())
    is_copy = _in_like_order(corpus, near)
    near, overlaps = near[is_copy], overlaps[is_copy]
    plain = [" ".join(text.casefold().split()) for text in texts]
    first_row = {text: row for row, text in reversed(list(enumerate(plain)))}
    equal = _same_key([np.array([first_row[text] if text else row for row, text in enumerate(plain)])])
    return np.concatenate([equal, near]), np.concatenate([np.full(len(equal), np.inf), overlaps])


def _in_like_order(corpus: Corpus, pairs: np.ndarray) -> np.ndarray:
    """Long texts can have the same words by chance, so their copies must share runs of three words too."""
    ends, size = corpus.rows.searchsorted(np.arange(corpus.num_rows + 1)), len(corpus.words)

    @cache
    def runs(row: int) -> np.ndarray:
        words = corpus.tokens[ends[row] : ends[row + 1]].astype(np.int64)
        return np.unique((words[:-2] * size + words[1:-1]) * size + words[2:])

    is_alike = np.diff(ends)[pairs].min(axis=1) < _LONG_TEXT_WORDS
    for pair in np.flatnonzero(~is_alike):
        first, second = map(runs, pairs[pair])
        is_alike[pair] = len(np.intersect1d(first, second, True)) >= _LEAST_RUNS * min(
            len(first), len(second)
        )
    return is_alike


def _values(table: FeatureTable) -> sparse.csr_array:
    """Rows x the distinct pairs of a column and a value other than 0."""
    filled = np.count_nonzero(table.values) if isinstance(table.values, np.ndarray) else table.values.nnz
    step = filled // (_VALUES_IN_A_ROW * len(table)) + 1
    values = sparse.csr_array(table.values[:, ::step], dtype=np.float32)
    distinct, columns = np.unique_inverse(values.indices.astype(np.int64) << 32 | values.data.view(np.uint32))
    ones = np.ones(len(columns), dtype=np.float32)
    return sparse.csr_array((ones, columns, values.indptr), (len(table), len(distinct)))


def _overlapping(terms: sparse.csr_array) -> tuple[np.ndarray, np.ndarray]:
    """The pairs of rows that have mostly the same terms, and that share.

    With IDF weights, a signature that every row has makes no two of them copies.
    """
    num_rows, rng = terms.shape[0], np.random.default_rng(0)
    idf = np.log((num_rows + 1) / terms.sum(axis=0).clip(min=1))
    # With less in common than this, two rows could be alike by chance.
    sizes, least_shared = terms @ idf, np.log(num_rows + 1)
    rows = np.flatnonzero(sizes >= least_shared)
    telling = terms[rows]

    def minhash() -> np.ndarray:
        # The term with the least of these is drawn in proportion to its weight.
        draws = (rng.exponential(size=len(idf)) / idf).astype(np.float32)
        return np.minimum.reduceat(draws[telling.indices], telling.indptr[:-1])

    keys = (sum(np.log(minhash(), dtype=float) for _ in range(_MINHASHES_IN_A_BAND)) for _ in range(_BANDS))
    pairs = rows[_same_key(keys)]
    shared = np.empty(len(pairs))
    for piece in slices(len(pairs), _PAIRS_AT_ONCE):
        shared[piece] = terms[pairs[piece, 0]].multiply(terms[pairs[piece, 1]]) @ idf
    overlaps = shared / sizes[pairs].max(axis=1)
    is_copy = (overlaps >= _LEAST_OVERLAP) & (shared >= least_shared)
    return pairs[is_copy], overlaps[is_copy]


def _like_images(images: Sequence[Any]) -> tuple[np.ndarray, np.ndarray]:
    """The pairs that look the same when small, as after resizing or saving in another format."""
    # Imported late, so that texts and tables need no Pillow.
    from slp_lightning.preprocessing.images import Image, load_squares

    pixels = load_squares(images, _THUMBNAIL_SIDE, Image.Resampling.BILINEAR).astype(np.float32)
    pixels, rng = pixels.reshape(len(images), -1), np.random.default_rng(0)
    contrasts = pixels.reshape(len(pixels), -1, 3).std(axis=1).mean(axis=1)
    pixels -= pixels.mean(axis=0)
    planes = rng.standard_normal((_BANDS, pixels.shape[1], _BITS_IN_A_BAND), dtype=np.float32)
    pairs = _same_key((pixels @ band > 0) @ (1 << np.arange(_BITS_IN_A_BAND)) for band in planes)
    gaps = np.empty(len(pairs))
    for piece in slices(len(pairs), _PAIRS_AT_ONCE):
        gaps[piece] = np.sqrt(np.square(pixels[pairs[piece, 0]] - pixels[pairs[piece, 1]]).mean(axis=1))
    is_copy = gaps <= _MOST_DIFFERENCE * contrasts[pairs].min(axis=1)
    return pairs[is_copy], -gaps[is_copy]


def _same_key(bands: Iterable[Any]) -> np.ndarray:
    """Each row with the next that has its key in some band, so that a large bucket costs only its size."""
    pairs = []
    for keys in bands:
        order = np.argsort(keys, kind="stable")
        pairs.append((order[:-1] << 32 | order[1:])[keys[order[:-1]] == keys[order[1:]]])
    return np.column_stack(np.divmod(np.unique(np.concatenate(pairs)), 1 << 32))
