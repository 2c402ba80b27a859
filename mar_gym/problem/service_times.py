"""The `ServiceTimes` type: the time that a frame of a request takes at each resource of an idle network.

The E resources are the M processors of the edge clouds (ECs), followed by the directed links of `Routes.links`. An
action uses the links of three *legs*: the uplink of the frame, the link path of the features between its two ECs, and
the downlink of the result.
"""

import functools
from typing import NamedTuple

import numpy as np
from scipy import sparse

from mar_gym.common.arrays import Array, Index
from mar_gym.common.caching import cache_by_identity
from mar_gym.common.jit import inline_kernel, kernel
from mar_gym.problem.action_encoding import decode_action, encode_action, get_cloud_action
from mar_gym.problem.delays import Delays
from mar_gym.problem.network import Network
from mar_gym.problem.requests import NONE, Mobility, Requests
from mar_gym.problem.routing import Routes

# The legs of a mobility with up to this many patterns are cached whole. Otherwise only those in use are computed.
_MAX_CACHED_PATTERNS = 2048


class Legs(NamedTuple):
    """A CSR matrix of service times, with one row for each leg and one column for each resource.

    The first M² + 1 rows are the legs between the locations of each action. Each mobility pattern then has M + 1
    uplinks and M + 1 downlinks, one for each location.
    """

    starts: Array
    resource: Array
    service_ms: Array
    frame_ms: Array  # [E] the service time of a frame at each link, and 0 at a processor
    features_ms: Array  # [E] the same for the features


class ServiceTimes(NamedTuple):
    """The service times in ms of R requests under every action."""

    utilization_per_ms: float  # The utilization that 1 ms of busy time causes: the frame rate in kHz.
    resource_count: int
    compute_mcycles: Array  # [R]
    storage_mcycles: Array  # [R]
    compute_ms_per_mcycle: Array  # [M]
    storage_ms_per_mcycle: Array  # [M]
    pattern: Array  # [R]
    legs: Legs

    @classmethod
    def from_requests(cls, network: Network, requests: Requests) -> ServiceTimes:
        """Compute the service times of `requests` on `network`."""
        mobility, pattern = requests.mobility, requests.pattern
        if len(mobility.source) > _MAX_CACHED_PATTERNS:
            used_patterns, pattern = np.unique(pattern, return_inverse=True)
            mobility = Mobility(mobility.source[used_patterns], mobility.moves[used_patterns])
        return cls(
            network.utilization_per_ms,
            network.edge_clouds + len(network.routes.links),
            np.array(requests.compute_mcycles, np.float64),
            np.array(requests.storage_mcycles, np.float64),
            1 / network.compute_ghz,
            1 / network.storage_ghz,
            np.array(pattern, np.int64),
            _build_legs(network, mobility),
        )

    @property
    def edge_cloud_count(self) -> int:
        """The number of ECs, M, which is the length of `compute_ms_per_mcycle`."""
        return len(self.compute_ms_per_mcycle)

    def select_rows(self, rows: slice | Array) -> ServiceTimes:
        """Return the service times of the requests that `rows` selects. `legs` is shared."""
        return self._replace(
            compute_mcycles=self.compute_mcycles[rows],
            storage_mcycles=self.storage_mcycles[rows],
            pattern=self.pattern[rows],
        )

    def to_matrix(self, actions: Array, rows: Array | None = None) -> sparse.csr_array:
        """Return the [K, E] service times of `actions[k]` for request `rows[k]`, or for request k if `rows` is None."""
        rows = np.arange(len(actions)) if rows is None else rows
        starts, resource, service_ms = _list_service_times(
            self, np.asarray(rows, np.int64), np.asarray(actions, np.int64)
        )
        matrix = sparse.csr_array((service_ms, resource, starts), shape=(len(rows), self.resource_count))
        matrix.sum_duplicates()
        return matrix

    def compute_busy_ms(self, actions: Array) -> Array:
        """Return the [E] busy times of one slot in which request r takes `actions[r]`."""
        return np.asarray(self.to_matrix(actions).sum(axis=0))

    def compute_utilization(self, actions: Array) -> Array:
        """Return the [E] utilization of one slot in which request r takes `actions[r]`."""
        return self.compute_busy_ms(actions) * self.utilization_per_ms

    def compute_priced_parts(self, price: Array) -> Delays:
        """Return the sum over resources of the [E] `price` times the service time, as additive cost arrays."""
        ec_count, (starts, resource, service_ms, *_) = self.edge_cloud_count, self.legs
        leg_ms = sparse.csr_array((service_ms, resource, starts), shape=(len(starts) - 1, len(price))) @ price
        cloud_action = get_cloud_action(ec_count)
        uplink_ms, downlink_ms = leg_ms[cloud_action + 1 :].reshape(-1, 2, ec_count + 1)[self.pattern].swapaxes(0, 1)
        return Delays(
            uplink_ms[:, :ec_count] + np.outer(self.compute_mcycles, price[:ec_count] * self.compute_ms_per_mcycle),
            leg_ms[:cloud_action].reshape(ec_count, ec_count),
            downlink_ms[:, :ec_count] + np.outer(self.storage_mcycles, price[:ec_count] * self.storage_ms_per_mcycle),
            uplink_ms[:, ec_count] + downlink_ms[:, ec_count],
        )


