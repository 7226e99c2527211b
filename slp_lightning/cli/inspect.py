"""`inspect`: what a labelled file holds, and how it would be read."""

import argparse
import json
import logging
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, fields
from math import ceil
from typing import NoReturn

from slp_lightning.data.formats import ReadOptions, read_rows
from slp_lightning.data.summary import Summary, summarise
from slp_lightning.errors import InputError, did_you_mean, some_of

_READING_HELP = {
    "text_columns": "the columns that hold the text, separated by commas; several are joined",
    "image_column": "the column that holds image paths",
    "feature_columns": "the columns of a feature table (default: all with no other role)",
    "label_columns": "one column of label names, or a yes/no column for each: a,b,c or tag_* or first..last",
    "label_separator": "what stands between the labels in a cell: a character, 'space' or 'none'",
    "id_column": "the column that names each row",
    "group_column": "the column whose equal values stay in one split",
    "image_root": "the folder that image paths are relative to (default: the file's own)",
    "label_aliases": "a YAML, JSON or CSV file that maps labels to the names they are merged into",
    "delimiter": "what stands between the cells of a CSV file",
    "encoding": "the encoding of a file that is not Unicode (default: Windows-1252)",
    "sheet": "the sheet of a workbook",
}
_SHOWN_LABELS = 40
_BAR_WIDTH = 30


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message[0].upper()}{message[1:]}. `inspect --help` lists the options.")


def run(args: list[str]) -> None:
    """Print the summary of the file that the arguments name."""
    settings = _parse(args)
    options = ReadOptions(**{item.name: getattr(settings, item.name) for item in fields(ReadOptions)})
    with _options_without_prefix():
        rows = read_rows(settings.path, options, kind=settings.kind)
    summary = summarise(rows, settings.head_min_rows, settings.medium_min_rows)
    if settings.json:
        print(json.dumps(asdict(summary), indent=2))
        return
    text = "\n".join(_report(summary, settings))
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding))


def _parse(args: list[str]) -> argparse.Namespace:
    parser = _Parser(
        prog="slp-lightning inspect", description="Show what a labelled file holds.", allow_abbrev=False
    )
    parser.add_argument("path", help="a table, a VOC folder, or a COCO, ARFF, LIBSVM or .mat file")
    parser.add_argument("--json", action="store_true", help="print one JSON object, with every label")
    parser.add_argument(
        "--head_min_rows", type=int, default=100, metavar="N", help="head labels (default: 100)"
    )
    parser.add_argument(
        "--medium_min_rows", type=int, default=20, metavar="N", help="medium labels (default: 20)"
    )
    reading = parser.add_argument_group("reading (each is found from the file, unless given)")
    reading.add_argument("--kind", choices=["text", "image", "table"], help="the kind of input")
    reading.add_argument("--header", type=_boolean, metavar="true|false", help="whether columns have names")
    for name, text in _READING_HELP.items():
        reading.add_argument(
            f"--{name}", type=_names if name.endswith("columns") else str, metavar="X", help=text
        )

    # Options copied from a `fit` command work too.
    settings, unknown = parser.parse_known_args([re.sub(r"^--data\.", "--", arg) for arg in args])
    if unknown:
        known = [f"--{name}" for name in vars(settings) if name != "path"]
        wrong = next((arg.partition("=")[0] for arg in unknown if arg.startswith("-")), unknown[0])
        raise InputError(
            f"inspect does not take {wrong!r}.{did_you_mean(wrong, known)} See `inspect --help`."
        )
    if settings.medium_min_rows > settings.head_min_rows:
        raise InputError(f"--medium_min_rows must not exceed --head_min_rows, {settings.head_min_rows}.")
    return settings


def _boolean(text: str) -> bool:
    if text.lower() not in ("true", "false", "yes", "no"):
        raise argparse.ArgumentTypeError(f"{text!r} is neither true nor false")
    return text.lower() in ("true", "yes")


def _names(text: str) -> list[str] | str:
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


def _report(summary: Summary, settings: argparse.Namespace) -> Iterator[str]:
    yield f"Rows                 {summary.rows:,} ({summary.kind})"
    yield f"Labels               {len(summary.label_counts):,} ({summary.labels_per_row:.2f} a row)"
    yield f"Rows without labels  {summary.unlabelled_rows:,}"
    if summary.unknown_entries:
        yield f"Unknown entries      {summary.unknown_entries:,}"
    if features := summary.features:
        yield (
            f"Features             {features.columns:,}: {features.numeric:,} numeric, {features.nominal:,} "
            f"nominal; {features.constant:,} constant; {features.missing_values:,} missing values"
        )
    head, medium = settings.head_min_rows, settings.medium_min_rows
    ranges = {
        "head": f"{head} rows or more",
        "medium": f"{medium} to {head - 1} rows",
        "tail": f"under {medium} rows",
    }
    for group, names in summary.groups.items():
        yield f"{group.capitalize() + ' labels':21}{len(names):,} ({ranges[group]})"
    yield from _label_table(summary)
    if summary.co_occurrences:
        yield "\nStrongest co-occurrences (rows with both, and their share of the rows with either)"
    for pair in summary.co_occurrences:
        yield f"  {pair.rows:>7,}  {pair.jaccard:>4.0%}  {' + '.join(map(_printable, pair.labels))}"
    yield "\nChecks"
    yield from (f"  {line}" for line in _checks(summary))


def _label_table(summary: Summary) -> Iterator[str]:
    group_of = {name: group for group, names in summary.groups.items() for name in names}
    most = max(summary.label_counts.values(), default=1) or 1
    block = "█" if (sys.stdout.encoding or "").lower().startswith("utf") else "#"
    lines = []
    for name, count in summary.label_counts.items():
        bar = block * ceil(_BAR_WIDTH * count / most)
        lines.append(f"  {count:>7,}  {group_of[name]:6}  {bar:{_BAR_WIDTH}}  {_printable(name)}")
    if len(lines) > _SHOWN_LABELS + 1:
        lines[_SHOWN_LABELS - 10 : -10] = [
            f"      ...  {len(lines) - _SHOWN_LABELS:,} more; --json lists all"
        ]
    yield "\nRows with each label"
    yield from lines


def _checks(summary: Summary) -> Iterator[str]:
    if summary.similar_labels:
        sets = some_of(" / ".join(names) for names in summary.similar_labels)
        yield f"Labels that differ only in case or spacing: {sets}. --label_aliases merges them."
    else:
        yield "No labels differ only in case."
    if (duplicates := summary.duplicates).rows:
        yield (
            f"Duplicate rows: {duplicates.rows:,}, of which {duplicates.with_other_labels:,} with other "
            f"labels than the first. For example, ids {some_of(duplicates.examples[0])}."
        )
    else:
        yield "No duplicate rows."
    if summary.duplicate_ids:
        yield f"Rows that repeat an id: {summary.duplicate_ids:,}."
    if unseen := [name for name, count in summary.label_counts.items() if not count]:
        yield f"Labels on no row: {some_of(unseen)}."
    if missing := summary.missing_images:
        yield f"Missing images: {len(missing):,} ({some_of(missing, 5)}). --image_root names their folder."
    elif missing is not None:
        yield "No image is missing."


def _printable(name: str) -> str:
    """A label must not move the cursor or change the terminal's colours."""
    return name if name.isprintable() else repr(name)
