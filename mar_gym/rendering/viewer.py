"""Rendering of a `Scene` with matplotlib, using `Topology.positions` if they are available."""

import io
import textwrap
from os import PathLike
from pathlib import Path
from typing import Any, cast

import matplotlib
import numpy as np
from matplotlib import patheffects
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure

from mar_gym.common.arrays import Array
from mar_gym.common.atomic_output import write_output_file
from mar_gym.common.errors import InputError
from mar_gym.problem.network import Network
from mar_gym.rendering import layout
from mar_gym.rendering.layout import MAX_LABELED_ROUTERS, PAGE_LAYOUT, FigureLayout
from mar_gym.rendering.scene import Route, Scene, SlotUsers, format_router_name
from mar_gym.rendering.utilization import add_colorbar, compute_utilization_colors, plot_link_utilization
from mar_gym.scenarios.expected_utilization import estimate_utilization
from mar_gym.scenarios.world import World

_EC_LABEL_INCHES = np.array([0.54, 0.43])  # The size includes a margin.
_MAX_LABELED_ECS = 16  # More labels would cover the map.
_BLUE, _GREEN, _PINK, _RED, _GRAY = "#0072b2", "#009e73", "#cc79a7", "#d7191c", "#6b7280"
_ROUTE_SEGMENT_STYLES = ("to compute", _BLUE, 4.0), ("to storage", _GREEN, 2.6), ("back to the user", _PINK, 1.4)
_ROUTER_LABEL_OFFSETS = ((0, -10), "center"), ((0, 5), "center"), ((5, -2), "left"), ((-5, -2), "right")  # In points.
_TEXT_OUTLINE = [patheffects.withStroke(linewidth=2, foreground="white")]


def render_rgb_array(scene: Scene, dpi: int = 160, figure_layout: FigureLayout = PAGE_LAYOUT) -> Array:
    """Return `scene` as a [height, width, 3] uint8 image, drawn at `dpi` in `figure_layout`."""
    canvas = cast(FigureCanvasAgg, plot_scene(scene, dpi, figure_layout).canvas)
    canvas.draw()  # type: ignore[no-untyped-call]
    return np.asarray(canvas.buffer_rgba())[..., :3].copy()  # type: ignore[no-untyped-call]


def save_map(world: World, file: str | PathLike[str]) -> None:
    """Save a map of the routers, sized by their demand, with the edge clouds and the gateway.

    With a frame rate, the colours show the expected utilization if every request runs on its nearest edge cloud.

    Args:
        world: The world whose network is drawn.
        file: The output path, which ends in `.png`, `.svg` or `.pdf`.

    Raises:
        InputError: If `file` has another suffix, or cannot be written.
    """
    path = Path(file)
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise InputError(f"the map file must end in .png, .svg or .pdf, got {path}")
    network = world.network
    title = f"{network.topology.routers:,} routers, {network.edge_clouds} edge clouds"
    content, utilization = io.BytesIO(), None
    if network.frame_rate_hz:
        utilization = estimate_utilization(world.samplers["train"]).by_resource
        title += "\nexpected utilization with each request on its nearest EC"
    scene = Scene(
        network, 0 * network.units, 0 * network.cache_kb, None, title, world.source_weights, None, utilization
    )
    plot_scene(scene).savefig(content, format=path.suffix[1:].lower(), dpi=208)
    write_output_file(path, content.getvalue())


