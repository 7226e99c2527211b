"""What commands show: their notes and stages on standard error, and the tables with which they end."""

import json
import logging
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from slp_lightning.evaluation.titles import HEADLINE_KEYS, TITLES
from slp_lightning.utils.logging import duration, launcher_rank, stages

if TYPE_CHECKING:
    from slp_lightning.runs.folder import RunResult
    from slp_lightning.tools.diff import Diff, LabelChange, MetricChange

_AT_HALF = ("micro_f1", "macro_f1")
_LABELS_SHOWN, _ROWS_SHOWN, _LETTERS_SHOWN = 8, 5, 70
# Seconds between redraws, before a stage's first plain line, and between its later ones at most.
_TICK, _FIRST, _LONGEST = 0.2, 1.0, 30.0


class Display(logging.Handler):
    """On a terminal, the stage is one line, redrawn under the notes. A file gets a line now and then."""

    def __init__(self) -> None:
        super().__init__()
        self.stream, self.is_live = sys.stderr, sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
        self._drawn = ""

    def emit(self, record: logging.LogRecord) -> None:
        # The end of a stage is a debug record. After the last, the command may print its result.
        if record.levelno >= logging.INFO or not stages:
            self.draw("")
        if record.levelno >= logging.INFO:
            prefix = "Warning: " if record.levelno >= logging.WARNING else ""
            # Not `self.stream`: Lightning's bar swaps `sys.stderr` to print above itself.
            print(prefix + record.getMessage(), file=sys.stderr)

    def tick(self) -> None:
        with self.lock, suppress(OSError):  # type: ignore[union-attr]
            if not (now := list(stages)) or sys.stderr is not self.stream:
                self.draw("")
                return
            # Deeper stages come and go too fast to read.
            ages = {stage: time.monotonic() - stage.started for stage in now[:3]}
            line = f"{' > '.join(stage.text for stage in ages)} [{duration(ages[now[0]])}]"
            if self.is_live and ages[now[0]] >= _TICK:
                self.draw(line[: (os.get_terminal_size(self.stream.fileno()).columns or 80) - 1])
            elif any(ages[one] >= min(_FIRST + 4 * one.shown, one.shown + _LONGEST) for one in now[:2]):
                print(line, file=self.stream)
                for stage, age in ages.items():
                    stage.shown = age

    def draw(self, line: str) -> None:
        if line != self._drawn:
            # The cursor goes back, so that whatever a library prints starts at the margin.
            print(line.ljust(len(self._drawn)), end="\r", file=self.stream, flush=True)
            self._drawn = line


@contextmanager
def showing_progress() -> Iterator[None]:
    """Of several processes, only the first shows anything but errors."""
    logger, display, ended = logging.getLogger("slp_lightning"), Display(), threading.Event()

    def watch() -> None:
        while not launcher_rank() and not ended.wait(_TICK):
            display.tick()

    level, watcher = logger.level, threading.Thread(target=watch, daemon=True)
    logger.setLevel(logging.ERROR if launcher_rank() else logging.DEBUG if display.is_live else logging.INFO)
    logger.addHandler(display)
    watcher.start()
    try:
        yield
    finally:
        ended.set()
        watcher.join()
        display.draw("")
        logger.removeHandler(display)
        logger.setLevel(level)


def show_run(result: "RunResult") -> None:
    """Show the result of a command that may run in several processes, from the first only."""
    if not launcher_rank():
        show_result(result)


def show_result(result: "RunResult") -> None:
    """The notes, and then a scored run's table, estimate and next step, or else the files."""
    from slp_lightning.runs.folder import Detail, command_line

    for note in result.notes:
        if not isinstance(note, Detail):
            print(note)
    lines = {name: str(path) for name, path in result.files.items()}
    if result.evidence:
        Console().print("", _metrics_table(result), "")
        print(result.estimate or "These rows have no tag to score the model by.", end="\n\n")
        lines = {"Look at": lines.get("report", lines["metrics"])}
        if model := result.files.get("model"):
            lines["Next"] = command_line("predict", "--ckpt_path", str(model), "--data.predict", "FILE")
    width = max(map(len, lines), default=0)
    for name, line in lines.items():
        print(f"{name:<{width}}  {line}")


