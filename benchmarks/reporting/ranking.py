"""The order of agents by a metric: the best of each kind, the leaders, and those too far behind to share an axis."""

import math
from collections.abc import Mapping

import numpy as np

from mar_gym.benchmarks.evaluation.metrics import Metric

MAX_LEADERS = 6  # More lines cannot be told apart in one figure.
_MIN_AGENTS_FOR_OUTLIERS = 5


def rank_agents(metric: Metric, means: Mapping[str, float]) -> list[str]:
    """Return the names of `means` from best to worst by `metric`, or ascending if it has no direction. NaN is last."""
    sign = -1 if metric.lower_is_better is False else 1
    return sorted(means, key=lambda name: math.inf if math.isnan(means[name]) else sign * means[name])


def select_best_agents(metric: Metric, means: Mapping[str, float], kinds: Mapping[str, str]) -> dict[str, list[str]]:
    """Return the agents that tie for the best of `means`, for each of their `kinds` except planners.

    The result is empty if `metric` has no direction.
    """
    best_agents: dict[str, list[str]] = {}
    for name in rank_agents(metric, means) if metric.lower_is_better is not None else ():
        if kinds[name] != "planner" and not math.isnan(means[name]):
            tied = best_agents.setdefault(kinds[name], [])
            if not tied or math.isclose(means[name], means[tied[0]], rel_tol=1e-9, abs_tol=1e-9):
                tied.append(name)
    return best_agents


def select_leaders(metric: Metric, means: Mapping[str, float], kinds: Mapping[str, str]) -> list[str]:
    """Return the best agent of each of `kinds` and the next non-planners by `means`, without outliers.

    There are at most `MAX_LEADERS`. If `means` has no more agents than that, all are leaders.
    """
    ranking = rank_agents(metric, means)
    best_of_kind = {kinds[name]: name for name in reversed(ranking)}.values()
    others = [name for name in ranking if name not in best_of_kind and kinds[name] != "planner"]
    if len(ranking) <= MAX_LEADERS:
        return ranking
    leaders = {name: means[name] for name in [*best_of_kind, *others][:MAX_LEADERS]}
    outliers = find_outliers(metric, leaders, 0.75)
    return [name for name in ranking if name in leaders and name not in outliers]


def find_outliers(metric: Metric, means: Mapping[str, float], quantile: float = 0.5) -> list[str]:
    """Return the agents of `means` that are several times as far from the best in `metric` as that at `quantile`.

    The first of them must also be half as far again as the agent before it.
    """
    ranking = [name for name in rank_agents(metric, means) if not math.isnan(means[name])]
    if len(ranking) < _MIN_AGENTS_FOR_OUTLIERS:
        return []
    distances = np.abs([means[name] - means[ranking[0]] for name in ranking])
    limit = 2 / quantile * np.quantile(distances, quantile, method="lower") or math.inf
    jumps = np.flatnonzero((distances[1:] > limit) & (distances[1:] > 1.5 * distances[:-1]))
    return ranking[jumps[0] + 1 :] if len(jumps) else []