def plot_scene(scene: Scene, dpi: int = 160, figure_layout: FigureLayout = PAGE_LAYOUT) -> Figure:
    """Return a figure of `scene`, drawn at `dpi` in `figure_layout`."""
    network, topology, route = scene.network, scene.network.topology, scene.last_route
    figure = Figure(figure_layout.size_inches, dpi=dpi)
    FigureCanvasAgg(figure)  # With a canvas attached, all labels are measured by the same renderer.
    if scene.utilization is not None:
        figure_layout = add_colorbar(figure, figure_layout)
    axes = figure.add_axes(figure_layout.map_rect, xlim=(0, 1), ylim=(0, 1), xticks=[], yticks=[])
    axes.spines[:].set_color("#d1d5db")
    endpoints = [] if route is None else [route.source, route.destination]
    aspect = np.divide(*figure_layout.map_size_inches)
    corner, size = layout.compute_viewport(network, scene.source_weights, endpoints, aspect)
    positions = (layout.compute_router_positions(topology) - corner) / size
    weights = np.ones(topology.routers) if scene.source_weights is None else scene.source_weights
    _plot_routers(axes, network, positions, weights)
    if scene.utilization is not None:
        link_utilization = scene.utilization[network.edge_clouds :]
        plot_link_utilization(axes, positions[network.routes.links], link_utilization, figure_layout.map_size_inches)
    ec_positions = _plot_edge_clouds(axes, scene, positions, weights, _EC_LABEL_INCHES / figure_layout.map_size_inches)
    if route is not None:
        _plot_route(axes, network, route, positions)
    if scene.users is not None:
        migration_color = _RED if scene.utilization is None else "black"  # Red is on the utilization scale.
        _plot_users(axes, network, scene.users, positions, ec_positions, migration_color)
    if topology.geographic:
        _plot_scale_bar(axes, size[0])
    if topology.routers <= MAX_LABELED_ROUTERS:
        _label_routers(axes, network, positions)
    title_lines = [scene.title]
    spacing: dict[str, Any] = {"columnspacing": 0.8, "handletextpad": 0.45, "labelspacing": 0.2, "borderaxespad": 0}
    font_size = 1.7 * figure_layout.size_inches[0]
    figure.legend(loc="lower center", ncols=4, frameon=False, fontsize=font_size, handlelength=1.4, **spacing)
    if figure_layout.has_caption and route is not None:
        caption_lines = scene.format_caption().split(": ", 1)
        title_lines += [textwrap.shorten(line, 66, placeholder="…") for line in caption_lines]
    axes.set_title("\n".join(title_lines), fontsize=10, parse_math=False, pad=4)
    return figure


def _plot_routers(axes: Axes, network: Network, positions: Array, weights: Array) -> None:
    is_visible = np.abs(positions - 0.5).max(axis=1) <= 0.5
    scale = min(1.0, (40 / max(int(is_visible.sum()), 1)) ** 0.5)
    links = list(positions[network.topology.links])
    axes.add_collection(LineCollection(links, colors="#d4d7dc", linewidths=0.3 + 0.6 * scale, zorder=1))
    mean_weight = weights[is_visible].mean() if weights[is_visible].any() else 1
    sizes = 1 + 14 * scale * np.minimum(weights / mean_weight, 8)
    axes.scatter(positions[:, 0], positions[:, 1], s=sizes, color=_GRAY, alpha=0.7, linewidths=0, zorder=2)
    axes.plot([], [], "o", color=_GRAY, markersize=4, label="router, by demand" if np.ptp(weights) else "router")
    if is_visible[gateway := network.gateway]:
        axes.plot(*positions[gateway], "o", markersize=11, fillstyle="none", color="#374151", zorder=3, label="gateway")


def _plot_edge_clouds(axes: Axes, scene: Scene, positions: Array, weights: Array, label_size: Array) -> Array:
    """Draw a label for each EC of `scene` on `axes`, and return the label positions.

    A label's colour and number show the processor's utilization, or the used units if `scene.utilization` is None.
    """
    network, sites = scene.network, positions[scene.network.ec_router]
    has_many_ecs = network.edge_clouds > _MAX_LABELED_ECS
    if scene.utilization is None:
        colors = matplotlib.colormaps["YlOrRd"](0.6 * (scene.used_units / np.maximum(network.units, 1)))
        statuses = [f"{used}/{units}" for used, units in zip(scene.used_units, network.units, strict=True)]
        legend_label = "EC, redder when full" if has_many_ecs else "EC: units taken"
    else:
        colors = compute_utilization_colors(scene.utilization[: network.edge_clouds])
        statuses, legend_label = [f"{value:.0%}" for value in scene.utilization[: network.edge_clouds]], "EC"
    colors = np.where(network.units[:, None] > 0, colors, [0.7, 0.7, 0.7, 1])
    style: dict[str, Any] = {"marker": "s", "edgecolors": "black", "linewidths": 0.6, "zorder": 4}
    if has_many_ecs:
        axes.scatter(sites[:, 0], sites[:, 1], s=30, c=colors, label=legend_label, **style)
        return sites
    # The labels avoid the routers with the highest demand, the names of the ECs' routers, and the route.
    obstacles = [positions if len(positions) <= MAX_LABELED_ROUTERS else positions[np.argsort(-weights)[:12]]]
    obstacles += [sites - [x_offset, 0.05] for x_offset in (-0.06, 0, 0.06)]
    if scene.last_route is not None:
        for path in scene.last_route.find_paths(network):
            obstacles.append(np.linspace(positions[path[:-1]], positions[path[1:]], 4).reshape(-1, 2))
    centers = layout.find_label_positions(sites, np.vstack(obstacles), label_size)
    axes.add_collection(LineCollection(list(np.stack([sites, centers], 1)), colors="black", linewidths=0.6, zorder=4))
    axes.scatter(sites[:, 0], sites[:, 1], s=12, c="black", label=legend_label, **style)
    for ec, (x, y) in enumerate(centers):
        status = statuses[ec] if network.units[ec] else "down"
        box_style = {"boxstyle": "round,pad=0.15", "facecolor": colors[ec], "linewidth": 0.6}
        color = "white" if colors[ec, :3].mean() < 0.45 else "black"
        axes.text(
            x, y, f"EC {ec}\n{status}", ha="center", va="center", fontsize=9, color=color, bbox=box_style, zorder=7
        )
    return centers


