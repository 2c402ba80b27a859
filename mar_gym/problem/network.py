"""The network: routers, links, edge clouds, the deep cloud and the object catalogue."""

import copy
from dataclasses import MISSING, dataclass, fields
from functools import cached_property

import numpy as np
from scipy.sparse import csgraph, csr_array

from mar_gym.common import limits
from mar_gym.common.arrays import Array, ReadOnlyArrays, argsort_delays, make_read_only
from mar_gym.common.errors import InputError
from mar_gym.common.schema import NonNegativeFloat, Schema
from mar_gym.common.serialization import compute_digest
from mar_gym.problem.action_encoding import get_cloud_action
from mar_gym.problem.requests import check_index
from mar_gym.problem.routing import Routes, select_fastest_links

_COLOR_REFINEMENT_ROUNDS = 8


def convert_mb_to_kb(size_mb: Array) -> Array:
    """Return `size_mb` in kB, rounded to integers."""
    return np.asarray(np.rint(size_mb * 1000), dtype=np.int64)


class Payload(Schema):
    """The size in kB of the data that each frame of a request sends over links."""

    frame: NonNegativeFloat = 0.0
    """From the user to the compute function."""
    features: NonNegativeFloat = 0.0
    """From the compute function to the storage function."""
    result: NonNegativeFloat = 0.0
    """From the storage function to the user."""

    def __bool__(self) -> bool:
        return bool(self.frame or self.features or self.result)


@dataclass(frozen=True, eq=False)
class Topology(ReadOnlyArrays):
    """N routers and the L undirected links between them.

    Args:
        routers: The number of routers, N.
        links: [L, 2] The two routers of each link.
        link_ms: [L] The delay of each link.
        names: [N] The name of each router, or empty if routers are identified by index.
        positions: [N, 2] The position of each router, with NaN where it is unknown.
        geographic: Whether `positions` are (longitude, latitude) pairs.
        link_mbps: [L] The bandwidth of each link in each direction, which may be infinite, or None if all are.
    """

    routers: int
    links: Array
    link_ms: Array
    names: tuple[str, ...] = ()
    positions: Array | None = None
    geographic: bool = False
    link_mbps: Array | None = None

    def __post_init__(self) -> None:
        if (mbps := self.link_mbps) is not None:
            if np.shape(mbps) != (len(self.links),):
                raise InputError(f"topology.link_mbps must have the shape ({len(self.links)},), got {np.shape(mbps)}")
            if not (is_valid := mbps > 0).all():
                raise InputError(f"topology.link_mbps must be > 0, got {mbps[~is_valid][0]}")
        super().__post_init__()

    @property
    def bandwidths_mbps(self) -> Array:
        """The [L] array `link_mbps`, or infinity for each link if that is None."""
        return make_read_only(np.full(len(self.links), np.inf)) if self.link_mbps is None else self.link_mbps

    @cached_property
    def graph(self) -> csr_array:
        """The symmetric [N, N] sparse matrix of `link_ms`. For parallel links, the entry is the minimum delay."""
        selected = select_fastest_links(self.links, self.link_ms)
        pairs, delay_ms = np.sort(self.links[selected], axis=1), self.link_ms[selected]
        coordinates = tuple(np.concatenate([pairs, pairs[:, ::-1]]).T)
        return make_read_only(csr_array((np.tile(delay_ms, 2), coordinates), shape=(self.routers, self.routers)))

    @cached_property
    def isomorphism_digest(self) -> str:
        """A digest of `graph` that is invariant under router renumbering, computed by colour refinement."""
        adjacency = self.graph.copy()
        adjacency.data, colors = np.ones(adjacency.nnz, np.int64), np.ones(self.routers, np.int64)
        for _ in range(_COLOR_REFINEMENT_ROUNDS):
            colors = ((adjacency @ colors + 31 * colors) ** 2 + 7) % 10_007
        return compute_digest(np.sort(colors), np.sort(self.graph.data).round(3))

    def compute_delays_from(self, routers: Array) -> Array:
        """Return the shortest-path delays in ms from each of `routers` to all routers, as [len(routers), N]."""
        return np.asarray(csgraph.dijkstra(self.graph, indices=routers))

    def get_router_name(self, router: int) -> str:
        """Return the name of `router`, or its index as a string if the routers have no names."""
        return self.names[router] if self.names else str(router)


