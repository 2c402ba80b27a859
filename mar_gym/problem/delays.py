"""The `Delays` arrays, the default model `standard_delays`, and the validation of user-defined delay models."""

import copy
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mar_gym.common import limits
from mar_gym.common.arrays import Array, make_read_only, make_writable
from mar_gym.common.caching import cache_by_identity
from mar_gym.common.errors import InputError
from mar_gym.common.jit import kernel
from mar_gym.common.user_code import UserCode, call_user_function
from mar_gym.problem.network import Network
from mar_gym.problem.requests import Mobility, Requests


class Delays(NamedTuple):
    """The delays of R requests on M edge clouds (ECs), in ms.

    Action (i, j) delays request r by `compute_ms[r, i] + between_ms[i, j] + storage_ms[r, j]`.

    Attributes:
        compute_ms: [R, M] from the user to the end of compute.
        between_ms: [M, M] from the compute EC to the storage EC.
        storage_ms: [R, M] from the start of storage back to the user.
        cloud_ms: [R] the whole request in the cloud.
    """

    compute_ms: Array
    between_ms: Array
    storage_ms: Array
    cloud_ms: Array

    def select_rows(self, rows: slice | Array) -> Delays:
        """Return the delays of the requests that `rows` selects."""
        compute_ms, storage_ms, cloud_ms = (
            np.ascontiguousarray(part[rows]) for part in (self.compute_ms, self.storage_ms, self.cloud_ms)
        )
        return Delays(compute_ms, self.between_ms, storage_ms, cloud_ms)

    def to_writable(self) -> Delays:
        """Return the delays as the writable, C-contiguous float64 arrays that the kernels require."""
        return Delays(*[make_writable(np.ascontiguousarray(part, float)) for part in self])

    @classmethod
    def concatenate(cls, parts: Sequence[Delays]) -> Delays:
        """Concatenate the requests of `parts`, which share a network."""
        compute_ms, between_ms, storage_ms, cloud_ms = zip(*parts, strict=True)
        return cls(np.concatenate(compute_ms), between_ms[0], np.concatenate(storage_ms), np.concatenate(cloud_ms))

    def group_by_frame_size(self, size_count: int) -> Delays:
        """Reshape [R·F, …] delays to [R, F, …], where F is `size_count`."""
        shape = -1, size_count, len(self.between_ms)
        cloud_ms = self.cloud_ms.reshape(-1, size_count)
        return Delays(self.compute_ms.reshape(shape), self.between_ms, self.storage_ms.reshape(shape), cloud_ms)

    def select_frame_size(self, size: int | Array) -> Delays:
        """Return the [R, …] slice of [R, F, …] delays at the frame size index `size`, a scalar or an [R] array."""
        index = slice(None) if isinstance(size, int) else np.arange(len(size)), size
        return Delays(self.compute_ms[index], self.between_ms, self.storage_ms[index], self.cloud_ms[index])


type DelayModel = Callable[[Network, Requests], Delays]


def standard_delays(network: Network, requests: Requests) -> Delays:
    """Return the delays of the default model: processing, propagation and transmission on an idle network.

    The route is source → compute → storage → user.

    Args:
        network: The routers, links and edge clouds.
        requests: The requests. The return path is averaged over each user's moves.
    """
    uplink_ms, between_ms, downlink_ms, cloud_path_ms = _compute_path_delays(network, requests.mobility)
    cloud_work_ms = (requests.compute_mcycles + requests.storage_mcycles) / network.cloud_ghz
    # The allocator reuses one large block between draws, but returns two smaller ones to the system.
    compute_ms, storage_ms = np.empty((2, len(requests), network.edge_clouds))
    _fill_stage_delays(uplink_ms, requests.source, requests.compute_mcycles, network.compute_ghz, compute_ms)
    _fill_stage_delays(downlink_ms, requests.pattern, requests.storage_mcycles, network.storage_ghz, storage_ms)
    cloud_ms = cloud_path_ms.take(requests.pattern) + cloud_work_ms
    return Delays(compute_ms, between_ms.copy(), storage_ms, cloud_ms)


