"""The reasons for a row's labels: the parts of the input that count, name matches and similar training rows.

A TF-IDF model says what each word added. Any other is scored a few more times, with parts left out. Either
way, an explanation costs at most about ten predictions.
"""

import json
from bisect import bisect, bisect_left
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypedDict

import numpy as np

from slp_lightning.errors import InputError
from slp_lightning.preprocessing.inputs import Inputs, Kind
from slp_lightning.preprocessing.label_names import name_words, plain_name
from slp_lightning.reranking.sources import Names, Neighbours, Phrases
from slp_lightning.reranking.views import Views
from slp_lightning.runtime.explain.occlusion import (
    Cells,
    Features,
    Parts,
    Regions,
    Words,
    has_letter,
    occlude,
    occlude_passages,
)
from slp_lightning.runtime.explain.terms import TermEvidence, Text, linear_terms
from slp_lightning.runtime.scorers import ColumnFeed, SparseLinear
from slp_lightning.utils.matrices import products, transposed

_PARTS_SHOWN, _ROWS_SHOWN, _DIGITS = 5, 3, 3
# A part that weighs less than this share of the weightiest is mostly noise.
_LEAST_SHARE = 0.1
# So much of a text costs TF-IDF little beside the row's fixed work. A transformer pays for every token.
_CHEAP_CHARACTERS = 1000


class SimilarRow(TypedDict):
    """A training row, and its cosine with the input: the mean over the forms in which the model compares."""

    id: str
    similarity: float


class WeightedPart(TypedDict):
    """A word, a feature or a region of an image, and what it adds to the label's calibrated log-odds."""

    part: str
    weight: float


class Phrase(TypedDict):
    """Words of the input as they are written, and their place: `input[start:end]`."""

    text: str
    start: int
    end: int


class Explanation(TypedDict):
    """Why a row has a label.

    Attributes:
        evidence: The parts of the input that speak most for the label.
        exact: Whether the weights are a linear model's own terms. If not, they are estimates.
        phrase: The text's most telling phrase for the label; None if it has none that the model knows.
        name_match: The text's words that match the label's name; None if the model does not read names.
        similar_rows: The nearest training rows that have the label; None if the model keeps no rows.
    """

    evidence: list[WeightedPart]
    exact: bool
    phrase: Phrase | None
    name_match: list[str] | None
    similar_rows: list[SimilarRow] | None


