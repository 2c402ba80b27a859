"""The result classes `EvaluationResults`, `AgentResult` and `TrainingSummary`, and per-agent metric aggregation."""

import itertools
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from mar_gym.agents.base import AgentKind
from mar_gym.agents.checkpoints.checkpoint import Checkpoint
from mar_gym.agents.evaluation.episode_sets import EpisodeSet, NetworkSummary
from mar_gym.benchmarks.evaluation.agent_configs import AgentRunConfig
from mar_gym.benchmarks.evaluation.averaging import compute_group_means, compute_mean_across_networks
from mar_gym.benchmarks.evaluation.metrics import COST, GAP, Metric, MetricInputs, list_metrics
from mar_gym.benchmarks.evaluation.statistics import EpisodeLayout, Estimate, estimate_mean
from mar_gym.benchmarks.evaluation.training_jobs import Curve
from mar_gym.common.arrays import Array
from mar_gym.simulator.record import Record


@dataclass(frozen=True)
class TrainingSummary:
    """The learning `curve`, baseline curves, durations in seconds and `checkpoint` of one training run."""

    curve: Curve
    baselines: dict[str, Curve]
    training_s: float
    labelling_s: float  # NaN for a learner that takes no labels.
    checkpoint: Checkpoint | None

    @property
    def selected_step(self) -> int | None:
        """The step of `curve` whose agent `checkpoint` holds, or None if it does not record one."""
        return self.checkpoint.metadata.get("epoch") if self.checkpoint else None

    @property
    def selected_epoch_metrics(self) -> dict[str, float]:
        """The metrics in `curve` at `selected_step`, or at the last step if that is None."""
        metrics_by_epoch = dict(self.curve)
        return metrics_by_epoch.get(self.selected_step or max(metrics_by_epoch, default=0), {})

    def get_series(self, tag: str) -> dict[int, float]:
        """Return the values of `tag` in `curve` by step."""
        return {step: metrics[tag] for step, metrics in self.curve if tag in metrics}


