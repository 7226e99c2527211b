"""Training the runs of a plan that are not finished yet, in this process."""

import hashlib
import logging
import time
import traceback
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from shutil import rmtree
from typing import Any

from filelock import BaseFileLock, FileLock, Timeout

from slp_lightning.data.module import Splits
from slp_lightning.errors import InputError, survivable
from slp_lightning.experiments.plan import Entry, Plan, Run
from slp_lightning.experiments.results import Outcome, gather, read_outcome, search
from slp_lightning.runs.auto import set_up
from slp_lightning.runs.config import Config, as_list, class_name, merge
from slp_lightning.runs.factories import make_data
from slp_lightning.runs.fit import fit
from slp_lightning.runs.folder import RunFolder
from slp_lightning.runs.parser import RunParser
from slp_lightning.runs.trainer import trainer_settings
from slp_lightning.runs.wandb import closing_wandb, make_safe
from slp_lightning.utils.files import write_text
from slp_lightning.utils.logging import warnings_only

log = logging.getLogger(__name__)

_LOGS_OF_ONE_RUN = ("slp_lightning.callbacks", "slp_lightning.runs")


class Runner:
    """Works through entries. Any number of processes may do so in one folder: each run is claimed by a lock.

    Args:
        experiment: The experiment's name, for W&B.
        keep_models: Write each run's `best.ckpt`.
        verbose: Show each run's epochs.
    """

    def __init__(
        self, entries: Sequence[Entry], experiment: str, keep_models: bool = False, verbose: bool = False
    ) -> None:
        self.entries, self.experiment, self.keep_models = entries, experiment, keep_models
        self._hidden_logs = () if verbose else _LOGS_OF_ONE_RUN
        self._rows: dict[tuple[str, int | None], Splits | Exception] = {}
        self._seen: set[Run] = set()
        self._started = time.time()
        self.num_runs = sum(entry.num_runs for entry in entries)

    def check_configs(self) -> None:
        """Parse each config that has no finished run yet, so that a mistake shows before anything trains."""
        for entry in self.entries:
            for run, *_ in [*entry.grid[0], *(row[0] for row in entry.grid[1:])]:
                if (outcome := read_outcome(run)) and not outcome.error:
                    continue
                # auto.yaml has no recipe to check until it has seen the rows.
                splits = self._splits(run) if run.config.get("auto") else None
                if isinstance(splits, Exception):
                    continue
                try:
                    with warnings_only(*_LOGS_OF_ONE_RUN):
                        parser = set_up(run.config, splits=splits).parser
                    for block in ("data", "model", "thresholds", "report"):
                        parser.make(block)
                    trainer_settings(parser)
                except InputError as error:
                    raise InputError(f"{run.method} on {run.dataset}: {error}") from error

    def run(self, for_winner: bool = False) -> None:
        """Train what is missing, failed or out of date. A failure is recorded in the run's folder.

        Args:
            for_winner: Refuse at once a data set on which no winner could be chosen.
        """
        self.check_configs()
        for entry in self.entries:
            if entry.num_trials > 1 or for_winner:
                self._require_validation_rows(entry)
        for name, group in groupby(self.entries, key=lambda entry: entry.dataset.name):
            entries = list(group)
            for fold in entries[0].dataset.folds:
                with warnings_only(*self._hidden_logs):
                    self._run_fold(entries, fold)
                self._rows.pop((name, fold), None)

    def _run_fold(self, entries: list[Entry], fold: int | None) -> None:
        # First whatever no other process holds. Then wait for their trials, on which the next runs depend.
        for wait in (False, True):
            for entry in entries:
                tried: set[Run] = set()
                while True:
                    trials, chosen = search(entry, read_outcome)
                    # A trial may be trained again, on new data, and so change the choice.
                    due = (run for run in [*trials, *chosen] if run.repeat.fold == fold and run not in tried)
                    if (run := next(due, None)) is None:
                        break
                    tried.add(run)
                    self._settle(run, wait and run in trials)

    def _require_validation_rows(self, entry: Entry) -> None:
        splits = self._splits(entry.candidates[0][0])
        if not isinstance(splits, Splits) or splits.val:
            return
        if entry.num_trials > 1:
            raise InputError(
                f"{entry.method.name} has a grid, but {entry.dataset.name} has no validation rows to "
                "choose on. Fix the values with `set`, or report every point with `sweep`."
            )
        if not entry.config.get("threshold_folds"):
            raise InputError(
                f"--keep_winner chooses on validation rows, and {entry.dataset.name} has none. Give it some, "
                "or keep every model with --keep_models."
            )

    def _splits(self, run: Run) -> Splits | Exception:
        """The rows that all methods share, or why they cannot be read."""
        key = run.dataset, run.repeat.fold
        if key not in self._rows:
            try:
                with warnings_only(*_LOGS_OF_ONE_RUN):
                    self._rows[key] = read_splits(run.config, run.dataset)
            except Exception as error:
                self._rows[key] = error
                log.warning(
                    "%s cannot be read, so only its finished runs count: %s", run.dataset, _summarise(error)
                )
        return self._rows[key]

    def _settle(self, run: Run, wait: bool = False) -> None:
        """Bring a run to its end, unless another process is at it; with `wait`, see that one out."""
        self._seen.add(run)
        with suppress(Timeout), _lock_of(run).acquire(blocking=wait, poll_interval=1):
            splits, outcome = self._splits(run), read_outcome(run)
            if outcome and outcome.error and outcome.ended >= self._started:
                return
            if outcome and not outcome.error and self._still_holds(outcome, splits):
                return
            log.info("[%d/%d] %s", len(self._seen), self.num_runs, run)
            self._train(run, splits, resume=outcome is None).write()

    def _still_holds(self, outcome: Outcome, splits: Splits | Exception) -> bool:
        if isinstance(splits, Exception):
            # A finished run is not given up because its data is out of reach.
            return True
        if outcome.record["data_hashes"] != splits.hashes:
            log.warning("The data has changed since %s was trained, so it is trained again.", outcome.run)
            return False
        return not self.keep_models or RunFolder(outcome.run.folder).model.is_file()

    def _train(self, run: Run, splits: Splits | Exception, resume: bool) -> Outcome:
        started, failure = time.process_time(), None
        try:
            if isinstance(splits, Exception):
                raise splits.with_traceback(None)
            self._fit(run, splits, resume)
        except Exception as error:
            failure = _summarise(error)
            write_text(run.folder / "error.txt", traceback.format_exc())
            if error is not splits:
                log.warning("%s failed: %s", run, failure)
        return Outcome(run, time.time(), time.process_time() - started, failure)

    def _fit(self, run: Run, splits: Splits, resume: bool) -> None:
        folder = RunFolder(run.folder)
        config = _with_wandb_names(run.config, str(run), run.method, run.dataset, self.experiment)
        resume = (
            resume and folder.last().is_file() and folder.read_record().get("data_hashes") == splits.hashes
        )
        if not resume:
            rmtree(run.folder, ignore_errors=True)
        # The checkpoint has the rest of the config, but the device and the loggers may be others now.
        config, last = ({"trainer": config["trainer"]}, folder.last()) if resume else (config, None)
        options = ["--run_dir", str(run.folder)]
        fit([config], options, ckpt_path=last, splits=splits, save_model=self.keep_models)
        if not folder.scores("test").is_file():
            raise InputError("No test row was scored. Remove trainer.limit_test_batches.")
        for checkpoint in run.folder.glob("*.ckpt"):
            if checkpoint != folder.model:
                checkpoint.unlink()