@inline_kernel
def get_compute_service_ms(times: ServiceTimes, r: Index, ec: Index) -> float:
    """Return the service time in `times` of the compute function of request `r` on the processor of `ec`."""
    return float(times.compute_mcycles[r] * times.compute_ms_per_mcycle[ec])


@inline_kernel
def get_storage_service_ms(times: ServiceTimes, r: Index, ec: Index) -> float:
    """Return the service time in `times` of the storage function of request `r` on the processor of `ec`."""
    return float(times.storage_mcycles[r] * times.storage_ms_per_mcycle[ec])


@inline_kernel
def get_uplink_row(times: ServiceTimes, r: Index, location: Index) -> Index:
    """Return the row of `times.legs` of the frame of request `r`, which goes to `location`."""
    ec_count = len(times.compute_ms_per_mcycle)
    return np.uint64(get_cloud_action(ec_count) + 1 + 2 * (ec_count + 1) * times.pattern[r] + np.int64(location))


@inline_kernel
def get_downlink_row(times: ServiceTimes, r: Index, location: Index) -> Index:
    """Return the row of `times.legs` of the result of request `r`, which comes from `location`."""
    return get_uplink_row(times, r, location) + np.uint64(len(times.compute_ms_per_mcycle) + 1)


@inline_kernel
def get_leg_rows(times: ServiceTimes, r: Index, i: Index, j: Index) -> tuple[Index, Index, Index]:
    """Return the rows of `times.legs` of the frame, the features and the result of request `r` at `i` and `j`."""
    ec_count = len(times.compute_ms_per_mcycle)
    action = min(encode_action(np.int64(i), np.int64(j), ec_count), get_cloud_action(ec_count))
    return get_uplink_row(times, r, i), np.uint64(action), get_downlink_row(times, r, j)


@inline_kernel
def get_leg_entries(legs: Legs, row: Index) -> range:
    """Return the indices into `legs.resource` and `legs.service_ms` of the leg `row`."""
    return range(legs.starts[np.uint64(row)], legs.starts[np.uint64(row) + np.uint64(1)])


@inline_kernel
def compute_leg_price(legs: Legs, row: Index, price: Array) -> float:
    """Return the sum over the links of the leg `row` of `legs` of the [E] `price` times the service time."""
    total_ms = 0.0
    for entry in get_leg_entries(legs, row):
        total_ms += legs.service_ms[entry] * price[legs.resource[entry]]
    return total_ms


@cache_by_identity
def _build_legs(network: Network, mobility: Mobility) -> Legs:
    ends, payload_kb, routes = mobility.end_probabilities, network.payload_kb, network.routes
    indices = (np.array(part, np.int64) for part in (network.ec_router, mobility.source, ends.indptr, ends.indices))
    ec_router, source, end_starts, end_router = indices
    sizes_kb = payload_kb.frame, payload_kb.features, payload_kb.result
    trace_legs = functools.partial(
        _trace_legs, routes, ec_router, source, end_starts, end_router, ends.data.copy(), *sizes_kb
    )
    starts, resource, service_ms = trace_legs(int(trace_legs(0)[0][-1]))  # The first call counts the entries.
    ms_per_kb = np.r_[np.zeros(network.edge_clouds), routes.link_ms_per_kb]
    return Legs(starts, resource, service_ms, payload_kb.frame * ms_per_kb, payload_kb.features * ms_per_kb)


