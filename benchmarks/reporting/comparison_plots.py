"""Figures with one row for each agent: the ranking by a metric, and the cost of outages by slot."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.colors import CenteredNorm
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from mar_gym.agents.evaluation.rollout_jobs import OUTAGE
from mar_gym.benchmarks.evaluation.averaging import compute_group_means
from mar_gym.benchmarks.evaluation.metrics import Metric
from mar_gym.benchmarks.evaluation.results import AgentResult
from mar_gym.benchmarks.evaluation.statistics import Estimate
from mar_gym.benchmarks.reporting.agent_styles import AgentStyles, format_agent_label
from mar_gym.benchmarks.reporting.figures import (
    FONT_SIZE,
    add_error_bars,
    compute_axis_limits,
    compute_rows_height_inches,
    create_figure,
    set_axis_label,
    set_row_labels,
)
from mar_gym.benchmarks.reporting.ranking import find_outliers, rank_agents, select_best_agents
from mar_gym.benchmarks.reporting.tables import format_estimate
from mar_gym.problem.instance import Instance

_EC_ROW_INCHES, _MAX_EC_ROWS_INCHES = 0.11, 1.2


def plot_ranking(
    metric: Metric, estimates: Mapping[str, Estimate], agent_kinds: Mapping[str, str], styles: AgentStyles
) -> Figure:
    """Plot and print the `estimates` of `metric` with their 95% intervals, from the best agent to the worst.

    The best agents of each of `agent_kinds` are bold. An outlier is an arrow at the end of the axis.
    """
    means = {name: estimate.mean for name, estimate in estimates.items()}
    ranking, outliers = rank_agents(metric, means), find_outliers(metric, means)
    labels = [format_agent_label(name, agent_kinds[name]) for name in ranking]
    figure, axes = create_figure(0.6 + compute_rows_height_inches(labels))
    for row, name in enumerate(ranking):
        if name in outliers:
            x, marker = (0.02, "<") if means[name] < means[ranking[0]] else (0.98, ">")
            axes.plot(x, row, marker, color=styles[name]["color"], markersize=4, transform=axes.get_yaxis_transform())
        else:
            add_error_bars(axes, means[name], row, estimates[name].half_width, styles[name])
    set_row_labels(axes, labels)
    set_axis_label(axes.xaxis, metric)
    axes.set_xlim(compute_axis_limits(*np.array([estimates[name] for name in ranking if name not in outliers]).T))
    axes.xaxis.set_major_locator(MaxNLocator(4))
    value_axis = axes.secondary_yaxis("right")
    value_axis.set_yticks(
        range(len(ranking)), [format_estimate(*estimates[name], metric.format_spec) for name in ranking]
    )
    value_axis.tick_params(labelsize=FONT_SIZE - 1, length=0)
    value_axis.spines[:].set_visible(False)
    best_agents = [name for names in select_best_agents(metric, means, agent_kinds).values() for name in names]
    for name, *texts in zip(ranking, axes.get_yticklabels(), value_axis.get_yticklabels(), strict=True):
        for text in texts:
            text.set_fontweight("bold" if name in best_agents else "normal")
    return figure


def plot_outages(results: Sequence[AgentResult]) -> Figure | None:
    """Plot which ECs are down in each slot of one episode, and what that costs each of `results`.

    It is the first episode with an outage. Return None if there is none.
    """
    results = [result for result in results if OUTAGE in result.record.optional_columns]
    if not results or not (found := _find_first_episode_with_outage(results[0])):
        return None
    episode, instance = found
    assert instance.sessions is not None
    slot, slot_count, down = instance.sessions.slot, instance.slot_count, instance.sessions.down
    is_down = np.zeros((down.shape[1], slot_count))
    is_down[:, slot] = down.T
    results.sort(key=lambda result: result.episode_metrics[OUTAGE][episode])
    records = [result.record.select_episodes(slice(episode, episode + 1)) for result in results]
    costs_ms = [
        compute_group_means(record.optional_columns[OUTAGE], np.ones(1), slot, slot_count) for record in records
    ]

    labels = [format_agent_label(result.name, result.kind) for result in results]
    heights = min(_EC_ROW_INCHES * len(is_down), _MAX_EC_ROWS_INCHES), compute_rows_height_inches(labels)
    figure = Figure((3.5, 0.8 + sum(heights)), layout="constrained")
    down_axes, cost_axes = figure.subplots(2, sharex=True, height_ratios=heights)
    down_axes.imshow(is_down, cmap="Greys", vmin=0, vmax=1.3, aspect="auto", interpolation="nearest")
    down_axes.set_title(f"ECs that are down in episode {episode}", fontsize=FONT_SIZE)
    down_axes.yaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    down_axes.yaxis.set_major_formatter("EC {x:.0f}")
    image = cost_axes.imshow(costs_ms, cmap="RdBu_r", norm=CenteredNorm(), aspect="auto", interpolation="nearest")
    set_row_labels(cost_axes, labels)
    set_axis_label(cost_axes.xaxis, "slot")
    cost_axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    colorbar = figure.colorbar(image, aspect=25)
    set_axis_label(colorbar.ax.yaxis, "outage cost (ms)")
    for axes in figure.axes:
        axes.tick_params(labelsize=FONT_SIZE - 1)
    return figure


def _find_first_episode_with_outage(result: AgentResult) -> tuple[int, Instance] | None:
    instances = (instance for chunk in result.episodes.iter_chunks() for instance in chunk)
    return next((entry for entry in enumerate(instances) if entry[1].sessions and entry[1].sessions.down.any()), None)
