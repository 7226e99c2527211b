"""Sparse TF-IDF features of words and characters, with an optional frozen sentence encoder beside them."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from slp_lightning.errors import InputError
from slp_lightning.models.encoders.base import Interface, SparseRows, SparseRowStore, TextEncoder
from slp_lightning.models.encoders.cache import FeatureCache
from slp_lightning.models.encoders.transformer import TransformerEncoder
from slp_lightning.preprocessing.column_terms import ColumnTerms
from slp_lightning.preprocessing.inputs import Inputs
from slp_lightning.preprocessing.privacy import distinct_rows, storable_terms
from slp_lightning.preprocessing.tfidf import TermBlocks
from slp_lightning.preprocessing.words import WORD_PATTERN, Corpus, as_texts
from slp_lightning.utils.settings import bounded, number

log = logging.getLogger(__name__)

# With --keep_rows and fewer training rows than this, even a term that occurs once is worth keeping.
_ROWS_TO_DROP_SINGLES = 1000


@dataclass(eq=False, repr=False)
class TfidfEncoder(TextEncoder):
    """Four blocks of TF-IDF features, each of unit length before its weight. It has nothing to train.

    A term that occurs n times counts (1 + ln n) (1 + ln((1 + N) / (1 + df))), where df of the N training rows
    have it. The weights are scaled so that their squares add up to 1, and a block of weight 0 is left out.

    Args:
        words: The weight of the words. In scripts without spaces, each character is a word.
        pairs: The weight of the pairs of neighbouring words.
        characters: The weight of the character n-grams within words.
        opening: The weight of the words at the start of a text, where titles and subject lines are.
        ngram_sizes: The lengths of the character n-grams.
        opening_length: How many words the opening has.
        max_features: The most terms in all; the commonest are kept. The head may ask for fewer.
        sentence_encoder: A transformer whose frozen embedding is added as a fifth block.
        sentence: The weight of that embedding.
        max_length: The tokens in each of the windows in which the sentence encoder reads a text.
        pooling: `auto` takes the sentence encoder's own pooling and prompt.
        columns: The weight of the feature columns beside the text, a further block, of `ColumnTerms`. It is
            scaled as the others are, but takes nothing from them.
        truncate: The sentence encoder reads only the first window.
    """

    words: float = bounded(1.0, at_least=0)
    pairs: float = bounded(0.5, at_least=0)
    characters: float = bounded(0.7, at_least=0)
    opening: float = bounded(0.7, at_least=0)
    ngram_sizes: Sequence[int] = (4,)
    opening_length: int = bounded(40, at_least=1)
    max_features: int = bounded(80_000, at_least=1)
    sentence_encoder: str | None = None
    sentence: float = bounded(1.0, at_least=0)
    max_length: int = 128
    pooling: Literal["mean", "auto"] = "mean"
    columns: float = bounded(1.0, at_least=0)
    truncate: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self._term_weights():
            raise InputError("One of TfidfEncoder's words, pairs, characters and opening must be above 0.")
        self.ngram_sizes = [int(number(self, "ngram_sizes", size, at_least=1)) for size in self.ngram_sizes]
        self._wanted_features = self.max_features
        # What a run's report should say of a vocabulary that had to be cut.
        self.caveat = ""
        self.embedder = None
        if self.sentence_encoder and self.sentence:
            self.embedder = TransformerEncoder(
                self.sentence_encoder, self.max_length, self.pooling, frozen=True, truncate=self.truncate
            )

    def limit_features(self, limit: int) -> None:
        self.max_features = min(self.max_features, limit)

    def setup(self, train_inputs: Inputs) -> None:
        corpus = Corpus.of(train_inputs)
        is_distinct = distinct_rows(train_inputs, "text", with_cells=False)
        least = 2 if corpus.num_rows >= _ROWS_TO_DROP_SINGLES else 1
        self.column_terms = ColumnTerms.fit(train_inputs, self.max_features // 4)
        room = self.max_features - (len(self.column_terms.positions) if self.column_terms else 0)
        found = {}
        for block in self._term_weights():
            counts, terms = self._count(corpus, block)
            df = np.bincount(counts[is_distinct].indices, minlength=len(terms))
            kept = storable_terms(terms, df)
            found[block] = df[kept], [terms[term] for term in kept.tolist()]
        available = {name: int((df >= least).sum()) for name, (df, _) in found.items()}
        sizes = _share_out(room, available)
        if self.max_features < (wanted := min(self._wanted_features, sum(available.values()))):
            self.caveat = (
                f"The vocabulary is cut to its {self.max_features:,} commonest terms, of {wanted:,}, to "
                "fit the head. Rare labels lose the words that tell them. Raise --model.head.max_weights."
            )
            log.warning(self.caveat)
        if not any(sizes.values()):
            raise InputError(
                "The training texts have no word in common, and a model stores only terms that three "
                "different rows have. Check --data.text_columns, or allow rarer ones with --keep_rows true."
            )

        blocks = {}
        for block, (df, terms) in found.items():
            kept = np.argsort(-df, kind="stable")[: sizes[block]]
            idf = 1 + np.log((1 + is_distinct.sum()) / (1 + df[kept]))
            # One string and not a list of them, which `weights_only` would take seconds to load.
            blocks[block] = {"terms": "\n".join(terms[term] for term in kept.tolist()), "idf": idf.tolist()}
        if columns := self.column_terms:
            blocks["columns"] = {"terms": columns.terms, "idf": [1.0] * len(columns.positions)}
        if self.embedder:
            self.embedder.setup(list(map(str, as_texts(train_inputs))))
        self._adopt(blocks)

    def adopt_terms_of(self, earlier: "TfidfEncoder", only_own: bool = False) -> np.ndarray:
        """Fill the room that `setup` has left with an earlier encoder's terms, unless `only_own` is set.

        Returns:
            Each feature's position among the earlier encoder's, or -1 if it is new.
        """
        blocks, sources = {}, []
        columns, earlier_columns = self.terms.columns, {"columns": {}, **earlier.terms.columns}
        absent = {
            name: [term for term in earlier_columns[name] if term not in own] for name, own in columns.items()
        }
        # Quantiles of two fits do not mix, so the columns keep to their own terms.
        absent["columns"] = []
        room = 0 if only_own else self.max_features - len(self.terms.idf)
        sizes = _share_out(room, {name: len(terms) for name, terms in absent.items()})
        for name, own in columns.items():
            known, added = earlier_columns[name], absent[name][: sizes[name]]
            idf = earlier.terms.idf[[known[term] for term in added]].tolist()
            blocks[name] = {"terms": "\n".join([*own, *added]), "idf": self._blocks[name]["idf"] + idf}
            sources += [known.get(term, -1) for term in [*own, *added]]
        self._adopt(blocks)
        return np.array([*sources, *range(len(earlier.terms.idf), earlier.out_features)])

    def has_blocks_of(self, other: "TfidfEncoder") -> bool:
        """Whether this one has the same blocks, and counts every kind of term that the other has."""
        if self.characters and not set(other.ngram_sizes) <= set(self.ngram_sizes):
            return False
        return (list(self._term_weights()), self.embedder and self.sentence_encoder) == (
            list(other._term_weights()),
            other.embedder and other.sentence_encoder,
        )

    def assets(self) -> dict[str, Any]:
        return {"blocks": self._blocks, "embedder": self.embedder and self.embedder.assets()}

    def restore(self, assets: dict[str, Any]) -> None:
        if self.embedder:
            self.embedder.restore(assets["embedder"])
        self._adopt(assets["blocks"])

    def _adopt(self, blocks: dict[str, dict[str, Any]]) -> None:
        self._blocks = blocks
        weights = self._block_weights()
        self.terms = TermBlocks(
            terms={name: blocks[name]["terms"] for name in weights},
            idf=np.concatenate([blocks[name]["idf"] for name in weights], dtype=np.float32),
            lengths=[weight / self._length() for weight in weights.values()],
            embedding_length=self.sentence / self._length(),
            ngram_sizes=list(self.ngram_sizes),
            opening_length=self.opening_length,
        )
        self.out_features, self.column_terms = len(self.terms.idf), self.terms.column_terms
        if self.embedder:
            self.embedder.requires_grad_(False).eval()
            self.out_features += self.embedder.out_features

    def train(self, mode: bool = True) -> "TfidfEncoder":
        return super().train(False) if self.embedder else super().train(mode)

    def prepare(self, inputs: Inputs) -> SparseRowStore:
        return self._store(inputs, self.embed(inputs))

    def prepare_split(self, inputs: Inputs) -> SparseRowStore:
        return self._store(inputs, FeatureCache(self.embedder).features(inputs) if self.embedder else None)

    def forward(self, batch: SparseRows) -> SparseRows:  # type: ignore[override]
        return batch

    def embed(self, texts: Inputs) -> Tensor | None:
        return self.embedder.embed(texts) if self.embedder else None

    def embedding_in(self, features: Any) -> Tensor:
        width = self.embedder.out_features  # type: ignore[union-attr]
        if isinstance(features, Tensor):
            return features[:, -width:]
        return features.values[features.ends[1:, None] + torch.arange(-width, 0, device=features.ends.device)]

    def interface(self) -> Interface:
        blocks = [
            {
                "name": name,
                "weight": weight / self._length(),
                "terms": list(self.terms.columns[name]),
                "idf": self._blocks[name]["idf"],
            }
            for name, weight in self._block_weights().items()
        ]
        settings = {"ngram_sizes": self.ngram_sizes, "opening_length": self.opening_length}
        return Interface(
            {"features": torch.zeros(2, self.out_features)},
            {"word_pattern": WORD_PATTERN, **settings, "blocks": blocks},
        )

    def _term_weights(self) -> dict[str, float]:
        names = ("words", "pairs", "characters", "opening")
        return {name: getattr(self, name) for name in names if getattr(self, name)}

    def _block_weights(self) -> dict[str, float]:
        return self._term_weights() | ({"columns": self.columns} if "columns" in self._blocks else {})

    def _length(self) -> float:
        return float(np.linalg.norm([*self._term_weights().values(), self.sentence if self.embedder else 0]))

    def _count(self, corpus: Corpus, block: str) -> tuple[sparse.csr_array, list[str]]:
        """Texts x all the terms that they have of a block's kind, and the terms."""
        if block == "pairs":
            return corpus.pair_counts()
        if block == "characters":
            return corpus.ngram_counts(self.ngram_sizes)
        return corpus.word_counts(self.opening_length if block == "opening" else None), corpus.words

    def _store(self, inputs: Inputs, embeddings: Tensor | None) -> SparseRowStore:
        return SparseRowStore(self.terms.vectors(inputs, None if embeddings is None else embeddings.numpy()))


def _share_out(total: int, wanted: dict[str, int]) -> dict[str, int]:
    """Equal shares of the total. What one block does not need goes to the others.

    >>> _share_out(10, {"a": 9, "b": 2, "c": 9})
    {'b': 2, 'a': 4, 'c': 4}
    """
    shares: dict[str, int] = {}
    for name in sorted(wanted, key=wanted.__getitem__):
        shares[name] = min(wanted[name], (total - sum(shares.values())) // (len(wanted) - len(shares)))
    return shares
