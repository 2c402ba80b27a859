"""TensorBoard logging for `evaluate` and `train`. Each agent has one run, and all runs use the same tags."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from mar_gym.agents.evaluation.episode_sets import EpisodeSet
from mar_gym.agents.evaluation.rollout_jobs import OUTAGE
from mar_gym.agents.training.train import ReportCallback
from mar_gym.benchmarks.evaluation.averaging import compute_means_by_step, compute_running_means
from mar_gym.benchmarks.evaluation.metrics import COST, DELAY, GAP, UTILIZATION_KEYS, find_slot_start_mask
from mar_gym.benchmarks.evaluation.results import AgentResult
from mar_gym.benchmarks.reporting.agent_styles import format_agent_label, make_agent_styles
from mar_gym.benchmarks.reporting.comparison_plots import plot_outages, plot_ranking
from mar_gym.benchmarks.reporting.event_writer import EventWriter
from mar_gym.benchmarks.reporting.file_names import make_file_stems
from mar_gym.benchmarks.reporting.score_tables import iter_breakdown_tables
from mar_gym.benchmarks.reporting.tables import Table
from mar_gym.common.arrays import Array, compute_segment_positions
from mar_gym.common.atomic_output import move_to_backup
from mar_gym.problem.episodes import Episodes
from mar_gym.rendering.layout import CARD_LAYOUT
from mar_gym.rendering.scene import Scene
from mar_gym.rendering.viewer import render_rgb_array
from mar_gym.simulator.rollout import run_rollout
from mar_gym.simulator.simulator import Simulator
from mar_gym.simulator.types import BACKUP, CLOUD, OUTCOMES

_MAX_CURVE_POINTS = 200
_LOAD_COLUMNS = {"transmission_ms": "transmission_ms", "queueing_ms": "queueing_ms", "share_overloaded": "overloaded"}
_SESSION_COLUMNS = {"migrations_per_request": "migrations", "migration_ms": "migration_ms"}


class _Availability(NamedTuple):
    """For each request, the total `units` of the ECs that are up in its slot, and the `down_count` of the others."""

    units: Array
    down_count: Array


@contextlib.contextmanager
def training_board(directory: str | PathLike[str]) -> Iterator[ReportCallback]:
    """Open a TensorBoard log in `directory` for one training run, as a context manager.

    Args:
        directory: The log directory. On the first callback, an existing directory is moved to the sibling
            directory `previous/`.

    Yields:
        A callback for the `report` parameter of `train`. It writes one run for the learner and one for each baseline.
    """
    path = Path(directory)
    names: list[str] = []
    with EventWriter(path, replaced_directory=path) as writer:

        def log_epoch_metrics(name: str, epoch: int, metrics: Mapping[str, float]) -> None:
            if not names:  # A resumed training reports its earlier epochs again.
                move_to_backup([path])
            if name not in names:
                names.append(name)
            writer.add_scalars(make_file_stems(names)[name], epoch, metrics)

        yield log_epoch_metrics


def log_evaluation(
    episodes: EpisodeSet, results: Sequence[AgentResult], table: Table, directory: Path, replaced_directory: Path
) -> None:
    """Write a run for each of `results` on `episodes` into `directory`, which will replace `replaced_directory`.

    The first run also has the main `table`, whose notes name the agents that failed. TensorBoard sorts tags by name,
    and the tag names put the curves that compare agents first.
    """
    stems = make_file_stems(result.name for result in results)
    runs = {result.name: format_agent_label(stems[result.name], result.kind) for result in results}
    first_run = next(iter(runs.values()), "summary")
    with EventWriter(directory, replaced_directory) as writer:
        writer.add_table(first_run, "summary/table", table)
        if not results:
            return
        first_episode = episodes.groups[0].make_loader(0, 1)()
        availability = _compute_availability(episodes) if episodes.features.has_slots else None
        for result in results:
            run = runs[result.name]
            _log_agent_summary(writer, run, result)
            _log_request_metrics(writer, run, result, availability)
            writer.add_image(run, "placement/first_episode", _render_final_state(result, first_episode))
        _log_training_curves(writer, runs, results)
        writer.add_figure(first_run, "comparison/all_agents", _plot_agent_ranking(results))
        if figure := plot_outages(results):
            writer.add_figure(first_run, "comparison/outages", figure)
        for name, caption, breakdown in iter_breakdown_tables([item.summary for item in results], results[0].metrics):
            writer.add_table(first_run, f"summary/{name}_table", replace(breakdown, notes=[caption]))


def _log_agent_summary(writer: EventWriter, run: str, result: AgentResult) -> None:
    """Log the table row of `result` to HParams, and the running mean of each metric that has an interval."""
    summary = result.summary
    metrics = [metric for metric in result.metrics if metric.column_title and summary[metric.key] is not None]
    for metric in metrics:
        if metric.has_interval:
            running_means = compute_running_means(result.episode_metrics[metric.key], result.network_index)
            _log_curve(writer, run, f"comparison/{metric.key}", running_means, first_step=1)
    hparams = {"agent": result.name, "kind": result.kind, "gap_to": summary["gap_reference"] or "nothing"}
    writer.add_hparams(run, hparams, {f"summary/{metric.key}": summary[metric.key] for metric in metrics})


def _log_request_metrics(
    writer: EventWriter, run: str, result: AgentResult, availability: _Availability | None
) -> None:
    """Log the curves and histograms of `result` by slot index, or by request index if `availability` is None."""
    record, outcome = result.record, result.record.outcome
    columns = {"delay_ms": record.delay_ms, "share_backup": outcome == BACKUP, "share_cloud": outcome == CLOUD}
    keys = {metric.key for metric in result.metrics}
    columns |= {key: record.optional_columns[name] for key, name in _LOAD_COLUMNS.items() if key in keys}
    if availability is None:
        tag_prefix, steps = "during_episode", compute_segment_positions(record.request_counts)
    else:
        tag_prefix, steps = "each_slot", record.optional_columns["slot"]
        columns["cost_ms"] = record.cost_ms
        columns |= {key: record.optional_columns[name] for key, name in _SESSION_COLUMNS.items()}
        is_slot_start = find_slot_start_mask(record)  # Each episode counts once in a slot's mean.
        for key in filter(keys.__contains__, UTILIZATION_KEYS):
            columns[key] = np.where(is_slot_start, record.optional_columns[key], np.nan)
        if result.episodes.features.has_outages:
            columns["edge_clouds_down"] = np.where(is_slot_start, availability.down_count, np.nan)
            columns["forced_migrations_per_request"] = record.optional_columns["forced"]
            columns[OUTAGE] = record.optional_columns[OUTAGE]
        _log_curve(writer, run, "each_slot/load", _compute_load_by_slot(result, availability.units))
    network_index = result.network_index.repeat(record.request_counts)
    for name, values in columns.items():
        means = compute_means_by_step(values.astype(float), steps, network_index)
        _log_curve(writer, run, f"{tag_prefix}/{name}", means)
    thirds = steps * 3 // (steps.max() + 1)  # Separate histograms show how the delay grows with the load.
    for third in np.unique(thirds):
        writer.add_histogram(run, "histogram/delay_ms_by_third_of_episode", record.delay_ms[thirds == third], third + 1)


def _log_training_curves(writer: EventWriter, runs: Mapping[str, str], results: Sequence[AgentResult]) -> None:
    """Log each learner's curve to its run, and each baseline's curve to its run in `runs` or to a new run."""
    baseline_points: dict[tuple[str, int], dict[str, float]] = {}
    for result in results:
        if result.training:
            for step, metrics in result.training.curve:
                writer.add_scalars(runs[result.name], step, metrics)
            for name, curve in result.training.baselines.items():
                run = runs.get(name, f"{name} (baseline)")
                baseline_points |= {(run, step): metrics for step, metrics in curve}
    for (run, step), metrics in sorted(baseline_points.items()):
        writer.add_scalars(run, step, metrics)


def _log_curve(writer: EventWriter, run: str, tag: str, values: Array, first_step: int = 0) -> None:
    for index in np.unique(np.linspace(0, len(values) - 1, _MAX_CURVE_POINTS).astype(int)):
        if not np.isnan(values[index]):
            writer.add_scalars(run, first_step + index, {tag: float(values[index])})


def _plot_agent_ranking(results: Sequence[AgentResult]) -> Figure:
    """Plot the ranking of `results` as an image, which TensorBoard's smoothing and outlier scaling do not affect."""
    key = GAP if GAP in results[0].episode_metrics else COST
    metric = next(metric for metric in results[0].metrics if metric.key == key)
    estimates = {result.name: result.estimate_mean(result.episode_metrics[key]) for result in results}
    agent_kinds = {result.name: result.kind for result in results}
    return plot_ranking(metric, estimates, agent_kinds, make_agent_styles(agent_kinds))


