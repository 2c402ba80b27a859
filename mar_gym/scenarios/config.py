"""The schema of a scenario. The docstring of each field is its description in `mar-gym scenario init`."""

import re
from os import PathLike
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import AfterValidator, BeforeValidator, Discriminator, Field, Tag, field_validator, model_validator

from mar_gym.common import limits
from mar_gym.common.schema import (
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    Schema,
    Seed,
    TermName,
    UnitInterval,
)
from mar_gym.problem.network import Payload
from mar_gym.problem.objective import DEFAULT_DEADLINE_MS, Frame, Objective
from mar_gym.readers.columns import ExplicitColumns
from mar_gym.readers.geography import Coordinates
from mar_gym.readers.time_parser import TIME_UNIT_PATTERN
from mar_gym.readers.time_zones import parse_time_zone

PAPER_GRID = "grid:4x5"


def _convert_scalar_to_range(value: object) -> object:
    return value if isinstance(value, list | tuple) else (value, value)


def _check_range_order(bounds: tuple[float, float]) -> tuple[float, float]:
    if bounds[0] > bounds[1]:
        raise ValueError(f"a range must be [min, max], got {list(bounds)}")
    return bounds


type Range[Number] = Annotated[
    tuple[Number, Number], BeforeValidator(_convert_scalar_to_range), AfterValidator(_check_range_order)
]
Router = Annotated[int | str, Field(union_mode="smart")]  # an integer is an index, and a string is a name
# A union of a single value and a sequence. Its blank tags keep the name of the branch out of error messages.
type _SingleOrSequence[Single, Multiple] = Annotated[
    Annotated[Single, Tag("")] | Annotated[Multiple, Tag(" ")],
    Discriminator(lambda value: " " if isinstance(value, list | tuple | np.ndarray) else ""),
]


class EdgeCloud(Schema):
    """The settings of one edge cloud. An omitted field defaults to the value in the scenario."""

    router: Router
    cores: PositiveFloat | None = None
    units: NonNegativeInt | None = None
    cache_mb: NonNegativeFloat | None = None
    compute_ghz: PositiveFloat | None = None
    storage_ghz: PositiveFloat | None = None


class TraceColumns(Schema):
    """The column names of a trace, which override automatic detection. "" means that a column is absent."""

    user: str | None = None
    time: str | None = None
    day: str | None = None
    end: str | None = None
    site: str | None = None
    latitude: str | None = None
    longitude: str | None = None
    x: str | None = None
    y: str | None = None


class TopologyColumns(Schema):
    """The column names of a table of links or sites, or the attribute names of a graph. See `TraceColumns`."""

    source: str | None = None
    target: str | None = None
    delay: str | None = None
    length: str | None = None
    bandwidth: str | None = None
    site: str | None = None
    latitude: str | None = None
    longitude: str | None = None
    x: str | None = None
    y: str | None = None


def _check_time_format(value: str) -> str:
    unit = TIME_UNIT_PATTERN.fullmatch(value)
    if not (float(unit[1] or 1) if unit else re.fullmatch(r"([^%]*%-?[aAbBdefHIjmMpSyYzZ])+[^%]*", value)):
        raise ValueError("must be a unit such as ms or 30min, or a strptime pattern such as %H%M%S")
    return value


def _check_time_zone(value: str) -> str:
    if parse_time_zone(value) is None:
        raise ValueError("must be a name such as Europe/Paris, or an offset such as +01:00")
    return value


ObjectCount = Range[Annotated[NonNegativeInt, Field(le=limits.MAX_OBJECTS_PER_REQUEST)]]
MeanSlots = Annotated[PositiveFloat, Field(ge=1)]


class RequestType(Schema):
    """A request type, and its fraction of the requests. An omitted field defaults to the value in the scenario."""

    name: Annotated[str, Field(min_length=1)]
    share: UnitInterval
    compute_mcycles: Range[NonNegativeFloat] | None = None
    storage_mcycles: Range[NonNegativeFloat] | None = None
    objects_per_request: ObjectCount | None = None
    deadline_ms: NonNegativeFloat | None = None
    mobility: UnitInterval | None = None
    session_slots: MeanSlots | None = None


