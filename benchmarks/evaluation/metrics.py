"""The `Metric` definitions that the tables, JSON and CSV files, TensorBoard logs and study reports share."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Literal

import numpy as np

from mar_gym.agents.evaluation.episode_sets import ModelFeatures
from mar_gym.agents.evaluation.rollout_jobs import OUTAGE
from mar_gym.common.arrays import Array, compute_segment_starts
from mar_gym.common.jit import kernel
from mar_gym.problem.action_encoding import decode_action, decode_action_unsigned
from mar_gym.simulator.record import TERM_PREFIX, Record
from mar_gym.simulator.types import BACKUP, CLOUD
from mar_gym.solvers.problem import SolverBugError, compute_tolerance_ms

GAP, COST, DELAY, REALISED = "gap_ms", "mean_cost_ms", "mean_delay_ms", "realised_delay_ms"
ONLINE_GAP = "gap_to_online_bound_ms"
# The columns of a `Record` that describe the request's slot. Each is also the key of its metric.
UTILIZATION_KEYS = tuple(
    f"{statistic}_{resource}_utilization" for resource in ("processor", "link") for statistic in ("mean", "max")
)

# The items that have equal weight within a network. They determine what `Metric.compute` returns:
#   requests    One value per request.
#   episodes    One value per request or per episode. Only these metrics can have a confidence interval.
#   networks    One value, from the episodes of one network.
#   decisions   One value, from the timed decisions on all networks.
type Averaging = Literal["requests", "episodes", "networks", "decisions"]


@dataclass(frozen=True)
class MetricInputs:
    """An agent's `record`, and the reference values that it is compared with."""

    record: Record
    optimum: Record | None
    best_cost_ms: Array | None  # [E] The minimum mean cost that the solver or any agent reached.
    online_bound_ms: Array | None = None  # [E] The online bound minus the agent's mean penalty, or NaN for a planner.

    def compute_gap_ms(self, bound_ms: Array | None) -> Array | None:
        """Return each episode's mean cost minus its lower bound `bound_ms`, or None if `bound_ms` is None."""
        if bound_ms is None:
            return None
        request_counts = self.record.request_counts
        gap_ms = self.record.compute_episode_means(self.record.cost_ms) - bound_ms
        tolerance_ms = compute_tolerance_ms(bound_ms * request_counts) / request_counts
        if (is_below := gap_ms < -10 * tolerance_ms).any():
            raise SolverBugError(
                f"in episode {is_below.argmax()}, an agent's mean cost is {-gap_ms[is_below][0]:g} ms below the "
                "solver's lower bound: please report this scenario"
            )
        return np.where(gap_ms <= 2 * tolerance_ms, 0, gap_ms)

    def select_episodes(self, episodes: slice) -> MetricInputs:
        """Return a copy with all fields restricted to the slice `episodes`."""
        optimum = self.optimum and self.optimum.select_episodes(episodes)
        costs_ms = (
            None if values is None else values[episodes] for values in (self.best_cost_ms, self.online_bound_ms)
        )
        return MetricInputs(self.record.select_episodes(episodes), optimum, *costs_ms)

    @cached_property
    def agent_and_optimum_indices(self) -> dict[str, tuple[Array, Array]] | None:
        """The (agent, optimum) pairs of action indices (key "class") and of EC indices (key "EC").

        Only requests whose outcome is not `CLOUD` in both `record` and `optimum` are included. The value is None if
        `optimum` is None or no such request exists.
        """
        record, optimum = self.record, self.optimum
        if optimum is None or not (is_at_edge := (record.outcome != CLOUD) & (optimum.outcome != CLOUD)).any():
            return None
        actual, optimal = record.final_action[is_at_edge], optimum.final_action[is_at_edge]
        edge_cloud_count = np.repeat(record.edge_cloud_counts, record.request_counts)[is_at_edge]
        actual_ecs = np.concatenate(decode_action(actual, edge_cloud_count))
        optimal_ecs = np.concatenate(decode_action(optimal, edge_cloud_count))
        return {"class": (actual, optimal), "EC": (actual_ecs, optimal_ecs)}