def _compute_availability(episodes: EpisodeSet) -> _Availability:
    units, down_counts = [], []
    for chunk in episodes.iter_chunks():
        network, sessions = chunk.instance.network, chunk.instance.sessions
        down = sessions.down[chunk.rows] if sessions else np.zeros((len(chunk.rows), network.edge_clouds), bool)
        units.append(~down @ network.units)
        down_counts.append(down.sum(axis=1))
    return _Availability(np.concatenate(units), np.concatenate(down_counts))


def _compute_load_by_slot(result: AgentResult, available_units: Array) -> Array:
    """Return the mean fraction of `available_units` that `result` allocates in each slot."""
    record, slot = result.record, result.record.optional_columns["slot"]
    episode_count, slot_count = len(record.request_counts), slot.max() + 1
    episode = np.arange(episode_count).repeat(record.request_counts)
    fractions = 2 * (record.outcome != CLOUD) / np.where(available_units, available_units, np.nan)
    load = np.bincount(episode * slot_count + slot, fractions, episode_count * slot_count)
    steps = np.tile(np.arange(slot_count), episode_count)
    return compute_means_by_step(load, steps, result.network_index.repeat(slot_count))


def _render_final_state(result: AgentResult, first_episode: Episodes) -> Image.Image:
    """Replay the actions of `result` in `first_episode`, and render the network state after the last action."""
    simulator, request_count = Simulator(first_episode), first_episode.request_counts[0]
    run_rollout(simulator, result.record.final_action[:request_count, None])
    scene = Scene.from_simulator(simulator, 0)
    assert scene.last_route is not None
    # The replay applies the final actions, so the outcome of the agent's last request must come from the record.
    last_route = replace(scene.last_route, outcome=OUTCOMES[result.record.outcome[request_count - 1]])
    title = f"{result.name[:22]}: {request_count} requests, mean delay {result.episode_metrics[DELAY][0]:.1f} ms"
    return Image.fromarray(render_rgb_array(replace(scene, title=title, last_route=last_route), 200, CARD_LAYOUT))
