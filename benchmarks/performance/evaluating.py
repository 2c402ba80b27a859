"""Throughput benchmarks of `evaluate`, and its scaling and that of the vector environment with the input size."""

from collections.abc import Iterator

from mar_gym.benchmarks.api import evaluate
from mar_gym.benchmarks.performance.environments import make_env_workload
from mar_gym.benchmarks.performance.timing import (
    BenchmarkConfig,
    Row,
    Workload,
    compare_scaling,
    format_rate,
    measure_median_durations_s,
)
from mar_gym.common.parallel import Pool
from mar_gym.scenarios.world import World, make_world


def benchmark_evaluation(config: BenchmarkConfig) -> Iterator[Row]:
    """Yield the step rates of `evaluate` and its scaling with the input size, with the workload sizes of `config`."""
    seed, paper, agents = config.seed, make_world("paper"), ("cfs", "util", "greedy")
    episode_count = config.scale_workload_size(20_480)
    step_count = 30 * episode_count
    workloads = [make_evaluation_workload(agent, paper, episode_count, seed) for agent in agents]
    env_s, *durations_s = measure_median_durations_s(make_env_workload(step_count // 1024, seed, 1024), *workloads)
    baseline = f"vector env {format_rate(step_count / env_s)}"
    for agent, agent_s in zip(agents, durations_s, strict=True):
        yield Row(f"evaluate {agent}, paper", format_rate(step_count / agent_s), baseline, f"{env_s / agent_s:.2f}×")
    episode_count, large_world = config.scale_workload_size(2000), make_world("paper", requests=300, units=140)
    small, large = make_env_workload(31, seed, 1024), make_env_workload(301, seed, 1024, scenario=large_world)
    yield compare_scaling("vector env, 10× the requests", small, large)
    small = make_evaluation_workload("greedy", paper, episode_count, seed)
    large = make_evaluation_workload("greedy", large_world, episode_count, seed)
    yield compare_scaling("evaluate, 10× the requests", small, large)
    large = make_evaluation_workload("greedy", paper, 10 * episode_count, seed)
    yield compare_scaling("evaluate, 10× the episodes", small, large)


def make_evaluation_workload(agent: str, world: World, episode_count: int, seed: int) -> Workload:
    """Return a workload that evaluates `agent` on `episode_count` episodes of `world` and computes its metrics."""
    return lambda: evaluate([agent], world, episodes=episode_count, seed=seed, optimum=False, pool=Pool(1))[agent]
