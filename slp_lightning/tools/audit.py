"""`audit`: training labels that are probably wrong, or the unlabelled rows most worth labelling next."""

import heapq
import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from slp_lightning.data.formats import ReadOptions
from slp_lightning.data.formats.write import write_table
from slp_lightning.errors import InputError
from slp_lightning.evaluation.top_logits import TOP_K
from slp_lightning.inference.batch import read_chunks
from slp_lightning.inference.model import FinishedModel
from slp_lightning.inference.predictor import Predictor, default_device
from slp_lightning.preprocessing.inputs import Inputs, row_digests, short_digests
from slp_lightning.reports.mistakes import coverage, find_suspects, input_text
from slp_lightning.runs.evaluate import rebuild_splits
from slp_lightning.runs.folder import RunFolder, RunResult, stored_scores
from slp_lightning.runs.folds import with_val_in_training
from slp_lightning.runtime.prediction import top_labels
from slp_lightning.utils.checkpoints import read_checkpoint
from slp_lightning.utils.files import guarding, protect, protect_inputs_of, require_csv_output
from slp_lightning.utils.logging import stage

log = logging.getLogger(__name__)

_LIKELY_LABELS = 3


@guarding()
def audit(
    run_dir: str | Path,
    source: str | None = None,
    output: str | Path | None = None,
    *,
    top: int = 1000,
    reading: ReadOptions | None = None,
) -> RunResult:
    """List a run's training labels that are probably wrong or missing, or the rows of `source` to label."""
    reading = reading or ReadOptions()
    given = [name for name, value in vars(reading).items() if value != getattr(ReadOptions, name)]
    if given and source is None:
        raise InputError(
            f"--data.{given[0]} says how to read --data.predict, and has no effect without it. "
            "The run's own rows are read as they were in training."
        )
    if top < 1:
        raise InputError(f"--top is {top}, but must be at least 1.")
    folder = RunFolder(path := Path(run_dir).expanduser())
    if not folder.model.is_file():
        hint = f" Did you mean {path.parent}?" if RunFolder(path.parent).model.is_file() else ""
        raise InputError(
            f"--run_dir must be the folder of a finished fit, but there is no {folder.model}.{hint}"
        )
    file = Path(output or ("suspects.csv" if source is None else "to_label.csv")).expanduser()
    if source is None:
        return _list_suspects(folder, file, top)
    return _list_next_rows(Predictor.load(folder.model, default_device()), source, file, top, reading)


def _list_suspects(folder: RunFolder, output: Path, top: int) -> RunResult:
    """Write the `top` most suspect labels, from the held-out scores that the run has kept."""
    checkpoint, path = read_checkpoint(folder.model, "model"), folder.scores("val")
    model = FinishedModel.described(checkpoint)
    protect_inputs_of(model.config)
    require_csv_output(output)
    fix = "Train with --threshold_folds 5, which scores each training row with a model that has not seen it."
    scores = stored_scores(checkpoint, folder.model, path, fix)
    with np.load(path) as stored:
        ids = stored["ids"].tolist()
    with stage("Ranking the labels"):
        found = find_suspects(scores, model.calibration)

    rows, given = found.rows[:top], found.given[:top]
    columns = {
        "id": [ids[row] for row in rows],
        "label": [model.label_names[label] for label in found.labels[:top]],
        "given": given.astype(int).tolist(),
        "probability": [float(f"{prob:.6g}") for prob in found.probs[:top]],
    }
    out_of_fold = folder.read_record().get("out_of_fold", bool(model.config.get("threshold_folds")))
    try:
        inputs, positions = _held_out_inputs(model, folder, ids, out_of_fold)
        columns["input"] = [input_text(inputs, positions[row], model.layout) for row in rows]
    except InputError as error:
        log.warning("%s has no input column, as the run's rows cannot be read again. %s", output, error)
    write_table(output, list(columns), zip(*columns.values(), strict=True))

    notes = [coverage(scores, model.num_rows, out_of_fold)]
    if "test" in model.data_hashes:
        notes.append(
            "Test rows are left out: correcting them on the model's advice would flatter it. With "
            "--data.test_fraction 0, a run splits none off its training file."
        )
    notes.append(_about_list(given, len(found.rows)))
    return RunResult(files={"suspects": output}, notes=notes)


def _about_list(given: np.ndarray, num_found: int) -> str:
    if not num_found:
        return "The model agrees with every one of their labels, so the list is empty."
    more = f" They are the most suspect of {num_found:,}; --top lists more." if len(given) < num_found else ""
    return (
        f"Listed {given.sum():,} labels that may be wrong (given 1) and {(~given).sum():,} that may be "
        f"missing (given 0).{more} Check from the top, and stop where errors become rare."
    )


