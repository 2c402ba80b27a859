"""Functions that build a `Table` from agent summaries or from a solver's `Solution`."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from mar_gym.benchmarks.evaluation.comparisons import Comparison
from mar_gym.benchmarks.evaluation.metrics import COST, GAP, ONLINE_GAP, UTILIZATION_KEYS, Metric
from mar_gym.benchmarks.reporting.tables import Table, format_estimate, format_number
from mar_gym.problem.action_encoding import decode_action
from mar_gym.problem.instance import Instance
from mar_gym.solvers import Solution

type AgentSummary = Mapping[str, Any]  # An entry of `agents` in summary.json.

_MIN_PRINTED_P_VALUE = 1e-6
_MISSING_DEMAND_NOTE = (
    "* Evaluated without the demand of the instances, which raises its cost. Pass their scenario too."
)


class NamedTable(NamedTuple):
    """A `table` with its `caption`, and a `name` for file names and TensorBoard tags."""

    name: str
    caption: str
    table: Table


def build_comparison_table(
    summaries: Sequence[AgentSummary], metrics: Sequence[Metric], notes: Sequence[str] = ()
) -> Table:
    """Build the main table, with a row for each of `summaries`, a column for each main metric, and `notes`."""
    columns = _select_column_metrics(summaries, metrics, "main")
    rows = []
    for summary in summaries:
        name = f"{summary['name']}*" if "without_demand" in summary else summary["name"]
        rows.append([name, summary["kind"], *_format_metric_cells(summary, columns)])
    if any("without_demand" in summary for summary in summaries):
        notes = [*notes, _MISSING_DEMAND_NOTE]
    return Table(["agent", "kind", *(metric.column_title for metric in columns)], rows, notes, text_columns=2)


def build_metric_table(summaries: Sequence[AgentSummary], metrics: Sequence[Metric], table_name: str) -> Table:
    """Build a table with a row for each of `summaries` and a column for each of `metrics` in table `table_name`."""
    columns = _select_column_metrics(summaries, metrics, table_name)
    rows = [[summary["name"], *_format_metric_cells(summary, columns)] for summary in summaries]
    return Table(["agent", *(metric.column_title for metric in columns)], rows)


def iter_breakdown_tables(summaries: Sequence[AgentSummary], metrics: Sequence[Metric]) -> Iterator[NamedTable]:
    """Yield the load table and the tables by frame size, network and request type, if `summaries` have values."""
    if columns := _select_column_metrics(summaries, metrics, "load"):
        has_utilization = any(metric.key in UTILIZATION_KEYS for metric in columns)
        caption = "Parts of the mean delay (ms), and utilization" if has_utilization else "Part of the mean delay (ms)"
        yield NamedTable("load", caption, build_metric_table(summaries, metrics, "load"))
    if _select_column_metrics(summaries, metrics, "frames"):
        yield NamedTable("frames", "Frames by size in pixels", build_metric_table(summaries, metrics, "frames"))
    if summaries and "networks" in summaries[0]:
        yield _build_per_network_table(summaries)
    if type_metrics := [metric for metric in metrics if metric.table == "types" and metric.column_title]:
        yield _build_request_type_table(summaries, type_metrics)


def build_difference_table(comparisons: Sequence[Comparison]) -> NamedTable:
    """Build a table with the paired difference and the corrected p-value of each of `comparisons`."""
    rows = [
        [item.agent, item.other, format_estimate(item.difference_ms, item.half_width_ms, ".3f"), format_p_value(item)]
        for item in comparisons
    ]
    table = Table(["agent", "against", "lower by", "Holm p"], rows, text_columns=2)
    return NamedTable("differences", "Paired differences in mean cost from the next agent in the ranking (ms)", table)


def format_p_value(comparison: Comparison) -> str:
    """Format the `holm_p_value` of `comparison` with two significant digits, or as an upper bound if it is tiny."""
    p_value = comparison.holm_p_value
    return f"< {_MIN_PRINTED_P_VALUE:g}" if p_value < _MIN_PRINTED_P_VALUE else format_number(p_value, ".2g")


def _build_per_network_table(summaries: Sequence[AgentSummary]) -> NamedTable:
    networks = summaries[0]["networks"]
    key, description = (GAP, "Gap") if GAP in networks[0] else (COST, "Mean cost")
    rows = []
    for index, network in enumerate(networks):
        cells = [f"{summary['networks'][index][key]:.2f}" for summary in summaries]
        rows.append([network["topology"], str(network["edge_clouds"]), f"{network['load']:.0%}", *cells])
    header = ["network", "ECs", "load", *(summary["name"] for summary in summaries)]
    return NamedTable("networks", f"{description} on each network (ms)", Table(header, rows))


def _build_request_type_table(summaries: Sequence[AgentSummary], metrics: Sequence[Metric]) -> NamedTable:
    metrics_by_type = defaultdict(list)
    for metric in metrics:
        metrics_by_type[metric.key.partition("/")[2]].append(metric)
    rows = [
        [summary["name"], type_name, *_format_metric_cells(summary, columns)]
        for summary in summaries
        for type_name, columns in metrics_by_type.items()
    ]
    header = ["agent", "type", *(metric.column_title for metric in next(iter(metrics_by_type.values())))]
    return NamedTable("types", "By request type", Table(header, rows, text_columns=2))


def _select_column_metrics(
    summaries: Sequence[AgentSummary], metrics: Sequence[Metric], table_name: str
) -> list[Metric]:
    """Return the `metrics` of the table `table_name` that have a value in at least one of `summaries`."""
    columns = (metric for metric in metrics if metric.column_title and metric.table == table_name)
    return [metric for metric in columns if any(summary.get(metric.key) is not None for summary in summaries)]


def _format_metric_cells(summary: AgentSummary, columns: Sequence[Metric]) -> Iterator[str]:
    for metric in columns:
        if metric.key in (GAP, ONLINE_GAP) and (interval := summary[metric.get_interval_key()]):
            yield format_estimate(summary[metric.key], interval[1] - summary[metric.key], metric.format_spec)
        else:
            yield format_number(summary.get(metric.key), metric.format_spec)


def build_solution_table(instance: Instance, solution: Solution) -> Table:
    """Build a table of the units and objects that `solution` allocates on each EC in the last slot of `instance`."""
    network, slot_rows, actions_label = instance.network, slice(None), "Actions"
    if instance.sessions is not None:
        slot_rows = slice(instance.sessions.find_slot_starts()[-2], None)
        actions_label = f"The table shows the last of {instance.slot_count} slots; --json prints all. Its actions"
    actions = np.asarray(solution.actions[slot_rows])
    compute_ec, storage_ec = decode_action(actions, network.edge_clouds)
    header = ["EC", "router", "compute + storage units", "cache MB", "cached objects"]
    rows = [
        [
            str(ec),
            network.topology.get_router_name(network.ec_router[ec]),
            f"{(compute_ec == ec).sum()} + {(storage_ec == ec).sum()} of {network.units[ec]}",
            f"{network.object_kb[objects].sum() / 1000:g} of {network.cache_kb[ec] / 1000:g}",
            " ".join(map(str, objects)),
        ]
        for ec, objects in enumerate(solution.cached_objects)
    ]
    if (times := instance.queueing) is not None:
        utilization = times.select_rows(slot_rows).compute_utilization(actions)
        header.insert(2, "utilization")
        for ec, row in enumerate(rows):
            row.insert(2, f"{utilization[ec]:.1%}")
    means = f"Mean delay {solution.mean_delay_ms:.6f} ms"
    if instance.sessions is not None or not instance.objective.is_delay_only:
        means += f", mean cost {solution.mean_cost_ms:.6f} ms"
    notes = [
        f"{actions_label} ({network.cloud_action} is the cloud): {' '.join(map(str, actions))}",
        f"{means}, lower bound {solution.lower_bound_ms:.6f} ms: {solution.status}",
    ]
    return Table(header, rows, notes, text_columns=len(header))
