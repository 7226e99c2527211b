"""The closing table of a command."""

from rich import box
from rich.console import Console
from rich.table import Table

from slp_lightning.runs.folder import RunResult

_COLUMNS = {
    "micro-F1": "{group}micro_f1",
    "macro-F1": "{group}macro_f1",
    "mAP": "{group}map",
    "micro-F1\nat 0.5": "at_half/{group}micro_f1",
    "macro-F1\nat 0.5": "at_half/{group}macro_f1",
}


def show_result(result: RunResult) -> None:
    split = next((split for split in ("test", "val") if f"{split}/map" in result.metrics), None)
    if split:
        Console().print(_metrics_table(result, split))
    for note in result.notes:
        print(note)
    width = max(map(len, result.files), default=0)
    for name, path in result.files.items():
        print(f"{name:<{width}}  {path}")


def _metrics_table(result: RunResult, split: str) -> Table:
    table = Table(f"{split} (%)", box=box.SIMPLE_HEAD)
    for title in ("labels", *_COLUMNS):
        table.add_column(title, justify="right")
    for group, size in {"all": sum(result.group_sizes.values()), **result.group_sizes}.items():
        prefix = "" if group == "all" else f"{group}/"
        values = [result.metrics[f"{split}/{key.format(group=prefix)}"] for key in _COLUMNS.values()]
        table.add_row(
            group, str(size), *("n/a" if value is None else f"{100 * value:.1f}" for value in values)
        )
    return table