@dataclass(frozen=True)
class Metric:
    """The definition of a metric: its `key`, its `compute` function, its `averaging` mode and its display format."""

    key: str
    description: str  # The text of an axis label or a caption.
    column_title: str  # An empty title omits the metric from its table.
    compute: Callable[[MetricInputs], Any]  # See `Averaging`. It returns None without data, and NaN where undefined.
    unit: str = ""
    format_spec: str = ".2f"  # With the type %, the value is a fraction.
    averaging: Averaging = "requests"
    table: Literal["main", "agreement", "frames", "load", "types"] = "main"
    has_interval: bool = False
    lower_is_better: bool | None = True  # None if neither direction is better.
    is_defined: Callable[[ModelFeatures], bool] = lambda features: True  # Whether episodes with `features` have it.

    @property
    def label(self) -> str:
        """The axis label "{description} ({unit})", or `description` alone if `unit` is empty."""
        return f"{self.description} ({self.unit})" if self.unit else self.description

    def get_interval_key(self) -> str:
        """Return the key of the metric's 95% confidence interval, such as `gap_ci95_ms` for `gap_ms`."""
        return f"{self.key.removesuffix('_ms')}_ci95_ms" if self.key.endswith("_ms") else f"{self.key}_ci95"


_make_ms_metric = partial(Metric, unit="ms", averaging="episodes", has_interval=True)
_make_fraction_metric = partial(Metric, unit="%", format_spec=".1%")
_make_latency_metric = partial(Metric, unit="µs", format_spec=",.1f", averaging="decisions")
_make_agreement_metric = partial(Metric, averaging="networks", table="agreement")
_make_migration_rate_metric = partial(Metric, format_spec=".3f", is_defined=lambda features: features.has_slots)


def list_metrics(features: ModelFeatures, has_unproven_optimum: bool, has_online_bound: bool = False) -> list[Metric]:
    """Return the metrics that are defined on episodes with `features`, in column order.

    If `has_unproven_optimum` is true, the gap is labelled as the gap to the lower bound. `has_online_bound` adds the
    gap to the online bound.
    """
    cost = _make_ms_metric(
        COST, "mean cost", "cost" if features.has_costs else "", lambda inputs: inputs.record.cost_ms
    )
    delay_title = "delay" if features.has_costs else "mean"
    delay = _make_ms_metric(DELAY, "mean delay", delay_title, lambda inputs: inputs.record.delay_ms)
    realised = _make_ms_metric(REALISED, "realised delay", "realised", partial(_get_optional_column, "realised_ms"))
    p95 = Metric("p95_delay_ms", "95th percentile of the delay", "p95", _compute_p95_delay_ms, "ms", ".1f", "networks")
    gap = _make_ms_metric(GAP, "gap to the optimum", "gap", _compute_gap_to_bound_ms)
    plan_gap = Metric(
        "gap_to_best_plan_ms", "gap to the best plan", "", _compute_gap_to_best_plan_ms, "ms", ".2f", "episodes"
    )
    if has_unproven_optimum:
        gap = replace(gap, description="gap to the lower bound", column_title="gap to bound")
        plan_gap = replace(plan_gap, column_title="to best plan")
    online_gap = _make_ms_metric(ONLINE_GAP, "gap to the online bound", "online gap", _compute_gap_to_online_bound_ms)
    gaps = [gap, plan_gap, replace(online_gap, format_spec=".3f")] if has_online_bound else [gap, plan_gap]
    optional = [metric for metric in _iter_optional_metrics(features) if metric.is_defined(features)]
    load = [metric for metric in _iter_load_metrics() if metric.is_defined(features)]
    split = Metric("share_split", "requests on two ECs", "split", _compute_split_mask, "%", ".0%", lower_is_better=None)
    backup = _make_fraction_metric(
        "share_backup", "requests moved to a backup", "backup", partial(_compute_outcome_mask, BACKUP)
    )
    cloud = _make_fraction_metric(
        "share_cloud", "requests in the cloud", "cloud", partial(_compute_outcome_mask, CLOUD)
    )
    late = _make_fraction_metric("share_over_deadline", "late requests", "late", lambda inputs: inputs.record.late)
    return [
        *(cost, delay, realised, p95, *gaps, *optional, split, backup, cloud, late),
        *load,
        *(metric for metric in _iter_utilization_metrics() if metric.is_defined(features)),
        *_iter_agreement_metrics(),
        _make_latency_metric(
            "decision_us", "decision time", "µs/decision", partial(_compute_decision_time_percentile_us, 50)
        ),
        _make_latency_metric(
            "decision_p99_us",
            "99th percentile of the decision time",
            "",
            partial(_compute_decision_time_percentile_us, 99),
        ),
        *(
            _restrict_metric_to_request_type(metric, name)
            for name in features.type_names
            for metric in (cost, delay, late, *optional, *load)
        ),
    ]


