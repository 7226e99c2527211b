"""Writing an experiment's tables, in every format, from the runs in its folder."""

from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from slp_lightning.experiments.differences import Comparison, compare_with_baseline
from slp_lightning.experiments.markup import latex, markdown
from slp_lightning.experiments.outcomes import Outcome
from slp_lightning.experiments.page import IntervalChart, Section, html_page
from slp_lightning.experiments.plan import Plan
from slp_lightning.experiments.records import Record, as_csv, difference_records, result_records, run_records
from slp_lightning.experiments.results import DatasetResult, gather
from slp_lightning.experiments.tables import (
    Table,
    differences_table,
    scores_table,
    signed_ranks_table,
    times_table,
)
from slp_lightning.storage import write_text


@dataclass(frozen=True)
class Written:
    """What `write_tables` found and wrote.

    Attributes:
        scores: Each data set's main table.
        records: The rows of each CSV file, by its stem.
        pending: How many runs have not ended.
    """

    scores: list[Table]
    records: dict[str, list[Record]]
    files: list[Path]
    failed: list[Outcome]
    pending: int


def write_tables(plan: Plan) -> Written:
    """Test the differences among the runs that have finished, and write the tables beside them."""
    # In turn, or a process that looked earlier could write over the tables of one that saw more runs.
    with FileLock(plan.folder / "runs" / ".locks" / "tables"):
        return _write_tables(plan)


def _write_tables(plan: Plan) -> Written:
    results, baseline = gather(plan), plan.experiment.baseline
    records: dict[str, list[Record]] = {"results": [], "differences": [], "runs": []}
    sections = []
    for result in results:
        comparisons = compare_with_baseline(result, baseline)
        sections.append(
            Section(scores_table(result, comparisons, baseline), _charts(result, comparisons, baseline))
        )
        records["results"] += result_records(result)
        records["differences"] += difference_records(result, comparisons, baseline)
        records["runs"] += run_records(result)
    scores = [section.table for section in sections]
    sections += [
        Section(table)
        for table in (signed_ranks_table(results, baseline), times_table(results))
        if table.rows
    ]

    # On paper, only the first metric's differences are spelt out.
    tables = [
        table for part in sections for table in (part.table, *(chart.table for chart in part.charts[:1]))
    ]
    texts = {
        "results.html": html_page(plan.experiment.title, sections),
        "results.md": markdown(plan.experiment.title, tables),
        "results.tex": latex(tables),
        **{f"{stem}.csv": as_csv(rows) for stem, rows in records.items()},
    }
    for name, text in texts.items():
        write_text(plan.folder / name, text)
    methods = [method for result in results for method in result.methods]
    return Written(
        scores,
        records,
        files=[plan.folder / name for name in texts],
        failed=[outcome for method in methods for outcome in method.failed],
        pending=sum(method.pending for method in methods),
    )


def _charts(result: DatasetResult, comparisons: list[Comparison], baseline: str) -> list[IntervalChart]:
    return [
        IntervalChart(differences_table(result, own, metric, baseline), own)
        for metric in result.dataset.metrics
        if (own := [found for found in comparisons if found.metric == metric])
    ]
