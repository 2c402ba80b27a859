"""Speed benchmarks of the environments, the solver and `evaluate` on scenarios with a frame rate."""

from collections.abc import Iterator
from functools import partial

from mar_gym.benchmarks.performance import environments, evaluating
from mar_gym.benchmarks.performance.solving import TEXTBOOK_SOLVER, measure_solver
from mar_gym.benchmarks.performance.timing import BenchmarkConfig, Row, Workload, compare_scaling, format_duration
from mar_gym.scenarios.world import World, make_world
from mar_gym.solvers import solve

_QUICK_REQUESTS = 12


def benchmark_queueing(config: BenchmarkConfig) -> Iterator[Row]:
    """Yield the solve times and scaling on `queueing` and `sessions-queueing`, scaled by `config`."""
    request_count, slot_count, time_limit_s = (_QUICK_REQUESTS, 2, 5) if config.quick else (60, 16, 120)
    world, instance_count = make_world("queueing", requests=request_count), config.scale_workload_size(2)
    solve(make_world("queueing", requests=_QUICK_REQUESTS).instance())  # This loads the solver's code.
    exact = measure_solver("exact", world, instance_count, config.seed)
    textbook = measure_solver(TEXTBOOK_SOLVER, world, instance_count, config.seed, time_limit_s)
    measured = f"{format_duration(exact.duration_s)}, {exact.gap_ms:.3f} ms to bound"
    baseline = f"textbook {format_duration(textbook.duration_s)}, {textbook.proven_count}/{instance_count} proven"
    ratio = f"{textbook.duration_s / exact.duration_s:.0f}×, {exact.cost_ms - textbook.cost_ms:+.3f} ms"
    yield Row("optim, queueing", measured, baseline, ratio)

    # Ten times the requests get ten times the capacity, so that the utilization stays the same.
    capacity = {"units": 280, "core_ghz": 25, "link_mbps": 4000}
    sessions, long_sessions = (
        make_world("sessions-queueing", slots=slots, requests=min(request_count, 56))
        for slots in (slot_count, 10 * slot_count)
    )
    for quantity, small, large in (
        ("requests", world, make_world(world, requests=10 * request_count, **capacity)),
        ("links", world, make_world(world, topology="grid:13x13")),  # 312 links instead of 31
        ("slots", sessions, long_sessions),
    ):
        yield from _compare_world_scaling(config, f"queueing, 10× the {quantity}", small, large)


def _compare_world_scaling(config: BenchmarkConfig, label: str, small: World, large: World) -> Iterator[Row]:
    """Yield rows named `label` that compare the time and memory of `large` and `small`, scaled by `config`."""
    episode_count = config.scale_workload_size(100)

    def make_env_workload(world: World) -> Workload:
        step_count = world.samplers["train"].episode_requests
        return environments.make_env_workload(step_count, config.seed, 64, scenario=world)

    def make_evaluation_workload(world: World) -> Workload:
        return evaluating.make_evaluation_workload("greedy", world, episode_count, config.seed)

    def make_solver_workload(world: World) -> Workload:
        return partial(solve, world.instance(seed=config.seed))

    for interface, make_workload, rounds in (
        ("vector env of 64", make_env_workload, 3),
        ("evaluate", make_evaluation_workload, 3),
        ("optim", make_solver_workload, 1),
    ):
        yield compare_scaling(f"{interface}, {label}", make_workload(small), make_workload(large), rounds)