def _metrics_table(result: "RunResult") -> Table:
    """A line for each split, and for each group of labels in the split that says most about them."""
    columns = [("", key) for key in HEADLINE_KEYS] + [("at_half/", key) for key in _AT_HALF if result.at_half]
    table = table_of("%", "labels", *(TITLES[at + key].replace(" at ", "\nat ") for at, key in columns))
    # Tight, to fit 80 columns with tens of thousands of labels.
    table.pad_edge, table.show_edge, table.collapse_padding = False, False, True
    lines, best = [(title, split, "all") for split, title in result.evidence.items()], [*result.evidence][-1]
    lines += [(f"  {group} labels", best, group) for group, size in result.group_sizes.items() if size]
    for title, split, group in lines:
        scope = "" if group == "all" else f"{group}/"
        figures = [_percent(result.metrics.get(f"{split}/{at}{scope}{key}")) for at, key in columns]
        table.add_row(title, _covered(result, split, group), *figures)
    return table


def _covered(result: "RunResult", split: str, group: str) -> str:
    covered, size = result.covered_labels(split, group)
    return str(size) if covered in (None, size) else f"{covered}/{size}"


def show_diff(diff: "Diff", output: Path | None, as_json: bool) -> None:
    if as_json:
        # Without the rows' inputs, which do not belong in a build's log.
        keys = ("id", "gain", "added", "removed")
        changed = [{key: getattr(one, key) for key in keys} for one in diff.changed_rows]
        print_json(vars(diff) | {"changed_rows": changed, "worse": diff.worse})
        return
    console = Console(highlight=False)
    seen = f" {diff.seen_rows:,} rows that one of them has seen are left out." if diff.seen_rows else ""
    print(
        f"Both models on {diff.rows:,} rows and their {diff.shared_labels:,} shared labels, "
        f"{diff.covered_labels:,} of which are on a row.{seen}"
    )
    console.print(_changes_table(diff.metrics))
    if diff.metrics_with_removed:
        print("With the labels that the new model lacks, as never predicted:")
        console.print(_changes_table(diff.metrics_with_removed))
    print("The verdicts go by p, which allows for testing five figures. The intervals do not.")
    lists = {"gained": diff.gained, "lost": diff.lost, "are new": diff.added, "are gone": diff.removed}
    for what, labels in lists.items():
        if labels:
            console.print(_labels_table(f"{len(labels):,} label(s) {what}", labels[:_LABELS_SHOWN]))

    gains = [one.gain for one in diff.changed_rows]
    better, worse = sum(gain > 0 for gain in gains), sum(gain < 0 for gain in gains)
    print(f"{len(gains):,} row(s) changed: {better:,} for the better, and {worse:,} for the worse.")
    for one in diff.changed_rows[:_ROWS_SHOWN]:
        changes = [
            f"{'rightly' if (name in one.true_labels) == (verb == 'adds') else 'wrongly'} {verb} {name}"
            for verb, names in (("adds", one.added), ("drops", one.removed))
            for name in names
        ]
        print(one_line(f"  {one.id}  {one.input[:_LETTERS_SHOWN]}"))
        print(one_line(f"      {', '.join(changes)}"))
    if output:
        print(f"changed rows  {output}")
    elif len(gains) > _ROWS_SHOWN:
        print("Those are the most harmed. --output changes.csv writes them all.")


def _changes_table(changes: dict[str, "MetricChange"]) -> Table:
    table = table_of("%", "old", "new", "change", "95% interval", "p")
    table.add_column("")
    for key, one in changes.items():
        interval = " to ".join(f"{100 * end:+z.1f}" for end in one.interval) if one.interval else "n/a"
        figures = (_percent(one.old), _percent(one.new), f"{100 * one.change:+z.1f}")
        table.add_row(TITLES[key], *figures, interval, f"{one.p_value:.3f}", one.verdict)
    return table


def _labels_table(title: str, labels: list["LabelChange"]) -> Table:
    table = table_of(title, "rows", "old F1", "new F1")
    for one in labels:
        table.add_row(Text(one_line(one.label)), f"{one.rows:,}", _percent(one.old_f1), _percent(one.new_f1))
    return table


def table_of(first: str, *numbers: str) -> Table:
    """An empty table with a column of names and columns of numbers."""
    table = Table(first, box=box.SIMPLE_HEAD)
    for title in numbers:
        table.add_column(title, justify="right")
    return table


def _percent(value: float | None) -> str:
    return "n/a" if value is None else f"{100 * value:.1f}"


def one_line(text: str) -> str:
    """Users' text, without line breaks or codes that would steer the terminal."""
    return "".join(letter if letter.isprintable() else " " for letter in text).rstrip()


def print_json(content: object) -> None:
    print(json.dumps(content, indent=2, default=asdict))
