"""The `Scene` data that all renderers take as input, and the text renderer of the "ansi" render mode."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from gymnasium.utils import colorize

from mar_gym.common.arrays import Array
from mar_gym.problem.action_encoding import convert_action, decode_action
from mar_gym.problem.network import Network, Topology
from mar_gym.problem.queueing import OVERLOAD_UTILIZATION, compute_wait_factor
from mar_gym.simulator.blocks import EpisodeBlock
from mar_gym.simulator.simulator import Simulator
from mar_gym.simulator.types import CLOUD, OUTCOMES

_BAR_WIDTH = 14  # characters
_MAX_LISTED_LINKS = 5
_BUSY_UTILIZATION = 0.6
_TEXT_COLORS = "green", "yellow", "red"


def format_router_name(topology: Topology, router: int) -> str:
    """Return the name of `router` in `topology`. A numeric name is prefixed with r, to distinguish it from an EC."""
    return f"r{name}" if (name := topology.get_router_name(router)).isdecimal() else name


def format_slot_index(slot: int, slot_count: int) -> str:
    """Return the text of the index `slot` among `slot_count` slots, which count from 0 as in every file."""
    return f"slot {slot} (0 to {slot_count - 1})"


@dataclass(frozen=True)
class Route:
    """The path of a request from the router `source` to the router `destination`.

    `ecs` contains the indices of the compute EC and the storage EC, or is None if the request runs in the cloud.
    """

    source: int
    destination: int
    ecs: tuple[int, int] | None
    delay_ms: float
    outcome: str
    migration_ms: float = 0.0

    def find_paths(self, network: Network) -> list[list[int]]:
        """Return the routers that the frame, the features and the result pass, according to `network.routes`."""
        compute, storage = self.ecs or (network.edge_clouds, network.edge_clouds)
        uplink = network.routes.list_routers(self.source, compute)
        between = network.routes.list_routers(uplink[-1], storage)
        return [uplink, between, network.routes.list_routers(self.destination, storage)[::-1]]


@dataclass(frozen=True)
class SlotUsers:
    """The session, router and compute EC indices of the R requests of one slot, and the slot's `migrations`."""

    session: Array  # [R]
    router: Array  # [R]
    compute_ec: Array  # [R], -1 in the cloud
    migrations: Array  # [moves, 2] the start and end locations of the functions that moved in this slot