@dataclass
class Explainer:
    """Explains the labels of any model, from a checkpoint or exported.

    Attributes:
        slopes: Those of the calibration.
        logits: From inputs to inputs x labels.
        reads_names: Whether a network looks for the labels' names in a text.
        reranked: A reranked model's scorer, for its `terms`, `stage` and `row_ids`.
        views: From one input to what that stage sees of it.
        prior_logits: Those that stand for the labels' rates in training.
        linear: The model's linear networks on TF-IDF.
        is_exact: Whether the whole model is linear in the parts.
        dates: The columns of a table whose numbers are dates.
        truncations: For each of the model's transformers, whether it reads only the start of a text.
    """

    kind: Kind
    label_names: list[str]
    slopes: np.ndarray
    logits: Callable[[Inputs], np.ndarray]
    columns: ColumnFeed | None
    reads_names: bool
    reranked: Any
    views: Callable[[Inputs], Views] | None
    prior_logits: np.ndarray
    linear: list[SparseLinear]
    is_exact: bool
    dates: Container[str]
    truncations: Sequence[bool] = ()

    def __post_init__(self) -> None:
        terms, stage = (self.reranked.terms, self.reranked.stage) if self.reranked else (None, None)
        sources = stage.sources if stage else ()
        self._positions = {name: at for at, name in enumerate(self.label_names)}
        # Under a transformer, the stage's words are too small a part of the reason.
        is_lexical = self.linear or (terms and not self.reranked.network)
        self._evidence = TermEvidence(self.linear, terms, stage) if is_lexical else None
        self._stage_reads_names = any(isinstance(one, Names) for one in sources)
        self._phrases = next((one for one in sources if isinstance(one, Phrases)), None)
        self._neighbours = next((one for one in sources if isinstance(one, Neighbours)), None)
        self._row_ids = json.loads(self.reranked.row_ids) if self._neighbours else []
        self._rows_by_label: Any = self._neighbours and transposed(self._neighbours.targets)

    def explain(self, inputs: Any, labels_by_row: Sequence[Sequence[str]]) -> list[dict[str, Explanation]]:
        """For each input, an explanation of each of the labels that are named for it."""
        if not any(labels_by_row):
            return [{} for _ in labels_by_row]
        rows = zip(self._parts(inputs), labels_by_row, strict=True)
        return [dict(self._of_row(parts, names)) if names else {} for parts, names in rows]

    def weights(self, parts: Parts, labels: list[int]) -> tuple[list[str], np.ndarray]:
        """The parts' names, and names x labels: what each adds to each label's calibrated log-odds."""

        def score(inputs: Inputs) -> np.ndarray:
            return self.logits(inputs)[:, labels]

        names, raw = list[str](), np.zeros((0, len(labels)))
        if (cells := Cells(parts.whole, 0 if self.truncations else _CHEAP_CHARACTERS)).names:
            names, raw = occlude(cells, score)
        is_open: Any = np.ones(len(labels), dtype=bool)
        if self._evidence:
            words, weights = self._from_terms(Text(parts.whole), labels, raw.clip(min=0).sum(axis=0))
            names, raw = names + words, np.concatenate([raw, weights])
            # A label may also come from a sentence embedding, or with another label.
            is_open = ~((raw > 0).any(axis=0) | self.is_exact)
        if is_open.any():
            more, falls = (occlude if all(self.truncations) else occlude_passages)(parts, score)
            names, raw = names + more, np.concatenate([raw, falls * is_open])
        return names, np.nan_to_num(raw * self.slopes[labels], posinf=0, neginf=0)

    def _from_terms(self, text: Text, labels: list[int], from_cells: np.ndarray) -> tuple[list[str], Any]:
        if self.is_exact or not self._evidence:
            return text.words, linear_terms(self.linear[0], text, labels)
        rise = self.logits([text.whole])[0, labels] - self.prior_logits[labels] - from_cells
        return text.words, self._evidence.shares(text, labels) * rise.clip(min=0)

    def _parts(self, inputs: Any) -> Iterator[Parts]:
        if self.kind != "table":
            return map(Words if self.kind == "text" else Regions, inputs)
        if self.columns is None:
            raise InputError(
                "A table model is explained by marking its features as missing, which needs FeatureEncoder. "
                "This model has an encoder of its own."
            )
        table = self.columns.table(inputs)
        return (Features(table.take(np.array([row])), self.dates) for row in range(len(table)))

    def _of_row(self, parts: Parts, names: Sequence[str]) -> Iterator[tuple[str, Explanation]]:
        shown, weights = self.weights(parts, [self._positions[name] for name in names])
        text = Text(parts.whole) if self._stage_reads_names or self.reads_names else None
        cosines, located = self._cosines(parts), self._phrases.located(parts.whole) if self._phrases else ()
        spans = {label: span for label, span, _ in located}
        for name, own in zip(names, weights.round(_DIGITS).T, strict=True):
            at = spans.get(self._positions[name])
            why = Explanation(
                evidence=_weightiest(shown, own),
                exact=self.is_exact,
                phrase=_phrase(parts.whole, at) if at else None,
                name_match=self._name_match(text, name) if text else None,
                similar_rows=None if cosines is None else self._similar_rows(cosines, name),
            )
            yield name, why

    def _name_match(self, text: Text, name: str) -> list[str]:
        """The words that match a label's name. A reranker also finds them within compounds."""
        own = plain_name(name).split() if (inside := self._stage_reads_names) else name_words(name)
        return [text.words[at] for at in sorted({at for word in own for at in text.matching(word, inside)})]

    def _cosines(self, parts: Parts) -> np.ndarray | None:
        """The input's similarity to each training row, if the model keeps them."""
        if not (self._neighbours and self.views and self._row_ids):
            return None
        spaces, indexes = self.views(parts.without([[]])).spaces, self._neighbours.indexes
        cosines = np.mean([products(spaces[name], index)[0] for name, index in indexes.items()], axis=0)
        return cosines.astype(float).round(_DIGITS)

    def _similar_rows(self, cosines: np.ndarray, name: str) -> list[SimilarRow]:
        rows = self._rows_by_label[[self._positions[name]]].nonzero()[1]
        nearest = rows[np.argsort(-cosines[rows], kind="stable")[:_ROWS_SHOWN]]
        return [
            SimilarRow(id=self._row_ids[at], similarity=float(cosines[at]))
            for at in nearest
            if cosines[at] > 0
        ]


def _phrase(text: str, at: slice) -> Phrase:
    gaps = getattr(text, "gaps", ())
    return Phrase(
        text=text[at], start=at.start + bisect(gaps, at.start), end=at.stop + bisect_left(gaps, at.stop)
    )


def _weightiest(names: list[str], weights: np.ndarray) -> list[WeightedPart]:
    """Punctuation and numbers are listed only where they outweigh every word."""
    strong = np.flatnonzero(weights > _LEAST_SHARE * weights.max(initial=0))
    best = strong[np.argsort(-weights[strong], kind="stable")].tolist()
    shown = [at for at in best if at == best[0] or has_letter(names[at])][:_PARTS_SHOWN]
    return [WeightedPart(part=names[at], weight=float(weights[at])) for at in shown]
