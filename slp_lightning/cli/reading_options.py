"""The options of the commands that read a file without a model."""

import argparse
import json
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from typing import Any, NoReturn

from slp_lightning.data.formats import ReadOptions, Rows, read_rows
from slp_lightning.errors import InputError, did_you_mean

_CUTOFF = "the least share or count of votes that is a yes"
_HELP = {
    "text_columns": "the columns that hold the text, separated by commas; several are joined",
    "image_column": "the column that holds image paths",
    "feature_columns": "the columns of a feature table (default: all with no other role)",
    "nominal_columns": "feature columns whose values are categories although they look like numbers",
    "label_columns": "one column of label names, or a yes/no column for each: a,b,c or tag_* or first..last",
    "label_separator": "what stands between the labels in a cell: a character, 'space' or 'none'",
    "unclear_labels": "what -1, NaN or a blank means: yes, no or unknown, or as in unknown=-1,no=blank",
    "id_column": "the column that names each row",
    "group_column": "the column whose equal values stay in one split",
    "image_root": "the folder that image paths are relative to (default: the file's own)",
    "label_aliases": "a YAML, JSON or CSV file that maps labels to the names they are merged into",
    "delimiter": "what stands between the cells of a CSV file",
    "encoding": "the encoding of a file that is not Unicode (default: Windows-1252)",
    "sheet": "the sheet of a workbook",
}


class CommandParser(argparse.ArgumentParser):
    """A command's options. A mistake is an `InputError`."""

    def __init__(self, command: str, description: str, usage: str | None = None) -> None:
        super().__init__(f"slp-lightning {command}", usage, description, allow_abbrev=False)
        self._command = command

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message[0].upper()}{message[1:]}. `{self._command} --help` lists the options.")


class FileCommandParser(CommandParser):
    """Takes a labelled file and the options for reading it."""

    def __init__(self, command: str, description: str) -> None:
        super().__init__(command, description)
        self.add_argument("path", help="a table, a VOC folder, or a COCO, ARFF, LIBSVM or .mat file")
        add = self.add_argument_group("reading (each is found from the file, unless given)").add_argument
        add("--kind", choices=["text", "image", "table"], help="the kind of input")
        add("--header", type=_boolean, metavar="true|false", help="whether columns have names")
        add("--label_cutoff", type=float, metavar="X", help=_CUTOFF)
        for name, text in _HELP.items():
            add(f"--{name}", type=_type_of(name), metavar="X", help=text)

    def parse(self, args: list[str]) -> argparse.Namespace:
        # Options copied from a `fit` command work too.
        args = [arg.removeprefix("--data.train=") for arg in args if arg != "--data.train"]
        settings, unknown = self.parse_known_args([re.sub(r"^--data\.", "--", arg) for arg in args])
        if unknown:
            known = [f"--{name}" for name in vars(settings) if name != "path"]
            wrong = next((arg.partition("=")[0] for arg in unknown if arg.startswith("-")), unknown[0])
            raise InputError(
                f"{self._command} does not take {wrong!r}.{did_you_mean(wrong, known)} "
                f"See `{self._command} --help`."
            )
        return settings


def read_named_file(settings: argparse.Namespace) -> Rows:
    """The rows of the file that a `FileCommandParser` was given."""
    options = ReadOptions(**{item.name: getattr(settings, item.name) for item in fields(ReadOptions)})
    with _options_without_prefix():
        return read_rows(settings.path, options, kind=settings.kind)


def fit_options(settings: argparse.Namespace) -> list[str]:
    """The options with which `fit` reads the file in the same way."""
    options = ["--data", f"{settings.kind.title()}Files"] if settings.kind else []
    options += ["--data.train", settings.path]
    for item in fields(ReadOptions):
        if (value := getattr(settings, item.name)) is not None:
            options += [f"--data.{item.name}", value if isinstance(value, str) else json.dumps(value)]
    return options


def add_input_options(group: Any, labelled: bool = False) -> None:
    """The options that bear on a file, by default one without labels, under the names that `fit` has."""
    group.add_argument(
        "--data.header", dest="header", type=_boolean, metavar="true|false", help="whether columns have names"
    )
    if labelled:
        group.add_argument("--data.label_cutoff", dest="label_cutoff", type=float, metavar="X", help=_CUTOFF)
    for name, text in _HELP.items():
        if (labelled or "label" not in name) and name != "group_column":
            group.add_argument(f"--data.{name}", dest=name, type=_type_of(name), metavar="X", help=text)


def _type_of(option: str) -> Any:
    return column_names if option.endswith("columns") else str


def _boolean(text: str) -> bool:
    if text.lower() not in ("true", "false", "yes", "no"):
        raise argparse.ArgumentTypeError(f"{text!r} is neither true nor false")
    return text.lower() in ("true", "yes")


def column_names(text: str) -> list[str] | str:
    """Column names, which `fit` also takes as a list in brackets."""
    if not (text.startswith("[") and text.endswith("]")):
        return text
    return [name.strip().strip("'\"") for name in text[1:-1].split(",")]


@contextmanager
def _options_without_prefix() -> Iterator[None]:
    """The readers name their options as `fit` takes them, in notes and in errors."""
    make_record = logging.getLogRecordFactory()

    def make_plain_record(*args: object, **kwargs: object) -> logging.LogRecord:
        record = make_record(*args, **kwargs)
        record.msg = str(record.msg).replace("--data.", "--")
        return record

    logging.setLogRecordFactory(make_plain_record)
    try:
        yield
    except InputError as error:
        raise InputError(str(error).replace("--data.", "--")) from None
    finally:
        logging.setLogRecordFactory(make_record)