@dataclass(frozen=True)
class Scene:
    """A `network` with its `used_units` and `used_kb`, and the optional overlays `last_route` and `users`."""

    network: Network
    used_units: Array  # [M]
    used_kb: Array  # [M]
    last_route: Route | None = None
    title: str = ""
    source_weights: Array | None = None  # [N] the demand at each router
    users: SlotUsers | None = None
    utilization: Array | None = None  # [M + D] of the processors and of `network.routes.links`, with a frame rate

    @classmethod
    def from_simulator(cls, simulator: Simulator, episode: int) -> Scene:
        """Return the scene of the episode at batch index `episode` of `simulator`.

        With queueing, the delay of `last_route` is the request's own delay at the current load, not the marginal one.
        """
        block: EpisodeBlock = simulator.blocks[episode]
        network, state, route = block.network, simulator.state, None
        cursor, result = state.cursor[episode], state.result[episode]
        title = f"{simulator.requests_left[episode]} requests left"
        if (timeline := block.data.timeline) is not None:
            row = min(cursor.row, cursor.end_row - 1)
            network = network.disable_edge_clouds(timeline.sessions.down[row])
            title = f"{format_slot_index(timeline.sessions.slot[row], simulator.dimensions.slot_count)}, {title}"
        times, utilization = block.data.queueing, None
        if times is not None and state.queueing_buffers is not None and network.frame_rate_hz:
            utilization = state.queueing_buffers.busy_ms[episode, : times.resource_count] * times.utilization_per_ms
        if cursor.position:  # Otherwise the last request belongs to the previous slot, and has left the network.
            action = int(convert_action(result.final_action, state.free_kb.shape[1], network.edge_clouds))
            delay_ms = float(result.delay_ms)
            if times is not None and utilization is not None:
                service_ms = times.to_matrix(np.array([action]), np.array([cursor.row - 1]))
                delay_ms += float((service_ms @ compute_wait_factor(utilization))[0] - result.queueing_ms)
            route = Route(
                int(block.data.source[cursor.row - 1]),
                int(block.data.destination[cursor.row - 1]),
                None if result.outcome == CLOUD else decode_action(action, network.edge_clouds),
                delay_ms,
                OUTCOMES[result.outcome],
                float(result.migration_ms),
            )
        used_units = network.units - state.buffers.free_units[episode, : network.edge_clouds]
        used_kb = network.cache_kb - state.free_kb[episode, : network.edge_clouds]
        return cls(network, used_units, used_kb, route, title, utilization=utilization)

    def format_caption(self) -> str:
        """Return the endpoints, ECs, delay and outcome of `last_route` as one line, or a placeholder if None."""
        if (route := self.last_route) is None:
            return "no request placed yet"
        source, destination = (
            format_router_name(self.network.topology, router) for router in (route.source, route.destination)
        )
        placement = "cloud" if route.ecs is None else "compute on EC {} → storage on EC {}".format(*route.ecs)
        migration = f" + {route.migration_ms:.1f} ms to migrate" if route.migration_ms else ""
        return f"{source} → {placement} → {destination}: {route.delay_ms:.1f} ms{migration}, {route.outcome}"

    def render_text(self) -> str:
        """Return a title line, one line with a bar of the used units for each EC, and the `format_caption()` line.

        If `utilization` is set, add coloured bars for the processors and the busiest links, and the last route.
        """
        network, topology = self.network, self.network.topology
        lines = [f"{topology.routers} routers, {network.edge_clouds} edge clouds, {self.title}"]
        width = max(len(format_router_name(topology, router)) for router in network.ec_router)
        for ec, router in enumerate(network.ec_router):
            bar = _format_bar(self.used_units[ec], max(network.units[ec], 1))
            lines.append(
                f"EC {ec:<3} at {format_router_name(topology, router):<{width}}  {bar} "
                f"{self.used_units[ec]:>3}/{network.units[ec]} units  "
                f"{self.used_kb[ec] / 1000:.1f}/{network.cache_kb[ec] / 1000:g} MB"
            )
        if self.utilization is not None:
            lines += _format_utilization_lines(network, self.utilization)
        lines.append(f"last: {self.format_caption()}")
        if self.last_route is not None and network.has_transmission:
            paths = (_format_path(topology, path) for path in self.last_route.find_paths(network))
            lines.append("route: frame {}; features {}; result {}".format(*paths))
        return "\n".join(lines) + "\n"


def _format_utilization_lines(network: Network, utilization: Array) -> list[str]:
    """Return a legend, and a bar with ANSI colours for the `utilization` of each processor and of the busiest links."""
    labels = {ec: f"processor of EC {ec}" for ec in range(network.edge_clouds)}
    link_utilization = utilization[network.edge_clouds :]
    for link in np.argsort(-link_utilization, kind="stable")[:_MAX_LISTED_LINKS]:
        if link_utilization[link]:
            labels[network.edge_clouds + link] = f"link {_format_path(network.topology, network.routes.links[link])}"
    thresholds, width = (_BUSY_UTILIZATION, OVERLOAD_UTILIZATION), max(map(len, labels.values()))
    ranges = *(f"up to {threshold:.0%}" for threshold in thresholds), "overloaded"
    lines = [f"utilization: {', '.join(map(colorize, ranges, _TEXT_COLORS, strict=True))}"]
    for resource, label in labels.items():
        value = utilization[resource]
        bar = colorize(_format_bar(value, 1), _TEXT_COLORS[np.searchsorted(thresholds, value)])
        lines.append(f"{label:<{width}}  {bar} {value:4.0%}")
    return lines


def _format_bar(value: float, capacity: float) -> str:
    return ("█" * round(_BAR_WIDTH * min(value, capacity) / capacity)).ljust(_BAR_WIDTH, "·")


def _format_path(topology: Topology, routers: Iterable[int]) -> str:
    return " → ".join(format_router_name(topology, router) for router in routers)
