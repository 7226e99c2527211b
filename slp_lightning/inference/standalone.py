"""`slp_runtime`, the package in an exported folder: the files that it holds, and its command line.

This module is its `__main__`, which checks the model on its samples, labels files, or serves it.
"""

# ruff: noqa: T201

import logging
import re
import sys
from argparse import SUPPRESS, ArgumentParser
from dataclasses import fields
from pathlib import Path
from typing import Any, get_args

from slp_lightning.errors import InputError
from slp_lightning.runtime.model import Model, disagreements
from slp_lightning.runtime.options import PredictOptions, ServeOptions

PACKAGE = "slp_runtime"
SHIPPED = (
    "data/__init__.py",
    "data/formats/**/*.py",
    "errors.py",
    "inference/__init__.py",
    "inference/batch.py",
    "preprocessing/*.py",
    "reranking/*.py",
    "reranking/sources/*.py",
    "runtime/**/*.py",
    "runtime/server/page.html",
    "utils/__init__.py",
    "utils/class_paths.py",
    "utils/files.py",
    "utils/limits.py",
    "utils/logging.py",
    "utils/matrices.py",
)
"""The files that an export holds as `slp_runtime`. They import no torch, and nothing else of this package."""

# Apart from requirements.txt, as they would double the size of a server's image.
_FOR_FILES = "requirements-predict.txt"
_READERS = (
    *("charset-normalizer>=3.4", "defusedxml>=0.7", "openpyxl>=3.1", "platformdirs>=4", "pyarrow>=17"),
    *("python-dateutil>=2.9", "pyyaml>=6", "xopen>=2.0"),
)
_READING = (
    *("text_columns", "image_column", "feature_columns", "id_column", "image_root"),
    *("delimiter", "encoding", "sheet"),
)
_SOURCE = Path(__file__).parents[1]
_OWN_IMPORT = re.compile(r"^(\s*from )slp_lightning\b", re.MULTILINE)


def write_package(folder: Path) -> None:
    """Copy the `SHIPPED` files under the name `slp_runtime`, whose own names are the runtime's."""
    package = folder / PACKAGE
    copies = {path.relative_to(_SOURCE): path for pattern in SHIPPED for path in _SOURCE.glob(pattern)}
    copies |= {Path("__init__.py"): _SOURCE / "runtime/__init__.py", Path("__main__.py"): Path(__file__)}
    for name, source in copies.items():
        copy = package / name
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_text(
            _OWN_IMPORT.sub(rf"\1{PACKAGE}", source.read_text(encoding="utf-8")), encoding="utf-8"
        )
    (package / _FOR_FILES).write_text("\n".join([*_READERS, ""]), encoding="utf-8")


def _parser() -> ArgumentParser:
    parser = ArgumentParser(prog="python -m slp_runtime", description="Check the model on its samples.")
    commands = parser.add_subparsers(dest="command")
    predict = commands.add_parser("predict", help="Label files instead.", argument_default=SUPPRESS)
    add = predict.add_argument
    add("--data.predict", dest="source", required=True, help="A file, a folder of files, or a glob.")
    add("--output", default="predictions.csv", help="A .csv, .tsv, .jsonl or .parquet file, or a folder/.")
    add("--overwrite", action="store_true", default=False, help="Replace an output, unless it is an input.")
    _add_options(predict, PredictOptions)
    add("--data.batch_size", dest="batch_size", type=int, help="How many rows are scored at once.")
    add("--data.header", choices=("true", "false"), help="Whether the table has a row of column names.")
    for name in _READING:
        add(f"--data.{name}", metavar="TEXT", help="How to read the rows, where that differs from training.")
    _add_options(commands.add_parser("serve", help="Answer requests over HTTP instead."), ServeOptions)
    return parser


def _add_options(parser: ArgumentParser, options: Any) -> None:
    """An option for each field of a dataclass, whose docstring describes each in a single line."""
    helps = dict(re.findall(r"(\w+): (.+)", options.__doc__ or ""))
    for one in fields(options):
        kind = next((kind for kind in (int, float) if kind in (one.type, *get_args(one.type))), str)
        how: Any = {"action": "store_true"} if one.type is bool else {"type": kind}
        text = helps.get(one.name, "") + (f" Default: {one.default}." if one.default else "")
        parser.add_argument(f"--{one.name}", default=one.default, help=text, **how)


def _predict(folder: Path, source: str, output: str, overwrite: bool, **given: Any) -> None:
    if not (source and output):
        raise InputError("--data.predict or --output is empty. Give it a value; the working folder is `.`.")
    reading = {name.removeprefix("data."): given.pop(name) for name in list(given) if "." in name}
    if "header" in reading:
        reading["header"] = reading["header"] == "true"
    logging.basicConfig(format="%(message)s", level=logging.INFO)
    try:
        from slp_lightning.data.formats import ReadOptions
        from slp_lightning.inference.batch import Labeller
        from slp_lightning.utils.files import guarding

        labeller = Labeller(Model(folder), ReadOptions(**reading), **given)
        with guarding(overwrite):
            for target, sources in labeller.plan(source, output).items():
                labeller.label_files(sources, target)
    except ModuleNotFoundError as error:
        needed = folder / PACKAGE / _FOR_FILES
        raise InputError(f"`predict` needs more libraries ({error}). Run: pip install -r {needed}") from None
    print("\n".join(labeller.summary(source, output)))


def main(folder: Path) -> int:
    given = vars(_parser().parse_args())
    try:
        if (command := given.pop("command")) == "predict":
            _predict(folder, **given)
            return 0
        if command == "serve":
            from slp_lightning.runtime.server import run_server

            run_server(Model, folder, ServeOptions(**given))
            return 0
        found = disagreements(folder)
    except (InputError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    print("\n".join(found) or "The model gives the recorded output for every sample.")
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main(Path(__file__).parents[1]))
