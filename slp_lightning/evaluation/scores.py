"""A split's score matrix with its truth, as a run stores it."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from slp_lightning.storage import atomic_path


@dataclass(frozen=True)
class Scores:
    """Rows x labels: float32 logits, boolean targets, and a mask that is false where a target is unknown."""

    logits: np.ndarray
    targets: np.ndarray
    mask: np.ndarray | None = None

    @classmethod
    def empty(cls, num_labels: int) -> "Scores":
        return cls(np.empty((0, num_labels), dtype=np.float32), np.empty((0, num_labels), dtype=bool))

    def save(self, path: Path, ids: list[str], label_names: list[str], thresholds: np.ndarray) -> None:
        """Write an `.npz` file that can be read without this package."""
        arrays = {name: array for name, array in vars(self).items() if array is not None}
        with atomic_path(path) as draft, draft.open("wb") as file:
            np.savez(
                file, **arrays, ids=ids[: len(self.logits)], label_names=label_names, thresholds=thresholds
            )

    @classmethod
    def load(cls, path: Path) -> "Scores":
        with np.load(path) as stored:
            return cls(stored["logits"], stored["targets"], stored.get("mask"))
