"""Reading the held-out scores that a run has kept."""

from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np

from slp_lightning.errors import InputError
from slp_lightning.evaluation.scores import Scores


def stored_scores(checkpoint: dict[str, Any], ckpt_path: Path, path: Path, fix: str) -> Scores:
    """The scores at `path`, if this checkpoint gave them. `fix` ends each error."""
    if not path.is_file():
        raise InputError(f"This needs held-out scores, and there is no {path}. {fix}")
    try:
        with np.load(path) as stored:
            names, cuts = stored["label_names"], stored["thresholds"]
        scores = Scores.load(path)
    except (BadZipFile, EOFError, KeyError, ValueError) as error:
        raise InputError(f"{path} is cut short or damaged. {fix}") from error
    if not (
        np.array_equal(names, checkpoint["label_names"]) and np.array_equal(cuts, checkpoint["thresholds"])
    ):
        raise InputError(f"{path} holds the scores of another checkpoint than {ckpt_path}. {fix}")
    return scores
