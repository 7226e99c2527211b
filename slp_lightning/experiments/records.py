"""An experiment's results as flat records, for CSV and W&B. Metrics are fractions, at full precision."""

import csv
import io
from collections.abc import Iterator, Sequence
from typing import Any

from slp_lightning.data.formats.predictions import as_text
from slp_lightning.experiments.differences import Comparison
from slp_lightning.experiments.metric_keys import ALL_TITLES
from slp_lightning.experiments.results import DatasetResult
from slp_lightning.experiments.spec import describe_point

Record = dict[str, Any]


def result_records(result: DatasetResult) -> Iterator[Record]:
    """One for each method and defined metric, whether or not the experiment lists the metric."""
    for method in result.methods:
        for metric in ALL_TITLES:
            if summary := method.summary(metric):
                published_mean, published_sd = method.published.get(metric, (None, None))
                yield {
                    "dataset": result.dataset.name,
                    "method": method.name,
                    "metric": metric,
                    "mean": summary.mean,
                    "sd": summary.sd,
                    "runs": len(method.values(metric)),
                    "published_mean": published_mean,
                    "published_sd": published_sd,
                    "partial": result.partial,
                }


def run_records(result: DatasetResult) -> Iterator[Record]:
    """One for each run that has ended. The test metrics of a grid point that was not chosen are withheld."""
    for method in result.methods:
        for outcome in method.ended:
            run = outcome.run
            reported = method.finished.get(run.repeat) is outcome
            yield {
                "dataset": run.dataset,
                "method": run.method,
                "grid_point": describe_point(run.point),
                "fold": run.repeat.fold,
                "seed": run.repeat.seed,
                "status": "failed" if outcome.error else "reported" if reported else "trial",
                "error": outcome.error,
                "folder": run.folder.relative_to(run.root.parent).as_posix(),
                **{
                    key: outcome.record.get(key)
                    for key in ("epochs", "steps", "best_epoch", "train_seconds", "test_seconds")
                },
                "cpu_seconds": outcome.cpu_seconds,
                **{
                    key: value for key, value in outcome.metrics.items() if reported or key.startswith("val/")
                },
            }


def difference_records(
    result: DatasetResult, comparisons: Sequence[Comparison], baseline: str
) -> Iterator[Record]:
    for found in comparisons:
        record: Record = {
            "dataset": result.dataset.name,
            "method": found.method,
            "baseline": baseline,
            "metric": found.metric,
            "difference": found.repeats.mean,
            "pairs": found.pairs,
        }
        for name, test in (("repeats", found.repeats), ("rows", found.rows)):
            values = (*test.interval, test.p_value) if test.interval else (None, None, None)
            record.update(zip((f"{name}_low", f"{name}_high", f"{name}_p"), values, strict=True))
        yield {**record, "verdict": found.verdict}


def as_csv(records: Sequence[Record]) -> str:
    """The records as a table, in which a spreadsheet takes no name or message for a formula."""
    columns = list({key: None for record in records for key in record})
    rows: list[list[Any]] = [columns, *([record.get(column) for column in columns] for record in records)]
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(
        [as_text(cell) if isinstance(cell, str) else cell for cell in row] for row in rows
    )
    return text.getvalue()
