"""From an experiment to its runs: their configs and their folders. It needs no torch."""

import hashlib
import json
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from slp_lightning.errors import InputError, some_of
from slp_lightning.experiments.spec import (
    Dataset,
    Experiment,
    Method,
    describe_point,
    grid_points,
    require_known,
)
from slp_lightning.runs.config import Config, Layer, layer, merge
from slp_lightning.utils.files import protect_inputs_of, require_free, require_unread

OUTCOME_FILE = "outcome.json"
"""Written last, so a folder without it holds a run that is under way or was interrupted."""

TABLE_FILES = (
    "results.html",
    "results.md",
    "results.tex",
    "results.csv",
    "differences.csv",
    "runs.csv",
    "differences.png",
)

# Under everything else. Lightning's own default would start one process for each GPU.
_DEFAULTS: Config = {"trainer": {"devices": 1, "enable_progress_bar": False}, "report": {"enabled": False}}
# A method may choose how the rows are served, but not which rows there are.
_SERVING = ("batch_size", "sampler", "num_workers")
# Changing these leaves a finished run valid. The rows themselves are checked by their hashes.
_INCIDENTAL = {
    "data": ("root", "download", "allow_partial", "num_workers"),
    "trainer": (
        "accelerator",
        "devices",
        "logger",
        "log_every_n_steps",
        "enable_progress_bar",
        "enable_checkpointing",
    ),
}


class Repeat(NamedTuple):
    """What pairs a run of one method with a run of another."""

    fold: int | None
    seed: int

    def __str__(self) -> str:
        return f"seed {self.seed}" if self.fold is None else f"fold {self.fold}, seed {self.seed}"


@dataclass(frozen=True, eq=False)
class Run:
    """One training. Its folder is named after its config, so a changed config is another run."""

    dataset: str
    method: str
    point: Config
    repeat: Repeat
    config: Config
    root: Path

    def __str__(self) -> str:
        return ", ".join(
            filter(None, [self.dataset, self.method, describe_point(self.point), str(self.repeat)])
        )

    @cached_property
    def folder(self) -> Path:
        name = f"{self.repeat} {fingerprint(self.config)}"
        parts = (self.dataset, self.method, describe_point(self.point), name)
        return self.root.joinpath(*(_file_name(part) for part in parts if part))


@dataclass(frozen=True, eq=False)
class Entry:
    """One method on one data set.

    The search has two steps, so that no trial changes a shared setting and the method's own together. First
    each point of the shared grid is tried, with the method's own settings at their middle values. Then the
    other points of its own grid are tried, at the best shared point.

    Attributes:
        config: Its config without a grid point, seed or fold.
        grid: The runs of all repeats, by shared point and then by own point, the middle one first.
    """

    dataset: Dataset
    method: Method
    config: Config
    grid: list[list[list[Run]]]

    @property
    def candidates(self) -> list[list[Run]]:
        """For each point that could be chosen, the runs of all repeats. With no grid there is one point."""
        return [runs for row in self.grid for runs in row]

    @property
    def num_trials(self) -> int:
        return len(self.grid) + len(self.grid[0]) - 1

    @property
    def criterion(self) -> str:
        """The validation metric that chooses a grid point, which is the one that chooses the epoch."""
        return (self.config.get("selection") or {}).get("monitor") or "val/map"

    @property
    def num_runs(self) -> int:
        return self.num_trials + len(self.candidates[0]) - 1


@dataclass(frozen=True)
class Plan:
    """An experiment's entries, data set by data set, and the folder that holds its runs and tables."""

    experiment: Experiment
    folder: Path
    entries: list[Entry]

    def select(self, datasets: Collection[str] = (), methods: Collection[str] = ()) -> list[Entry]:
        """The entries of these data sets and methods. To name none is to name all."""
        require_known(datasets, [one.name for one in self.experiment.datasets], "data set", "--datasets")
        require_known(methods, [one.name for one in self.experiment.methods], "method", "--methods")
        return [
            entry
            for entry in self.entries
            if (not datasets or entry.dataset.name in datasets)
            and (not methods or entry.method.name in methods)
        ]

    def require_free_tables(self) -> None:
        """Refuse to write over an input or somebody else's file now, and not after hours of training."""
        for entry in self.entries:
            protect_inputs_of(entry.config)
        tables, runs = [self.folder / name for name in TABLE_FILES], self.folder / "runs"
        for path in tables:
            require_unread(path)
        # An experiment that has runs here goes on, and the tables are its own.
        if not (runs / ".locks").is_dir() and not any(runs.rglob(OUTCOME_FILE)):
            require_free(tables)


def unequal_tuning(entries: Sequence[Entry]) -> list[str]:
    """A sentence for each data set on which these entries differ in their number of trials."""
    notes = []
    for name, group in groupby(entries, key=lambda entry: entry.dataset.name):
        ranked = sorted(group, key=lambda entry: entry.num_trials)
        fewest, most = ranked[0], ranked[-1]
        if fewest.num_trials < most.num_trials:
            notes.append(
                f"The tuning is unequal on {name}: {most.method.name} gets {most.num_trials} trials, and "
                f"{fewest.method.name} {fewest.num_trials}."
            )
    return notes


