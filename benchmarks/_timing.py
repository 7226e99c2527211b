"""What the benchmarks share. They count CPU time on one thread, which other programs disturb least."""

import time
from collections.abc import Callable


def cpu_seconds(function: Callable[[], object], repeats: int = 3) -> float:
    """The least CPU time of a call."""
    times = []
    for _ in range(repeats):
        started = time.process_time()
        function()
        times.append(time.process_time() - started)
    return min(times)


def show(work: str, ours: str, baseline: str, ratio: str, target: str, met: bool) -> None:
    """Print one row of a Markdown table."""
    print(f"| {work} | {ours} | {baseline} | {ratio} | {target}{'' if met else ', **missed**'} |", flush=True)
