"""The online bound of an evaluation's episodes, and each agent's gap to it."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from mar_gym.agents.evaluation.episode_sets import EpisodeSet
from mar_gym.benchmarks.evaluation.results import EvaluationResults
from mar_gym.common.arrays import Array
from mar_gym.common.errors import InputError
from mar_gym.common.parallel import Pool
from mar_gym.generators.sampler import Sampler
from mar_gym.solvers.online_bound.episode_bounds import EpisodeBound, check_sampler

_TASK_EPISODES = 8  # A worker computes the value tables once for each task.


def check_online_bound(episodes: EpisodeSet) -> None:
    """Raise an `InputError` unless `episodes` have an online bound."""
    for sampler, _ in _iter_task_episodes(episodes):
        check_sampler(sampler)


def add_online_bounds(results: EvaluationResults, pool: Pool) -> EvaluationResults:
    """Return `results` with the online bound of each episode and agent, computed on `pool`."""
    records = [result.record for result in results.agent_results]
    if not records:
        return results
    actions = np.split(
        np.array([record.final_action for record in records]), records[0].request_counts.cumsum(), axis=1
    )
    tasks = [
        functools.partial(_compute_bounds, sampler, results.episodes.seed, indices, [actions[k] for k in indices])
        for sampler, indices in _iter_task_episodes(results.episodes)
    ]
    outputs = dict(pool.run_tasks(tasks, "Bounding"))
    bound_ms, *penalties_ms = np.concatenate([outputs[index] for index in range(len(tasks))]).T
    agent_results = [
        # A planner's penalty does not have the expectation 0.
        replace(result, online_bound_ms=bound_ms - (np.nan if result.kind == "planner" else penalty_ms))
        for result, penalty_ms in zip(results.agent_results, penalties_ms, strict=True)
    ]
    return replace(results, agent_results=agent_results, online_bound_ms=agent_results[0].estimate_mean(bound_ms).mean)


def _iter_task_episodes(episodes: EpisodeSet) -> Iterator[tuple[Sampler, range]]:
    """Yield the sampler and the episode indices of each task."""
    for group in episodes.groups:
        if not isinstance(group.largest_source, Sampler):
            raise InputError(
                "online_bound cannot be combined with instances: they store neither the distribution of later slots "
                "nor the state of its generator. Pass their scenario and omit instances"
            )
        indices = range(group.first_index, group.first_index + group.episode_count)
        for start in range(0, len(indices), _TASK_EPISODES):
            yield group.largest_source, indices[start : start + _TASK_EPISODES]


def _compute_bounds(sampler: Sampler, seed: int, indices: range, actions: Sequence[Array]) -> list[list[float]]:
    """Return the bound and each agent's mean penalty for the episodes `indices` of `seed` in `sampler`.

    `actions` contains one [agents, R] array for each episode.
    """
    bounds = (EpisodeBound.from_index(sampler, seed, index) for index in indices)
    return [
        [bound.bound_ms, *map(bound.compute_mean_penalty, rows)] for bound, rows in zip(bounds, actions, strict=True)
    ]
