"""The arrays that the kernels read and write, for a batch of B episodes on M edge clouds (ECs)."""

from typing import Any, NamedTuple

import numpy as np

from mar_gym.common.arrays import Array
from mar_gym.common.caching import cache_by_identity
from mar_gym.common.jit import inline_kernel
from mar_gym.problem.action_encoding import get_cloud_action
from mar_gym.problem.costs import Costs
from mar_gym.problem.delays import Delays
from mar_gym.problem.episodes import Episodes
from mar_gym.problem.network import Network
from mar_gym.problem.requests import NONE, Requests
from mar_gym.problem.service_times import ServiceTimes
from mar_gym.problem.sessions import Migration, Sessions

type RecordArray = Any  # NumPy's stubs do not type the fields of a structured array.

DELAY_UNIT_MS = 10.0  # The unit of delays in observations and rewards, which keeps them near 1.
UNITS_PER_MS = 1 / DELAY_UNIT_MS
AS_REQUESTED, BACKUP, CLOUD = 0, 1, 2
OUTCOMES = ("as chosen", "backup", "cloud")

# An episode's `ProblemData` is the reference at `data_address`, of the type that `variant` identifies. The current
# request is its `row`, and has `position` earlier ones in its slot. The episode ends before `end_row`. The rows from
# `held_row` to the end of the slot are counted in the observation `held_units`. An episode that `needs_reset` starts at
# the next kernel call. `min_cost_ms` is the request's minimum cost on an empty network.
_CURSOR_INTEGERS = "data_address", "variant", "row", "end_row", "held_row", "position", "needs_reset"
CURSOR = np.dtype((np.record, [*((name, np.int64) for name in _CURSOR_INTEGERS), ("min_cost_ms", float)]))


class Capacity(NamedTuple):
    """The capacities, object sizes, backup ECs and EC features of a `Network`, as kernel input arrays."""

    units: Array  # [M]
    cache_kb: Array  # [M]
    fraction_per_kb: Array  # [M] of the cache
    object_kb: Array  # [O]
    backups: Array  # [M, backups]
    infeasible_ms: Array  # [M, M] infinity for an action for which even an empty network lacks units, otherwise 0
    min_cache_kb: int  # of the ECs, or NONE if an action is infeasible
    ec_features: Array  # [M, 6] the observation key

    @staticmethod
    @cache_by_identity
    def from_network(network: Network) -> Capacity:
        """Convert the resources of `network` to the dtypes that the kernels are compiled for."""
        units = network.units.astype(np.int64)
        has_units = (units[:, None] > 0) & (units > np.eye(len(units)))
        features = (
            network.units / 10,
            network.compute_ghz,
            network.storage_ghz,
            network.cache_kb / 1e6,
            network.to_gateway_ms[network.ec_router] / DELAY_UNIT_MS,
            network.to_ec_ms.mean(axis=0) / DELAY_UNIT_MS,
        )
        return Capacity(
            units,
            network.cache_kb.astype(np.int64),
            1 / np.maximum(network.cache_kb, 1),
            network.object_kb.astype(np.int64),
            np.array(network.nearest_edge_clouds[:, : network.backups], np.int64, order="C"),
            np.where(has_units, 0, np.inf),
            int(network.cache_kb.min()) if has_units.all() else NONE,
            np.column_stack(features),
        )


class MoveTable(NamedTuple):
    """The move probabilities of N requests: each request's row `pattern` in a CSR matrix over the routers."""

    pattern: Array = np.empty(0, np.int64)
    starts: Array = np.empty(0, np.int64)
    router: Array = np.empty(0, np.int64)
    probability: Array = np.empty(0)

    @classmethod
    def from_requests(cls, requests: Requests) -> MoveTable:
        """Convert the mobility of `requests` to the dtypes that the kernels are compiled for."""
        moves = requests.mobility.moves
        pattern, starts, router = (
            np.array(array, np.int64) for array in (requests.pattern, moves.indptr, moves.indices)
        )
        return cls(pattern, starts, router, np.array(moves.data, float))


class Timeline(NamedTuple):
    """The kernel inputs `sessions` and `migration`, which exist only for multi-slot episodes."""

    sessions: Sessions
    migration: Migration


