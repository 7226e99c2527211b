"""`audit`: a run's training labels that are probably wrong or missing."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from slp_lightning.checkpoints import read_checkpoint
from slp_lightning.data.module import MultiLabelDataModule, Splits, unlabelled_rows
from slp_lightning.errors import InputError
from slp_lightning.evaluation.calibration import Calibration
from slp_lightning.evaluation.suspects import find_suspects
from slp_lightning.inputs import FeatureTable, Inputs, take_inputs
from slp_lightning.models.parts import require_own_class
from slp_lightning.overwrites import guarding, protect_inputs_of, require_csv_output
from slp_lightning.progress import stage
from slp_lightning.reports.mistakes import glimpse
from slp_lightning.reports.page import write_csv
from slp_lightning.reports.suspects import coverage
from slp_lightning.runs.folder import RunFolder, RunResult
from slp_lightning.runs.out_of_fold import with_val_in_training
from slp_lightning.runs.parsing import RunParser
from slp_lightning.runs.quiet import quiet_libraries, silenced_log
from slp_lightning.runs.stored_scores import stored_scores

log = logging.getLogger(__name__)


@guarding()
def audit_labels(run_dir: Path, output: Path, top: int, trust_checkpoint: bool = False) -> RunResult:
    """Write the `top` most suspect labels, from the held-out scores that the run has kept."""
    folder = run_in(run_dir)
    checkpoint, path = read_checkpoint(folder.model, "model"), folder.scores("val")
    protect_inputs_of(checkpoint["config"])
    check_output(output, top)
    fix = "Train with --threshold_folds 5, which scores each training row with a model that has not seen it."
    scores = stored_scores(checkpoint, folder.model, path, fix)
    with np.load(path) as stored:
        ids = stored["ids"].tolist()
    calibration = Calibration(**{key: value.numpy() for key, value in checkpoint["calibration"].items()})
    with stage("Ranking the labels"):
        found = find_suspects(scores, calibration)

    rows, given = found.rows[:top], found.given[:top]
    columns = {
        "id": [ids[row] for row in rows],
        "label": [checkpoint["label_names"][label] for label in found.labels[:top]],
        "given": given.astype(int).tolist(),
        "probability": found.probs[:top].tolist(),
    }
    out_of_fold = folder.read_record().get("out_of_fold", bool(checkpoint["config"].get("threshold_folds")))
    try:
        inputs = _held_out_inputs(checkpoint, folder, ids, out_of_fold, trust_checkpoint)
        columns["input"] = input_cells(take_inputs(inputs, rows))
    except InputError as error:
        log.warning("%s has no input column, as the run's rows cannot be read again. %s", output, error)
    write_columns(output, columns)

    notes = [coverage(scores, checkpoint["num_rows"], out_of_fold)]
    if "test" in checkpoint["data_hashes"]:
        notes.append(_about_test_rows(checkpoint["config"]["data"]))
    notes.append(_about_list(given, len(found.rows)))
    return RunResult(files={"suspects": output}, notes=notes)


def run_in(run_dir: Path) -> RunFolder:
    folder = RunFolder(run_dir)
    if not folder.model.is_file():
        hint = f" Did you mean {run_dir.parent}?" if RunFolder(run_dir.parent).model.is_file() else ""
        raise InputError(
            f"--run_dir must be the folder of a finished fit, but there is no {folder.model}.{hint}"
        )
    return folder


def check_output(output: Path, top: int) -> None:
    require_csv_output(output)
    if top < 1:
        raise InputError(f"--top is {top}, but must be at least 1.")


def write_columns(output: Path, columns: dict[str, Any]) -> None:
    write_csv(output, (list(columns), [list(row) for row in zip(*columns.values(), strict=True)]))


def input_cells(inputs: Inputs) -> list[str]:
    """Each input for a reader: its text, its image's path, or its first features."""
    if not isinstance(inputs, FeatureTable):
        return [str(one) for one in inputs]
    rows = unlabelled_rows("table", inputs, [""] * len(inputs))
    return [glimpse(rows, row).text for row in range(len(rows))]


def _about_test_rows(data: dict[str, Any]) -> str:
    is_split_off = data.get("test_fraction") and all(data.get(key) is None for key in ("val", "test", "fold"))
    fix = " To audit the whole file, train with --data.test_fraction 0." if is_split_off else ""
    return f"Test rows are left out: correcting them on the model's advice would flatter it.{fix}"


def _about_list(given: np.ndarray, num_found: int) -> str:
    if not num_found:
        return "The model agrees with every one of their labels, so the list is empty."
    more = f" They are the most suspect of {num_found:,}; --top lists more." if len(given) < num_found else ""
    return (
        f"Listed {given.sum():,} labels that may be wrong (given 1) and {(~given).sum():,} that may be "
        f"missing (given 0).{more} Check from the top, and stop where errors become rare."
    )


def _held_out_inputs(
    checkpoint: dict[str, Any], folder: RunFolder, ids: Sequence[str], out_of_fold: bool, trusted: bool
) -> Inputs:
    """The inputs of the scored rows, which a run does not keep."""
    splits = _splits_of(checkpoint, folder, trusted)
    rows = with_val_in_training(splits).train if out_of_fold else splits.val
    if rows and rows.ids[: len(ids)] == ids:
        return rows.inputs
    position = {id_: row for row, id_ in enumerate(rows.ids if rows else ())}
    if not rows or len(position) < len(rows) or not position.keys() >= set(ids):
        raise InputError("Their ids do not tell which of them were scored. Give each row an id of its own.")
    return take_inputs(rows.inputs, np.array([position[id_] for id_ in ids]))


def _splits_of(checkpoint: dict[str, Any], folder: RunFolder, trusted: bool) -> Splits:
    stored = checkpoint["config"]["data"]
    settings = {key: value for key, value in stored.items() if key not in ("sampler", "epoch_like")}
    require_own_class(settings["class_path"], trusted)
    if settings.get("keep_splits_of"):
        # The model knows its own splits, so the run that it took them from may be gone.
        settings["keep_splits_of"] = str(folder.model)
    with quiet_libraries():
        data: MultiLabelDataModule = RunParser("validate", {"data": settings}).make("data")
    data.inherited_rows = checkpoint["inherited_rows"].numpy()
    # The training has said all that there is to say about these files.
    with silenced_log():
        data.prepare_data()
        splits = data.splits
    if any(splits.hashes.get(split) != checkpoint["data_hashes"].get(split) for split in ("train", "val")):
        raise InputError("They have changed since the training, and the list is of the labels as they were.")
    return splits
