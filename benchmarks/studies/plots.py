"""Matplotlib figures of a study's `Panel`: metric sweeps, trade-offs and delay CDFs."""

from collections.abc import Iterator, Sequence

import numpy as np
from matplotlib.artist import Artist
from matplotlib.figure import Figure
from matplotlib.transforms import offset_copy

from mar_gym.benchmarks.evaluation.averaging import compute_mean_across_networks
from mar_gym.benchmarks.evaluation.metrics import DELAY, GAP, Metric
from mar_gym.benchmarks.reporting.agent_styles import AgentStyles, format_agent_label
from mar_gym.benchmarks.reporting.comparison_plots import plot_outages, plot_ranking
from mar_gym.benchmarks.reporting.figures import (
    FONT_SIZE,
    add_error_bars,
    add_legend,
    clip_lower_ends,
    compute_axis_limits,
    create_figure,
    set_axis_label,
    set_row_labels,
)
from mar_gym.benchmarks.reporting.ranking import MAX_LEADERS, find_outliers, rank_agents, select_leaders
from mar_gym.benchmarks.studies.panels import Panel
from mar_gym.benchmarks.studies.report_text import abbreviate_metric_key, format_field_label, format_field_value
from mar_gym.common.arrays import Array


def iter_result_figures(panel: Panel, styles: AgentStyles) -> Iterator[tuple[str, Figure]]:
    """Yield the name and the figure of each plot of the test results in `panel`, drawn with `styles`.

    A sweep of more than `MAX_LEADERS` agents has a second figure for each metric, with only its leaders.
    """
    if not panel.agents:
        return
    metrics = panel.plotted_metrics
    for metric in metrics:
        name = abbreviate_metric_key(metric.key)
        yield name, _plot_sweep(panel, metric, list(panel.agents), styles)
        if panel.axis and len(panel.agents) > MAX_LEADERS and metric.lower_is_better is not None:
            leaders = _select_leaders(panel, metric)
            yield f"{name}-leaders", _add_leaders_title(_plot_sweep(panel, metric, leaders, styles), panel, leaders)
    if zoomed_agents := [name for name in panel.experiment.zoom if name in panel.agents]:
        metric = next((metric for metric in metrics if metric.key != GAP), metrics[0])
        yield "zoom", _plot_sweep(panel, metric, zoomed_agents, styles)
    for x_key, y_key in panel.experiment.trade_offs:
        if x_key in panel.metrics and y_key in panel.metrics:
            figure = _plot_trade_off(panel, panel.metrics[x_key], panel.metrics[y_key], styles)
            yield f"{abbreviate_metric_key(y_key)}-against-{abbreviate_metric_key(x_key)}", figure
    if panel.axis is None:
        leaders = _select_leaders(panel, panel.metrics[DELAY])
        yield "cdf", _add_leaders_title(_plot_delay_cdf(panel, leaders, styles), panel, leaders)
        if outage_figure := plot_outages([points[0].results[0] for points in panel.agents.values()]):
            yield "outages-by-slot", outage_figure


def _plot_sweep(panel: Panel, metric: Metric, agents: Sequence[str], styles: AgentStyles) -> Figure:
    """Plot `metric` for `agents` along the swept field: as lines if it is numeric, else as points.

    Up to `MAX_LEADERS` lines have 95% intervals. The legend is in the order of the ranking.
    """
    if panel.axis is None:
        estimates = {name: panel.agents[name][0].estimate_metric(metric.key) for name in agents}
        return plot_ranking(metric, estimates, panel.agent_kinds, styles)
    agents = rank_agents(metric, _compute_overall_means(panel, metric, agents))
    outliers = _find_outliers(panel, metric, agents)
    means, half_widths = np.stack([_estimate_metric_by_swept_value(panel, name, metric) for name in agents], axis=1)
    is_numeric, is_inlier = all(type(value) in (int, float) for value in panel.values), ~np.isin(agents, outliers)
    half_widths *= len(agents) <= MAX_LEADERS or not is_numeric
    limits = compute_axis_limits(means[is_inlier], half_widths[is_inlier])
    if is_numeric:
        figure, axes = create_figure(2.2 if len(agents) <= MAX_LEADERS else 2.8)
        x, order = np.sort(panel.values), np.argsort(panel.values)
        axes.update_datalim([(x[0], 0), (x[-1], 0)], updatey=False)  # Shifted lines do not set the limits.
        for index, (name, mean, half_width) in enumerate(
            zip(agents, means[:, order], half_widths[:, order], strict=True)
        ):
            # Each line is shifted by up to 6 points, so that equal means and their intervals stay apart.
            shift = min(2, 12 / len(agents)) * (index - (len(agents) - 1) / 2)
            transform = offset_copy(axes.transData, figure, shift, units="points")
            axes.plot(x, mean, transform=transform, **styles[name])
            ends = clip_lower_ends(mean, half_width), mean + half_width
            axes.vlines(x, *ends, color=styles[name]["color"], linewidth=0.8, transform=transform)
            axes.update_datalim([(x[0], value) for value in np.ravel([mean, *ends]) if not np.isnan(value)])
        axes.margins(x=0.07)
        if x[0] > 0 and x[-1] >= 8 * x[0] and np.diff(x).min() < np.ptp(x) / 12:  # Linear tick labels would overlap.
            axes.set_xscale("log")
            axes.minorticks_off()
        if len(x) <= 8:
            axes.set_xticks(x, [f"{value:g}" for value in x])
        set_axis_label(axes.xaxis, format_field_label(panel.axis))
        set_axis_label(axes.yaxis, metric)
        axes.set_ylim(limits)
    else:
        figure, axes = create_figure(0.6 + len(panel.values) * max(0.42, 0.07 * len(agents)))
        for index, name in enumerate(agents):
            y = np.arange(len(panel.values)) + 0.7 * ((index + 0.5) / len(agents) - 0.5)
            add_error_bars(axes, means[index], y, half_widths[index], styles[name])
        set_row_labels(axes, [format_field_value(value) for value in panel.values])
        set_axis_label(axes.yaxis, format_field_label(panel.axis))
        set_axis_label(axes.xaxis, metric)
        axes.set_xlim(limits)
    handles = [container[0] for container in axes.containers] or axes.lines
    _add_agent_legend(figure, handles, panel, agents, outliers if limits else ())
    return figure


