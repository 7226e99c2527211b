"""The settings that each method may try on validation rows: equally many for all."""

import json
from collections.abc import Sequence
from dataclasses import replace

from slp_lightning.errors import InputError
from slp_lightning.experiments.spec import Dataset, Method
from slp_lightning.runs.layers import Config


def with_trials(methods: Sequence[Method], dataset: Dataset) -> list[Method]:
    """The methods, each with the grid points that it tries on this data set.

    The data set's grid is crossed with the method's own. Every method then gets `trials` of its points, by
    default as many as the smallest grid has. With neither a shared grid nor `trials`, each keeps its own.
    """
    if not (dataset.grid or dataset.trials):
        return list(methods)
    grids = [_crossed(dataset.grid, method.grid) for method in methods]
    count = dataset.trials or min(map(len, grids))
    for method, grid in zip(methods, grids, strict=True):
        if len(grid) < count:
            raise InputError(
                f"{method.name} on {dataset.name} has {len(grid)} setting(s) to try, but every method is to "
                f"get {count} trials. Lower `trials`, or list more values in a top-level `grid`, such as "
                "{model.optimizer.lr: [0.001, 0.003, 0.01]}."
            )
    return [
        replace(method, grid=[point for point in spread(grid, count) if point])
        for method, grid in zip(methods, grids, strict=True)
    ]


def spread(points: list[Config], count: int) -> list[Config]:
    """`count` of a grid's points, which share as few values, and then as few pairs of values, as they can.

    >>> spread([{"a": a, "b": b} for a in (1, 2, 3) for b in "xyz"], 3)
    [{'a': 1, 'b': 'x'}, {'a': 2, 'b': 'y'}, {'a': 3, 'b': 'z'}]
    """
    overlaps, chosen = dict.fromkeys(range(len(points)), (0, 0)), []
    for _ in range(count):
        chosen.append(best := min(overlaps, key=overlaps.__getitem__))
        del overlaps[best]
        for position, (values, squares) in overlaps.items():
            shared = sum(value == points[best][key] for key, value in points[position].items())
            overlaps[position] = values + shared, squares + shared**2
    return [points[position] for position in sorted(chosen)]


def _crossed(shared: list[Config], own: list[Config]) -> list[Config]:
    """Where both have a key, the method's values stand."""
    points = [first | second for first in shared or [{}] for second in own or [{}]]
    return list({json.dumps(point, default=str): point for point in points}.values())
