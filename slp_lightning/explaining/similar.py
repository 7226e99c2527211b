"""The training rows that are most like an input."""

import json
from collections.abc import Callable
from typing import TypedDict

import numpy as np

from slp_lightning.inputs import Inputs
from slp_lightning.reranking.matrices import products, transposed
from slp_lightning.reranking.sources import Neighbours
from slp_lightning.reranking.stage import Stage
from slp_lightning.reranking.views import Views

_ROWS_SHOWN = 3


class SimilarRow(TypedDict):
    """A training row, and its cosine with the input: the mean over the forms in which the model compares."""

    id: str
    similarity: float


class SimilarRows:
    """Searches the rows that a reranked model keeps for its `Neighbours`."""

    def __init__(self, views_of: Callable[[Inputs], Views], neighbours: Neighbours, ids: list[str]) -> None:
        self.views_of, self.neighbours, self.ids = views_of, neighbours, ids
        self.rows_by_label = transposed(neighbours.targets)

    @classmethod
    def of(cls, views_of: Callable[[Inputs], Views], stage: Stage, row_ids: str) -> "SimilarRows | None":
        neighbours = next((one for one in stage.sources if isinstance(one, Neighbours)), None)
        return cls(views_of, neighbours, ids) if neighbours and (ids := json.loads(row_ids)) else None

    def find(self, one_input: Inputs, labels: list[int]) -> dict[int, list[SimilarRow]]:
        """For each label, the nearest of its training rows."""
        views = self.views_of(one_input)
        indexes = self.neighbours.indexes.items()
        cosines = np.mean([products(views.spaces[name], index)[0] for name, index in indexes], axis=0)
        cosines, found = cosines.astype(float).round(3), {}
        for label in labels:
            rows = self.rows_by_label[[label]].nonzero()[1]
            nearest = rows[np.argsort(-cosines[rows], kind="stable")[:_ROWS_SHOWN]]
            found[label] = [
                SimilarRow(id=self.ids[row], similarity=float(cosines[row]))
                for row in nearest
                if cosines[row] > 0
            ]
        return found
