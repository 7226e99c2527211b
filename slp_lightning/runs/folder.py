"""A run's folder: the names of its files, claiming it for one run, and reading its scores."""

import json
import logging
import platform
import re
import shlex
import subprocess
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from datetime import datetime
from functools import cache
from importlib.metadata import version
from pathlib import Path
from shutil import rmtree
from typing import TYPE_CHECKING, Any
from zipfile import BadZipFile

import numpy as np
import yaml
from filelock import FileLock, Timeout

from slp_lightning import __version__
from slp_lightning.errors import InputError
from slp_lightning.runs.config import Config, nest
from slp_lightning.utils.files import require_free, require_unread, write_json, write_text

if TYPE_CHECKING:
    from slp_lightning.evaluation.scores import Scores

log = logging.getLogger(__name__)

_RUN_FILES = re.compile(
    r"run\.json|config\.yaml|metrics\.json|report\.html|labels\.csv|(val|test)_scores\.npz"
    r"|best\.ckpt(\.private)?|(last|best_epoch)(-\d+)?\.ckpt",
    re.IGNORECASE,
)
_LIBRARIES = ("torch", "lightning", "torchvision", "transformers", "timm", "numpy", "scikit-learn")


class RunFolder:
    """The paths of the files in a run's folder."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.config = path / "config.yaml"
        self.record = path / "run.json"
        self.model = path / "best.ckpt"
        self.metrics = path / "metrics.json"
        self.report = path / "report.html"
        self.label_table = path / "labels.csv"
        self.logs = path / "logs"
        self.replaced: list[Path] = []
        """An earlier run's files, which `start` moves `aside` until this run has something to keep."""
        self.aside = path / ".replaced"

    def last(self, member: int = 0) -> Path:
        return self.path / (f"last-{member + 1}.ckpt" if member else "last.ckpt")

    def best_epoch(self, member: int = 0) -> Path:
        return self.path / (f"best_epoch-{member + 1}.ckpt" if member else "best_epoch.ckpt")

    def scores(self, split: str) -> Path:
        return self.path / f"{split}_scores.npz"

    def start(self, config: Config, record: dict[str, Any]) -> None:
        """Write the run's first files. An earlier run's go only now, when the rows have been read."""
        for path in self.replaced:
            require_unread(path)
        rmtree(self.aside, ignore_errors=True)
        for path in sorted(self.replaced, key=self.record.__eq__):
            self.aside.mkdir(exist_ok=True)
            path.replace(self.aside / path.name)
        # Before any other file, since it is what marks them as a run's.
        self.update_record(record)
        self.write_config(config)

    @property
    def has_results(self) -> bool:
        return any(path.exists() for path in (self.model, self.last(), self.metrics))

    def undo_start(self) -> None:
        """Remove the files of a run that has no results, and bring back those that it has moved aside."""
        for path in _run_files(self):
            path.unlink()
        for path in list(self.aside.glob("*")):
            path.replace(self.path / path.name)
        rmtree(self.aside, ignore_errors=True)

    def write_config(self, config: Config) -> None:
        write_text(self.config, yaml.safe_dump(nest(config), sort_keys=False, allow_unicode=True))

    def update_record(self, entries: dict[str, Any]) -> None:
        """Add to `run.json`, which holds the facts of a run that are not settings or metrics."""
        write_json(self.record, {**self.read_record(), "versions": _versions(), **entries})

    def read_record(self) -> dict[str, Any]:
        return json.loads(self.record.read_text(encoding="utf-8")) if self.record.is_file() else {}


class Detail(str):
    """A note for the report and `run.json`, which the terminal has said already or can do without."""


