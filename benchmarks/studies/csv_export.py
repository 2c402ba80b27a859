"""The tidy CSV files of a study."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from mar_gym.benchmarks.evaluation.results import AgentResult
from mar_gym.benchmarks.reporting.agent_metrics import flatten_summary
from mar_gym.benchmarks.reporting.tables import format_csv
from mar_gym.benchmarks.studies.definition import POOLED_FIELD, Study
from mar_gym.benchmarks.studies.panels import Panel
from mar_gym.benchmarks.studies.report_text import format_field_value
from mar_gym.common.atomic_output import write_file_atomically

type _Row = dict[str, object]


def write_csv_files(study: Study, panels: Sequence[Panel], directory: Path) -> None:
    """Write each table of `build_csv_rows(study, panels)` into `directory`."""
    for name, rows in build_csv_rows(study, panels).items():
        _write_csv_rows(directory / f"{name}.csv", rows)


def build_csv_rows(study: Study, panels: Sequence[Panel]) -> dict[str, list[_Row]]:
    """Return the results of `panels` as rows by file stem, with a column for each swept field of `study`."""
    swept_fields = [field for experiment in study.experiments for field in experiment.sweep]
    axis_fields = [field for field in swept_fields if field != POOLED_FIELD]
    rows: dict[str, list[_Row]] = defaultdict(list, results=[], runs=[], episodes=[])  # These files always exist.
    for panel in panels:
        axis_keys = [
            _build_key_columns(panel, panel.fixed_fields | {panel.axis or "": value}, axis_fields)
            for value in panel.values
        ]
        for agent, points in panel.agents.items():
            for index, pooled in points.items():
                keys = axis_keys[index] | {"agent": agent}
                rows["results"].append(keys | flatten_summary(pooled.summary))
                for network in pooled.summary.get("networks", ()):
                    rows["networks"].append(keys | {f"network_{key}": value for key, value in network.items()})
        for keys, comparisons in zip(axis_keys, panel.comparisons, strict=True):
            for comparison in comparisons:
                rows["comparisons"].append(keys | flatten_summary(comparison.to_json()))
        for entry in panel.point_results:
            keys = _build_key_columns(panel, entry.point.values, swept_fields)
            for result in entry.agent_results:
                run_keys = keys | {"training_seed": result.config.seed, "agent": result.name}
                rows["runs"].append(run_keys | flatten_summary(result.summary))
                rows["episodes"] += (run_keys | row for row in _iter_episode_rows(result))
            for trial in entry.trials:
                candidate = keys | _build_key_columns(panel, trial.values, list(trial.values)) | {"agent": trial.agent}
                cost_ms = None if trial.error else trial.cost_ms
                rows["tuning"].append(candidate | {"validation_cost_ms": cost_ms, "selected": trial.is_selected})
    return rows


def _iter_episode_rows(result: AgentResult) -> Iterator[_Row]:
    """Yield the index, the request count and the metrics of each episode of `result`."""
    columns = {"requests": result.record.request_counts.tolist(), **result.episode_metric_lists}
    if result.networks:
        columns = {"network": result.network_index.tolist(), **columns}
    for episode, values in enumerate(zip(*columns.values(), strict=True)):
        yield {"episode": episode, **dict(zip(columns, values, strict=True))}


def _build_key_columns(panel: Panel, swept_values: Mapping[str, object], fields: Sequence[str]) -> _Row:
    """Return the columns that identify a point of `panel`. Lists and dicts in `swept_values` are encoded as JSON."""
    row: _Row = {"experiment": panel.experiment.title, "scenario": panel.scenario}
    for field in fields:
        value = swept_values.get(field)
        row[field] = format_field_value(value) if isinstance(value, list | dict) else value
    return row


def _write_csv_rows(path: Path, rows: Sequence[_Row]) -> None:
    header = dict.fromkeys(key for row in rows for key in row)
    write_file_atomically(path, format_csv(header, (map(row.get, header) for row in rows)))