def make_plan(experiment: Experiment, folder: Path, overrides: Sequence[Layer] = ()) -> Plan:
    """Layer the config of every run.

    Args:
        overrides: Files and settings that go over everything else in every run.
    """
    entries = []
    for dataset in experiment.datasets:
        for method in experiment.methods:
            try:
                entries.append(_entry(dataset, method, overrides, folder / "runs"))
            except InputError as error:
                raise InputError(f"{method.name} on {dataset.name}: {error}") from error
    _require_distinct_points(entries)
    return Plan(experiment, folder, entries)


def fingerprint(config: Config) -> str:
    """A hash of the settings that decide a run's result. The preset's values are in their places already."""
    deciding = {key: value for key, value in config.items() if key not in ("preset", "report")}
    for block, keys in _INCIDENTAL.items():
        deciding[block] = {key: value for key, value in (config.get(block) or {}).items() if key not in keys}
    return hashlib.sha256(json.dumps(deciding, sort_keys=True, default=str).encode()).hexdigest()[:8]


def _entry(dataset: Dataset, method: Method, overrides: Sequence[Layer], root: Path) -> Entry:
    recipe = layer([_DEFAULTS, *dataset.layers, *overrides])
    if not isinstance(recipe.get("data"), dict):
        raise InputError("the data set has no `data` block. Give it a `config`, such as configs/text.yaml.")
    own_layers = [*method.layers, method.set_for.get(dataset.name, {})]
    dataset_layers: list[Layer]
    if layer([*dataset.layers, {"auto": False}, *own_layers])["auto"]:
        # It chooses its own recipe, so of the data set's it takes only the rows.
        rows = {key: value for key, value in recipe["data"].items() if key not in _SERVING}
        dataset_layers, shared_grid = [{"data": rows}], {}
    else:
        dataset_layers, shared_grid = dataset.layers, dataset.grid
    layers = [_DEFAULTS, *dataset_layers, *own_layers]
    repeats = [Repeat(fold, seed) for fold in dataset.folds for seed in method.seeds or dataset.seeds]

    def runs_at(point: Config) -> list[Run]:
        config = layer([*layers, point, *overrides])
        _require_same_rows(recipe, config)
        _require_one_device(config)
        return [Run(dataset.name, method.name, point, one, _for_repeat(config, one), root) for one in repeats]

    shared = grid_points({key: values for key, values in shared_grid.items() if key not in method.grid})
    middle = {key: values[(len(values) - 1) // 2] for key, values in method.grid.items()}
    own = sorted(grid_points(method.grid), key=lambda point: point != middle)
    if dataset.trials:
        shared = _spread(shared, dataset.trials)
        own = _spread(own, dataset.trials - len(shared) + 1)
    grid = [[runs_at(first | second) for second in own] for first in shared]
    entry = Entry(dataset, method, layer([*layers, *overrides]), grid)
    if entry.num_trials > 1 and (not entry.criterion.startswith("val/") or entry.criterion == "val/loss"):
        raise InputError(
            f"a grid is chosen on validation rows, by a metric such as val/map, so selection.monitor cannot "
            f"be {entry.criterion}."
        )
    return entry


def _spread(points: list[Config], count: int) -> list[Config]:
    """Up to `count` points from the first on, each sharing as few values as it can with those before it.

    >>> _spread([{"a": a, "b": b} for a in (1, 2, 3) for b in "xyz"], 3)
    [{'a': 1, 'b': 'x'}, {'a': 2, 'b': 'y'}, {'a': 3, 'b': 'z'}]
    """
    chosen: list[Config] = []

    def overlap(point: Config) -> int:
        return sum(point[key] == other[key] for other in chosen for key in point)

    while len(chosen) < count and (left := [point for point in points if point not in chosen]):
        chosen.append(min(left, key=overlap))
    return chosen


def _for_repeat(config: Config, repeat: Repeat) -> Config:
    config = merge(config, {"seed_everything": repeat.seed})
    return config if repeat.fold is None else merge(config, {"data": {"fold": repeat.fold}})


def _require_distinct_points(entries: list[Entry]) -> None:
    """Refuse a grid or sweep over a value that nothing reads."""
    seen: dict[tuple[str, str, str], Run] = {}
    for entry in entries:
        for run, *_ in entry.candidates:
            twin = seen.setdefault(
                (run.dataset, entry.method.sweep or run.method, fingerprint(run.config)), run
            )
            if twin is not run:
                raise InputError(
                    f"({twin}) and ({run}) give the same config. Remove the repeated value, or the key that "
                    "this method does not use."
                )


def _require_same_rows(recipe: Config, config: Config) -> None:
    theirs, ours = recipe["data"], config.get("data") or {}
    keys = sorted((theirs.keys() | ours.keys()) - set(_SERVING))
    if changed := [f"data.{key}" for key in keys if theirs.get(key) != ours.get(key)]:
        raise InputError(
            f"the method changes {some_of(changed)}, but all methods must get the same rows and labels. Move "
            "that to the data set, or add another data set."
        )


def _require_one_device(config: Config) -> None:
    trainer = config.get("trainer") or {}
    devices = trainer.get("devices")
    if (
        not (devices == 1 or (isinstance(devices, list) and len(devices) == 1))
        or trainer.get("num_nodes", 1) != 1
    ):
        raise InputError(
            "`compare` trains each run on one device: trainer.devices must be 1, or a list such as [2]. To "
            "use several GPUs, start the same command once for each: they share out the runs."
        )


def _file_name(name: str) -> str:
    return re.sub(r"[^\w.=+]+", "-", name.lower()).strip("-.")[:80] or "_"
