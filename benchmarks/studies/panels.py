"""Grouping of a study's results into panels, each of which compares the agents along one swept field."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from mar_gym.agents.evaluation.episode_sets import ModelFeatures
from mar_gym.agents.evaluation.rollout_jobs import OUTAGE
from mar_gym.benchmarks.evaluation.comparisons import Comparison, compare_agents
from mar_gym.benchmarks.evaluation.metrics import COST, DELAY, GAP, REALISED, Metric, list_metrics
from mar_gym.benchmarks.evaluation.results import AgentResult, TrainingSummary
from mar_gym.benchmarks.evaluation.statistics import Estimate, estimate_mean, pool_estimates
from mar_gym.benchmarks.reporting.ranking import select_best_agents
from mar_gym.benchmarks.studies.definition import POOLED_FIELD, Experiment, StudyPoint
from mar_gym.benchmarks.studies.tuning import Trial

_KINDS_BY_LOOKAHEAD = "online", "controller", "planner"


@dataclass(frozen=True)
class PointResults:
    """The `agent_results` at one study `point`. `scenario_overrides` contains its non-default scenario fields."""

    point: StudyPoint
    features: ModelFeatures
    agent_results: Sequence[AgentResult]
    failed_agents: set[str]
    scenario_overrides: dict[str, Any]
    trials: Sequence[Trial] = ()  # of `Experiment.tune`

    @property
    def assignments(self) -> list[str]:
        """A text such as "units=13" for each swept field of `point`."""
        return [f"{field}={value}" for field, value in self.point.values.items()]


@dataclass(frozen=True)
class PooledResults:
    """The results of one agent at one swept value, indexed by network seed and then by training seed."""

    results_by_network_seed: list[list[AgentResult]]

    @cached_property
    def results(self) -> list[AgentResult]:
        """A flat list of the `AgentResult` objects in `results_by_network_seed`."""
        return list(itertools.chain(*self.results_by_network_seed))

    @property
    def agent_kind(self) -> str:
        """The `kind` of the first of `results`: "online", "controller" or "planner"."""
        return self.results[0].kind

    @property
    def training_summaries(self) -> list[TrainingSummary]:
        """The `TrainingSummary` of each of `results`, or an empty list if the study did not train the agent."""
        return [result.training for result in self.results if result.training]

    def estimate_metric(self, key: str) -> Estimate:
        """Return the mean of the metric `key` with its 95% interval, or NaN if the metric does not apply.

        If the metric has no per-episode values, the interval covers only the variation between the seeds.
        """
        if key == REALISED and self.results[0].summary.get(key) is None:
            key = DELAY  # Without prediction errors, the realised delay equals the expected delay.
        means = [mean for result in self.results if (mean := result.summary.get(key)) is not None]
        if not means:
            return Estimate(np.nan, np.nan)
        if key not in self.results[0].episode_metrics:
            return estimate_mean(np.array(means))
        network_estimates = [
            results[0].estimate_mean(np.array([result.episode_metrics[key] for result in results]))
            for results in self.results_by_network_seed
        ]
        return pool_estimates(network_estimates)._replace(mean=float(np.mean(means)))

    @cached_property
    def summary(self) -> dict[str, Any]:
        """A dict with the keys of `AgentResult.summary`, whose means and intervals are pooled over all seeds."""
        summaries = [result.summary for result in self.results]
        pooled = dict(summaries[0])
        for metric in self.results[0].metrics:
            if means := [summary[metric.key] for summary in summaries if summary[metric.key] is not None]:
                pooled[metric.key] = float(np.mean(means))
                if metric.has_interval:
                    pooled[metric.get_interval_key()] = self.estimate_metric(metric.key).get_interval()
        if "networks" in pooled:  # Each network seed draws different networks, which its training seeds share.
            pooled["networks"] = [
                entries[0] | {key: float(np.mean([entry[key] for entry in entries])) for key in (COST, GAP)}
                for results in self.results_by_network_seed
                for entries in zip(*(result.summary["networks"] for result in results), strict=True)
            ]
        is_unproven = any(summary["gap_reference"] == "bound" for summary in summaries)
        return pooled | {"gap_reference": "bound" if is_unproven else "optimum"}


@dataclass(frozen=True)
class Panel:
    """The `point_results` of one experiment and scenario that differ only in `axis` and in `network_seed`."""

    point_results: list[PointResults]

    def __repr__(self) -> str:
        return f"<Panel experiment={self.experiment.title!r}, label={self.label!r}, axis={self.axis!r}>"

    @property
    def experiment(self) -> Experiment:
        """The `Experiment` that all entries of `point_results` belong to."""
        return self.point_results[0].point.experiment

    @property
    def scenario(self) -> str:
        """The preset name, scenario file or instance path that all entries of `point_results` share."""
        return self.point_results[0].point.scenario

    @cached_property
    def axis(self) -> str | None:
        """The first key of `experiment.sweep` other than `network_seed`, or None if there is no such key."""
        return next((field for field in self.experiment.sweep if field != POOLED_FIELD), None)

    @property
    def values(self) -> list[Any]:
        """The swept values `experiment.sweep[axis]`, or `[None]` if `axis` is None."""
        return self.experiment.sweep[self.axis] if self.axis else [None]

    @property
    def fixed_fields(self) -> dict[str, Any]:
        """The value of each swept field other than `axis` and `network_seed`, by field name."""
        return _get_fixed_sweep_fields(self.point_results[0].point)

    @property
    def label(self) -> str:
        """The comma-separated `scenario` and `fixed_fields`, such as "paper, units=13"."""
        return ", ".join([self.scenario, *(f"{field}={value}" for field, value in self.fixed_fields.items())])

    @cached_property
    def results(self) -> list[AgentResult]:
        """A flat list of the `agent_results` of all entries of `point_results`."""
        return [result for point in self.point_results for result in point.agent_results]

    @cached_property
    def agents(self) -> dict[str, dict[int, PooledResults]]:
        """The `PooledResults` by agent name and by index into `values`.

        An index is omitted if the agent failed with any seed at that value, since a partial mean would be biased.
        """
        agents: dict[str, dict[int, PooledResults]] = {}
        for name, (index, value) in itertools.product(self.experiment.agent_names, enumerate(self.values)):
            points = [entry for entry in self.point_results if not self.axis or entry.point.values[self.axis] == value]
            if not any(name in point.failed_agents for point in points):
                results = [[result for result in point.agent_results if result.name == name] for point in points]
                agents.setdefault(name, {})[index] = PooledResults(results)
        return agents

    @cached_property
    def agent_kinds(self) -> dict[str, str]:
        """The `kind` by agent name. If it varies across `values`, the last one in `_KINDS_BY_LOOKAHEAD` is used."""
        return {
            name: max((pooled.agent_kind for pooled in points.values()), key=_KINDS_BY_LOOKAHEAD.index)
            for name, points in self.agents.items()
        }

    @property
    def ranking_metric(self) -> Metric:
        """The cost, unless `plotted_metrics` include neither it nor the gap: then the first one with a direction."""
        directed = [metric for metric in self.plotted_metrics if metric.lower_is_better is not None]
        is_by_cost = not directed or any(metric.key in (GAP, COST) for metric in directed)
        return self.metrics[COST] if is_by_cost else directed[0]

    def select_best_agents(self, metric: Metric, index: int) -> dict[str, list[str]]:
        """Return the agents that tie for the best mean of `metric` at `values[index]`, by kind except planners."""
        available = {name: points[index] for name, points in self.agents.items() if index in points}
        means = {name: pooled.estimate_metric(metric.key).mean for name, pooled in available.items()}
        return select_best_agents(metric, means, {name: pooled.agent_kind for name, pooled in available.items()})

    @cached_property
    def comparisons(self) -> list[list[Comparison]]:
        """The comparisons of all pairs of `agents`, for each of `values`."""
        return [
            compare_agents(
                {name: points[index].results_by_network_seed for name, points in self.agents.items() if index in points}
            )
            for index in range(len(self.values))
        ]

    def list_best_agent_comparisons(self, kind: str, index: int) -> list[Comparison]:
        """Return the `comparisons` at `values[index]` of the cheapest agent of `kind` with the costlier ones of it."""
        best_agents = self.select_best_agents(self.metrics[COST], index)[kind]
        return [
            item
            for item in self.comparisons[index]
            if item.agent == best_agents[0]
            and item.other not in best_agents
            and self.agents[item.other][index].agent_kind == kind
        ]

    @property
    def failed_agents(self) -> list[str]:
        """The names of the agents that failed at one or more entries of `point_results`."""
        return sorted({name for point in self.point_results for name in point.failed_agents})

    @property
    def trainings(self) -> dict[str, TrainingSummary]:
        """Each `TrainingSummary` in `point_results`, by a key of the form "units=13 lstm seed=0"."""
        trainings = {}
        for entry in self.point_results:
            for result in entry.agent_results:
                if result.training:
                    name = " ".join([*entry.assignments, result.name, f"seed={result.config.seed or 0}"])
                    trainings[name] = result.training
        return trainings

    @cached_property
    def metrics(self) -> dict[str, Metric]:
        """Each `Metric` that is defined for at least one entry of `point_results`, by `Metric.key`."""
        is_unproven = any(result.summary["gap_reference"] == "bound" for result in self.results)
        feature_sets = {point.features for point in self.point_results}
        ordered = sorted(feature_sets, key=lambda features: (features.has_costs, repr(features)))
        return {metric.key: metric for features in ordered for metric in list_metrics(features, is_unproven)}

    @property
    def plotted_metrics(self) -> list[Metric]:
        """The `metrics` listed in `experiment.metrics`, or by default `GAP`, `COST`, `DELAY` and `REALISED`.

        The default omits `COST` if the cost equals the delay, and `REALISED` if no result has that metric. It
        adds `OUTAGE`, and the metrics of the load table that are better when lower.
        """
        if requested := [self.metrics[key] for key in self.experiment.metrics if key in self.metrics]:
            return requested
        keys = [GAP, COST, DELAY] if self.metrics[COST].column_title else [GAP, DELAY]
        if any(REALISED in result.episode_metrics for result in self.results):
            keys.append(REALISED)
        keys += [OUTAGE] if OUTAGE in self.metrics else []
        keys += [key for key, metric in self.metrics.items() if metric.table == "load" and metric.lower_is_better]
        return [self.metrics[key] for key in keys]


def build_panels(point_results: Sequence[PointResults]) -> list[Panel]:
    """Group `point_results` by experiment, scenario, and all swept fields after the first."""
    groups = defaultdict(list)
    for entry in point_results:
        groups[id(entry.point.experiment), entry.point.scenario, repr(_get_fixed_sweep_fields(entry.point))].append(
            entry
        )
    return [Panel(group) for group in groups.values()]


def _get_fixed_sweep_fields(point: StudyPoint) -> dict[str, Any]:
    swept_values = [(field, value) for field, value in point.values.items() if field != POOLED_FIELD]
    return dict(swept_values[1:])