def _check_model_reference(value: object) -> object:
    if not (value is None or isinstance(value, str) or callable(value)):
        raise ValueError(f"must be a function or a reference of the form file.py:name, not {type(value).__name__}")
    return value


def _is_data_frame(value: object) -> bool:
    return hasattr(value, "columns") or hasattr(value, "__arrow_c_stream__")


def _parse_table_source(value: object) -> object:
    if isinstance(value, str | PathLike):
        return Path(value).expanduser()
    if not (value is None or _is_data_frame(value)):
        raise ValueError(f"must be a file path, a data frame or an Arrow table, not {type(value).__name__}")
    return value


def _parse_trace_source(value: object) -> object:
    if isinstance(value, list | tuple) and value:
        return [Path(path).expanduser() for path in value]
    return _parse_table_source(value)


def _get_object_name(value: object) -> str:
    return type(value).__name__ if _is_data_frame(value) else getattr(value, "__name__", str(value))


class NamedCost(Schema):
    """A user-defined cost term: a function with the signature of a delay model, and its weight."""

    model: Annotated[Any, AfterValidator(_check_model_reference)]
    weight: NonNegativeFloat = 1.0


Topologies = Annotated[tuple[str, ...], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]
EdgeCloudCount = Annotated[PositiveInt, Field(le=limits.MAX_EDGE_CLOUDS)]
NetworkCount = Annotated[PositiveInt, Field(le=limits.MAX_NETWORKS)]


class FamilySettings(Schema):
    """A distribution of networks. For each network, one value is drawn uniformly from each range.

    An omitted range defaults to the value in the scenario.
    """

    topologies: Topologies = ()
    """The topology names, files or patterns such as topozoo/*. If empty, the networks are random."""
    test_topologies: Topologies = ()
    """The topologies of the test split. If empty, 20% of `topologies` are held out."""
    routers: Range[Annotated[PositiveInt, Field(le=limits.MAX_RANDOM_ROUTERS)]] = (10, 80)
    """The number of routers in a random network."""
    span_km: Range[Annotated[NonNegativeInt, Field(lt=10**6)]] = (0, 4000)
    """The side length in km of the square that contains a random network."""
    edge_clouds: Range[EdgeCloudCount] | None = None
    """The number of edge clouds. The upper bound is clamped to the router count, but not below the lower bound."""
    units: Range[PositiveInt] | None = None
    """The number of units of each edge cloud."""
    unit_ghz_per_core: Range[PositiveFloat] | None = None
    """The speed of a unit per core in GHz, which is the same for all edge clouds of a network."""
    core_ghz: Range[PositiveFloat] | None = None
    """The speed of a core in GHz with a frame rate, which is the same for all edge clouds of a network."""
    link_mbps: Range[PositiveFloat] | None = None
    """The range of the scenario field `link_mbps`, the default bandwidth in Mbit/s."""
    link_ms: Range[NonNegativeFloat] | None = None
    """The range of the scenario field `link_ms`, the per-hop delay in ms."""
    load: Range[Annotated[PositiveFloat, Field(le=100)]] | None = None
    """The requested units divided by the available units, which determines `requests`."""
    unevenness: Range[Annotated[NonNegativeFloat, Field(le=10)]] = (0.0, 0.0)
    """The standard deviation of the logarithm of the routers' source weights."""
    variants: tuple[dict[str, Any], ...] = ()
    """Tables of scenario fields, which are assigned to the networks in round-robin order."""
    networks: NetworkCount | None = None
    """The number of training networks. The default is 100, or the number of topologies if that is larger."""
    test_networks: NetworkCount | None = None
    """The number of test networks. The default is one for each topology, or 20 random networks."""


# The scenario field that each range of a family overrides.
FAMILY_RANGE_TARGETS = {name: name for name in ("edge_clouds", "units", "unit_ghz_per_core", "link_ms")} | {
    "load": "requests",
    "core_ghz": "core_ghz",
    "link_mbps": "link_mbps",
}
# The fields that name the input files, or specify how to parse them.
SOURCE_FIELDS = frozenset(
    {
        "topology",
        "topology_columns",
        "coordinates",
        "users",
        "trace",
        "trace_columns",
        "time_format",
        "time_zone",
        "delay_model",
        "migration_model",
    }
)

