"""Matplotlib figures of the training curves in a study's `Panel`."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from mar_gym.agents.common.config import VALIDATION_GAP_TAG
from mar_gym.benchmarks.evaluation.results import TrainingSummary
from mar_gym.benchmarks.reporting.agent_styles import make_agent_styles
from mar_gym.benchmarks.reporting.figures import add_legend, create_figure, set_axis_label
from mar_gym.benchmarks.studies.panels import Panel
from mar_gym.benchmarks.studies.report_text import format_field_label, format_field_value

# The tag to plot and the trainings that report it, by legend label.
type _Groups = Mapping[str, tuple[str, Sequence[TrainingSummary]]]

_MAX_BASELINES = 3
_SELECTED_STYLE: dict[str, Any] = {
    "marker": "o",
    "markersize": 7,
    "fillstyle": "none",
    "color": "black",
    "linestyle": "",
}


def iter_training_figures(panel: Panel) -> Iterator[tuple[str, Figure]]:
    """Yield the name and the figure of the training curves of each learner of `panel`.

    The curves show the validation gap, or the first reported tag if there is none. For a panel without a sweep, a
    second figure shows the training and validation accuracy.
    """
    for name, points in panel.agents.items():
        trainings = {index: pooled.training_summaries for index, pooled in points.items()}
        tags = [tag for group in trainings.values() for item in group for _, row in item.curve for tag in row]
        if not tags:
            continue
        if panel.axis is None and {"train/accuracy", "validation/accuracy"} <= set(tags):
            groups = {split: (f"{split}/accuracy", trainings[0]) for split in ("train", "validation")}
            yield f"accuracy-{name}", _plot_training_curves(name, groups, "accuracy")
        tag = VALIDATION_GAP_TAG if VALIDATION_GAP_TAG in tags else tags[0]
        groups = {format_field_value(panel.values[index]): (tag, group) for index, group in trainings.items() if group}
        if len({repr([item.get_series(tag) for item in group]) for _, group in groups.values()}) == 1:
            groups = {name: next(iter(groups.values()))}  # All points share one training.
        if any(len(item.get_series(tag)) > 1 for _, group in groups.values() for item in group):
            legend_title = format_field_label(panel.axis or "") if len(groups) > 1 else ""
            y_label = format_field_label(tag.replace("/", " "))
            yield f"training-{name}", _plot_training_curves(name, groups, y_label, legend_title)


def _plot_training_curves(learner: str, groups: _Groups, y_label: str, legend_title: str = "") -> Figure:
    """Plot each training of `learner` as a line in the colour of its entry of `groups`, and circle the kept step."""
    figure, axes = create_figure()
    handles: dict[str, Line2D] = {}
    for index, (label, (tag, trainings)) in enumerate(groups.items()):
        for training in trainings:
            if series := training.get_series(tag):
                [handles[label]] = axes.plot(
                    *zip(*series.items(), strict=True), ".-", color=f"C{index}", linewidth=1, markersize=2
                )
    for index, (tag, trainings) in enumerate(groups.values()):
        if tag == VALIDATION_GAP_TAG:
            handles |= _plot_baselines(axes, trainings[0], f"C{index}" if len(groups) > 1 else None)
    for tag, trainings in groups.values():
        for training in trainings:
            if (step := training.selected_step) in (series := training.get_series(tag)):
                [handles["kept checkpoint"]] = axes.plot(step, series[step], **_SELECTED_STYLE)
    set_axis_label(axes.xaxis, f"training step of {learner}")
    set_axis_label(axes.yaxis, y_label)
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    add_legend(figure, list(handles.values()), list(handles), legend_title)
    return figure


def _plot_baselines(axes: Axes, training: TrainingSummary, color: str | None) -> dict[str, Line2D]:
    """Draw the gaps of the best baselines of `training` on `axes`, or that of the best one if it has a `color`."""
    gaps_ms = {name: curve[0][1][VALIDATION_GAP_TAG] for name, curve in training.baselines.items()}
    names = sorted(gaps_ms, key=gaps_ms.__getitem__)[: 1 if color else _MAX_BASELINES]
    styles = make_agent_styles(dict.fromkeys(names, ""))
    lines = {
        name: axes.axhline(gaps_ms[name], color=color or styles[name]["color"], linestyle=":", linewidth=1.2)
        for name in names
    }
    return {f"best baseline: {name}": Line2D([], [], color="gray", linestyle=":") for name in lines} if color else lines