@kernel
def _trace_legs(
    routes: Routes,
    ec_router: Array,
    source: Array,
    end_starts: Array,
    end_router: Array,
    end_probability: Array,
    frame_kb: float,
    features_kb: float,
    result_kb: float,
    capacity: int,
) -> tuple[Array, Array, Array]:
    """Return the CSR arrays of the legs of the patterns of `source`, but store only the first `capacity` entries."""
    ec_count, link_count = len(ec_router), len(routes.links)
    row_count = get_cloud_action(ec_count) + 1 + 2 * (ec_count + 1) * len(source)
    starts, resource, service_ms = np.zeros(row_count + 1, np.uint64), np.empty(capacity, np.uint32), np.empty(capacity)
    load_kb, loaded_links = np.zeros(link_count), np.empty(link_count, np.int64)
    for row in range(row_count):
        size = 0
        if row < get_cloud_action(ec_count):
            i, j = decode_action(row, ec_count)
            size = _load_route(routes, ec_router[i], j, 0, features_kb, load_kb, loaded_links, size)
        elif row > get_cloud_action(ec_count):
            leg, target = divmod(row - get_cloud_action(ec_count) - 1, ec_count + 1)
            pattern, is_downlink = divmod(leg, 2)
            if is_downlink:
                for k in range(end_starts[pattern], end_starts[pattern + 1]):
                    size_kb = end_probability[k] * result_kb
                    size = _load_route(routes, end_router[k], target, 1, size_kb, load_kb, loaded_links, size)
            else:
                size = _load_route(routes, source[pattern], target, 0, frame_kb, load_kb, loaded_links, size)
        start = np.int64(starts[row])
        for k in range(size):
            link = loaded_links[k]
            if start + k < capacity:
                resource[start + k] = ec_count + link
                service_ms[start + k] = load_kb[link] * routes.link_ms_per_kb[link]
            load_kb[link] = 0.0
        starts[row + 1] = start + size
    return starts, resource, service_ms


@kernel
def _load_route(
    routes: Routes,
    router: Index,
    target: Index,
    direction: int,
    size_kb: float,
    load_kb: Array,
    loaded_links: Array,
    loaded_count: int,
) -> int:
    """Add `size_kb` to `load_kb` along the route from `router` to `target`, backwards if `direction` is 1.

    Append each link that had no load to the first `loaded_count` entries of `loaded_links`, and return their count.
    """
    while size_kb > 0 and router != NONE:
        if routes.next_link[target, router] != NONE:
            link = routes.next_link[target, router] ^ direction
            if not load_kb[link]:
                loaded_links[loaded_count] = link
                loaded_count += 1
            load_kb[link] += size_kb
        router = routes.next_router[target, router]
    return loaded_count


@kernel
def _list_service_times(times: ServiceTimes, rows: Array, actions: Array) -> tuple[Array, Array, Array]:
    """Return the CSR arrays of the service times of `actions[k]` for request `rows[k]`. A resource may repeat."""
    ec_count, starts = len(times.compute_ms_per_mcycle), np.zeros(len(rows) + 1, np.int64)
    for k in range(len(rows)):
        if not 0 <= rows[k] < len(times.pattern):
            raise IndexError("rows must be in [0, R), where R is the number of requests")
        if not 0 <= actions[k] <= get_cloud_action(ec_count):
            raise IndexError("actions must be in [0, M²], where M is the number of edge clouds")
        i, j = decode_action(actions[k], ec_count)
        starts[k + 1] = starts[k] + 2 * (i < ec_count)
        for leg in get_leg_rows(times, rows[k], i, j):
            starts[k + 1] += np.int64(len(get_leg_entries(times.legs, leg)))
    resource, service_ms = np.empty(starts[-1], np.int64), np.empty(starts[-1])
    for k in range(len(rows)):
        (i, j), position = decode_action(actions[k], ec_count), starts[k]
        if i < ec_count:
            resource[position], service_ms[position] = i, get_compute_service_ms(times, rows[k], i)
            resource[position + 1], service_ms[position + 1] = j, get_storage_service_ms(times, rows[k], j)
            position += 2
        for leg in get_leg_rows(times, rows[k], i, j):
            for entry in get_leg_entries(times.legs, leg):
                resource[position], service_ms[position] = times.legs.resource[entry], times.legs.service_ms[entry]
                position += 1
    return starts, resource, service_ms
