"""Solver benchmarks. The baseline is the textbook MILP, with one binary variable per request and action, in CVXPY."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from mar_gym.benchmarks.performance.timing import (
    BenchmarkConfig,
    Row,
    format_duration,
    measure_call_duration,
    measure_peak_memory_mb,
)
from mar_gym.scenarios.world import World, make_world
from mar_gym.solvers import solve

TEXTBOOK_SOLVER = "cvxpy"
_VARIABLE_WORK = {"compute_mcycles": (16, 48)}
# Each label maps to the number of instances, the preset, and the overridden fields.
_CASES: dict[str, tuple[int, str, dict[str, Any]]] = {
    **{preset: (200, preset, {}) for preset in ("paper", "congested", "crowded", "frames", "mixed")},
    "13 units": (200, "paper", {"units": 13}),
    "8 ECs, 60 requests": (40, "paper", dict(_VARIABLE_WORK, edge_clouds=8, requests=60, units=17)),
    "12 ECs, 150 requests": (
        20,
        "paper",
        dict(_VARIABLE_WORK, topology="grid:7x8", edge_clouds=12, requests=150, units=26),
    ),
    "20 ECs, 400 requests": (
        10,
        "paper",
        dict(_VARIABLE_WORK, topology="grid:9x11", edge_clouds=20, requests=400, units=45),
    ),
}


class SolverStatistics(NamedTuple):
    """A solver's mean `duration_s`, `cost_ms` and `gap_ms` per instance, and its number of proven optima."""

    duration_s: float
    cost_ms: float
    gap_ms: float
    proven_count: int


def measure_solver(
    solver: str, world: World, instance_count: int, seed: int, time_limit_s: float | None = None
) -> SolverStatistics:
    """Run `solver` on `instance_count` test instances sampled from `world` with `seed`, and return its statistics.

    `time_limit_s` is the time limit per instance.
    """
    instances = list(world.samplers["test"].episodes(instance_count, seed))
    solve(make_world("tight-cache", requests=12, cache_mb=4).instance(), solver)  # This loads the solver's code.
    solutions, elapsed_s = measure_call_duration(
        lambda: [solve(item, solver, time_limit_s=time_limit_s) for item in instances]
    )
    cost_ms, bound_ms = np.mean([(solution.mean_cost_ms, solution.lower_bound_ms) for solution in solutions], axis=0)
    proven_count = sum(solution.status == "optimal" for solution in solutions)
    return SolverStatistics(elapsed_s / instance_count, cost_ms, cost_ms - bound_ms, proven_count)


def benchmark_solvers(config: BenchmarkConfig) -> Iterator[Row]:
    """Yield the time per instance of each solver, with the instance counts of `config`."""
    for label, (full_count, preset, fields) in _CASES.items():
        instance_count = config.scale_workload_size(full_count)
        exact = measure_solver("exact", make_world(preset, **fields), instance_count, config.seed)
        textbook = measure_solver(TEXTBOOK_SOLVER, make_world(preset, **fields), instance_count, config.seed)
        is_proven = exact.proven_count == textbook.proven_count == instance_count
        is_equal = is_proven and abs(exact.cost_ms - textbook.cost_ms) < 1e-6
        status = "equal optima" if is_equal else "NOT the same proven optima"
        baseline = f"textbook {format_duration(textbook.duration_s)}"
        ratio = f"{textbook.duration_s / exact.duration_s:.0f}×, {status}"
        yield Row(f"exact, {label}", format_duration(exact.duration_s), baseline, ratio)
    for solver in "search", "scipy":
        result = measure_solver(solver, make_world("paper"), config.scale_workload_size(100), config.seed)
        yield Row(f"{solver}, paper", format_duration(result.duration_s))
    instance_count = config.scale_workload_size(5)
    for solver in "search", "exact":
        result = measure_solver(solver, make_world("metro"), instance_count, config.seed)
        gap = f"{result.gap_ms / (result.cost_ms - result.gap_ms):.3%} above its bound"
        proven = f"{result.proven_count}/{instance_count} proven"
        yield Row(f"{solver}, metro", f"{format_duration(result.duration_s)}, {gap}, {proven}")
    memory_mb = measure_peak_memory_mb(partial(solve, make_world("metro").instance(seed=config.seed), "search"))
    yield Row("search, metro: memory allocated", f"{memory_mb:.0f} MB")


def benchmark_tight_caches(config: BenchmarkConfig) -> Iterator[Row]:
    """Yield each solver's gap and duration on `tight-cache`, with a time limit of 10 s (1 s if `config.quick`)."""
    instance_count, time_limit_s = config.scale_workload_size(20, min_count=2), 1 if config.quick else 10

    def measure_tight_cache_solver(solver: str, time_limit_s: float | None = None) -> SolverStatistics:
        return measure_solver(solver, make_world("tight-cache"), instance_count, config.seed, time_limit_s)

    def format_proven_count_and_gap(result: SolverStatistics) -> str:
        return f"{result.proven_count}/{instance_count} proven, {result.gap_ms:.3f} ms to bound"

    textbook, exact = (
        measure_tight_cache_solver(TEXTBOOK_SOLVER, time_limit_s),
        measure_tight_cache_solver("exact", time_limit_s),
    )
    ratio = f"{exact.gap_ms / textbook.gap_ms:.2f} of the distance" if textbook.gap_ms else ""
    label = f"exact, tight-cache, stopped at {time_limit_s} s"
    yield Row(label, format_proven_count_and_gap(exact), f"textbook {format_proven_count_and_gap(textbook)}", ratio)
    exact = measure_tight_cache_solver("exact")
    yield Row(
        "exact, tight-cache, default limit",
        f"{format_proven_count_and_gap(exact)}, {format_duration(exact.duration_s)}",
    )
    search = measure_tight_cache_solver("search")
    measured, baseline = (f"{run.cost_ms:.3f} ms in {format_duration(run.duration_s)}" for run in (search, textbook))
    yield Row(
        "search, tight-cache", measured, f"textbook {baseline}", f"{textbook.duration_s / search.duration_s:.0f}×"
    )
