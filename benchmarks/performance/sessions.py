"""Speed benchmarks of the environments, the solver and the learners on scenarios with `slots` > 1."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from mar_gym.agents.training.train import train
from mar_gym.benchmarks.api import evaluate
from mar_gym.benchmarks.performance import environments, evaluating, timing
from mar_gym.benchmarks.performance.timing import (
    BenchmarkConfig,
    Row,
    compare_scaling,
    format_duration,
    measure_call_duration,
)
from mar_gym.common.parallel import Pool
from mar_gym.scenarios.world import make_world
from mar_gym.solvers import solve
from mar_gym.solvers.api import build_full_milp
from mar_gym.solvers.milp.backends import solve_with_scipy
from mar_gym.solvers.problem import Problem

_MINIMAL_TRAINING_OPTIONS = {"lookahead": {"trust": 1, "episodes": 1}, "lstm-plus": {"epochs": 1, "rounds": 1}}


def benchmark_sessions(config: BenchmarkConfig) -> Iterator[Row]:
    """Yield the solve times, decision times and scaling on `sessions` and `sessions-city`, scaled by `config`."""
    seed, slot_count = config.seed, 4 if config.quick else 40
    world, long_world = make_world("sessions", slots=slot_count), make_world("sessions", slots=10 * slot_count)
    instances = list(world.samplers["test"].episodes(config.scale_workload_size(20), seed))
    solve(instances[0])  # This loads the solver's code.
    solve_s = measure_call_duration(lambda: [solve(instance) for instance in instances])[1] / len(instances)
    milp = build_full_milp(Problem.from_instance(instances[0]))
    _, relaxation_s = measure_call_duration(partial(solve_with_scipy, milp, np.inf, relaxed=True))
    baseline = f"the MILP's LP relaxation {format_duration(relaxation_s)}"
    yield Row("optim, sessions", format_duration(solve_s), baseline, f"{relaxation_s / solve_s:.0f}×")

    city = make_world("sessions-city", slots=slot_count)
    solve_city = partial(solve, city.instance(seed=seed))
    solution, solve_s = measure_call_duration(solve_city)
    gap = f"{solution.mean_cost_ms / solution.lower_bound_ms - 1:.3%} above its bound"
    memory_mb = timing.measure_peak_memory_mb(solve_city)
    yield Row("optim, sessions-city", f"{format_duration(solve_s)}, {gap}, {memory_mb:.0f} MB allocated")
    for preset, preset_world in ("sessions", world), ("sessions-city", city):
        for learner, options in _MINIMAL_TRAINING_OPTIONS.items():
            agent = train(learner, preset_world, options=options)
            summary = evaluate([agent], preset_world, episodes=2, seed=seed, optimum=False, pool=Pool(1))[learner]
            slot_s = summary["decision_us"] / 1e6 * preset_world.scenario.requests[1]
            yield Row(f"a slot of {learner}, {preset}", format_duration(slot_s))

    for label, online_bound in ("evaluate myopic", False), ("evaluate myopic with the online bound", True):
        episode_count = config.scale_workload_size(10)
        run = partial(evaluate, ["myopic"], world, episodes=episode_count, online_bound=online_bound, pool=Pool(1))
        run(episodes=1)  # This loads the kernels.
        elapsed_s = measure_call_duration(partial(run, seed=seed))[1]
        yield Row(f"{label}, sessions: an episode", format_duration(elapsed_s / episode_count))

    small = environments.make_env_workload(30 * slot_count, seed, 64, scenario=world)
    large = environments.make_env_workload(300 * slot_count, seed, 64, scenario=long_world)
    yield compare_scaling("vector env of 64, 10× the slots", small, large)
    small = partial(solve, world.instance(seed=seed), "search")
    large = partial(solve, long_world.instance(seed=seed), "search")
    yield compare_scaling("optim, 10× the slots", small, large)
    small = evaluating.make_evaluation_workload("greedy", world, config.scale_workload_size(100), seed)
    large = evaluating.make_evaluation_workload("greedy", long_world, config.scale_workload_size(100), seed)
    yield compare_scaling("evaluate, 10× the slots", small, large)
