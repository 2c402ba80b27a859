"""The JSON representation of a network, as used in instance files, labels and checkpoints."""

from typing import Annotated

import numpy as np
from pydantic import BeforeValidator, Field
from scipy.sparse import csgraph

from mar_gym.common import limits
from mar_gym.common.errors import InputError
from mar_gym.common.schema import NonNegativeFloat, NonNegativeInt, PositiveFloat, Schema
from mar_gym.problem.network import Network, Payload, Topology, convert_mb_to_kb
from mar_gym.problem.requests import check_index


def _append_missing_bandwidth(link: object) -> object:
    return [*link, None] if isinstance(link, list | tuple) and len(link) == 3 else link


# The two routers, the delay in ms, and optionally the bandwidth in Mbit/s.
type _LinkEntry = Annotated[
    tuple[NonNegativeInt, NonNegativeInt, NonNegativeFloat, PositiveFloat | None],
    BeforeValidator(_append_missing_bandwidth),
]


class _EdgeCloudEntry(Schema):
    router: NonNegativeInt
    units: NonNegativeInt
    compute_ghz: PositiveFloat
    storage_ghz: PositiveFloat
    cache_mb: NonNegativeFloat


class _CloudEntry(Schema):
    gateway: NonNegativeInt
    penalty_ms: NonNegativeFloat
    ghz: PositiveFloat


class NetworkDocument(Schema):
    """The pydantic schema of a serialized `Network`: its routers, links, edge clouds, cloud and object sizes."""

    routers: Annotated[int, Field(ge=1, le=limits.MAX_ROUTERS)]
    links: list[_LinkEntry] = Field(max_length=limits.MAX_LINKS)
    edge_clouds: list[_EdgeCloudEntry] = Field(min_length=1, max_length=limits.MAX_EDGE_CLOUDS)
    cloud: _CloudEntry
    backups: NonNegativeInt = 1
    objects_mb: list[NonNegativeFloat] = Field(max_length=limits.MAX_OBJECTS)
    router_names: list[str] | None = None
    positions: list[tuple[float, float] | None] | None = None
    geographic: bool = False
    frame_rate_hz: NonNegativeFloat = 0.0
    payload_kb: Payload = Payload()


def parse_network(document: NetworkDocument) -> Network:
    """Build the network of `document`. Raise an `InputError` for an unknown router or a disconnected graph."""
    router_count, ecs = document.routers, document.edge_clouds
    for index, link in enumerate(document.links):
        check_index(f"links[{index}]", max(link[:2]), router_count, "router")
    for index, ec in enumerate(ecs):
        check_index(f"edge_clouds[{index}].router", ec.router, router_count, "router")
    check_index("cloud.gateway", document.cloud.gateway, router_count, "router")
    for field, values in ("router_names", document.router_names), ("positions", document.positions):
        if values is not None and len(values) != router_count:
            raise InputError(f"{field} must have one entry for each of the {router_count} routers, got {len(values)}")
    links = np.array(document.links, dtype=float).reshape(-1, 4)
    link_mbps = None if np.isnan(links[:, 3]).all() else np.nan_to_num(links[:, 3], nan=np.inf)
    positions = np.array([point or (np.nan, np.nan) for point in document.positions]) if document.positions else None
    names = tuple(document.router_names or ())
    topology = Topology(
        router_count, links[:, :2].astype(np.int64), links[:, 2], names, positions, document.geographic, link_mbps
    )
    component_count, components = csgraph.connected_components(topology.graph)
    if component_count > 1:
        raise InputError(f"links: the network is not connected: no path joins routers 0 and {components.argmax()}")
    return Network(
        topology,
        ec_router=np.array([ec.router for ec in ecs]),
        units=np.array([ec.units for ec in ecs]),
        compute_ghz=np.array([ec.compute_ghz for ec in ecs]),
        storage_ghz=np.array([ec.storage_ghz for ec in ecs]),
        cache_kb=convert_mb_to_kb(np.array([ec.cache_mb for ec in ecs])),
        object_kb=convert_mb_to_kb(np.array(document.objects_mb)),
        gateway=document.cloud.gateway,
        cloud_penalty_ms=document.cloud.penalty_ms,
        cloud_ghz=document.cloud.ghz,
        backups=document.backups,
        frame_rate_hz=document.frame_rate_hz,
        payload_kb=document.payload_kb,
    )


def serialize_network(network: Network) -> dict[str, object]:
    """Return `network` as a JSON-serializable dict that conforms to `NetworkDocument`."""
    topology = network.topology
    columns = (network.ec_router, network.units, network.compute_ghz, network.storage_ghz, network.cache_kb / 1000)
    links = zip(topology.links.tolist(), topology.link_ms.tolist(), topology.bandwidths_mbps.tolist(), strict=True)
    document: dict[str, object] = {
        "routers": topology.routers,
        "links": [[*pair, ms, mbps] if mbps < np.inf else [*pair, ms] for pair, ms, mbps in links],
        "edge_clouds": [
            {name: column[ec].item() for name, column in zip(_EdgeCloudEntry.model_fields, columns, strict=True)}
            for ec in range(network.edge_clouds)
        ],
        "cloud": {"gateway": network.gateway, "penalty_ms": network.cloud_penalty_ms, "ghz": network.cloud_ghz},
        "backups": network.backups,
        "objects_mb": (network.object_kb / 1000).tolist(),
    }
    if network.frame_rate_hz:
        document["frame_rate_hz"] = network.frame_rate_hz
    if network.payload_kb:
        document["payload_kb"] = network.payload_kb.model_dump()
    if topology.names:
        document["router_names"] = list(topology.names)
    if topology.names and topology.positions is not None:
        document["positions"] = [None if np.isnan(point).any() else point.tolist() for point in topology.positions]
        document["geographic"] = topology.geographic
    return document
