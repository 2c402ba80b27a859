"""Throughput benchmarks of the PettingZoo environment and of the Minari data set export."""

import importlib.util
import tempfile
from collections.abc import Iterator
from functools import partial

import numpy as np

import mar_gym
from mar_gym.benchmarks.performance.environments import make_env_workload
from mar_gym.benchmarks.performance.timing import (
    BenchmarkConfig,
    Row,
    compare_throughput,
    format_rate,
    measure_call_duration,
)
from mar_gym.common.parallel import Pool

_SPARE_ACTIONS = 1000  # The last slot can need more actions than remain of the step count.


def benchmark_libraries(config: BenchmarkConfig) -> Iterator[Row]:
    """Yield the step rates of PettingZoo and Minari if they are installed, with the workload sizes of `config`."""
    if importlib.util.find_spec("pettingzoo"):
        steps = config.scale_workload_size(60_000)
        parallel_env = partial(_step_pettingzoo_env, steps, config.seed)
        single_env = make_env_workload(steps, config.seed, scenario="sessions")
        yield compare_throughput("PettingZoo env, sessions: requests", steps, parallel_env, "single env", single_env)
    if importlib.util.find_spec("minari"):
        for scenario, episode_count in (
            ("paper", config.scale_workload_size(2000)),
            ("sessions", config.scale_workload_size(100)),
        ):
            with tempfile.TemporaryDirectory() as directory:
                write_dataset = partial(mar_gym.agents.write_dataset, "greedy", scenario, out=directory, pool=Pool(1))
                write_dataset(1, dataset_id="warm-up-v0")
                dataset, elapsed_s = measure_call_duration(partial(write_dataset, episode_count, seed=config.seed))
                yield Row(f"Minari data set of greedy, {scenario}: steps", format_rate(dataset.total_steps / elapsed_s))


def _step_pettingzoo_env(steps: int, seed: int) -> None:
    env = mar_gym.SessionsEnv()
    actions = np.random.default_rng(seed).integers(36, size=steps + _SPARE_ACTIONS).tolist()
    env.reset(seed=seed)
    while len(actions) > _SPARE_ACTIONS:
        env.step({agent: actions.pop() for agent in env.agents})
        if not env.agents:
            env.reset()