@cache_by_identity
def _compute_path_delays(network: Network, mobility: Mobility) -> tuple[Array, Array, Array, Array]:
    """Return the expected propagation and transmission delays on `network` for the P patterns of `mobility`.

    The result is the [N, M] delay from each router to each EC, the [M, M] delay between ECs, the [P, M] delay from each
    EC to the user, and the [P] round-trip delay to the cloud.
    """
    payload_kb, ends = network.payload_kb, mobility.end_probabilities
    uplink_ms, gateway_uplink_ms = _compute_route_delays(network, payload_kb.frame)
    between_ms = _compute_route_delays(network, payload_kb.features)[0][network.ec_router]
    downlink_ms, gateway_downlink_ms = _compute_route_delays(network, payload_kb.result)
    cloud_path_ms = gateway_uplink_ms[mobility.source] + network.cloud_penalty_ms + ends @ gateway_downlink_ms
    return make_read_only((uplink_ms, between_ms, ends @ downlink_ms, cloud_path_ms))


def _compute_route_delays(network: Network, size_kb: float) -> tuple[Array, Array]:
    """Return the delays of `size_kb` on the routes of `network`: [N, M] to the ECs, and [N] to the gateway."""
    if not network.has_transmission:
        return network.to_ec_ms, network.to_gateway_ms
    transmission_ms = size_kb * network.routes.route_ms_per_kb
    return network.to_ec_ms + transmission_ms[:, :-1], network.to_gateway_ms + transmission_ms[:, -1]


@kernel
def _fill_stage_delays(path_ms: Array, rows: Array, mcycles: Array, ghz: Array, delay_ms: Array) -> None:
    ms_per_mcycle = 1 / ghz
    for r in range(len(rows)):
        row, work = np.uint64(rows[r]), mcycles[r]
        if row >= len(path_ms):
            raise IndexError("requests.source or requests.pattern contains an index that is out of range")
        for ec in range(len(ghz)):
            delay_ms[r, ec] = path_ms[row, ec] + work * ms_per_mcycle[ec]


def validate_delays(arrays: Iterable[object], rows: tuple[int, ...], edge_cloud_count: int, origin: object) -> Delays:
    """Validate the four `arrays` for `edge_cloud_count` ECs, and return them as `Delays`.

    `rows` is the expected shape of `cloud_ms`. The message of an `InputError` starts with `origin`.
    """
    try:
        delays = Delays(*(np.array(array, dtype=float, order="C") for array in arrays))
    except TypeError, ValueError:
        raise InputError(f"{origin}: expected four arrays of numbers: {', '.join(Delays._fields)}") from None
    shapes = (*rows, edge_cloud_count), (edge_cloud_count, edge_cloud_count), (*rows, edge_cloud_count), rows
    for name, array, shape in zip(Delays._fields, delays, shapes, strict=True):
        if array.shape != shape:
            raise InputError(f"{origin}: {name} must have the shape {shape}, got {array.shape}")
        if not (is_valid := (array >= 0) & (array <= limits.MAX_MAGNITUDE)).all():
            raise InputError(f"{origin}: {name} must be in [0, {limits.MAX_MAGNITUDE:g}], got {array[~is_valid][0]}")
    return delays


@dataclass(frozen=True)
class UserModel:
    """A wrapper that validates the output of the user-defined `model` of the scenario field `field`."""

    model: UserCode | DelayModel
    field: str = "delay_model"

    def __call__(self, network: Network, requests: Requests) -> Delays:
        """Return the model's values for a copy of `requests` on `network`."""
        arrays = call_user_function(self.model, self.field, network, copy.deepcopy(requests))
        return validate_delays(arrays, (len(requests),), network.edge_clouds, self.field)

    @property
    def user_code(self) -> UserCode | None:
        """`model` if it is a `UserCode` reference, or None if it is a plain callable."""
        return self.model if isinstance(self.model, UserCode) else None

    def check_purity(self, network: Network, requests: Requests) -> None:
        """Raise `InputError` if the model's output for `requests` on `network` varies with order, batch or call."""
        delays, all_rows = self(network, requests), np.arange(len(requests))
        for rows in all_rows[::-1], all_rows[1::2][:7], all_rows[-1:]:
            expected = delays.select_rows(rows)
            actual = self(network, requests.select_rows(rows)) if len(rows) else expected
            for name, expected_ms, actual_ms in zip(Delays._fields, expected, actual, strict=True):
                if not np.allclose(expected_ms, actual_ms, rtol=1e-6, atol=1e-9):
                    raise InputError(
                        f"{self.field}: {name} differs between calls or batches for the same request. A row must "
                        "depend only on its request, and between_ms only on the network: use no random noise, no "
                        "len(requests) and no state"
                    )
