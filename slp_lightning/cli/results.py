"""The closing table of a command."""

from rich import box
from rich.console import Console
from rich.table import Table

from slp_lightning.runs.folder import RunResult

_HEADLINE = {"micro-F1": "micro_f1", "macro-F1": "macro_f1", "mAP": "map"}
_AT_HALF = {"micro-F1\nat 0.5": "micro_f1", "macro-F1\nat 0.5": "macro_f1"}


def show_result(result: RunResult) -> None:
    split = next((split for split in ("test", "val") if f"{split}/map" in result.metrics), None)
    if split:
        Console().print("", _metrics_table(result, split), "")
    if result.caution:
        print(f"{result.caution}\n")
    for note in result.notes:
        print(note)
    width = max(map(len, result.files), default=0)
    for name, path in result.files.items():
        print(f"{name:<{width}}  {path}")


def _metrics_table(result: RunResult, split: str) -> Table:
    # Tight, to fit 80 columns with tens of thousands of labels.
    table = Table(f"{split} (%)", box=box.SIMPLE_HEAD, collapse_padding=True, pad_edge=False, show_edge=False)
    for title in ("labels\ncovered", *_HEADLINE, *_AT_HALF):
        table.add_column(title, justify="right", overflow="fold")

    def figures(prefix: str, columns: dict[str, str] = _HEADLINE) -> list[str]:
        values = [result.metrics.get(prefix + key) for key in columns.values()]
        return ["n/a" if value is None else f"{100 * value:.1f}" for value in values]

    def ranges(low: str, high: str) -> list[str]:
        return [f"{start}-{end}" for start, end in zip(figures(low), figures(high), strict=True)]

    for group in ("all", *result.group_sizes):
        scope = "" if group == "all" else f"{group}/"
        at_half = figures(f"{split}/at_half/{scope}", _AT_HALF)
        table.add_row(group, _covered(result, split, group), *figures(f"{split}/{scope}"), *at_half)
        if result.metrics.get(f"{split}/low/{scope}map") is not None:
            table.add_row(
                " 95% interval", "", *ranges(f"{split}/low/{scope}", f"{split}/high/{scope}"), style="dim"
            )
        if not scope and "val/expected_low/map" in result.metrics:
            table.add_row(" out-of-fold", _covered(result, "val", group), *figures("val/"))
            table.add_row(" expected", "", *ranges("val/expected_low/", "val/expected_high/"), style="bold")
    return table


def _covered(result: RunResult, split: str, group: str) -> str:
    covered, size = result.covered_labels(split, group)
    return str(size) if covered in (None, size) else f"{covered}/{size}"
