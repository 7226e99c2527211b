"""Time DELA's factorised form against its direct form, and measure the peak memory of a training step.

    python benchmarks/dela_step.py

Times are the process's CPU time on one thread, the best of a few runs. The weights are untrained. That is the
factorised form's worst case: training shrinks the noise, and with it the number of live units.
"""

import multiprocessing
import resource
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional as F

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # the direct form lives with the tests

from slp_lightning.models.heads import DELA
from tests.heads.direct_dela import direct_prediction, direct_training_pass

ROWS, FEATURES, LABELS = 128, 499, 374  # a batch of corel5k
MANY_LABELS = 1000


def make_problem(num_rows: int, num_labels: int) -> tuple[DELA, Tensor, Tensor]:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    head = DELA(beta=1e-4)
    head.build(FEATURES, num_labels)
    features = (torch.rand(num_rows, FEATURES) < 0.017).float()
    return head, features, (torch.rand(num_rows, num_labels) < 0.01).float()


def training_step(head: DELA, features: Tensor, targets: Tensor, direct: bool) -> None:
    if direct:
        logits, penalty = direct_training_pass(head, features)
    else:
        result = head.training_pass(features, targets, None)
        logits, penalty = result.logits, result.penalty
    head.zero_grad()
    loss = F.binary_cross_entropy_with_logits(logits, targets, reduction="sum") / len(targets)
    (loss + penalty).backward()


def best_seconds(work: Callable[[], object], repeats: int) -> float:
    times = []
    for _ in range(repeats):
        start = time.process_time()
        work()
        times.append(time.process_time() - start)
    return min(times)


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def report_memory(num_rows: int, direct: bool) -> None:
    problem = make_problem(num_rows, MANY_LABELS)
    before = peak_megabytes()
    training_step(*problem, direct)
    form = "direct" if direct else "factorised"
    print(f"  {form:<12}{num_rows:>4} rows{peak_megabytes() - before:>8.0f} MB", flush=True)


def report_times(name: str, direct: float, factorised: float) -> None:
    print(f"  {name:<12}{direct * 1e3:>9.1f} ms{factorised * 1e3:>9.1f} ms{direct / factorised:>9.1f}x")


def main() -> None:
    # A process's peak memory never falls, so each step gets a fresh one, started before this one has grown.
    print(f"Growth of peak memory in one training step, {MANY_LABELS} labels", flush=True)
    for num_rows, direct in (ROWS, True), (ROWS, False), (4 * ROWS, False):
        process = multiprocessing.get_context("spawn").Process(target=report_memory, args=(num_rows, direct))
        process.start()
        process.join()

    head, features, targets = make_problem(ROWS, LABELS)
    print(f"{ROWS} rows, {FEATURES} features, {LABELS} labels")
    print(f"  {'':<12}{'direct':>12}{'factorised':>12}{'speed-up':>10}")
    step = partial(training_step, head, features, targets)
    report_times("training", best_seconds(partial(step, True), 2), best_seconds(partial(step, False), 3))
    head.eval()
    with torch.no_grad():
        direct_seconds = best_seconds(partial(direct_prediction, head, features), 2)
        report_times("prediction", direct_seconds, best_seconds(partial(head, features), 20))


if __name__ == "__main__":
    main()
