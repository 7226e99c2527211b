"""An experiment as one HTML file, with no script and nothing to fetch."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from slp_lightning.experiments.differences import Comparison
from slp_lightning.experiments.tables import Table


@dataclass(frozen=True)
class IntervalChart:
    """One metric's differences: the table, and the comparison behind each of its rows."""

    table: Table
    comparisons: list[Comparison]

    @property
    def limits(self) -> tuple[float, float]:
        """The ends of the axis. The t-interval of two or three runs can dwarf the rest, so may run off it."""
        ends = [0.0]
        for found in self.comparisons:
            ends += [found.repeats.mean, *(found.rows.interval or ())]
            ends += (found.repeats.interval or ()) if found.pairs > 3 else ()
        margin = 0.05 * (max(ends) - min(ends)) or 0.01
        return min(ends) - margin, max(ends) + margin

    def position(self, value: float) -> str:
        """Where a difference lies on the axis, as a share of its width."""
        low, high = self.limits
        return f"{100 * min(max((value - low) / (high - low), 0), 1):.2f}%"


@dataclass(frozen=True)
class Section:
    """A table, and the charts under it."""

    table: Table
    charts: Sequence[IntervalChart] = ()


def html_page(title: str, sections: Sequence[Section]) -> str:
    environment = Environment(
        loader=FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template("page.html.jinja").render(title=title, sections=sections)