def _held_out_inputs(
    model: FinishedModel, folder: RunFolder, ids: Sequence[str], out_of_fold: bool
) -> tuple[Inputs, Sequence[int]]:
    """The inputs, which a run does not keep, and where each scored row is among them."""
    splits = rebuild_splits(model, folder.model)
    if any(splits.hashes.get(split) != model.data_hashes.get(split) for split in ("train", "val")):
        raise InputError("They have changed since the training, and the list is of the labels as they were.")
    rows = with_val_in_training(splits).train if out_of_fold else splits.val
    if rows and rows.ids[: len(ids)] == ids:
        return rows.inputs, range(len(ids))
    position = {id_: row for row, id_ in enumerate(rows.ids if rows else ())}
    if not rows or len(position) < len(rows) or not position.keys() >= set(ids):
        raise InputError("Their ids do not tell which of them were scored. Give each row an id of its own.")
    return rows.inputs, [position[id_] for id_ in ids]


def most_informative(
    probs: np.ndarray, labels: np.ndarray, label_counts: np.ndarray, count: int
) -> list[int]:
    """Up to `count` rows, each the best after those before it, so that any first part is a good batch too.

    A row is worth the mean, over its likely labels, of the doubt about the label divided by its number of
    examples. A chosen row counts as an example of its likely labels, which turns the choice to others. As it
    is a mean, a row that no label fits is worth much: it may have a label that the model lacks.

    Args:
        probs: N x K, the probabilities of each row's most probable labels.
        labels: N x K, the label of each.
        label_counts: Each label's number of training rows.

    >>> probs = np.array([[0.5, 0.0], [0.0, 0.5], [0.0, 0.5], [0.0, 1.0]])
    >>> most_informative(probs, np.tile([0, 1], (4, 1)), np.array([50, 2]), 3)
    [1, 2, 0]
    """
    doubts = probs * (1 - probs) / probs.sum(axis=1, keepdims=True).clip(min=1e-9)
    examples = np.maximum(label_counts, 1).astype(float)
    queue = list(zip((-(doubts / examples[labels]).sum(axis=1)).tolist(), range(len(probs)), strict=True))
    heapq.heapify(queue)
    chosen: list[int] = []
    while queue and len(chosen) < count:
        # A row's worth only falls, so it needs bringing up to date only when it comes first.
        known, row = heapq.heappop(queue)
        now = -float((doubts[row] / examples[labels[row]]).sum())
        if queue and now > max(known, queue[0][0]):
            heapq.heappush(queue, (now, row))
        else:
            chosen.append(row)
            examples[labels[row]] += probs[row]
    return chosen


def _list_next_rows(
    predictor: Predictor, source: str, output: Path, top: int, reading: ReadOptions
) -> RunResult:
    """Write the `top` rows of `source` that are most worth labelling, the best first."""
    protect([source, *vars(reading).values()])
    require_csv_output(output)
    model, rule = predictor.model, predictor.rule
    size, rows, parts = model.config["data"]["batch_size"], [], []
    with stage("Scoring the rows"):
        for chunk in read_chunks(predictor, source, reading, size):
            found = predictor.decisions(chunk.inputs, size, rule)
            best = top_labels(found.probs, TOP_K)
            probs, labels = (np.take_along_axis(grid, best, axis=1) for grid in (found.probs, found.labels))
            digests = short_digests(row_digests(chunk.inputs, predictor.kind))
            rows += [(id_, chunk.inputs, row) for row, id_ in enumerate(chunk.ids)]
            parts.append((probs.astype(np.float32), labels, digests, found.blank, found.broken))
    with stage("Choosing among the rows"):
        probs, labels, digests, blank, broken = map(np.concatenate, zip(*parts, strict=True))
        usable, notes = _usable(digests, model.seen_rows, blank, broken)
        chosen = usable[most_informative(probs[usable], labels[usable], np.array(model.label_counts), top)]

    likely = np.take_along_axis(labels[chosen], np.argsort(-probs[chosen])[:, :_LIKELY_LABELS], axis=1)
    lines = [
        (id_, [model.label_names[label] for label in three], input_text(inputs, row, model.layout))
        for (id_, inputs, row), three in zip((rows[at] for at in chosen), likely, strict=True)
    ]
    write_table(output, ["id", "likely_labels", "input"], lines)
    summary = (
        f"Listed the {len(lines):,} of {len(probs):,} rows that are most worth labelling, the best first. "
        "They are harder than most, so train on them and keep them out of the test rows."
    )
    return RunResult(files={"rows": output}, notes=[summary, *notes])


def _usable(
    digests: np.ndarray, seen: np.ndarray, blank: np.ndarray, broken: np.ndarray
) -> tuple[np.ndarray, list[str]]:
    """The positions of the rows to choose from, and notes on the others."""
    is_repeat = np.ones(len(digests), dtype=bool)
    is_repeat[np.unique(digests, return_index=True)[1]] = False
    reasons = {
        "the model was trained on": np.isin(digests, seen),
        "are empty or have no word that the model knows": blank,
        "repeat an earlier one": is_repeat,
        "have scores that are NaN or infinite": broken,
    }
    usable, notes = np.ones(len(digests), dtype=bool), []
    for reason, applies in reasons.items():
        if count := np.count_nonzero(usable & applies):
            notes.append(f"Left out {count:,} row(s) that {reason}.")
        usable &= ~applies
    return np.flatnonzero(usable), notes