@dataclass(frozen=True)
class AgentResult:
    """One agent's `record` and metrics on `episodes`. If `optimum` is None, the gap and agreement metrics are None."""

    config: AgentRunConfig
    kind: AgentKind
    record: Record
    training: TrainingSummary | None
    episodes: EpisodeSet
    optimum: Record | None
    best_cost_ms: Array | None = None  # See `MetricInputs`.
    online_bound_ms: Array | None = None  # See `MetricInputs`.

    def __repr__(self) -> str:
        return f"<AgentResult name={self.name!r}, kind={self.kind!r}, episodes={len(self.episodes)}>"

    @property
    def name(self) -> str:
        """The display name `config.name`, which identifies the agent in tables and output files."""
        return self.config.name

    @property
    def networks(self) -> tuple[NetworkSummary, ...]:
        """One `NetworkSummary` per topology in `episodes`, or an empty tuple if the scenario has no `family`."""
        return self.episodes.features.networks

    @cached_property
    def metrics(self) -> list[Metric]:
        """The `Metric` definitions that apply to `episodes.features`, in column order."""
        is_unproven = self.optimum is not None and not self.optimum.proven.all()
        return list_metrics(self.episodes.features, is_unproven, self.online_bound_ms is not None)

    @cached_property
    def metric_inputs(self) -> MetricInputs:
        """The `MetricInputs` of `record` and its reference values, which is the argument of `Metric.compute`."""
        return MetricInputs(self.record, self.optimum, self.best_cost_ms, self.online_bound_ms)

    @cached_property
    def network_index(self) -> Array:
        """An [E] array with the network index of each episode. All indices are 0 if the scenario has no family."""
        episode_counts = [network.episodes for network in self.networks] or [len(self.episodes)]
        return np.arange(len(episode_counts)).repeat(episode_counts)

    @cached_property
    def episode_metrics(self) -> dict[str, Array]:
        """An [E] array for each per-episode metric, by metric key. It is NaN where the metric is undefined."""
        keys = (metric.key for metric in self.metrics if metric.table != "types")
        return {key: self._episode_means_and_weights[key][0] for key in keys if key in self._episode_means_and_weights}

    @property
    def episode_metric_lists(self) -> dict[str, list[float | None]]:
        """The values of `episode_metrics` as lists, with None for NaN."""
        return {key: np.ma.masked_invalid(values).tolist() for key, values in self.episode_metrics.items()}

    @cached_property
    def summary(self) -> dict[str, Any]:
        """The agent's entry in `summary.json`: `name`, `kind`, and the mean and 95% interval of `metrics` by key."""
        summary: dict[str, Any] = {"name": self.name, "kind": self.kind}
        means_by_network = {metric.key: self._compute_metric_means_by_network(metric) for metric in self.metrics}
        for metric in self.metrics:
            mean = float(compute_mean_across_networks(means_by_network[metric.key]))
            summary[metric.key] = None if np.isnan(mean) else mean
            if metric.has_interval:
                values = self.episode_metrics.get(metric.key)
                interval = None if values is None else self.estimate_mean(values).get_interval()
                summary[metric.get_interval_key()] = interval
        summary["gap_reference"] = self.optimum and ("optimum" if self.optimum.proven.all() else "bound")
        if self.networks:
            keys = [key for key in (COST, GAP) if key in self.episode_metrics]
            summary["networks"] = [
                network._asdict() | {key: float(means_by_network[key][index]) for key in keys}
                for index, network in enumerate(self.networks)
            ]
        if self.config.spec.needs_demand and not self.episodes.has_demand:
            summary["without_demand"] = True
        return summary

    @property
    def episode_layout(self) -> EpisodeLayout:
        """The `EpisodeLayout` of `record.time_s` and, in a family, of `network_index`."""
        return EpisodeLayout(self.record.time_s, self.network_index if self.networks else None)

    def estimate_mean(self, values: Array) -> Estimate:
        """Return the mean and the 95% interval of `values`, which have the shape [E] or [training seeds, E]."""
        return estimate_mean(values, *self.episode_layout)

    @cached_property
    def _metric_inputs_by_network(self) -> list[MetricInputs]:
        ends = np.cumsum(np.bincount(self.network_index))
        return [self.metric_inputs.select_episodes(slice(*bounds)) for bounds in itertools.pairwise([0, *ends])]

    @cached_property
    def _episode_means_and_weights(self) -> dict[str, tuple[Array, Array]]:
        """The [E] means and [E] weights by metric key, for metrics whose `averaging` is "requests" or "episodes"."""
        return {
            metric.key: self._compute_episode_means_and_weights(values, metric)
            for metric in self.metrics
            if metric.averaging in ("requests", "episodes")
            and (values := metric.compute(self.metric_inputs)) is not None
        }

    def _compute_episode_means_and_weights(self, values: Array, metric: Metric) -> tuple[Array, Array]:
        request_counts, average = self.record.request_counts, self.record.compute_episode_means
        means = values.astype(float) if len(values) == len(request_counts) else average(values)
        defined_fraction = np.ones(len(means))
        if np.isnan(means).any() and len(values) > len(means):
            defined_fraction = average(~np.isnan(values))
            means = average(np.nan_to_num(values)) / np.where(defined_fraction, defined_fraction, np.nan)
        return means, defined_fraction * (request_counts if metric.averaging == "requests" else 1)

    def _compute_metric_means_by_network(self, metric: Metric) -> Array:
        if metric.averaging == "decisions":
            return np.array([metric.compute(self.metric_inputs)], float)
        if metric.averaging == "networks":
            return np.array([metric.compute(inputs) for inputs in self._metric_inputs_by_network], float)
        if metric.key not in self._episode_means_and_weights:
            return np.array([np.nan])
        return compute_group_means(
            *self._episode_means_and_weights[metric.key], self.network_index, self.network_index[-1] + 1
        )


@dataclass(frozen=True)
class EvaluationResults:
    """The `agent_results` and `errors` of all agents on `episodes`, and the `optimum` record (None if skipped)."""

    episodes: EpisodeSet
    optimum: Record | None
    agent_results: list[AgentResult]  # The agents that finished.
    errors: list[tuple[str, str]]  # The name and the error message of each agent that failed.
    online_bound_ms: float | None = field(default=None, kw_only=True)  # The mean over `episodes`, if it is computed.
