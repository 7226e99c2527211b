"""The SLP paper's figures, for the entries that follow its protocol."""

from functools import cache
from pathlib import Path
from typing import NamedTuple

from slp_lightning.experiments.plan import Entry, fingerprint
from slp_lightning.runs.layers import layer, read_yaml, shipped_configs

# The paper searches these too, so a grid over them keeps to its protocol.
_SEARCHED = {"preset.delta_eps", "preset.v", "model.optimizer.lr"}


class Figure(NamedTuple):
    """A published mean and standard deviation, as fractions."""

    mean: float
    sd: float | None


def published_figures(entry: Entry) -> dict[str, Figure]:
    """By metric. Empty unless the entry's settings are those of a shipped benchmark and method file.

    The caller must still check that the rows carry no caveat, such as being a partial copy.
    """
    if entry.dataset.folds != [None] or any(point.keys() - _SEARCHED for point in entry.method.grid):
        return {}
    return _figures_by_fingerprint().get(fingerprint({**entry.config, "seed_everything": 0}), {})


@cache
def _figures_by_fingerprint() -> dict[str, dict[str, Figure]]:
    configs, found = shipped_configs(), {}
    for dataset, methods in read_yaml(Path(__file__).with_name("published.yaml")).items():
        for method, figures in methods.items():
            config = layer(
                [configs / "benchmarks" / f"{dataset}.yaml", configs / "methods" / f"{method}.yaml"]
            )
            found[fingerprint(config)] = {metric: _figure(text) for metric, text in figures.items()}
    return found


def _figure(text: str | float) -> Figure:
    mean, _, sd = str(text).partition("±")
    return Figure(round(float(mean) / 100, 6), round(float(sd) / 100, 6) if sd else None)