@dataclass(frozen=True, eq=False)
class Network(ReadOnlyArrays):
    """A topology with M edge clouds (ECs), the deep cloud and O objects. Its arrays are read-only.

    Args:
        topology: The routers and links.
        ec_router: [M] The router of each EC.
        units: [M] The number of functions that each EC can host.
        compute_ghz: [M] The speed of a compute function on each EC.
        storage_ghz: [M] The speed of a storage function on each EC.
        cache_kb: [M] The cache size of each EC.
        object_kb: [O] The size of each object.
        gateway: The router through which the cloud is reached.
        cloud_penalty_ms: The delay that a request in the cloud pays beyond the gateway.
        cloud_ghz: The speed of both functions in the cloud.
        backups: The number of nearest ECs that are tried when an action's EC is full.
        frame_rate_hz: The frames per second of each request. Above 0, processors and links are queues.
        payload_kb: The data that each frame sends over links.

    Raises:
        InputError: If there is no EC, a router does not exist, or an EC array has a wrong shape or a negative value.
    """

    # `fingerprint` hashes these fields in order, so reordering them invalidates stored files.
    topology: Topology
    ec_router: Array
    units: Array
    compute_ghz: Array
    storage_ghz: Array
    cache_kb: Array
    object_kb: Array
    gateway: int
    cloud_penalty_ms: float
    cloud_ghz: float
    backups: int
    frame_rate_hz: float = 0.0
    payload_kb: Payload = Payload()  # noqa: RUF009 (it is frozen)

    def __post_init__(self) -> None:
        if not self.edge_clouds:
            raise InputError("network.ec_router must contain at least one router, got an empty array")
        check_index("network.ec_router", np.asarray(self.ec_router), self.topology.routers, "router")
        check_index("network.gateway", int(self.gateway), self.topology.routers, "router")
        for name in "units", "compute_ghz", "storage_ghz", "cache_kb":
            if (shape := np.shape(values := getattr(self, name))) != (self.edge_clouds,):
                raise InputError(f"network.{name} must have the shape ({self.edge_clouds},), got {shape}")
            if not (values >= 0).all():
                raise InputError(f"network.{name} must be >= 0, got {values!s:.60}")
        if not 0 <= self.frame_rate_hz <= limits.MAX_MAGNITUDE:
            raise InputError(
                f"network.frame_rate_hz must be in [0, {limits.MAX_MAGNITUDE:g}], got {self.frame_rate_hz}"
            )
        if not isinstance(self.payload_kb, Payload):
            raise InputError(f"network.payload_kb must be a Payload, got {self.payload_kb!r:.60}")
        super().__post_init__()

    @property
    def edge_clouds(self) -> int:
        """The number of ECs, M = `len(ec_router)`."""
        return len(self.ec_router)

    @property
    def cloud_action(self) -> int:
        """The action that selects the cloud, M². Action `i·M + j` computes on EC `i` and stores on EC `j`."""
        return int(get_cloud_action(self.edge_clouds))

    @cached_property
    def to_ec_ms(self) -> Array:
        """The [N, M] shortest-path delays in ms between each router and each router in `ec_router`."""
        return make_read_only(np.ascontiguousarray(self.topology.compute_delays_from(self.ec_router).T))

    @cached_property
    def to_gateway_ms(self) -> Array:
        """The [N] shortest-path delays in ms between each router and the router `gateway`."""
        return make_read_only(self.topology.compute_delays_from(np.array([self.gateway])).ravel())

    @cached_property
    def between_ms(self) -> Array:
        """The [M, M] shortest-path delays in ms between each pair of routers in `ec_router`."""
        return make_read_only(self.to_ec_ms[self.ec_router])

    @cached_property
    def between_locations_ms(self) -> Array:
        """The [M + 1, M + 1] shortest-path delays in ms between the routers in `ec_router` and, last, `gateway`."""
        routers = np.r_[self.ec_router, self.gateway]
        return make_read_only(np.column_stack([self.to_ec_ms[routers], self.to_gateway_ms[routers]]))

    @cached_property
    def nearest_edge_clouds(self) -> Array:
        """The [M, M − 1] indices of the other ECs, sorted by `between_ms`. The first `backups` are the backup ECs."""
        return make_read_only(argsort_delays(np.where(np.eye(self.edge_clouds), -1, self.between_ms))[:, 1:])

    @property
    def utilization_per_ms(self) -> float:
        """The utilization that 1 ms of busy time causes, which is `frame_rate_hz` in kHz."""
        return self.frame_rate_hz / 1000

    @cached_property
    def has_transmission(self) -> bool:
        """Whether links add a transmission time, which requires `payload_kb` and a finite `topology.link_mbps`."""
        return bool(self.payload_kb) and bool(np.isfinite(self.topology.bandwidths_mbps).any())

    @cached_property
    def routes(self) -> Routes:
        """The `Routes` to the routers in `ec_router` and, last, `gateway`. Bandwidths count only with `payload_kb`."""
        topology, targets = self.topology, np.r_[self.ec_router, self.gateway]
        link_mbps = np.where(self.has_transmission, topology.bandwidths_mbps, np.inf)
        return Routes.from_links(topology.routers, topology.links, topology.link_ms, link_mbps, targets)

    @property
    def directed_links(self) -> int:
        """The number of link directions that are resources, D = `len(routes.links)`."""
        return len(self.routes.links) if self.has_transmission else 0

    @cached_property
    def layout_digest(self) -> str:
        """The digest of `topology.graph`, with delays rounded to 1e-9 ms, and of `ec_router`."""
        graph = self.topology.graph
        adjacency = [graph.indptr.tolist(), graph.indices.tolist()]
        return compute_digest(adjacency, np.round(graph.data, 9), self.ec_router.tolist())

    @cached_property
    def fingerprint(self) -> str:
        """The digest of `layout_digest` and of `list_parameters()`."""
        return compute_digest(self.layout_digest, *self.list_parameters())

    def list_parameters(self) -> list[object]:
        """Return the required fields except `topology`, and any frame rate, payload and bandwidths, for a digest."""
        parameters = [getattr(self, field.name) for field in fields(self)[1:] if field.default is MISSING]
        if self.frame_rate_hz or self.payload_kb:
            parameters += [float(self.frame_rate_hz), self.payload_kb.model_dump()]
            parameters += [self.routes.links, self.routes.link_ms_per_kb]
        return parameters

    def disable_edge_clouds(self, is_down: Array) -> Network:
        """Return the network with 0 units on the ECs where the [M] mask `is_down` is true. Cached delays are shared."""
        if not is_down.any():
            return self
        network = copy.copy(self)
        vars(network).update(units=make_read_only(np.where(is_down, 0, self.units)))
        vars(network).pop("fingerprint", None)
        return network

    def has_same_layout(self, other: Network) -> bool:
        """Return whether `other` has the same routers, links and EC routers. Delays may differ by rounding errors."""
        graph, other_graph = self.topology.graph, other.topology.graph
        return (
            np.array_equal(self.ec_router, other.ec_router)
            and np.array_equal(graph.indptr, other_graph.indptr)
            and np.array_equal(graph.indices, other_graph.indices)
            and np.allclose(graph.data, other_graph.data, rtol=1e-9, atol=1e-9)
        )