class ProblemData(NamedTuple):
    """The constant inputs of episodes on one network, with one row for each of their N requests."""

    capacity: Capacity
    source: Array  # [N]
    destination: Array  # [N]
    objects: Array  # [N, K]
    request_type: Array  # [N], or empty if it is not observed
    deadline_ms: Array  # [N], or empty if it is not observed
    moves: MoveTable  # empty if it is not observed
    delays: Delays
    costs: Costs
    timeline: Timeline | None  # A kernel is compiled without the code for a field that is None.
    queueing: ServiceTimes | None

    @classmethod
    def from_episodes(
        cls, episodes: Episodes, with_deadlines: bool, with_queueing: bool, with_moves: bool
    ) -> ProblemData:
        """Collect the inputs of `episodes`.

        `with_deadlines` includes deadlines and request types, `with_queueing` service times, and `with_moves` moves.
        """
        instance, requests = episodes.instance, episodes.instance.requests
        has_types = with_deadlines and requests.request_type is not None
        return cls(
            Capacity.from_network(instance.network),
            np.asarray(requests.source, np.int64),
            requests.destination,
            np.ascontiguousarray(requests.objects, np.int32),
            np.asarray(requests.request_type if has_types else (), np.int64),
            instance.deadline_ms if with_deadlines else np.empty(0),
            MoveTable.from_requests(requests) if with_moves else MoveTable(),
            instance.delays,
            instance.costs,
            instance.sessions and Timeline(instance.sessions, instance.migration_costs),
            instance.service_times if with_queueing else None,
        )


class RequestBuffers(NamedTuple):
    """The observation buffers that the kernels always write. `declare_observation` defines their shapes and dtypes."""

    source: Array
    destination: Array
    requests_left: Array
    free_units: Array
    compute_delay: Array
    storage_delay: Array
    cloud_delay: Array
    regret: Array
    free_cache: Array
    cache_needed: Array
    cloud_regret: Array
    deadline: Array
    request_type: Array


class OptionalBuffers(NamedTuple):
    """The observation buffers that have no rows unless they are observed."""

    ec_features: Array
    ec_delay: Array
    slot: Array
    moves: Array


class SessionBuffers(NamedTuple):
    """The observation buffers that the kernels write only in multi-slot episodes, and the history `slot_actions`."""

    slots_left: Array
    current: Array
    age: Array
    session: Array
    held_units: Array
    spare_units: Array
    move_compute: Array
    move_storage: Array
    appeal: Array
    move_cloud: Array
    slot_actions: Array  # [B, 2, max requests] the final actions by position, in the last even and the last odd slot


class QueueingScratch(NamedTuple):
    """The temporary arrays for the request that is being observed, for up to E resources and M ECs."""

    queueing_ms: Array  # [E] `Q` of each resource
    frame_ms: Array  # [2, E] the increase in `Q` and the own queueing delay of the frame on each link
    features_ms: Array  # [2, E] the same for the features
    action_ms: Array  # [2, M² + 1] the same for each action
    stamp: Array  # [1] a number that differs for each observed request, so that `uplink_stamps` needs no clearing
    uplink_stamps: Array  # [E, M + 2] `stamp` if the link is on the uplink to each location, and last, to any

    @classmethod
    def from_sizes(cls, resource_count: int, edge_cloud_count: int) -> QueueingScratch:
        """Allocate the arrays for `resource_count` resources and `edge_cloud_count` ECs."""
        frame_ms, features_ms = np.zeros((2, 2, resource_count))
        action_ms = np.zeros((2, get_cloud_action(edge_cloud_count) + 1))
        stamps = np.zeros(1, np.int64), np.zeros((resource_count, edge_cloud_count + 2), np.int64)
        return cls(np.zeros(resource_count), frame_ms, features_ms, action_ms, *stamps)


class QueueingBuffers(NamedTuple):
    """The observation buffers that the kernels write only with a frame rate, and the busy times of E resources."""

    utilization: Array
    link_utilization: Array
    compute_load: Array
    storage_load: Array
    uplink_utilization: Array
    between_utilization: Array
    downlink_utilization: Array
    own_queueing: Array
    idle_regret: Array
    busy_ms: Array  # [B, E]; with padding, an episode uses the first entries, in the order of its own network


class PaddingBuffers(NamedTuple):
    """The observation buffer that the kernels write only with padding."""

    ec_mask: Array


class Scratch(NamedTuple):
    """One thread's temporary arrays for the request that it is observing."""

    action_cost_ms: Array  # [M² + 1]
    regrets: Array  # [M²] before padding
    queueing: QueueingScratch | None


class State(NamedTuple):
    """The mutable state of a batch of B episodes. With padding, M is the maximum EC count over the networks."""

    cursor: RecordArray  # [B] of CURSOR
    result: RecordArray  # [B] of STEP_RESULT, for the request that was placed last
    free_kb: Array  # [B, M]
    cached: Array  # [B, O, M]
    needed_kb: Array  # [B, M] the size that the current request would add to each cache
    mask: Array  # [B, M²], or [B, M² + 1] with the cloud
    buffers: RequestBuffers
    optional_buffers: OptionalBuffers
    session_buffers: SessionBuffers | None
    queueing_buffers: QueueingBuffers | None
    padding_buffers: PaddingBuffers | None


@inline_kernel
def compute_regret(cost_ms: float, min_cost_ms: float) -> float:
    """Return `cost_ms - min_cost_ms` in observation units. Both are rounded to 1e-9 ms, so that equal costs tie."""
    return float((np.rint(cost_ms * 1e9) - np.rint(min_cost_ms * 1e9)) * (1e-9 / DELAY_UNIT_MS))
