"""Shared matplotlib code: the figure size, axis labels, legends and file output."""

import io
import textwrap
from collections.abc import Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.legend import Legend
from matplotlib.ticker import PercentFormatter
from numpy.typing import ArrayLike

from mar_gym.benchmarks.evaluation.metrics import Metric
from mar_gym.common.arrays import Array
from mar_gym.rendering.layout import CARD_LAYOUT

_WIDTH_INCHES = 3.5  # This is the width of one IEEE column.
_CARD_HEIGHT_INCHES = 2.15
FONT_SIZE = 8


def create_figure(height_inches: float = 2.2) -> tuple[Figure, Axes]:
    """Create a single-column figure with the height `height_inches`, and return it with its `Axes`."""
    figure = Figure((_WIDTH_INCHES, height_inches), layout="constrained")
    axes = figure.add_subplot(axisbelow=True)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(color="#e5e7eb", linewidth=0.6)
    axes.tick_params(labelsize=FONT_SIZE)
    return figure, axes


def set_axis_label(axis: Axis, label: Metric | str) -> None:
    """Set `label` on `axis`. For a metric with the unit %, the ticks show percentages."""
    if isinstance(label, Metric) and label.unit == "%":
        axis.set_major_formatter(PercentFormatter(1, symbol=""))
    text = label.label if isinstance(label, Metric) else label
    axis.set_label_text(_wrap_text(text, 34), fontsize=FONT_SIZE, parse_math=False)


def compute_rows_height_inches(labels: Sequence[str]) -> float:
    """Return the height that `set_row_labels` needs for `labels`."""
    max_line_count = max(_wrap_text(label, 24).count("\n") + 1 for label in labels)
    return len(labels) * (0.04 + 0.13 * max_line_count)


def set_row_labels(axes: Axes, labels: Sequence[str]) -> None:
    """Make the y-axis of `axes` categorical, with `labels` from top to bottom."""
    axes.set_yticks(range(len(labels)), [_wrap_text(label, 24) for label in labels], parse_math=False)
    axes.set_ylim(len(labels) - 0.5, -0.5)


def add_legend(figure: Figure, handles: Sequence[Artist], labels: Sequence[str], title: str = "") -> None:
    """Add a legend of `handles`, `labels` and `title` below the axes, and extend `figure` by its height."""
    labels = [_wrap_text(label, 44) for label in labels]
    column_count = int(np.clip(58 // (max(map(len, labels), default=0) + 6), 1, 4))
    options: dict[str, Any] = {"columnspacing": 1, "handletextpad": 0.4, "labelspacing": 0.25, "frameon": False}
    options |= {"title": title, "title_fontsize": FONT_SIZE, "fontsize": FONT_SIZE}
    legend = figure.legend(handles, labels, loc="outside lower center", ncols=column_count, **options)
    _disable_math_parsing(legend)
    figure.set_figheight(figure.get_figheight() + legend.get_window_extent().height / figure.dpi)


def add_error_bars(axes: Axes, x: ArrayLike, y: ArrayLike, half_widths: ArrayLike, style: dict[str, Any]) -> None:
    """Draw the unconnected points (`x`, `y`) on `axes` in `style`, with horizontal error bars of `half_widths`."""
    style = style | {"linestyle": ""}
    axes.errorbar(x, y, xerr=half_widths, capsize=2, **style)


def compute_axis_limits(means: Array, half_widths: Array) -> tuple[float, float] | None:
    """Return axis limits that contain all `means`, or None if the means are all equal or NaN.

    `half_widths` are clipped to a quarter of the range of `means`, so that one wide interval does not set the scale.
    """
    if np.isnan(means).all() or not (span := np.nanmax(means) - np.nanmin(means)):
        return None
    margins = np.minimum(np.nan_to_num(half_widths), span / 4)
    low = np.nanmin(clip_lower_ends(means, margins))
    return float(low - span / 20), float(np.nanmax(means + margins) + span / 20)


def clip_lower_ends(means: Array, half_widths: Array) -> Array:
    """Return `means - half_widths`, but not below 0 unless one of `means` is negative."""
    return np.asarray(np.maximum(means - half_widths, -np.inf if (means < 0).any() else 0))


def resize_for_tensorboard(figure: Figure) -> None:
    """Give `figure` the size of a TensorBoard card, and move its legend to the right of the axes.

    A card has a fixed height, so the figure grows only as far as its row labels and its legend require.
    """
    row_labels = (text.get_text() for axes in figure.axes if axes.yaxis_inverted() for text in axes.get_yticklabels())
    line_counts = [sum(label.count("\n") + 1 for label in row_labels)]
    for axes in figure.axes:
        axes.tick_params(labelsize=FONT_SIZE - 1)
    for legend in list(figure.legends):
        labels = [_wrap_text(" ".join(text.get_text().split()), 24) for text in legend.get_texts()]
        handles = [handle for handle in legend.legend_handles if handle]
        line_counts.append(sum(label.count("\n") + 1 for label in labels))
        title = legend.get_title().get_text()
        legend.remove()
        _disable_math_parsing(
            figure.legend(
                handles,
                labels,
                loc="outside right center",
                title=title,
                fontsize=7,
                title_fontsize=7,
                labelspacing=0.2,
                frameon=False,
            )
        )
    figure.set_size_inches(CARD_LAYOUT.size_inches[0], max(_CARD_HEIGHT_INCHES, 0.42 + 0.115 * max(line_counts)))
    figure.set_layout_engine("constrained")


def render_figure(figure: Figure, file_format: str) -> bytes:
    """Render `figure` as bytes in `file_format` ("svg", "pdf" or "png"), without a timestamp for reproducibility."""
    buffer = io.BytesIO()
    metadata = {"svg": {"Date": None}, "pdf": {"CreationDate": None}}.get(file_format)
    with matplotlib.rc_context({"svg.hashsalt": "mar-gym", "pdf.fonttype": 42}):
        figure.savefig(buffer, format=file_format, metadata=metadata, dpi=200)
    figure.set_layout_engine("none")  # Layout dominates the rendering time, so the next format reuses it.
    return buffer.getvalue()


def _disable_math_parsing(legend: Legend) -> None:
    for text in *legend.get_texts(), legend.get_title():
        text.set_parse_math(False)


def _wrap_text(text: str, width: int) -> str:
    return textwrap.fill(text, width, max_lines=3, placeholder="…")
