"""The reasons for a row's labels."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypedDict

import numpy as np

from slp_lightning.explaining.names import NameMatches
from slp_lightning.explaining.occlusion import occlude
from slp_lightning.explaining.parts import Parts, parts_of
from slp_lightning.explaining.similar import SimilarRow, SimilarRows
from slp_lightning.inputs import Inputs, Kind

if TYPE_CHECKING:
    from slp_lightning.runtime.feeds import ColumnFeed

_PARTS_SHOWN = 5
_DIGITS = 3


class Evidence(TypedDict):
    """A word, a feature or a region of an image, and what it adds to the label's calibrated log-odds."""

    part: str
    weight: float


class Explanation(TypedDict):
    """Why a row has a label.

    Attributes:
        evidence: The parts of the input that speak most for the label.
        exact: Whether the weights are a linear model's own terms. If not, each is how far the score falls
            without that part.
        name_match: The text's words that match the label's name; None if the model does not read names.
        similar_rows: The nearest training rows that have the label; None if the model keeps no rows.
    """

    evidence: list[Evidence]
    exact: bool
    name_match: list[str] | None
    similar_rows: list[SimilarRow] | None


@dataclass
class Explainer:
    """Explains the labels of any model, from a checkpoint or exported.

    Attributes:
        slopes: Those of the calibration.
        logits: From inputs to inputs x labels.
        linear: From a text, its words and some labels to a linear model's terms, words x labels.
        is_exact: Whether the model is linear in the parts.
    """

    kind: Kind
    label_names: list[str]
    slopes: np.ndarray
    logits: Callable[[Inputs], np.ndarray]
    columns: "ColumnFeed | None"
    names: NameMatches | None
    similar: SimilarRows | None
    linear: Callable[[str, list[str], list[int]], np.ndarray] | None = None
    is_exact: bool = False

    def explain(self, inputs: Any, labels_by_row: Sequence[Sequence[str]]) -> list[dict[str, Explanation]]:
        """For each input, an explanation of each of the labels that are named for it."""
        if not any(labels_by_row):
            return [{} for _ in labels_by_row]
        rows = zip(parts_of(self.kind, self.columns, inputs), labels_by_row, strict=True)
        return [
            dict(zip(names, self._of_row(parts, names), strict=True)) if names else {}
            for parts, names in rows
        ]

    def weights(self, parts: Parts, labels: list[int]) -> np.ndarray:
        """Parts x labels: what each part adds to each label's calibrated log-odds."""
        if self.linear:
            raw = self.linear(parts.whole, parts.names, labels)
        else:
            raw = occlude(parts, lambda inputs: self.logits(inputs)[:, labels], one_by_one=self.is_exact)
        return np.nan_to_num(raw * self.slopes[labels], posinf=0, neginf=0)

    @cached_property
    def _positions(self) -> dict[str, int]:
        return {name: at for at, name in enumerate(self.label_names)}

    def _of_row(self, parts: Parts, names: Sequence[str]) -> Iterator[Explanation]:
        labels = [self._positions[name] for name in names]
        similar = self.similar and self.similar.find(parts.without([[]]), labels)
        for label, weights in zip(labels, self.weights(parts, labels).round(_DIGITS).T, strict=True):
            best = [at for at in np.argsort(-weights, kind="stable")[:_PARTS_SHOWN] if weights[at] > 0]
            yield Explanation(
                evidence=[Evidence(part=parts.names[at], weight=float(weights[at])) for at in best],
                exact=self.is_exact,
                name_match=self.names.find(parts.names, label) if self.names else None,
                similar_rows=similar[label] if similar else None,
            )
