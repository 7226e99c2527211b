"""Reading an experiment's runs back: their outcomes, the grid point that wins, and the published figures."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from itertools import groupby
from pathlib import Path
from statistics import fmean, stdev
from typing import Any, NamedTuple

from slp_lightning.evaluation.metrics import lower_is_better
from slp_lightning.experiments.plan import OUTCOME_FILE, Entry, Plan, Repeat, Run, fingerprint
from slp_lightning.experiments.spec import Dataset
from slp_lightning.runs.config import Config, layer, read_yaml, shipped_configs
from slp_lightning.runs.folder import RunFolder
from slp_lightning.utils.files import write_json

# The paper searches these too, so a grid over them keeps to its protocol.
_SEARCHED = {"preset.delta_eps", "preset.v", "model.optimizer.lr"}


class Summary(NamedTuple):
    """A mean over runs, with the sample standard deviation if there are several."""

    mean: float
    sd: float | None


def published_figures(entry: Entry) -> dict[str, Summary]:
    """By metric. Empty unless the entry's settings are those of a shipped benchmark and method file.

    The caller must still check that the rows carry no caveat, such as being a partial copy.
    """
    if entry.dataset.folds != [None] or entry.candidates[0][0].point.keys() - _SEARCHED:
        return {}
    return _figures_by_fingerprint().get(fingerprint({**entry.config, "seed_everything": 0}), {})


@cache
def _figures_by_fingerprint() -> dict[str, dict[str, Summary]]:
    configs, found = shipped_configs(), {}
    for dataset, methods in read_yaml(Path(__file__).with_name("published.yaml")).items():
        for method, figures in methods.items():
            config = layer(
                [configs / "benchmarks" / f"{dataset}.yaml", configs / "methods" / f"{method}.yaml"]
            )
            found[fingerprint(config)] = {metric: _figure(text) for metric, text in figures.items()}
    return found


def _figure(text: str | float) -> Summary:
    mean, _, sd = str(text).partition("±")
    return Summary(round(float(mean) / 100, 6), round(float(sd) / 100, 6) if sd else None)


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
            self.run.folder / OUTCOME_FILE,
            {"ended": self.ended, "cpu_seconds": self.cpu_seconds, "error": self.error},
        )


def read_outcome(run: Run) -> Outcome | None:
    """None if the run has not ended, or if files that the tables need are gone."""
    folder = RunFolder(run.folder)
    try:
        facts = json.loads((run.folder / OUTCOME_FILE).read_text(encoding="utf-8"))
        if facts["error"]:
            return Outcome(run, **facts)
        metrics = json.loads(folder.metrics.read_text(encoding="utf-8"))
    except FileNotFoundError:
        return None
    whole = folder.scores("test").is_file() and folder.record.is_file()
    return Outcome(run, **facts, metrics=metrics, record=folder.read_record()) if whole else None


def search(entry: Entry, outcome_of: Callable[[Run], Outcome | None]) -> tuple[list[Run], list[Run]]:
    """The trials that are due so far, and the runs of the chosen point, which the tables report.

    A trial is a point's first repeat, and only its validation metric is read. The first best wins. No point
    is chosen while a trial is pending, or if none has succeeded.
    """
    trials: dict[Run, Outcome | None] = {}
    sign = -1 if lower_is_better(entry.criterion) else 1

    def best(candidates: list[list[Run]]) -> int | None:
        if len(candidates) == 1:
            return 0
        trials.update({runs[0]: outcome_of(runs[0]) for runs in candidates})
        outcomes = [trials[runs[0]] for runs in candidates]
        values = [outcome.metrics.get(entry.criterion) if outcome else None for outcome in outcomes]
        merits = {position: sign * value for position, value in enumerate(values) if value is not None}
        return max(merits, key=merits.__getitem__) if merits and all(trials.values()) else None

    shared = best([row[0] for row in entry.grid])
    own = None if shared is None else best(entry.grid[shared])
    return list(trials), [] if shared is None or own is None else entry.grid[shared][own]


@dataclass(frozen=True)
class MethodResult:
    """One method on one data set.

    Attributes:
        point: The grid point that was chosen; empty without a grid, or before the choice.
        finished: The runs that the tables report.
        ended: Every run that has ended: those, the failed ones, and a grid's other trials.
        pending: How many runs have not ended.
    """

    entry: Entry
    point: Config
    finished: dict[Repeat, Outcome]
    ended: list[Outcome]
    pending: int
    published: dict[str, Summary]

    @property
    def name(self) -> str:
        return self.entry.method.name

    @property
    def failed(self) -> list[Outcome]:
        return [outcome for outcome in self.ended if outcome.error]

    @property
    def steps(self) -> list[int]:
        """The optimiser steps of each reported run. A model that takes none has no entry."""
        return [run.record["steps"] for run in self.finished.values() if "steps" in run.record]

    def values(self, metric: str, split: str = "test") -> dict[Repeat, float]:
        """A metric, for the runs in which it is defined."""
        values = {repeat: run.metrics.get(f"{split}/{metric}") for repeat, run in self.finished.items()}
        return {repeat: value for repeat, value in values.items() if value is not None}

    def ties_with(self, other: "MethodResult") -> bool:
        """Whether the two have runs in common, and the very same metrics in each."""
        shared = self.finished.keys() & other.finished.keys()
        return bool(shared) and all(self.finished[at].metrics == other.finished[at].metrics for at in shared)

    def summary(self, metric: str) -> Summary | None:
        values = list(self.values(metric).values())
        return Summary(fmean(values), stdev(values) if len(values) > 1 else None) if values else None


@dataclass(frozen=True)
class DatasetResult:
    """All methods on one data set.

    Attributes:
        caveats: Why these rows cannot be compared with published results.
    """

    dataset: Dataset
    methods: list[MethodResult]
    caveats: list[str]

    @property
    def partial(self) -> bool:
        return any(caveat.startswith("Partial copy") for caveat in self.caveats)

    @property
    def started(self) -> list[MethodResult]:
        """The methods that have a run to show."""
        return [method for method in self.methods if method.ended]

    def method(self, name: str) -> MethodResult:
        return next(method for method in self.methods if method.name == name)

    def winner(self) -> MethodResult | None:
        """The method with the best validation mean in the main metric; None while runs are pending.

        The means are over the seeds and folds that all methods have, if there are any. The first best wins.
        """
        metric = self.dataset.metrics[0]
        rivals = [(method, values) for method in self.methods if (values := method.values(metric, "val"))]
        if not rivals or any(method.pending for method in self.methods):
            return None
        shared = [repeat for repeat in rivals[0][1] if all(repeat in values for _, values in rivals)]
        means = [fmean(values[repeat] for repeat in shared or values) for _, values in rivals]
        return rivals[means.index((min if lower_is_better(metric) else max)(means))][0]


def gather(plan: Plan) -> list[DatasetResult]:
    """Read what has ended so far. It needs neither the data nor the models."""
    groups = groupby(plan.entries, key=lambda entry: entry.dataset.name)
    return [_gather_dataset(list(entries)) for _, entries in groups]


def _gather_dataset(entries: list[Entry]) -> DatasetResult:
    runs = [run for entry in entries for candidate in entry.candidates for run in candidate]
    outcomes = _on_latest_data([outcome for run in runs if (outcome := read_outcome(run))])
    caveats = [caveat for outcome in outcomes.values() for caveat in outcome.record.get("caveats", [])]
    methods = [_gather_method(entry, outcomes, comparable=not caveats) for entry in entries]
    return DatasetResult(entries[0].dataset, methods, list(dict.fromkeys(caveats)))


def _on_latest_data(outcomes: list[Outcome]) -> dict[Run, Outcome]:
    """Without the runs whose rows are not those of the fold's latest run, so that no table mixes the two."""
    finished = sorted((outcome for outcome in outcomes if not outcome.error), key=lambda found: found.ended)
    latest = {outcome.run.repeat.fold: outcome.record["data_hashes"] for outcome in finished}
    return {
        outcome.run: outcome
        for outcome in outcomes
        if outcome.error or outcome.record["data_hashes"] == latest[outcome.run.repeat.fold]
    }


def _gather_method(entry: Entry, outcomes: dict[Run, Outcome], comparable: bool) -> MethodResult:
    trials, chosen = search(entry, outcomes.get)
    ended = [outcomes[run] for run in dict.fromkeys([*trials, *chosen]) if run in outcomes]
    finished = {o.run.repeat: o for o in ended if o.run in chosen and not o.error}
    return MethodResult(
        entry,
        point=chosen[0].point if chosen else {},
        finished=finished,
        ended=ended,
        pending=entry.num_runs - len(ended) if chosen or len(ended) < len(trials) else 0,
        published=published_figures(entry) if comparable and finished else {},
    )