def find_slot_start_mask(record: Record) -> Array:
    """Return an [N] mask that is true for the first request of each slot in `record`."""
    slot = record.optional_columns.get("slot", np.zeros_like(record.outcome))
    is_slot_start: Array = np.diff(slot, prepend=0) != 0
    is_slot_start[compute_segment_starts(record.request_counts)] = True
    return is_slot_start


def _iter_optional_metrics(features: ModelFeatures) -> Iterator[Metric]:
    """Yield the migration metrics, and the metrics for the frame sizes and the named cost terms in `features`."""
    migration = _make_ms_metric(
        "migration_ms", "mean migration cost", "migration", partial(_get_optional_column, "migration_ms")
    )
    yield replace(migration, is_defined=lambda features: features.has_slots)
    moves, forced_moves = partial(_get_optional_column, "migrations"), partial(_get_optional_column, "forced")
    forced_title = "forced" if features.has_outages else ""
    yield _make_migration_rate_metric("migrations_per_request", "migrated functions per request", "moves", moves)
    yield _make_migration_rate_metric(
        "forced_migrations_per_request", "forced migrations per request", forced_title, forced_moves
    )
    outage = _make_ms_metric(OUTAGE, "mean cost of outages", "outage", partial(_get_optional_column, OUTAGE))
    # It has no direction, since an agent that is poor without outages has little to lose.
    yield replace(outage, lower_is_better=None, is_defined=lambda features: features.has_outages)
    accuracy = _make_fraction_metric(
        "frame_accuracy", "mean accuracy", "accuracy", partial(_get_optional_column, "frame_accuracy")
    )
    yield replace(accuracy, averaging="episodes", has_interval=True, lower_is_better=False, is_defined=_has_frame_sizes)
    size = Metric(
        "mean_frame_pixels", "mean frame size", "pixels", partial(_get_optional_column, "frame_pixels"), unit="pixels"
    )
    yield replace(size, format_spec=".0f", lower_is_better=None, is_defined=_has_frame_sizes)
    for pixels in features.frame_sizes:
        key, description = f"share_frame_{pixels}", f"frames of {pixels} pixels"
        has_size = partial(_compute_frame_size_indicator, pixels)
        yield _make_fraction_metric(key, description, str(pixels), has_size, table="frames", lower_is_better=None)
    for name in features.term_names:
        term = partial(_get_optional_column, TERM_PREFIX + name)
        yield Metric(f"mean_{name}", f"mean {name}", name, term, "", ".4g", "episodes", has_interval=True)


def _iter_load_metrics() -> Iterator[Metric]:
    """Yield the metrics of the per-request columns that a payload or a frame rate adds."""
    for name, is_defined in ("transmission", _has_transmission), ("queueing", _has_queueing):
        column = partial(_get_optional_column, f"{name}_ms")
        yield _make_ms_metric(f"{name}_ms", f"mean {name} delay", name, column, table="load", is_defined=is_defined)
    description, is_overloaded = "overloaded requests", partial(_get_optional_column, "overloaded")
    yield _make_fraction_metric(
        "share_overloaded", description, "overloaded", is_overloaded, table="load", is_defined=_has_queueing
    )


def _iter_utilization_metrics() -> Iterator[Metric]:
    """Yield a metric for each of `UTILIZATION_KEYS`, which is averaged over the slots of an episode."""
    for key in UTILIZATION_KEYS:
        statistic, resource, _ = key.split("_")
        yield _make_fraction_metric(
            key,
            f"{statistic} {resource} utilization",
            f"{resource} {statistic}",
            partial(_compute_means_over_slots, key),
            averaging="episodes",
            table="load",
            has_interval=True,
            lower_is_better=True if statistic == "max" else None,
            is_defined=_has_queueing if resource == "processor" else _has_link_queueing,
        )


def _iter_agreement_metrics() -> Iterator[Metric]:
    """Yield the accuracy, RMSE, relative error and r² of the agent's action and EC indices against the optimum's."""
    accuracy = partial(_compute_agreement_statistic, "class", lambda actual, optimal: (actual == optimal).mean())
    description = "requests with the optimum's action"
    yield Metric("accuracy", description, "agrees", accuracy, "%", ".0%", "networks", lower_is_better=False)
    statistics = [
        ("rmse", "RMSE", ".2f", _compute_rmse, True),
        ("delta", "δ", ".1%", _compute_relative_error, True),
        ("r2", "r²", ".2f", _compute_r2, False),
    ]
    for subject in "EC", "class":
        for name, symbol, format_spec, statistic, lower_is_better in statistics:
            key, title = f"{name}_{subject.lower()}", f"{symbol} ({subject})"
            compute = partial(_compute_agreement_statistic, subject, statistic)
            yield _make_agreement_metric(
                key, title, title, compute, format_spec=format_spec, lower_is_better=lower_is_better
            )