def _label_routers(axes: Axes, network: Network, positions: Array) -> None:
    """Draw the router names of `network` at `positions` on `axes`, omitting names that would overlap a label."""
    occupied_boxes = [text.get_window_extent().padded(3) for text in axes.texts]
    style: dict[str, Any] = {"fontsize": 7, "color": "#4b5563", "path_effects": _TEXT_OUTLINE, "parse_math": False}
    for router in dict.fromkeys([*network.ec_router, *range(len(positions))]):
        name = format_router_name(network.topology, router)[:28]
        text = axes.annotate(name, tuple(positions[router]), (0, 0), textcoords="offset points", zorder=6, **style)
        for offset, alignment in _ROUTER_LABEL_OFFSETS:
            text.set(position=offset, horizontalalignment=alignment)
            if not (box := text.get_window_extent().padded(1)).count_overlaps(occupied_boxes):
                occupied_boxes.append(box)
                break
        else:
            text.remove()


def _plot_route(axes: Axes, network: Network, route: Route, positions: Array) -> None:
    for path, (label, color, width) in zip(route.find_paths(network), _ROUTE_SEGMENT_STYLES, strict=True):
        axes.plot(*positions[path].T, color=color, linewidth=width, zorder=3, label=label)
    style: dict[str, Any] = {"markeredgecolor": "white", "zorder": 5}
    axes.plot(*positions[route.source], "o", markersize=9, color=_BLUE, label="source", **style)
    axes.plot(*positions[route.destination], "*", markersize=13, color=_PINK, label="destination", **style)


def _plot_users(
    axes: Axes, network: Network, users: SlotUsers, positions: Array, ec_positions: Array, migration_color: str
) -> None:
    points = positions[users.router] + [0.018, 0.03] * layout.compute_unit_circle_points(users.session)
    is_at_edge = users.compute_ec >= 0
    links = np.stack([points[is_at_edge], positions[network.ec_router[users.compute_ec[is_at_edge]]]], 1)
    axes.add_collection(LineCollection(list(links), colors=_BLUE, linewidths=0.6, alpha=0.5, zorder=3))
    axes.plot(*points[is_at_edge].T, "o", markersize=4, color=_BLUE, zorder=5, label="user, tied to compute")
    axes.plot(*points[~is_at_edge].T, "x", markersize=5, color="#7f3c8d", zorder=5, label="user in the cloud")
    axes.plot([], [], color=migration_color, label="migration")
    locations = np.vstack([ec_positions, positions[network.gateway]])  # Location -1 is the cloud.
    style = {
        "arrowstyle": "-|>",
        "color": migration_color,
        "connectionstyle": "arc3,rad=0.2",
        "shrinkA": 14,
        "shrinkB": 14,
    }
    for (start, end), multiplicity in zip(*np.unique(users.migrations, axis=0, return_counts=True), strict=True):
        arrow_style = style | {"linewidth": min(multiplicity, 4)}
        axes.annotate("", locations[end], locations[start], arrowprops=arrow_style, zorder=6)


def _plot_scale_bar(axes: Axes, width_km: float) -> None:
    """Draw a scale bar on `axes` whose length is at most a quarter of the map width `width_km`."""
    candidates_km = np.array([1, 2, 5]) * 10 ** np.floor(np.log10(width_km / 4))
    length_km = candidates_km[candidates_km <= width_km / 3.99].max()
    axes.plot([0.02, 0.02 + length_km / width_km], [0.025] * 2, color="black", linewidth=2, zorder=8)
    label = f"{length_km:g} km" if length_km >= 1 else f"{1000 * length_km:g} m"
    axes.text(0.02, 0.045, label, fontsize=9, path_effects=_TEXT_OUTLINE, zorder=8)
