"""The entry point of `mar-gym speed`, and its benchmark of the suite."""

import contextlib
import secrets
import tempfile
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from mar_gym.benchmarks.performance import (
    environments,
    evaluating,
    learning,
    libraries,
    queueing,
    sessions,
    solving,
    startup,
    timing,
)
from mar_gym.benchmarks.performance.timing import BenchmarkConfig, Row, format_duration
from mar_gym.benchmarks.reporting.tables import Table
from mar_gym.benchmarks.suite.api import SUBMISSION_FILE_NAME, run_benchmark, verify_submission
from mar_gym.common.errors import InputError, format_suggestion
from mar_gym.common.parallel import Pool, make_progress_bar


def _benchmark_suite(config: BenchmarkConfig) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as directory:
        run = partial(run_benchmark, ["greedy"], directory, tasks=["paper"] if config.quick else None, pool=Pool(1))
        _, run_s = timing.measure_call_duration(run)
        yield Row("benchmark greedy", format_duration(run_s))
        if not config.quick:
            _, verify_s = timing.measure_call_duration(
                partial(verify_submission, Path(directory, SUBMISSION_FILE_NAME))
            )
            yield Row("verify its submission", format_duration(verify_s))


_BENCHMARKS = {
    "start-up": startup.benchmark_startup,
    "envs": environments.benchmark_envs,
    "threads": environments.benchmark_threads,
    "evaluation": evaluating.benchmark_evaluation,
    "solvers": solving.benchmark_solvers,
    "caches": solving.benchmark_tight_caches,
    "sessions": sessions.benchmark_sessions,
    "queueing": queueing.benchmark_queueing,
    "libraries": libraries.benchmark_libraries,
    "agents": learning.benchmark_agents,
    "suite": _benchmark_suite,
}


def measure_speed(only: Sequence[str] = (), quick: bool = False, seed: int | None = None) -> Table:
    """Time each public interface beside its baseline, after a warm-up, and except for threads on one core.

    Args:
        only: The names of the benchmarks to run: start-up, envs, threads, evaluation, solvers, caches, sessions,
            queueing, libraries, agents or suite. By default all benchmarks run.
        quick: Whether to reduce the workloads to a twentieth.
        seed: The seed of the episodes and actions. By default it is random.

    Returns:
        A table with one row for each measurement.

    Raises:
        InputError: If `only` contains an unknown name.
    """
    if unknown_names := [name for name in only if name not in _BENCHMARKS]:
        hint = format_suggestion(unknown_names[0], _BENCHMARKS)
        raise InputError(f"only contains the unknown benchmark name {unknown_names[0]!r}: {hint}")
    config, rows = BenchmarkConfig(secrets.randbelow(2**31) if seed is None else seed, quick), []
    with make_progress_bar("Measuring", len(only or _BENCHMARKS)) as progress_bar:
        for name in only or _BENCHMARKS:
            with contextlib.nullcontext() if name == "threads" else timing.pin_to_single_core():
                for row in _BENCHMARKS[name](config):
                    rows.append(row)
                    progress_bar.set_postfix_str(row.what, refresh=False)
                    progress_bar.update(0)
            progress_bar.update()
    return Table(Row._fields, rows, [f"Seed {config.seed}."], text_columns=4)
