"""Paired tests of the differences between the mean costs of agents that ran on the same episodes."""

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from mar_gym.benchmarks.evaluation.metrics import COST
from mar_gym.benchmarks.evaluation.results import AgentResult
from mar_gym.benchmarks.evaluation.statistics import apply_holm_correction, estimate_difference

SIGNIFICANCE_LEVEL = 0.05

# The results of one agent, by network seed and then by training seed.
type SeedResults = Sequence[Sequence[AgentResult]]


class Comparison(NamedTuple):
    """By how much the mean cost of `agent` is below that of `other`. NaN means that there is only one observation."""

    agent: str
    other: str
    difference_ms: float
    half_width_ms: float  # of the 95% interval of this pair alone
    p_value: float  # two-sided
    holm_p_value: float  # corrected for all pairs of agents

    @property
    def is_significant(self) -> bool:
        """Whether `holm_p_value` is below `SIGNIFICANCE_LEVEL`."""
        return self.holm_p_value < SIGNIFICANCE_LEVEL

    def to_json(self) -> dict[str, object]:
        """Return the entry of `comparisons` in `summary.json`, with None for undefined values."""
        is_defined = not np.isnan(self.p_value)
        interval_ms = [self.difference_ms - self.half_width_ms, self.difference_ms + self.half_width_ms]
        return {
            "agent": self.agent,
            "other": self.other,
            "difference_ms": self.difference_ms,
            "difference_ci95_ms": interval_ms if is_defined else None,
            "p_value": self.p_value if is_defined else None,
            "holm_p_value": self.holm_p_value if is_defined else None,
        }


def compare_agents(results: Mapping[str, SeedResults]) -> list[Comparison]:
    """Compare each pair of the agents in `results`, by name. Pairs are in the order of the agents' mean costs."""
    costs_ms = {
        name: [np.array([result.episode_metrics[COST] for result in seeds]) for seeds in networks]
        for name, networks in results.items()
    }
    ranking = sorted(
        results, key=lambda name: np.mean([item.summary[COST] for seeds in results[name] for item in seeds])
    )
    pairs, differences = list(itertools.combinations(ranking, 2)), []
    for agent, other in pairs:
        layouts = [seeds[0].episode_layout for seeds in results[agent]]
        differences.append(estimate_difference(costs_ms[other], costs_ms[agent], layouts))
    corrected = apply_holm_correction(np.array([p_value for _, p_value in differences])).tolist()
    return [
        Comparison(*pair, max(estimate.mean, 0.0), estimate.half_width, p_value, holm_p_value)
        for pair, (estimate, p_value), holm_p_value in zip(pairs, differences, corrected, strict=True)
    ]


def select_adjacent_comparisons(comparisons: Sequence[Comparison]) -> list[Comparison]:
    """Return the entries of `comparisons`, from `compare_agents`, of each agent with the next one in the ranking."""
    return [next(group) for _, group in itertools.groupby(comparisons, lambda comparison: comparison.agent)]
