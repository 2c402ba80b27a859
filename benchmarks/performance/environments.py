"""The step rates of each environment feature beside CartPole's, for a single env and for vector envs."""

from collections.abc import Iterator
from typing import Any

import gymnasium
import numpy as np

from mar_gym.benchmarks.performance.timing import (
    BenchmarkConfig,
    Row,
    Workload,
    compare_throughput,
    format_rate,
    measure_median_durations_s,
)
from mar_gym.scenarios.world import World, make_world

_ENV_ID, _CARTPOLE_ID = "mar_gym:MarPlacement-v0", "CartPole-v1"

# The minimum step count of a round for each number of sub-environments. None is a single env.
_ROUND_STEPS = {None: 20_000, 16: 2000, 64: 1500, 1024: 300}
_FLAT = {"observation_format": "flat"}
_CASES: list[tuple[str, dict[str, Any]]] = [
    ("paper", {}),
    ("paper", _FLAT | {"autoreset_mode": "SameStep"}),
    ("frames", {}),
    ("sessions", {}),
    ("sessions", _FLAT),
    ("sessions", {"observe_slot": True}),
    ("sessions", {"observe_moves": True}),
    ("networks", {}),
    ("networks", {"observe_graph": True}),
    ("queueing", {}),
    ("sessions-queueing", {}),
    ("sessions-surge", {}),
    ("networks-queueing", {}),
]


def benchmark_envs(config: BenchmarkConfig) -> Iterator[Row]:
    """Yield a row for each scenario and options, with a rate for each env size. `config` scales the workloads."""
    sizes = ", ".join(f"{env_count:,}" if env_count else "single env" for env_count in _ROUND_STEPS)
    yield Row("steps per second", sizes, "CartPole of the same size")
    for preset, options in _CASES[:2] if config.quick else _CASES:
        world = make_world(preset)
        rates = [_measure_step_rates(config, world, env_count, options) for env_count in _ROUND_STEPS]
        label = ", ".join([preset, *(name if value is True else value for name, value in options.items())])
        measured, baseline = (", ".join(map(format_rate, column)) for column in zip(*rates, strict=True))
        yield Row(label, measured, baseline, ", ".join(f"{rate / cartpole:.2g}×" for rate, cartpole in rates))
    for env_count in None, 64:
        step_count = config.scale_workload_size(2000 if env_count else 20_000)
        [elapsed_s] = measure_median_durations_s(
            make_env_workload(step_count, config.seed, env_count, scenario="metro")
        )
        label = f"vector env of {env_count}" if env_count else "single env"
        yield Row(f"{label}, metro", format_rate((env_count or 1) * step_count / elapsed_s))


def benchmark_threads(config: BenchmarkConfig) -> Iterator[Row]:
    """Yield the step rates of 4,096 sub-environments with two threads and with one. `config` scales the workloads."""
    for preset, options in ("paper", {}), ("paper", _FLAT), ("queueing", {}):
        step_count = config.scale_workload_size(186)  # whole episodes of both presets
        threaded, serial = (
            make_env_workload(step_count, config.seed, 4096, scenario=preset, num_threads=count, **options)
            for count in (2, 1)
        )
        label = ", ".join(["vector env of 4,096 with 2 threads", preset, *options.values()])
        yield compare_throughput(label, 4096 * step_count, threaded, "1 thread", serial)


def make_env_workload(
    step_count: int, seed: int, env_count: int | None = None, env_id: str = _ENV_ID, **options: Any
) -> Workload:
    """Return a workload of `step_count` random steps in the env `env_id` with `options`, including its resets.

    The env is a vector env unless `env_count` is None. The first call resets it with `seed`, and later calls continue.
    """
    env: Any = gymnasium.make_vec(env_id, env_count, **options) if env_count else gymnasium.make(env_id, **options)
    space, rng = getattr(env, "single_action_space", env.action_space), np.random.default_rng(seed)
    batches = rng.integers(space.n, size=(step_count, env_count or 1))
    actions = list(batches) if env_count else batches.ravel().tolist()
    transitions: list[Any] = []  # Like a training loop, hold the last transition while the next one is computed.

    def step_env() -> None:
        transition = transitions.pop() if transitions else env.reset(seed=seed)
        for action in actions:
            transition = env.step(action)
            if not env_count and (transition[2] or transition[3]):
                transition = env.reset()
        transitions.append(transition)

    return step_env


def _measure_step_rates(
    config: BenchmarkConfig, world: World, env_count: int | None, options: dict[str, Any]
) -> tuple[float, float]:
    """Return the steps per second of `env_count` envs of `world` with `options`, and of as many CartPole envs."""
    options = {name: value for name, value in options.items() if env_count or name != "autoreset_mode"}
    source = world.get_episode_source("train")
    episode_length = max(sampler.mean_episode_requests for sampler in getattr(source, "samplers", [source]))
    cartpole_steps = config.scale_workload_size(_ROUND_STEPS[env_count])
    step_count = max(cartpole_steps, episode_length)  # Each round then includes the draws of its episodes.
    measured_s, cartpole_s = measure_median_durations_s(
        make_env_workload(step_count, config.seed, env_count, scenario=world, **options),
        make_env_workload(cartpole_steps, config.seed, env_count, _CARTPOLE_ID),
        rounds=3,
    )
    return (env_count or 1) * step_count / measured_s, (env_count or 1) * cartpole_steps / cartpole_s