def keep_winners(plan: Plan, datasets: Collection[str]) -> dict[str, Path]:
    """The `best.ckpt` of each named data set's winner, by a title. One with pending runs has none yet.

    Its first run is trained once more, with a report, in a folder apart: no table changes, and the other
    runs need never write a model.
    """
    models = {}
    for result in gather(plan):
        if result.dataset.name not in datasets:
            continue
        if not (winner := result.winner()):
            log.warning(
                "%s has no winner yet: it needs every run ended, and a validation score.", result.dataset.name
            )
            continue
        first = next(iter(winner.finished.values())).run
        config = merge(first.config, {"report": {"enabled": True}})
        run = replace(first, config=config, root=plan.folder / "winners")
        entry = replace(winner.entry, grid=[[[run]]])
        Runner([entry], plan.experiment.name, keep_models=True).run()
        if (outcome := read_outcome(run)) and outcome.error:
            raise InputError(f"The winner, {run}, could not be trained again: {outcome.error}")
        if outcome:
            models[f"{run.dataset}, {run.method}"] = RunFolder(run.folder).model
    return models


def log_tables(plan: Plan, tables: dict[str, Sequence[dict[str, Any]]]) -> None:
    """Log each list of records as a W&B table, if the experiment's runs log to W&B."""
    config, name = plan.entries[0].candidates[0][0].config, plan.experiment.name
    if not any(map(_is_wandb, as_list(config["trainer"].get("logger")))):
        return
    folder = RunFolder(plan.folder / "summary")
    trainer = RunParser("fit", _with_wandb_names(config, name, "tables", "tables", name)).make("trainer")
    logger = next(logger for logger in as_list(trainer.logger) if hasattr(logger, "log_table"))
    with closing_wandb(folder), survivable("Logging the tables to W&B"):
        attached: Any = make_safe(logger, folder)
        for key, records in tables.items():
            if records:
                attached.log_table(
                    key, columns=list(records[0]), data=[list(row.values()) for row in records]
                )


def _with_wandb_names(config: Config, name: str, group: str, job_type: str, experiment: str) -> Config:
    """The config, with these names for its W&B run if it has one."""
    loggers = as_list(config["trainer"].get("logger"))
    if not any(map(_is_wandb, loggers)):
        return config
    # W&B refuses a job type or a tag of more than 64 characters.
    names = {
        "name": name,
        "dict_kwargs": {"group": group, "job_type": job_type[:64], "tags": [experiment[:64]]},
    }
    named = [merge(logger, names) if _is_wandb(logger) else logger for logger in loggers]
    return merge(config, {"trainer": {"logger": named}})


def _is_wandb(logger: object) -> bool:
    return isinstance(logger, dict) and "class_path" in logger and class_name(logger) == "WandbLogger"


def read_splits(config: Config, name: str) -> Splits:
    """The rows of a data set, which must have some to test on."""
    setup = set_up(config)
    if (splits := setup.splits) is None:
        data = make_data(setup.parser)
        data.prepare_data()
        splits = data.splits
    if not splits.test:
        raise InputError(f"{name} has no test rows to compare on. Set data.test, or use `folds`.")
    return splits


def _lock_of(run: Run) -> BaseFileLock:
    """Held by the process that has the run to itself. The system frees the lock of a process that dies."""
    name = hashlib.sha256(run.folder.relative_to(run.root).as_posix().encode()).hexdigest()[:16]
    return FileLock(run.root / ".locks" / name)


def _summarise(error: Exception) -> str:
    message = " ".join(str(error).split())
    return message if isinstance(error, InputError) else f"{type(error).__name__}: {message}"
