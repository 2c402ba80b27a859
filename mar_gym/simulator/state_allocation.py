"""Allocation of a simulator's `State` and `Scratch` arrays from the observation schema."""

from typing import Any

import numpy as np

from mar_gym.common.arrays import Array
from mar_gym.problem.action_encoding import get_cloud_action
from mar_gym.problem.instance import Instance, ProblemDimensions
from mar_gym.simulator.observation_schema import STEP_RESULT, Observations, ObservationSchema
from mar_gym.simulator.types import (
    CURSOR,
    OptionalBuffers,
    PaddingBuffers,
    QueueingBuffers,
    QueueingScratch,
    RequestBuffers,
    Scratch,
    SessionBuffers,
    State,
)

_BUFFER_GROUPS = "buffers", "optional_buffers", "session_buffers", "queueing_buffers", "padding_buffers"


def allocate_state(
    schema: ObservationSchema, dimensions: ProblemDimensions, instance: Instance, batch_size: int, cloud_in_mask: bool
) -> State:
    """Return a zeroed state of `batch_size` episodes with `dimensions` and the keys `schema`.

    It fits the sessions and objects of `instance`. The mask has an entry for the cloud if `cloud_in_mask` is true.
    """
    (edge_cloud_count,), (link_count,) = schema["free_units"].shape, schema["link_utilization"].shape

    def allocate_buffers[Buffers](group: type[Buffers], **other_arrays: Array) -> Buffers:
        keys = {name: schema[name] for name in vars(group)["_fields"] if name not in other_arrays}
        # The kernels skip an optional key whose buffer has no rows.
        row_counts = {
            name: batch_size * (key.is_observed or group is not OptionalBuffers) for name, key in keys.items()
        }
        arrays = {name: np.zeros((row_counts[name], *key.shape), key.dtype) for name, key in keys.items()}
        return group(**arrays, **other_arrays)

    session_buffers, queueing_buffers = None, None
    if instance.sessions is not None or dimensions.slot_count > 1:
        slot_actions = np.zeros((batch_size, 2, dimensions.max_slot_requests), np.int32)
        session_buffers = allocate_buffers(SessionBuffers, slot_actions=slot_actions)
    if dimensions.has_queueing:
        busy_ms = np.zeros((batch_size, edge_cloud_count + link_count))
        queueing_buffers = allocate_buffers(QueueingBuffers, busy_ms=busy_ms)
    return State(
        cursor=np.zeros(batch_size, CURSOR),
        result=np.zeros(batch_size, STEP_RESULT),
        free_kb=np.zeros((batch_size, edge_cloud_count), np.int64),
        cached=np.zeros((batch_size, len(instance.network.object_kb), edge_cloud_count), bool),
        needed_kb=np.zeros((batch_size, edge_cloud_count), np.int64),
        mask=np.zeros((batch_size, get_cloud_action(edge_cloud_count) + cloud_in_mask), bool),
        buffers=allocate_buffers(RequestBuffers),
        optional_buffers=allocate_buffers(OptionalBuffers),
        session_buffers=session_buffers,
        queueing_buffers=queueing_buffers,
        padding_buffers=allocate_buffers(PaddingBuffers) if schema["ec_mask"].is_observed else None,
    )


def allocate_scratch(state: State) -> Scratch:
    """Return the temporary arrays that one thread needs to observe the episodes of `state`."""
    edge_cloud_count, queueing = state.free_kb.shape[1], state.queueing_buffers
    return Scratch(
        np.zeros(get_cloud_action(edge_cloud_count) + 1),
        np.zeros(get_cloud_action(edge_cloud_count)),
        queueing and QueueingScratch.from_sizes(queueing.busy_ms.shape[1], edge_cloud_count),
    )


def get_buffers(state: State) -> Observations:
    """Return the arrays of all buffer groups of `state` by name."""
    groups = filter(None, (getattr(state, name) for name in _BUFFER_GROUPS))
    return {name: array for group in groups for name, array in group._asdict().items()}


def replace_buffers(state: State, buffers: Observations) -> State:
    """Return `state` with the arrays `buffers` in place of those of the same names."""
    groups: dict[str, Any] = {}
    for name in _BUFFER_GROUPS:
        if group := getattr(state, name):
            groups[name] = group._make(map(buffers.get, group._fields, group, strict=True))
    return state._replace(**groups)
