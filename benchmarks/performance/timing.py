"""Timing, memory measurement and formatting for the speed benchmarks."""

import contextlib
import os
import statistics
import time
import tracemalloc
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

type Workload = Callable[[], object]

_QUICK_DIVISOR = 20


class Row(NamedTuple):
    """A row of the speed table. The field names are the column titles."""

    what: str
    measured: str
    baseline: str = ""
    ratio: str = ""


@dataclass(frozen=True)
class BenchmarkConfig:
    """The `seed` of all episodes and actions, and `quick`, which divides the workload sizes by 20."""

    seed: int
    quick: bool

    def scale_workload_size(self, full_count: int, min_count: int = 1) -> int:
        """Return `full_count`, or `max(full_count // 20, min_count)` if `quick` is set."""
        return max(full_count // _QUICK_DIVISOR, min_count) if self.quick else full_count


def measure_call_duration[T](function: Callable[[], T]) -> tuple[T, float]:
    """Call `function`, and return its result and the elapsed time in seconds."""
    start_s = time.perf_counter()
    result = function()
    return result, time.perf_counter() - start_s


def measure_median_durations_s(*workloads: Workload, rounds: int = 5) -> list[float]:
    """Return the median duration of each of `workloads` over `rounds`, after one warm-up round.

    The workloads alternate within a round, so that changes in system load affect them equally.
    """
    _, *durations_s = ([measure_call_duration(workload)[1] for workload in workloads] for _ in range(rounds + 1))
    return [statistics.median_high(column) for column in zip(*durations_s, strict=True)]


def measure_peak_memory_mb(workload: Workload) -> float:
    """Return the peak memory that `workload` allocates, in MB."""
    tracemalloc.start()
    try:
        workload()
        return tracemalloc.get_traced_memory()[1] / 1e6
    finally:
        tracemalloc.stop()


def compare_throughput(label: str, step_count: int, workload: Workload, baseline_name: str, baseline: Workload) -> Row:
    """Time `workload` and `baseline`, each of `step_count` steps, and return their rates in a row named `label`."""
    measured_s, baseline_s = measure_median_durations_s(workload, baseline)
    baseline_text = f"{baseline_name} {format_rate(step_count / baseline_s)}"
    return Row(label, format_rate(step_count / measured_s), baseline_text, f"{baseline_s / measured_s:.2f}×")


def compare_scaling(label: str, small_workload: Workload, large_workload: Workload, rounds: int = 5) -> Row:
    """Return a row named `label` that compares the time and memory of `large_workload` and `small_workload`.

    Each time is the median of `rounds` runs.
    """
    small_s, large_s = measure_median_durations_s(small_workload, large_workload, rounds=rounds)
    small_mb, large_mb = measure_peak_memory_mb(small_workload), measure_peak_memory_mb(large_workload)
    ratios = f"time {large_s / small_s:.1f}×, memory {large_mb / small_mb:.1f}×"
    return Row(
        label, f"{large_s * 1e3:.0f} ms, {large_mb:.0f} MB", f"{small_s * 1e3:.1f} ms, {small_mb:.0f} MB", ratios
    )


@contextlib.contextmanager
def pin_to_single_core() -> Iterator[None]:
    """Restrict this process to one core inside the block, if the platform supports CPU affinity."""
    with contextlib.ExitStack() as stack:
        if hasattr(os, "sched_setaffinity"):
            cores = os.sched_getaffinity(0)
            stack.callback(os.sched_setaffinity, 0, cores)
            os.sched_setaffinity(0, {max(cores)})
        yield


def format_duration(seconds: float) -> str:
    """Format `seconds` in s, ms or µs, with three significant digits."""
    if seconds >= 1:
        return f"{seconds:.3g} s" if seconds < 999 else f"{seconds:.0f} s"
    return f"{seconds * 1e3:.3g} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.3g} µs"


def format_rate(per_second: float) -> str:
    """Format the rate `per_second` in thousands or millions per second."""
    return f"{per_second / 1e6:.2f} M/s" if per_second >= 1e6 else f"{per_second / 1e3:.3g} k/s"