# The fields whose value may be a tuple that is not a range.
_LIST_FIELDS = "topology_columns", "edge_clouds", "objects", "trace_columns", "frames", "request_types", "daily_profile"


def _convert_router_to_edge_cloud_fields(value: object) -> object:
    return {"router": value} if isinstance(value, int | np.integer | str) else value


_EdgeCloudEntry = Annotated[EdgeCloud, BeforeValidator(_convert_router_to_edge_cloud_fields)]
_EdgeCloudList = Annotated[tuple[_EdgeCloudEntry, ...], Field(min_length=1, max_length=limits.MAX_EDGE_CLOUDS)]
_CatalogueSize = Annotated[NonNegativeInt, Field(le=limits.MAX_OBJECTS)]
_ObjectSizes = Annotated[tuple[NonNegativeFloat, ...], Field(max_length=limits.MAX_OBJECTS)]


class Scenario(Schema):
    """The validated settings of a network and its demand. The defaults are those of the preset `paper`.

    Each field is documented in `Scenario.model_fields`. Use `load_scenario` to start from a preset or a file.
    """

    topology: Any = PAPER_GRID
    """grid:ROWSxCOLUMNS, random:ROUTERS, a topohub name, a graph file, or a table of links, latencies or sites."""
    topology_columns: _SingleOrSequence[TopologyColumns, tuple[str, ...]] = TopologyColumns()
    """The columns source, target, delay, length, bandwidth, site, latitude, longitude, x and y, or a list of all."""
    coordinates: Coordinates | None = None
    """The unit of the topology's x and y: degrees, metres, km, or drawing if they imply no lengths."""
    link_ms: NonNegativeFloat = 1.0
    """The per-hop delay in ms of a link without an explicit delay."""
    ms_per_km: NonNegativeFloat = 0.005
    """The delay in ms per km of link length, which is added to link_ms."""
    network_seed: Seed = 0
    """The seed for the object sizes, and for the cores of edge clouds without an explicit value."""
    family: FamilySettings | None = None
    """The distribution of each episode's network: a table of topologies, and of ranges such as edge_clouds and load."""

    edge_clouds: _SingleOrSequence[EdgeCloudCount, _EdgeCloudList] = 6
    """The number of edge clouds, or a list of routers or of tables with router, cores, units, cache_mb and speeds."""
    units: NonNegativeInt = 14
    """The number of available units of each edge cloud."""
    cache_mb: NonNegativeFloat = 16_000.0
    """The cache capacity of each edge cloud in MB."""
    cores: Range[PositiveInt] | None = None
    """The core count of each edge cloud, or a range. The default is the paper's counts on its grid, or else [4, 8]."""
    unit_ghz_per_core: PositiveFloat = 2.5 / 14
    """The speed of a unit in GHz per core of its edge cloud. The default is 1/14 of 2.5 GHz."""
    specialised: bool = False
    """Whether the storage speed of an edge cloud is computed from `12 - cores` instead of `cores`."""
    backups: NonNegativeInt = 1
    """The number of nearest edge clouds that are tried as fallbacks for a full edge cloud."""

    gateway: Router | None = None
    """The router that connects to the cloud. The default is the router with the minimum total delay to all others."""
    cloud_penalty_ms: NonNegativeFloat = 50.0
    """The delay in ms that is added to a request that runs in the cloud."""
    cloud_ghz: PositiveFloat = 2.5
    """The processor speed of the cloud in GHz."""

    objects: _SingleOrSequence[_CatalogueSize, _ObjectSizes] = 100
    """The number of objects in the catalogue, or their sizes in MB in descending order of popularity."""
    object_mb: Range[NonNegativeFloat] = (0.12, 2.0)
    """The range in MB from which the object sizes are drawn uniformly."""
    zipf: Annotated[NonNegativeFloat, Field(le=10)] = 0.8
    """The exponent of the Zipf distribution of object popularity."""
    objects_per_request: ObjectCount = (1, 4)
    """The number of objects in a request, or a range."""

    requests: Range[Annotated[PositiveInt, Field(le=limits.MAX_SLOT_REQUESTS)]] = (30, 30)
    """The number of requests in an episode, or a range. With slots > 1, it is the mean number per slot."""
    compute_mcycles: Range[NonNegativeFloat] = (32.0, 32.0)
    """The compute work of a request in megacycles, or a range."""
    storage_mcycles: Range[NonNegativeFloat] = (2.0, 2.0)
    """The storage work of a request in megacycles, excluding its objects, or a range."""
    storage_mcycles_per_mb: NonNegativeFloat = 1.0
    """The storage work in megacycles per MB of the request's objects."""
    mobility: UnitInterval = 1.0
    """The probability that a user moves to a neighboring router. With a trace, it scales the move probabilities."""
    hot_spots: dict[Router, NonNegativeFloat] = Field(default={})
    """The weights of routers as request sources, by name. The default weight is 1."""
    prediction_error: UnitInterval = 0.0
    """The probability that a user moves to a uniformly random neighbor instead of moving as predicted."""
    request_types: tuple[RequestType, ...] = Field(default=(), max_length=limits.MAX_REQUEST_TYPES)
    """The request types: tables with name and share, and optional overrides such as compute_mcycles or deadline_ms."""

    slots: Annotated[PositiveInt, Field(le=limits.MAX_SLOTS)] = 1
    """The number of slots in an episode. With slots > 1, sessions arrive, move, migrate and end."""
    session_slots: MeanSlots = 15.0
    """The mean length of a session in slots."""
    migration_ms: NonNegativeFloat = 2.0
    """The cost in ms of migrating a function, in addition to the delay between the two locations."""
    migration_ms_per_mb: NonNegativeFloat = 0.5
    """The additional cost in ms of migrating storage, per MB of the request's objects."""
    migration_model: Annotated[Any, AfterValidator(_check_model_reference)] = None
    """A reference `file.py:name` to a function of the network that returns the matrix of migration costs in ms."""
    failure_rate: UnitInterval = 0.0
    """The probability that an edge cloud fails in a slot."""
    repair_slots: MeanSlots = 5.0
    """The mean length of an outage in slots."""
    surge_rate: UnitInterval = 0.0
    """The probability that a surge starts around a random router in a slot without one."""
    surge_slots: Annotated[PositiveInt, Field(le=limits.MAX_SLOTS)] = 5
    """The number of slots in which the sessions of a surge arrive."""
    surge_arrivals: Annotated[PositiveFloat, Field(le=limits.MAX_SLOT_REQUESTS)] = 5.0
    """The mean number of additional sessions that arrive in each slot of a surge."""
    daily_profile: tuple[Annotated[NonNegativeFloat, Field(le=100)], ...] = Field(
        default=(), max_length=limits.MAX_SLOTS
    )
    """The factors on the arrival rate of sessions, which divide an episode into equal parts."""

    frame_rate_hz: NonNegativeFloat = 0.0
    """The frames per second of each request. Above 0, processors and links are shared, and slow down under load."""
    core_ghz: PositiveFloat = 2.5
    """The speed of a core in GHz. With a frame rate, the speed of an edge cloud is its cores times this value."""
    payload_kb: Payload = Payload()
    """The kB that each frame sends over links: a table of frame, features and result."""
    link_mbps: PositiveFloat | None = None
    """The bandwidth in Mbit/s of a link without an explicit bandwidth. By default it is unlimited."""

    deadline_ms: NonNegativeFloat = DEFAULT_DEADLINE_MS
    """The deadline in ms. A request whose delay exceeds it is late."""
    late_penalty_ms: NonNegativeFloat = 0.0
    """The penalty in ms that is added to the cost of a late request."""
    frames: tuple[Frame, ...] = Field(default=(), max_length=limits.MAX_FRAME_SIZES)
    """The selectable frame sizes: tables with pixels, work, upload_ms and accuracy."""
    accuracy_ms: NonNegativeFloat = 0.0
    """The cost in ms of a frame with an accuracy of 0."""
    costs: dict[TermName, NamedCost] = Field(default={})
    """The named cost terms: tables with a model, which has the signature of a delay model, and a weight."""

    users: Annotated[Any, AfterValidator(_parse_table_source)] = None
    """A table of user positions. Each position increases the source weight of its nearest router."""
    trace: Annotated[Any, AfterValidator(_parse_trace_source)] = None
    """A table of user, time, and site or position; or a directory, a glob pattern or a list of such files."""
    trace_columns: _SingleOrSequence[TraceColumns, tuple[str, ...]] = TraceColumns()
    """The names of the user, time, day, end, site, latitude, longitude, x and y columns, or a list of all columns."""
    time_format: Annotated[str, AfterValidator(_check_time_format)] | None = None
    """The unit of the trace's times, such as ms or 30min, or their strptime pattern, such as %H%M%S."""
    time_zone: Annotated[str, AfterValidator(_check_time_zone)] | None = None
    """The time zone of the trace's local times, such as Europe/Paris."""
    horizon_s: PositiveFloat = 300.0
    """The time interval in seconds over which a user's move is measured."""
    max_gap_s: PositiveFloat = 300.0
    """The maximum gap in seconds between a user's records across which a move is measured."""
    slot_s: PositiveFloat = 60.0
    """The length of a slot in seconds. Users with a record in the same slot are active simultaneously."""
    train_share: Annotated[float, Field(gt=0, lt=1)] = 0.7
    """The fraction of the trace's records, from its start, that is used for training and for site selection."""

    delay_model: Annotated[Any, AfterValidator(_check_model_reference)] = None
    """A reference `file.py:name` to a function of (network, requests) that returns the four delay arrays."""

    @field_validator("topology")
    @classmethod
    def _parse_topology(cls, value: object) -> object:
        if isinstance(value, str | PathLike):
            return str(value)
        if not (hasattr(value, "adjacency") or _is_data_frame(value)):
            raise ValueError(
                f"must be a name, a file path, a networkx graph or a data frame, not {type(value).__name__}"
            )
        return value

    @field_validator("request_types")
    @classmethod
    def _check_request_types(cls, request_types: tuple[RequestType, ...]) -> tuple[RequestType, ...]:
        total = sum(request_type.share for request_type in request_types)
        if request_types and abs(total - 1) > 1e-6:
            raise ValueError(f"the values of share must sum to 1, got {total:.8g}")
        names = [request_type.name for request_type in request_types]
        if len(set(names)) < len(names):
            raise ValueError(f"two request types have the same name, got {names}")
        return request_types

    @model_validator(mode="after")
    def _check_field_combinations(self) -> Self:
        request_count = self.slots * self.requests[1]
        if request_count > limits.MAX_EPISODE_REQUESTS:
            raise ValueError(f"slots × requests must be <= {limits.MAX_EPISODE_REQUESTS:,}, got {request_count:,}")
        Objective(late_penalty_ms=self.late_penalty_ms, frames=self.frames).check_frame_rate(self.frame_rate_hz)
        if self.family and not isinstance(self.edge_clouds, int):
            raise ValueError(
                "edge_clouds must be an integer in a family, because each network has different routers, "
                f"got a list of length {len(self.edge_clouds)}"
            )
        return self

    def get_columns(self, field: Literal["topology_columns", "trace_columns"]) -> ExplicitColumns:
        """Return the column names in `field` in the format of the file readers."""
        columns = getattr(self, field)
        return columns if isinstance(columns, tuple) else columns.model_dump(exclude_none=True)

    def to_json(self) -> dict[str, Any]:
        """Return the non-None fields as JSON values, with graphs, data frames and functions replaced by names."""
        fields = self.model_dump(mode="json", exclude_none=True, fallback=_get_object_name)
        for name, value in self:
            if isinstance(value, tuple) and name not in _LIST_FIELDS and value[0] == value[1]:
                fields[name] = fields[name][0]
        return fields
