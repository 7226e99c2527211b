"""`audit --data.predict`: the unlabelled rows that are most worth labelling next."""

from pathlib import Path

import numpy as np
from scipy.special import expit

from slp_lightning.data.formats import ReadOptions
from slp_lightning.data.formats.streaming import Chunk
from slp_lightning.digests import row_digests, short_digests
from slp_lightning.evaluation.informative import most_informative
from slp_lightning.evaluation.top_logits import TOP_K, TopLogits
from slp_lightning.finished import FinishedModel
from slp_lightning.inputs import take_inputs
from slp_lightning.models.blank_texts import blank_texts
from slp_lightning.overwrites import guarding, protect
from slp_lightning.progress import stage
from slp_lightning.runs.audit import check_output, input_cells, run_in, write_columns
from slp_lightning.runs.folder import RunResult
from slp_lightning.runs.labelling import scored_chunks

_LIKELY_LABELS = 3


@guarding()
def list_next_rows(
    run_dir: Path, source: str, output: Path, top: int, reading: ReadOptions, trust_checkpoint: bool = False
) -> RunResult:
    """Write the `top` rows of `source` that are most worth labelling, the best first."""
    model = FinishedModel.load(run_in(run_dir).model, trust_checkpoint)
    protect(source)
    check_output(output, top)
    chunks, parts = [], []
    with stage("Scoring the rows"):
        for chunk, logits in scored_chunks(model, source, reading):
            chunks.append(chunk)
            log_odds = model.calibration.logits(logits)
            parts.append(log_odds if isinstance(log_odds, TopLogits) else TopLogits.of(log_odds, TOP_K))
    with stage("Choosing among the rows"):
        usable, notes = _usable(model, chunks, best := TopLogits.join(parts))
        probs, labels = expit(best.values[usable]), best.labels[usable]
        chosen = most_informative(probs, labels, np.array(model.label_counts), top)

    likely = np.take_along_axis(labels[chosen], np.argsort(-probs[chosen])[:, :_LIKELY_LABELS], axis=1)
    rows = _rows_at(chunks, usable[chosen])
    columns = {
        "id": [row.ids[0] for row in rows],
        "likely_labels": ["|".join(model.label_names[label] for label in three) for three in likely],
        "input": [input_cells(row.inputs)[0] for row in rows],
    }
    write_columns(output, columns)
    summary = (
        f"Listed the {len(rows):,} of {len(best):,} rows that are most worth labelling, the best first. They "
        "are harder than most, so train on them and keep them out of the test rows."
    )
    return RunResult(files={"rows": output}, notes=[summary, *notes])


def _usable(model: FinishedModel, chunks: list[Chunk], log_odds: TopLogits) -> tuple[np.ndarray, list[str]]:
    """The positions of the rows to choose from, and notes on the others."""
    digests = np.concatenate([short_digests(row_digests(one.inputs, model.scorer.kind)) for one in chunks])
    is_repeat = np.ones(len(digests), dtype=bool)
    is_repeat[np.unique(digests, return_index=True)[1]] = False
    reasons = {
        "the model was trained on": np.isin(digests, model.seen_rows),
        "are empty or have no word that the model knows": np.concatenate(
            [blank_texts(model.scorer, one.inputs) for one in chunks]
        ),
        "repeat an earlier one": is_repeat,
        "have scores that are NaN or infinite": ~(log_odds.values < np.inf).all(axis=1),
    }
    usable, notes = np.ones(len(digests), dtype=bool), []
    for reason, applies in reasons.items():
        if count := np.count_nonzero(usable & applies):
            notes.append(f"Left out {count:,} row(s) that {reason}.")
        usable &= ~applies
    return np.flatnonzero(usable), notes


def _rows_at(chunks: list[Chunk], positions: np.ndarray) -> list[Chunk]:
    """One chunk for each of these rows of the file."""
    starts = np.cumsum([0, *map(len, chunks)])
    numbers = starts.searchsorted(positions, side="right") - 1
    return [
        Chunk(take_inputs(chunks[number].inputs, np.array([row])), [chunks[number].ids[row]])
        for number, row in zip(numbers, positions - starts[numbers], strict=True)
    ]
