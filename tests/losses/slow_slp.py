"""SLP as it is defined, a cell and a row at a time, in Python floats. It uses nothing of the product."""

import math
from collections import defaultdict
from statistics import fmean

import torch


def in_cell(row, known, c, j):
    if not (known[c] and known[j]):
        return False
    return bool(row[c]) if c == j else bool(row[j] and not row[c])


def all_known(targets):
    return [[True] * len(row) for row in targets]


class SlowSLP:
    def __init__(
        self,
        train_targets,
        train_known=None,
        *,
        delta_eps=3.0,
        v=None,
        solver="pgd",
        alpha=1 / 3,
        beta=0.5,
        floor=0.01,
        relax=1.0,
        log_proportion=False,
        step=0.1,
        steps=8,
        characteristics=("proportion", "variance", "cooccurrence"),
        unbiased_variance=False,
    ):
        self.delta_eps, self.v, self.solver, self.floor, self.relax = delta_eps, v, solver, floor, relax
        self.step, self.steps, self.unbiased_variance = step, steps, unbiased_variance
        self.labels = range(len(train_targets[0]))
        w = (1 - alpha) * beta
        diagonal = {"proportion": 1 - w, "variance": w}
        off_diagonal = {"proportion": alpha, "variance": w, "cooccurrence": (1 - alpha) * (1 - beta)}
        self.weights = {
            on_diagonal: {name: weight for name, weight in weights.items() if name in characteristics}
            for on_diagonal, weights in [(True, diagonal), (False, off_diagonal)]
        }

        rows = list(zip(train_targets, train_known or all_known(train_targets), strict=True))
        self.proportion, self.cooccurrence = {}, {}
        for c in self.labels:
            negatives = sum(known[c] and not row[c] for row, known in rows)
            for j in self.labels:
                size = sum(in_cell(row, known, c, j) for row, known in rows)
                if size and self.weights[c == j]:
                    proportion = max(negatives, 1) / size
                    self.proportion[c, j] = math.log(proportion) if log_proportion else proportion
                    with_j = [row[c] for row, known in rows if known[c] and known[j] and row[j]]
                    self.cooccurrence[c, j] = fmean(with_j)
        self.live = list(self.proportion)
        self.squares, self.counts = defaultdict(float), defaultdict(int)

    def scaled(self, values):
        result = {}
        for cell, value in values.items():
            group = [other for (c, j), other in values.items() if (c == j) == (cell[0] == cell[1])]
            spread = max(group) - min(group)
            result[cell] = (value - min(group)) / spread if spread > 1e-12 else 0.0
        return result

    def update(self, logits, targets, known=None):
        rows = list(zip(logits, targets, known or all_known(targets), strict=True))
        batch = {
            (c, j): [u[c] for u, y, k in rows if in_cell(y, k, c, j) and math.isfinite(u[c])]
            for c, j in self.live
        }
        for cell, values in batch.items():
            if values:
                self.squares[cell] += sum((value - fmean(values)) ** 2 for value in values)
                self.counts[cell] += len(values) - self.unbiased_variance
        self.variance = {cell: self.squares[cell] / max(self.counts[cell], 1) for cell in self.live}
        self.ingredients = {
            "proportion": self.scaled(self.proportion),
            "variance": self.scaled(self.variance),
            "cooccurrence": self.scaled(self.cooccurrence),
        }
        self.cof = {}
        for c, j in self.live:
            weights = self.weights[c == j]
            mixed = sum(weight * self.ingredients[name][c, j] for name, weight in weights.items())
            self.cof[c, j] = mixed / sum(weights.values())

        cofs = list(self.cof.values()) or [0.0]
        self.eta = fmean(cofs) if self.v is None else (self.v * min(cofs) + (5 - self.v) * max(cofs)) / 5
        self.hardness = {}
        for cell, cof in self.cof.items():
            h = self.delta_eps * math.log(max(cof, self.floor) / max(self.eta, self.floor))
            self.hardness[cell] = h * self.relax if h < 0 else h
        self.shifts = {
            (c, j): self.solve(self.hardness[c, j], values, target=int(c == j))
            for (c, j), values in batch.items()
            if values
        }

    def solve(self, h, values, target):
        if self.solver == "bound":
            return -h if target else h
        if self.solver == "fixed":
            rates = [h / self.steps] * self.steps
        else:
            rates = [math.copysign(self.step, h)] * math.floor(abs(h) / self.step)
        shift = 0.0
        for rate in rates:
            shift += rate * fmean(1 / (1 + math.exp(-value - shift)) - target for value in values)
        return shift

    def loss(self, logits, targets, known, entry_loss, weight):
        """`logits` is a tensor, so that the result has a gradient."""
        terms = []
        for i, (row, row_known) in enumerate(zip(targets, known or all_known(targets), strict=True)):
            present = [j for j in self.labels if row[j] and row_known[j]]
            for c in filter(row_known.__getitem__, self.labels):
                shifts = [self.shifts.get((c, j), 0.0) for j in ([c] if row[c] else present)] or [0.0]
                term = entry_loss(logits[i, c] + torch.tensor(shifts, dtype=logits.dtype), row[c]).mean()
                terms.append(weight(present, c) * term)
        return torch.stack(terms).mean()

    def matrix(self, values):
        cells = [[values.get((c, j), 0.0) for j in self.labels] for c in self.labels]
        return torch.tensor(cells, dtype=torch.float64)