@dataclass
class RunResult:
    """What a command found and wrote.

    Attributes:
        files: The paths that were written, by what they hold.
        notes: What a reader of the metrics should know.
        evidence: The splits to show, each with its rows in words. The last says most about single labels.
        estimate: A sentence on what to expect on new rows.
        at_half: Whether to show the F1 at 0.5 too, as papers do.
    """

    metrics: dict[str, float | None] = field(default_factory=dict)
    files: dict[str, Path] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    group_sizes: dict[str, int] = field(default_factory=dict)
    evidence: dict[str, str] = field(default_factory=dict)
    estimate: str = ""
    at_half: bool = False

    def covered_labels(self, split: str, group: str = "all") -> tuple[int | None, int]:
        """How many of a group's labels are on a row of the split, if that is known, and how many it has."""
        size = sum(self.group_sizes.values()) if group == "all" else self.group_sizes[group]
        share = self.metrics.get(f"{split}/{'' if group == 'all' else f'{group}/'}covered_share")
        return None if share is None else round(share * size), size


@contextmanager
def claimed(run_dir: str | Path | None, resuming: bool = False) -> Iterator[RunFolder]:
    """Hold a folder for one run. If it fails before it has anything to keep, the folder is as it was."""
    stem = f"{datetime.now():%Y%m%d-%H%M%S}-{uuid.uuid4().hex[:4]}"
    folder = RunFolder(Path(run_dir or Path("runs") / stem).expanduser())
    lock = FileLock(folder.path / ".lock")
    existed, had_logs = folder.path.exists(), folder.logs.exists()
    try:
        folder.path.mkdir(parents=True, exist_ok=True)
        lock.acquire(blocking=False)
    except Timeout:
        raise InputError(
            f"Another run is using {folder.path}. Wait for it, or choose another --run_dir."
        ) from None
    except OSError as error:
        raise InputError(
            f"Cannot write to {folder.path} ({error.strerror}). Choose another --run_dir."
        ) from error

    try:
        if folder.aside.exists() and not folder.has_results:
            folder.undo_start()  # That of a run which was killed.
        found = _run_files(folder)
        was_killed = _is_a_record(folder.record) and not folder.has_results
        if resuming or was_killed:
            # These two are written after the metrics, so before that they are somebody else's.
            require_free([] if folder.metrics.exists() else [folder.report, folder.label_table])
        else:
            resume = f" To resume its run:\n{resume_command(folder)}" if folder.last().exists() else ""
            require_free(found, resume)
        folder.replaced = [] if resuming else found
        for draft in folder.path.glob(f".*.{'[0-9a-f]' * 8}.part"):
            draft.unlink()
        try:
            yield folder
        except BaseException as error:
            if folder.last().exists() and not isinstance(error, InputError):
                log.warning("The run has stopped early. Resume it with:\n%s", resume_command(folder))
            if (folder.aside.exists() or not found) and not folder.has_results:
                folder.undo_start()
                if not had_logs:
                    rmtree(folder.logs, ignore_errors=True)
            raise
        finally:
            rmtree(folder.aside, ignore_errors=True)
    finally:
        lock.release()
        with suppress(OSError):
            Path(lock.lock_file).unlink(missing_ok=True)
            if not existed:
                folder.path.rmdir()


@cache
def _versions() -> dict[str, str]:
    libraries = {library: version(library) for library in _LIBRARIES}
    return {"slp_lightning": __version__, "python": platform.python_version(), **libraries}


def _run_files(folder: RunFolder) -> list[Path]:
    return sorted(path for path in folder.path.iterdir() if _RUN_FILES.fullmatch(path.name))


def _is_a_record(path: Path) -> bool:
    with suppress(OSError, ValueError, LookupError, TypeError):
        return "slp_lightning" in json.loads(path.read_bytes())["versions"]
    return False


def resume_command(folder: RunFolder) -> str:
    return command_line("fit", "--ckpt_path", str(folder.last()))


def command_line(*arguments: str) -> str:
    """A command of this program, ready to paste."""
    program = ["python", sys.argv[0]] if Path(sys.argv[0]).name == "train.py" else ["slp-lightning"]
    # Windows' shells do not know single quotes.
    join = subprocess.list2cmdline if platform.system() == "Windows" else shlex.join
    return join([*program, *arguments])


def stored_scores(checkpoint: dict[str, Any], ckpt_path: Path, path: Path, fix: str) -> "Scores":
    """The scores at `path`, if this checkpoint gave them. `fix` ends each error."""
    # Imported late, so that `inspect` does not wait for scipy.special.
    from slp_lightning.evaluation.scores import Scores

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
