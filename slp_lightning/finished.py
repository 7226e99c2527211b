"""The finished model: what `best.ckpt` holds, and the one loader of it."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

from slp_lightning.checkpoints import read_checkpoint, stamp, write_checkpoint
from slp_lightning.evaluation.calibration import Calibration
from slp_lightning.evaluation.scores import Scores
from slp_lightning.evaluation.top_labels import evaluate_top_labels, inverse_propensities
from slp_lightning.models.scorers import Scorer, rebuild

# The fields that a checkpoint holds as they are, and those that it holds as tensors.
_BUILTINS = ("label_names", "label_counts", "label_groups", "layout", "config", "data_hashes", "num_rows")
_ARRAYS = ("thresholds", "trained_rows", "inherited_rows")


def _no_rows() -> np.ndarray:
    return np.empty(0, dtype=np.int64)


@dataclass
class FinishedModel:
    """All that it takes to label new rows, with no config, training data or network.

    Attributes:
        scorer: Preprocessing and weights.
        label_names: The labels, in the order of the scorer's outputs.
        label_counts: Each label's number of training rows.
        label_groups: The positions of the head, medium and tail labels.
        thresholds: A label is predicted when its raw logit is above its entry here.
        layout: How the training file was read.
        config: The full config of the run that made it.
        data_hashes: A hash of each split of that run.
        calibration: From raw logits to probabilities.
        num_rows: The number of training rows.
        trained_rows: The `short_digests` of their inputs.
        inherited_rows: The same for the rows of the models that it was started from.
    """

    scorer: Scorer
    label_names: list[str]
    label_counts: list[int]
    label_groups: dict[str, list[int]]
    thresholds: np.ndarray
    layout: dict[str, Any]
    config: dict[str, Any]
    data_hashes: dict[str, str]
    calibration: Calibration
    num_rows: int = 0
    trained_rows: np.ndarray = field(default_factory=_no_rows)
    inherited_rows: np.ndarray = field(default_factory=_no_rows)

    @property
    def seen_rows(self) -> np.ndarray:
        """The `short_digests` of every input that has shaped the weights."""
        return np.union1d(self.trained_rows, self.inherited_rows)

    def probabilities(self, logits: np.ndarray) -> np.ndarray:
        """The calibrated probabilities of raw logits, whose last axis runs over all labels."""
        return self.calibration.probabilities(logits)

    def decide(self, logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The calibrated probabilities, and which labels are predicted."""
        return self.probabilities(logits), logits > self.thresholds

    def top_label_metrics(self, scores: Scores) -> dict[str, float | None]:
        """Precision@k, nDCG@k, their propensity-scored forms, and the calibration error."""
        return evaluate_top_labels(
            scores.logits,
            scores.targets,
            calibration=self.calibration,
            label_weights=inverse_propensities(np.array(self.label_counts), self.num_rows),
            mask=scores.mask,
        )

    def save(self, path: Path) -> None:
        checkpoint = {
            **stamp("model"),
            **{name: getattr(self, name) for name in _BUILTINS},
            "scorer": self.scorer.describe(),
            "state_dict": {key: value.cpu() for key, value in self.scorer.state_dict().items()},
            **{name: torch.from_numpy(getattr(self, name)) for name in _ARRAYS},
            "calibration": {key: torch.tensor(value) for key, value in vars(self.calibration).items()},
        }
        write_checkpoint(checkpoint, path)

    @classmethod
    def load(cls, path: str | Path, trust_checkpoint: bool = False) -> "FinishedModel":
        """Load onto the CPU. Classes from outside this package are imported only with `trust_checkpoint`."""
        checkpoint = read_checkpoint(Path(path), "model")
        # Building the layers draws initial weights, which should not disturb the caller's random stream.
        with torch.random.fork_rng(devices=[]):
            scorer = rebuild(checkpoint["scorer"], len(checkpoint["label_names"]), trust_checkpoint)
        scorer.load_state_dict(checkpoint["state_dict"])
        calibration = {key: value.numpy() for key, value in checkpoint["calibration"].items()}
        return cls(
            scorer=scorer.eval(),
            calibration=Calibration(**calibration),
            **{name: checkpoint[name] for name in _BUILTINS},
            **{name: checkpoint[name].numpy() for name in _ARRAYS},
        )
