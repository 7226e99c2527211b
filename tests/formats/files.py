"""One small set of tickets, and ways to save it."""

import csv
import io
import json

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq

IDS = ["007", "1e3", "NA", "t-4", "t-5"]
TEXTS = [
    "The café's login page hangs, again",
    'It says "card declined"; why?',
    "First line\nand a second line",
    "Thanks for the quick help",
    "Charged twice this month",
]
LABELS = [["bug", "login"], ["billing"], ["bug"], [], ["billing", "bug"]]
NAMES = ["billing", "bug", "login"]


def tickets(write_labels="|".join):
    return [["id", "text", "labels"], *map(list, zip(IDS, TEXTS, map(write_labels, LABELS), strict=True))]


def yes_no_tickets(yes=1, no=0):
    marks = [[yes if name in labels else no for name in NAMES] for labels in LABELS]
    return [
        ["id", "text", *NAMES],
        *([*row[:2], *own] for row, own in zip(tickets()[1:], marks, strict=True)),
    ]


def as_csv(grid, **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n", **dialect}).writerows(grid)
    return text.getvalue()


def write(path, content):
    """Save text, bytes, or a grid in the format of the suffix."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, list) and path.suffix == ".xlsx":
        book = openpyxl.Workbook()
        for row in content:
            book.active.append(row)
        book.save(path)
        return path
    if isinstance(content, list):
        if path.suffix in (".csv", ".tsv"):
            return write(path, as_csv(content, delimiter="," if path.suffix == ".csv" else "\t"))
        records = [dict(zip(content[0], row, strict=True)) for row in content[1:]]
        if path.suffix == ".parquet":
            pq.write_table(pa.Table.from_pylist(records), path)
            return path
        lines = "".join(json.dumps(record) + "\n" for record in records)
        content = lines if path.suffix == ".jsonl" else json.dumps(records, indent=1)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def labels_of(rows):
    return [sorted(rows.label_names[column] for column in row.nonzero()[0]) for row in rows.targets.toarray()]


def assert_tickets(rows):
    assert (rows.kind, rows.ids, rows.inputs, labels_of(rows)) == ("text", IDS, TEXTS, LABELS)
    assert rows.label_names == NAMES
