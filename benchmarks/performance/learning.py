"""Benchmarks of the labelling time per episode, the training time per epoch and the agents' decision latency."""

import importlib.util
import time
from collections.abc import Iterator, Mapping
from functools import partial

import numpy as np

from mar_gym.agents.base import Context
from mar_gym.agents.evaluation.rollout import run_episodes
from mar_gym.agents.registry import load_agent
from mar_gym.agents.training.labels import Labels, label
from mar_gym.agents.training.train import train
from mar_gym.benchmarks.api import evaluate
from mar_gym.benchmarks.performance import solving, timing
from mar_gym.benchmarks.performance.timing import BenchmarkConfig, Row, format_duration, format_rate
from mar_gym.common.parallel import Pool
from mar_gym.scenarios.world import World, make_world

_UNTRAINED_AGENTS = "rands", "cfs", "util", "greedy", "price", "general"


def benchmark_agents(config: BenchmarkConfig) -> Iterator[Row]:
    """Yield the labelling, training and decision times on `paper`, and on `metro` unless `config.quick` is set."""
    textbook = solving.measure_solver(
        solving.TEXTBOOK_SOLVER, make_world("paper"), config.scale_workload_size(100), config.seed
    )
    yield from _benchmark_agents_on_scenario(
        config, "paper", config.scale_workload_size(2000), 512, textbook.duration_s
    )
    if not config.quick:
        yield from _benchmark_agents_on_scenario(config, "metro", label_count=4, batch_size=4, textbook_s=None)


def _benchmark_agents_on_scenario(
    config: BenchmarkConfig, scenario: str, label_count: int, batch_size: int, textbook_s: float | None
) -> Iterator[Row]:
    """Yield the labelling, training and decision times on `scenario`.

    `label_count` episodes are labelled, and batched rollouts have `batch_size` episodes. `textbook_s` is the baseline:
    the solve time of the textbook MILP per instance, or None to omit the comparison.
    """
    world, seed = make_world(scenario), config.seed
    label(world, 1)  # This loads the solver's code.
    labels, elapsed_s = timing.measure_call_duration(partial(label, world, label_count, seed=seed, pool=Pool(1)))
    label_s = elapsed_s / label_count
    yield Row(f"label one episode, {scenario}", format_duration(label_s), *_format_speedup_cells(label_s, textbook_s))

    agents = {name: load_agent(name) for name in _UNTRAINED_AGENTS}
    learners = ["lstm", "lstm-plus", "ppo"] if importlib.util.find_spec("sb3_contrib") else ["lstm", "lstm-plus"]
    for name in learners:
        agents[name], epoch_s = _train_and_measure_epoch_duration(name, world, None if name == "ppo" else labels, seed)
        yield Row(f"train {name} for one epoch, {scenario}", format_duration(epoch_s))

    episode_count = max(300 // world.scenario.requests[1], 1)
    evaluation = evaluate(agents, world, episodes=episode_count, seed=seed, optimum=False, pool=Pool(1))
    episodes, seeds = world.samplers["test"].episodes(batch_size, seed), np.arange(batch_size, dtype=np.uint64)
    rollouts = [partial(run_episodes, agent, episodes, Context.from_world(world), seeds) for agent in agents.values()]
    batch_s = dict(
        zip(agents, timing.measure_median_durations_s(*rollouts, rounds=config.scale_workload_size(5)), strict=True)
    )
    rates = {name: format_rate(episodes.request_counts.sum() / batch_s[name]) for name in agents}
    ratio = f"{batch_s['price'] / batch_s['general']:.1f}×"
    yield Row(f"general in a batch, {scenario}", rates["general"], f"price {rates['price']}", ratio)
    for name in agents:
        median_s, p99_s = evaluation[name]["decision_us"] / 1e6, evaluation[name]["decision_p99_us"] / 1e6
        measured = f"{format_duration(median_s)}, p99 {format_duration(p99_s)}; batched {rates[name]}"
        yield Row(f"decision of {name}, {scenario}", measured, *_format_speedup_cells(median_s, textbook_s))


def _train_and_measure_epoch_duration(
    learner: str, world: World, labels: Labels | None, seed: int
) -> tuple[object, float]:
    """Train `learner` for two epochs, and return the agent and the duration of the second epoch in seconds."""
    end_times_s = {}

    def record_epoch_end_time(name: str, epoch: int, metrics: Mapping[str, float]) -> None:
        end_times_s[epoch] = time.perf_counter()

    agent = train(
        learner, world, labels=labels, seed=seed, options={"epochs": 2}, pool=Pool(1), report=record_epoch_end_time
    )
    return agent, end_times_s[2] - end_times_s[1]


def _format_speedup_cells(measured_s: float, textbook_s: float | None) -> tuple[str, str]:
    """Return the baseline cell and the speedup cell `textbook_s / measured_s`, both empty if `textbook_s` is None."""
    if textbook_s is None:
        return "", ""
    return f"textbook {format_duration(textbook_s)}", f"{textbook_s / measured_s:,.0f}×"