def _restrict_metric_to_request_type(metric: Metric, type_name: str) -> Metric:
    """Return a copy of `metric` that includes only requests of the type `type_name`, with unchanged weights."""

    def compute_values_for_type(inputs: MetricInputs) -> Array:
        is_selected = _get_optional_column("request_type", inputs) == inputs.record.type_names.index(type_name)
        return np.where(is_selected, metric.compute(inputs), np.nan)

    key, description = f"{metric.key}/{type_name}", f"{metric.description}, {type_name}"
    title = metric.column_title if metric.table in ("main", "load") else ""
    metric_for_type = replace(
        metric, key=key, description=description, column_title=title, compute=compute_values_for_type
    )
    return replace(metric_for_type, table="types", has_interval=False)


def _has_frame_sizes(features: ModelFeatures) -> bool:
    return bool(features.frame_sizes)


def _has_transmission(features: ModelFeatures) -> bool:
    return features.has_transmission


def _has_queueing(features: ModelFeatures) -> bool:
    return features.has_queueing


def _has_link_queueing(features: ModelFeatures) -> bool:
    return features.has_link_queueing


def _get_optional_column(name: str, inputs: MetricInputs) -> Array | None:
    return inputs.record.optional_columns.get(name)


def _compute_means_over_slots(name: str, inputs: MetricInputs) -> Array:
    """Return the [E] means of the column `name`, which is constant within a slot, over the non-empty slots."""
    record = inputs.record
    is_slot_start = find_slot_start_mask(record)
    slot_fractions = record.compute_episode_means(is_slot_start)
    return np.asarray(record.compute_episode_means(record.optional_columns[name] * is_slot_start) / slot_fractions)


def _compute_outcome_mask(outcome: int, inputs: MetricInputs) -> Array:
    return np.asarray(inputs.record.outcome == outcome)


def _compute_frame_size_indicator(pixels: int, inputs: MetricInputs) -> Array:
    sizes = inputs.record.optional_columns["frame_pixels"]
    return np.where(np.isnan(sizes), np.nan, sizes == pixels)


def _compute_p95_delay_ms(inputs: MetricInputs) -> float:
    return float(np.percentile(inputs.record.delay_ms, 95))


def _compute_gap_to_bound_ms(inputs: MetricInputs) -> Array | None:
    return inputs.compute_gap_ms(inputs.optimum.bound_ms if inputs.optimum else None)


def _compute_gap_to_best_plan_ms(inputs: MetricInputs) -> Array | None:
    return inputs.compute_gap_ms(inputs.best_cost_ms)


def _compute_gap_to_online_bound_ms(inputs: MetricInputs) -> Array | None:
    return inputs.compute_gap_ms(inputs.online_bound_ms)


def _compute_decision_time_percentile_us(percentile: int, inputs: MetricInputs) -> float:
    return float(np.percentile(inputs.record.decision_s, percentile) * 1e6)


def _compute_agreement_statistic(
    subject: str, statistic: Callable[[Array, Array], float | None], inputs: MetricInputs
) -> float | None:
    return statistic(*inputs.agent_and_optimum_indices[subject]) if inputs.agent_and_optimum_indices else None


def _compute_rmse(actual: Array, optimal: Array) -> float:
    return float(((actual - optimal) ** 2.0).mean() ** 0.5)


def _compute_relative_error(actual: Array, optimal: Array) -> float:
    """Return the total absolute error of `actual`, divided by the sum of the 1-based `optimal` indices."""
    return float(np.abs(actual - optimal).sum() / (optimal + 1).sum())


def _compute_r2(actual: Array, optimal: Array) -> float | None:
    return 1 - float(((actual - optimal) ** 2.0).mean() / optimal.var()) if optimal.var() else None


def _compute_split_mask(inputs: MetricInputs) -> Array:
    """Return a boolean mask of the requests in `inputs` whose compute and storage functions are on different ECs."""
    record = inputs.record
    return _compute_split_mask_from_actions(record.final_action, record.request_counts, record.edge_cloud_counts)


@kernel
def _compute_split_mask_from_actions(actions: Array, request_counts: Array, edge_cloud_counts: Array) -> Array:
    is_split, start = np.empty(len(actions), np.bool_), 0
    for episode, request_count in enumerate(request_counts):
        for r in range(start, start + request_count):
            i, j = decode_action_unsigned(actions[r], edge_cloud_counts[episode])
            is_split[r] = i != j
        start += request_count
    return is_split