def _plot_trade_off(panel: Panel, x_metric: Metric, y_metric: Metric, styles: AgentStyles) -> Figure:
    """Plot `y_metric` against `x_metric`, with one point for each swept value."""
    figure, axes = create_figure(2.2 if len(panel.agents) <= MAX_LEADERS else 2.8)
    agents, metrics = list(panel.agents), (x_metric, y_metric)
    outliers = [name for metric in metrics for name in _find_outliers(panel, metric, agents)]
    means = np.array(
        [[_estimate_metric_by_swept_value(panel, name, metric)[0] for name in agents] for metric in metrics]
    )
    for name, x_means, y_means in zip(agents, *means, strict=True):
        axes.plot(x_means, y_means, **styles[name])
    if outliers:
        inliers = means[:, ~np.isin(agents, outliers)]
        x_limits, y_limits = (compute_axis_limits(values, np.zeros_like(values)) for values in inliers)
        axes.set(xlim=x_limits, ylim=y_limits)
    set_axis_label(axes.xaxis, x_metric)
    set_axis_label(axes.yaxis, y_metric)
    _add_agent_legend(figure, axes.lines, panel, agents, outliers)
    return figure


def _plot_delay_cdf(panel: Panel, agents: Sequence[str], styles: AgentStyles) -> Figure:
    figure, axes = create_figure()
    fractions = np.linspace(0, 1, 401)
    for index, name in enumerate(agents):
        delays_ms = np.concatenate([result.record.delay_ms for result in panel.agents[name][0].results])
        markevery = slice(20 + 60 * index // len(agents), None, 60)  # Staggered markers identify coinciding lines.
        axes.plot(np.quantile(delays_ms, fractions), fractions, markevery=markevery, **styles[name])
    set_axis_label(axes.xaxis, "delay (ms)")
    set_axis_label(axes.yaxis, "fraction of requests")
    _add_agent_legend(figure, axes.lines, panel, agents)
    return figure


def _select_leaders(panel: Panel, metric: Metric) -> list[str]:
    return select_leaders(metric, _compute_overall_means(panel, metric, list(panel.agents)), panel.agent_kinds)


def _find_outliers(panel: Panel, metric: Metric, agents: Sequence[str]) -> list[str]:
    """Return those of `agents` that may be off the scale of a line plot of `metric`: at most a quarter of many."""
    return (
        find_outliers(metric, _compute_overall_means(panel, metric, agents), 0.75) if len(agents) > MAX_LEADERS else []
    )


def _add_leaders_title(figure: Figure, panel: Panel, leaders: Sequence[str]) -> Figure:
    if len(leaders) < len(panel.agents):
        figure.axes[0].set_title(f"The leaders: {len(leaders)} of {len(panel.agents)} agents", fontsize=FONT_SIZE)
    return figure


def _compute_overall_means(panel: Panel, metric: Metric, agents: Sequence[str]) -> dict[str, float]:
    """Return the mean of `metric` over the swept values at which it is defined, for each of `agents`."""
    return {
        name: float(compute_mean_across_networks(_estimate_metric_by_swept_value(panel, name, metric)[0]))
        for name in agents
    }


def _estimate_metric_by_swept_value(panel: Panel, agent: str, metric: Metric) -> Array:
    """Return a [2, len(panel.values)] array with the mean and the interval half-width of `metric` at each swept value.

    The entries are NaN where `agent` failed.
    """
    estimates = np.full((2, len(panel.values)), np.nan)
    for index, pooled in panel.agents[agent].items():
        estimates[:, index] = pooled.estimate_metric(metric.key)
    return estimates


def _add_agent_legend(
    figure: Figure, handles: Sequence[Artist], panel: Panel, agents: Sequence[str], outliers: Sequence[str] = ()
) -> None:
    labels = [format_agent_label(name, panel.agent_kinds[name]) + "*" * (name in outliers) for name in agents]
    add_legend(figure, handles, labels, "* off scale" if outliers else "")
