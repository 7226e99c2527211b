"""Time SLP's share of a training step (update, loss and backward) beside its baselines.

    python benchmarks/slp_step.py [small] [scaling] [dense]

Times are process CPU time on one thread, the median of several rounds in which the rivals take turns.
"""

import argparse
import resource
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from slp_lightning.losses import SLP, Focal, MultiLabelLoss, Rebalanced
from slp_lightning.losses.slp.solver import Solver

BATCH_SIZE = 32
LABELS_PER_ROW = 3
NUM_BATCHES = 20

Step = Callable[[Tensor, Tensor], Tensor]


class Workload:
    """Training labels with Zipf frequencies, and batches of them with the logits of a half-trained model."""

    def __init__(self, num_labels: int) -> None:
        rng = np.random.default_rng(0)
        num_rows = max(5_000, 10 * num_labels)
        frequencies = 1 / np.arange(1, num_labels + 1)
        rows = np.repeat(np.arange(num_rows), 1 + rng.poisson(LABELS_PER_ROW - 0.75, num_rows))
        labels = rng.choice(num_labels, len(rows), p=frequencies / frequencies.sum())
        self.targets = sparse.csr_array((np.ones(len(rows), bool), (rows, labels)), (num_rows, num_labels))
        self.batches = []
        for _ in range(NUM_BATCHES):
            targets = self.targets[rng.choice(num_rows, BATCH_SIZE)].toarray()
            logits = rng.normal(5.0 * targets - 4, 1.5)
            self.batches.append((torch.tensor(logits).float(), torch.tensor(targets).float()))

    def step(self, solver: Solver | None) -> Step:
        """R-BCE-Focal, with SLP(M) if a solver is named."""
        slp = SLP(solver=solver) if solver else None
        loss = MultiLabelLoss(Focal(), Rebalanced(), slp)
        loss.setup(self.targets)

        def step(logits: Tensor, targets: Tensor) -> Tensor:
            if slp is not None:
                slp.update(logits, targets)
            return loss(logits, targets)

        return step

    def seconds(self, step: Step, num_batches: int = NUM_BATCHES) -> float:
        start = time.process_time()
        for logits, targets in self.batches[:num_batches]:
            step(logits.detach().requires_grad_(), targets).backward()
        return (time.process_time() - start) / num_batches


class DenseSLP:
    """R-BCE-Focal with SLP(M) and the `fixed` solver, vectorised over a batch x C x C tensor."""

    def __init__(self, train_targets: sparse.csr_array) -> None:
        self.settings = SLP(solver="fixed")
        self.plain = MultiLabelLoss(Focal(), Rebalanced())
        self.plain.setup(train_targets)
        together = torch.tensor((train_targets.T.astype(np.float32) @ train_targets).toarray()).float()
        counts = together.diagonal()
        self.diagonal = torch.eye(len(counts), dtype=torch.bool)
        sizes = torch.where(self.diagonal, counts, counts - together)
        self.live = sizes > 0
        self.proportion = self.scaled((train_targets.shape[0] - counts).clamp(min=1)[:, None] / sizes)
        self.cooccurrence = self.scaled(together / counts)
        self.squares, self.rows_seen = torch.zeros_like(sizes), torch.zeros_like(sizes)

    def scaled(self, values: Tensor) -> Tensor:
        result = torch.zeros_like(values)
        for group in (self.live & self.diagonal, self.live & ~self.diagonal):
            low, high = values[group].aminmax()
            if high - low > 1e-12:
                result = torch.where(group, (values - low) / (high - low), result)
        return result

    def hardness(self) -> Tensor:
        alpha, beta, floor = self.settings.alpha, self.settings.beta, self.settings.floor
        weight = (1 - alpha) * beta
        cof = weight * self.scaled(self.squares / self.rows_seen.clamp(min=1)) + torch.where(
            self.diagonal,
            (1 - weight) * self.proportion,
            alpha * self.proportion + (1 - alpha) * (1 - beta) * self.cooccurrence,
        )
        eta = cof[self.live].mean()
        return self.settings.delta_eps * (cof.clamp(min=floor) / eta.clamp(min=floor)).log() * self.live

    def __call__(self, logits: Tensor, targets: Tensor) -> Tensor:
        u, y = logits[:, :, None], targets[:, :, None]
        with torch.no_grad():
            members = torch.where(self.diagonal, y, (1 - y) * targets[:, None, :])
            sizes = members.sum(0)
            means = (members * u).sum(0) / sizes.clamp(min=1)
            self.squares += (members * (u - means).square()).sum(0)
            self.rows_seen += sizes
            rates = self.hardness() / self.settings.steps / sizes.clamp(min=1)
            shifts = torch.zeros_like(rates)
            for _ in range(self.settings.steps):
                shifts += rates * (u + shifts).sigmoid_().sub_(y).mul_(members).sum(0)
        losses = (members * self.plain.base(u + shifts, y)).sum(2) / members.sum(2)
        return (losses * self.plain.weighting(targets)).mean()


