"""The kernels that convert the observation of episode `b` from its own edge clouds (ECs) to those of the padding."""

import numpy as np

from mar_gym.common.arrays import Array, Index
from mar_gym.common.intrinsics import move_elements
from mar_gym.common.jit import inline_kernel
from mar_gym.problem.action_encoding import convert_action, encode_action, get_cloud_action
from mar_gym.simulator.types import PaddingBuffers, QueueingBuffers, SessionBuffers, State


@inline_kernel
def pad_observation(
    buffers: PaddingBuffers | None, state: State, b: Index, regrets: Array, edge_cloud_count: Index
) -> None:
    """With `buffers`, convert the action-indexed keys of episode `b` from `edge_cloud_count` ECs to the padding.

    The key `regret` is written from the unpadded `regrets`. An action with a padding EC has the regret of the cloud.
    """
    if buffers is None:
        return
    padded_count = np.uint64(state.free_kb.shape[1])
    for ec in range(padded_count):
        buffers.ec_mask[b, ec] = ec < edge_cloud_count
    padded_regrets, cloud_regret = state.buffers.regret[b], state.buffers.cloud_regret[b, 0]
    for action in range(get_cloud_action(padded_count)):
        padded_regrets[action] = cloud_regret
    for i in range(edge_cloud_count):
        for j in range(edge_cloud_count):
            padded_regrets[encode_action(i, j, padded_count)] = regrets[encode_action(i, j, edge_cloud_count)]
    _pad_action_values(state.mask[b], edge_cloud_count, padded_count, False)
    _pad_session_keys(state.session_buffers, b, edge_cloud_count, padded_count)
    _pad_queueing_keys(state.queueing_buffers, b, edge_cloud_count, padded_count)


@inline_kernel
def _pad_session_keys(buffers: SessionBuffers | None, b: Index, edge_cloud_count: Index, padded_count: Index) -> None:
    if buffers is not None:
        _pad_action_values(buffers.appeal[b], edge_cloud_count, padded_count, 0.0)
        buffers.current[b] = convert_action(buffers.current[b], np.int64(edge_cloud_count), np.int64(padded_count))


@inline_kernel
def _pad_queueing_keys(buffers: QueueingBuffers | None, b: Index, edge_cloud_count: Index, padded_count: Index) -> None:
    if buffers is not None:
        _pad_action_values(buffers.between_utilization[b], edge_cloud_count, padded_count, 0.0)
        for values in buffers.own_queueing[b], buffers.idle_regret[b]:
            values[get_cloud_action(padded_count)] = cloud_value = float(values[get_cloud_action(edge_cloud_count)])
            _pad_action_values(values, edge_cloud_count, padded_count, cloud_value)


@inline_kernel
def _pad_action_values(values: Array, edge_cloud_count: Index, padded_count: Index, fill_value: float) -> None:
    """Re-index the action `values` in place from `edge_cloud_count` ECs to `padded_count` ECs.

    Actions with a padding EC are set to `fill_value`.
    """
    for action in range(edge_cloud_count * padded_count, get_cloud_action(padded_count)):
        values[action] = fill_value
    for row in range(np.int64(edge_cloud_count) - 1, -1, -1):
        source = encode_action(np.uint64(row), np.uint64(0), edge_cloud_count)
        target = encode_action(np.uint64(row), np.uint64(0), padded_count)
        move_elements(values, source, target, edge_cloud_count)
        for action in range(target + edge_cloud_count, target + padded_count):
            values[action] = fill_value
