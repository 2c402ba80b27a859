"""Normalized task scores, their interquartile mean, and its stratified bootstrap interval."""

import math
from collections.abc import Sequence

import numpy as np

from mar_gym.benchmarks.suite.references import Reference
from mar_gym.common.arrays import Array

_BOOTSTRAP_SAMPLES = 2000


def compute_task_scores(cost_ms: Array, reference: Reference, episode_weights: Array | None = None) -> Array:
    """Return the score of each of S runs with the episode costs `cost_ms` [S, E]: 0 for greedy, 1 at the bound.

    With `episode_weights` [B, E], return the [B, S] scores of B resamples of the episodes.
    """
    weights = np.ones(cost_ms.shape[1]) if episode_weights is None else episode_weights
    improvement_ms, max_improvement_ms = reference.greedy_ms - cost_ms, reference.greedy_ms - reference.bound_ms
    return np.asarray((weights @ improvement_ms.T) / (weights @ max_improvement_ms[:, None]))


def compute_interquartile_mean(scores_by_task: Sequence[Array]) -> Array:
    """Return the mean of the middle half of all scores. Each task in `scores_by_task` has equal weight.

    The last axis of each array contains a task's runs. A score that straddles a quartile counts in part.
    """
    # Repetition gives all tasks the same score count, and puts both quartiles at integer indices.
    score_count = 4 * math.lcm(*(scores.shape[-1] for scores in scores_by_task))
    repeated = [scores.repeat(score_count // scores.shape[-1], axis=-1) for scores in scores_by_task]
    _, second_quarter, third_quarter, _ = np.split(np.sort(np.concatenate(repeated, axis=-1)), 4, axis=-1)
    return np.asarray((second_quarter + third_quarter).mean(axis=-1) / 2)


def estimate_score(costs_ms: Sequence[Array], references: Sequence[Reference]) -> tuple[float, tuple[float, float]]:
    """Return the total score and its 95% interval, from each task's [S, E] `costs_ms` and its entry in `references`.

    The percentile bootstrap resamples the runs and the episodes within each task. An episode keeps its references.
    """
    rng = np.random.RandomState(0)  # Its stream is the same in every NumPy version, unlike that of `Generator`.
    scores, resampled_scores = [], []
    for cost_ms, reference in zip(costs_ms, references, strict=True):
        episode_weights = _draw_resample_counts(rng, cost_ms.shape[1])
        run_indices = (rng.random_sample((_BOOTSTRAP_SAMPLES, len(cost_ms))) * len(cost_ms)).astype(int)
        scores.append(compute_task_scores(cost_ms, reference))
        resampled_scores.append(
            np.take_along_axis(compute_task_scores(cost_ms, reference, episode_weights), run_indices, axis=1)
        )
    lower, upper = np.quantile(compute_interquartile_mean(resampled_scores), [0.025, 0.975]).tolist()
    return float(compute_interquartile_mean(scores)), (lower, upper)


def _draw_resample_counts(rng: np.random.RandomState, item_count: int) -> Array:
    """Return how often each of `item_count` items occurs in each bootstrap sample, as a [B, `item_count`] array."""
    indices = rng.randint(item_count, size=(_BOOTSTRAP_SAMPLES, item_count), dtype=np.int32)
    offsets = item_count * np.arange(_BOOTSTRAP_SAMPLES)[:, None]
    return np.bincount((indices + offsets).ravel(), minlength=indices.size).reshape(indices.shape).astype(float)
