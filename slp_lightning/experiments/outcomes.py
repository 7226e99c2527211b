"""What became of a run, as its folder tells it, and which grid point that favours."""

import json
from dataclasses import dataclass, field
from typing import Any

from slp_lightning.evaluation.metrics import lower_is_better
from slp_lightning.experiments.plan import Entry, Run
from slp_lightning.runs.folder import RunFolder, write_json

# Written last, so a folder without it holds a run that is under way or was interrupted.
_FILE = "outcome.json"


@dataclass(frozen=True)
class Outcome:
    """A run that has ended.

    Attributes:
        ended: When, in seconds since the epoch.
        cpu_seconds: The process's CPU time, from parsing the config to writing the metrics.
        error: Why it failed, or None.
        record: Its `run.json`.
    """

    run: Run
    ended: float
    cpu_seconds: float
    error: str | None = None
    metrics: dict[str, float | None] = field(default_factory=dict)
    record: dict[str, Any] = field(default_factory=dict)

    def write(self) -> None:
        write_json(
            self.run.folder / _FILE,
            {"ended": self.ended, "cpu_seconds": self.cpu_seconds, "error": self.error},
        )


def read_outcome(run: Run) -> Outcome | None:
    """None if the run has not ended, or if files that the tables need are gone."""
    folder = RunFolder(run.folder)
    try:
        facts = json.loads((run.folder / _FILE).read_text(encoding="utf-8"))
        if facts["error"]:
            return Outcome(run, **facts)
        metrics = json.loads(folder.metrics.read_text(encoding="utf-8"))
    except FileNotFoundError:
        return None
    whole = folder.scores("test").is_file() and folder.record.is_file()
    return Outcome(run, **facts, metrics=metrics, record=folder.read_record()) if whole else None


def chosen_runs(entry: Entry, trials: list[Outcome | None]) -> list[Run]:
    """The runs that the tables report. With a grid, none until every trial has ended and one has succeeded.

    Args:
        trials: The outcomes of `entry.trials`. Only their validation metric is read; the first best wins.
    """
    if not entry.trials:
        return entry.candidates[0]
    if None in trials:
        return []
    sign = -1 if lower_is_better(entry.criterion) else 1
    values = [trial.metrics.get(entry.criterion) for trial in trials if trial]
    merits = {position: sign * value for position, value in enumerate(values) if value is not None}
    return entry.candidates[max(merits, key=merits.__getitem__)] if merits else []
