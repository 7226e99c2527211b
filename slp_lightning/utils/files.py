"""Writing files safely, and the folders for data and caches.

Before its work, a command passes its outputs to `require_free`. Every file is written through `atomic_path`.
"""

import errno
import json
import os
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NamedTuple

from platformdirs import user_cache_path

from slp_lightning.errors import InputError

_FULL = (errno.ENOSPC, errno.EDQUOT)


class _Command(NamedTuple):
    inputs: set[Path]
    overwrite: bool
    outputs: list[Path]


_command: ContextVar[_Command | None] = ContextVar("command", default=None)


@contextmanager
def guarding(overwrite: bool = False) -> Iterator[None]:
    """The span of one command, within which the files that it reads are safe from it."""
    outer = _command.get() or _Command(set(), overwrite, [])
    token = _command.set(outer._replace(inputs=set(outer.inputs)))
    try:
        yield
    except OSError as error:
        # A failed write does not say to which file, so the command's own folder stands in.
        if error.errno in _FULL and (error.filename or outer.outputs):
            error.filename = error.filename or str(outer.outputs[0].absolute().parent)
            error.strerror = f"{os.strerror(error.errno)}. Free space, or write elsewhere than"
        raise
    finally:
        _command.reset(token)


def protect(settings: Any) -> None:
    """Note a file as an input, or each file that is named anywhere in a block of settings."""
    if isinstance(settings, dict | list):
        for value in settings.values() if isinstance(settings, dict) else settings:
            protect(value)
    elif isinstance(settings, str | Path) and (command := _command.get()):
        # Unlike pathlib, these two take any string.
        path = os.path.expanduser(settings)  # noqa: PTH111
        if os.path.isfile(path):  # noqa: PTH113
            command.inputs.add(Path(path).absolute())


def protect_inputs_of(config: dict[str, Any]) -> None:
    """Note the files that a run's config reads."""
    protect([config.get(block) for block in ("data", "model", "ensemble")])


def require_free(outputs: Iterable[Path], advice: str = "") -> None:
    """Refuse an output that exists, unless the command has `--overwrite` and does not read it."""
    command = _command.get()
    for path in outputs:
        require_unread(path)
        if path.exists() and not (command and command.overwrite):
            raise InputError(
                f"{path} exists already. Write elsewhere, or replace it with --overwrite.{advice}"
            )


def require_unread(path: Path) -> None:
    """Note an output of the command, and refuse it if it is also an input."""
    if command := _command.get():
        command.outputs.append(path)
    inputs = command.inputs if command and path.exists() else ()
    if any(source.exists() and path.samefile(source) for source in inputs):
        raise InputError(
            f"This would overwrite {path}, which the command or its model reads as input. Write elsewhere."
        )


def require_csv_output(output: Path) -> None:
    if output.suffix.lower() != ".csv" or output.is_dir():
        raise InputError(f"--output is {str(output)!r}, but must be a file whose name ends in .csv.")
    require_free([output])


def cache_dir() -> Path:
    """The folder for what can be computed again: `SLP_CACHE_DIR`, or the user's cache."""
    return Path(os.environ.get("SLP_CACHE_DIR") or user_cache_path("slp_lightning")).expanduser()


def data_dir() -> Path:
    """The folder of the public data sets: `SLP_DATA_DIR`, or `data` in the cache. It may be read-only."""
    return Path(os.environ.get("SLP_DATA_DIR") or cache_dir() / "data").expanduser()


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Yield a path to write to, which becomes `path` only if the block succeeds."""
    require_unread(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    # A sibling, because a rename is atomic only within one file system.
    token = uuid.uuid4().hex[:8]
    draft = path.with_name(f".{path.name}.{token}.part")
    try:
        yield draft
        with draft.open("rb+") as written:
            os.fsync(written.fileno())
    except BaseException as error:
        draft.unlink(missing_ok=True)
        if isinstance(error, OSError) and error.errno in _FULL:
            error.filename = str(path)
        raise
    try:
        draft.replace(path)
    except OSError as error:
        # Windows refuses while another program has the old file open. The work must not be lost for that.
        with suppress(OSError):
            draft = draft.rename(path.with_stem(f"{path.stem}-{token}"))
        raise type(error)(
            f"Could not replace {path} ({error.strerror}); another program may have it open. The new file is "
            f"whole, and is kept as {draft}."
        ) from error


def write_text(path: Path, text: str) -> None:
    """Write UTF-8 text, whole or not at all."""
    with atomic_path(path) as draft:
        draft.write_text(text, encoding="utf-8")


def write_json(path: Path, content: Any) -> None:
    write_text(path, json.dumps(content, indent=2, ensure_ascii=False, allow_nan=False) + "\n")
