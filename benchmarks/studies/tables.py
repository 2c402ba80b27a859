"""Construction of the tables of a study's `Panel`."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from mar_gym.benchmarks.evaluation.comparisons import select_adjacent_comparisons
from mar_gym.benchmarks.evaluation.metrics import COST, Metric
from mar_gym.benchmarks.reporting.score_tables import (
    NamedTable,
    build_comparison_table,
    build_difference_table,
    build_metric_table,
    iter_breakdown_tables,
)
from mar_gym.benchmarks.reporting.tables import Table, format_estimate, format_number
from mar_gym.benchmarks.studies.panels import Panel
from mar_gym.benchmarks.studies.report_text import abbreviate_metric_key, format_field_label, format_field_value

_DIRECTION_NOTES = {True: ["Lower is better."], False: ["Higher is better."], None: []}


def iter_panel_tables(panel: Panel) -> Iterator[NamedTable]:
    """Yield the tables of `panel`, starting with the main table. The best value of each plotted metric is bold."""
    if not panel.agents:
        return
    if panel.axis:
        yield from (_build_sweep_table(panel, metric) for metric in panel.plotted_metrics)
    else:
        yield from (entry._replace(table=_mark_best_cells(panel, entry)) for entry in _iter_single_point_tables(panel))
    if any(panel.comparisons):
        yield _build_panel_difference_table(panel)
    if panel.experiment.tune:
        yield _build_tuning_table(panel)


def _build_panel_difference_table(panel: Panel) -> NamedTable:
    """Build the table of the differences between adjacent agents in the ranking, at each swept value of `panel`."""
    tables = [build_difference_table(select_adjacent_comparisons(comparisons)) for comparisons in panel.comparisons]
    if not panel.axis:
        return tables[0]
    rows = [
        [format_field_value(value), *row]
        for value, named_table in zip(panel.values, tables, strict=True)
        for row in named_table.table.rows
    ]
    header = [format_field_label(panel.axis), *tables[0].table.header]
    return tables[0]._replace(table=Table(header, rows, text_columns=3))


def _build_tuning_table(panel: Panel) -> NamedTable:
    """Build the table of the validation cost of each candidate of `panel.experiment.tune`, at each point."""
    rows = [
        [
            *map(format_field_value, entry.point.values.values()),
            trial.agent,
            ", ".join(f"{key.rpartition('.')[2]} = {format_field_value(value)}" for key, value in trial.values.items()),
            "failed" if trial.error else f"{trial.cost_ms:.3f}",
            "yes" if trial.is_selected else "",
        ]
        for entry in panel.point_results
        for trial in entry.trials
    ]
    header = [*map(format_field_label, panel.experiment.sweep), "agent", "candidate", "mean cost", "selected"]
    return NamedTable(
        "tuning", "candidates on validation episodes (ms)", Table(header, rows, text_columns=len(header) - 2)
    )


def _list_best_agents(panel: Panel, metric: Metric, index: int) -> list[str]:
    return [name for names in panel.select_best_agents(metric, index).values() for name in names]


def _mark_best_cells(panel: Panel, named_table: NamedTable) -> Table:
    """Return the table of `named_table` with the best cell of each of `panel.plotted_metrics` in bold."""
    table, agents = named_table.table, list(panel.agents)
    table_name = "main" if named_table.name == "comparison" else named_table.name
    metrics = [metric for metric in panel.plotted_metrics if metric.table == table_name != "types"]
    bold_cells = frozenset(
        (agents.index(agent), table.header.index(metric.column_title))
        for metric in metrics
        if metric.column_title in table.header
        for agent in _list_best_agents(panel, metric, 0)
    )
    return replace(table, bold_cells=bold_cells)


def _build_sweep_table(panel: Panel, metric: Metric) -> NamedTable:
    rows, agents = [], list(panel.agents)
    for agent, points in panel.agents.items():
        cells = ["failed"] * len(panel.values)
        for index, pooled in points.items():
            cells[index] = format_estimate(*pooled.estimate_metric(metric.key), metric.format_spec)
        rows.append([agent, panel.agent_kinds[agent], *cells])
    bold_cells = frozenset(
        (agents.index(agent), 2 + index)
        for index in range(len(panel.values))
        for agent in _list_best_agents(panel, metric, index)
    )
    header = ["agent", "kind", *map(format_field_value, panel.values)]
    table = Table(header, rows, _DIRECTION_NOTES[metric.lower_is_better], text_columns=2, bold_cells=bold_cells)
    caption = f"{metric.label} by {format_field_label(panel.axis or '')}"
    return NamedTable(abbreviate_metric_key(metric.key), caption, table)


def _iter_single_point_tables(panel: Panel) -> Iterator[NamedTable]:
    summaries, metrics = [points[0].summary for points in panel.agents.values()], list(panel.metrics.values())
    caption = "costs and delays (ms)" if panel.metrics[COST].column_title else "delays (ms)"
    yield NamedTable("comparison", caption, build_comparison_table(summaries, metrics))
    yield from iter_breakdown_tables(summaries, metrics)
    yield NamedTable("agreement", "agreement with optim", build_metric_table(summaries, metrics, "agreement"))
    if rows := list(_iter_training_table_rows(panel)):
        header = ["agent", "labels (s)", "training (s)", "training accuracy", "validation accuracy"]
        yield NamedTable("training", "training, on one core", Table(header, rows))


def _iter_training_table_rows(panel: Panel) -> Iterator[list[str]]:
    """Yield the mean durations and accuracies of each learner of `panel`."""
    for agent, points in panel.agents.items():
        if trainings := points[0].training_summaries:
            durations_s = np.mean([(training.labelling_s, training.training_s) for training in trainings], axis=0)
            cells = [format_number(duration_s, ".2f") for duration_s in durations_s]
            for tag in "train/accuracy", "validation/accuracy":
                accuracies = [training.selected_epoch_metrics.get(tag, np.nan) for training in trainings]
                cells.append(format_number(float(np.mean(accuracies)), ".1%"))
            yield [agent, *cells]