def medians(rivals: list[Callable[[], float]], rounds: int) -> list[float]:
    times = [[measure() for measure in rivals] for _ in range(rounds + 1)]
    return [statistics.median(column) for column in zip(*times[1:], strict=True)]


def peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def show(work: str, seconds: float, baseline: str, baseline_seconds: float, result: str, target: str) -> None:
    ours, theirs = f"{seconds * 1e3:.2f} ms", f"{baseline_seconds * 1e3:.2f} ms"
    print(f"{work:<22}{ours:>10}   {baseline:<16}{theirs:>12}   {result:<14}target: {target}")


def small() -> None:
    work = Workload(80)
    steps = [work.step(solver) for solver in (None, "fixed", "pgd")]
    plain, fixed, pgd = medians([partial(work.seconds, step) for step in steps], rounds=15)
    show("80 labels, fixed", fixed, "R-BCE-Focal", plain, f"{fixed / plain:.1f}x", "at most 5x")
    show("80 labels, pgd", pgd, "R-BCE-Focal", plain, f"{pgd / plain:.1f}x", "at most 12x")


def dense() -> None:
    work = Workload(1_000)
    steps = [work.step("fixed"), DenseSLP(work.targets)]
    for logits, targets in work.batches[:2]:
        logits = logits.detach().requires_grad_()
        values = [step(logits, targets) for step in steps]
        gradients = [torch.autograd.grad(value, logits)[0] for value in values]
        torch.testing.assert_close(*values, rtol=1e-4, atol=0)
        torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-10)
    ours, theirs = medians([lambda: work.seconds(steps[0]), lambda: work.seconds(steps[1], 1)], rounds=2)
    show("1,000 labels, fixed", ours, "dense form", theirs, f"{theirs / ours:.0f}x faster", "at least 100x")


def scaling() -> None:
    works = [Workload(1_000), Workload(10_000)]
    before = peak_bytes()
    for solver in ("fixed", "pgd"):
        few, many = medians([partial(work.seconds, work.step(solver), 5) for work in works], rounds=3)
        show(f"10,000 labels, {solver}", many, "1,000 labels", few, f"{many / few:.1f}x", "at most 15x")
    gigabytes = (peak_bytes() - before) / 1e9
    print(f"10,000 labels: a peak of {gigabytes:.2f} GB more than before setup; target: at most 1.5 GB")


def main() -> None:
    # The dense form comes last, as it would raise the peak that the memory figure starts from.
    rows = {row.__name__: row for row in (small, scaling, dense)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("rows", nargs="*", help=f"any of {', '.join(rows)}; all by default")
    chosen = parser.parse_args().rows or list(rows)
    if not set(chosen) <= set(rows):
        parser.error(f"choose from {', '.join(rows)}")
    torch.set_num_threads(1)
    for name, row in rows.items():
        if name in chosen:
            row()


if __name__ == "__main__":
    main()
