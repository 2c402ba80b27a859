"""The encoding of two locations as one action. The functions accept integers and arrays, also inside kernels.

With M edge clouds (ECs), action `i·M + j` computes on EC `i` and stores on EC `j`. Action `M²` is the cloud, which is
location `M` for both functions.
"""

from typing import Any

import numpy as np

from mar_gym.common.arrays import Index
from mar_gym.common.jit import inline_kernel

type ArrayOrTensor = Any  # NumPy or torch, which is not imported here


@inline_kernel
def encode_action(compute_ec: Index, storage_ec: Index, edge_cloud_count: Index) -> Index:
    """Return the action index of the pair (`compute_ec`, `storage_ec`) in a network of `edge_cloud_count` ECs."""
    return compute_ec * edge_cloud_count + storage_ec


@inline_kernel
def get_cloud_action(edge_cloud_count: Index) -> Index:
    """Return the action that selects the cloud, given `edge_cloud_count` ECs."""
    return edge_cloud_count * edge_cloud_count


@inline_kernel
def get_null_action(edge_cloud_count: Index) -> Index:
    """Return the placeholder for the current action of a new session, given `edge_cloud_count` ECs."""
    return get_cloud_action(edge_cloud_count) + 1


@inline_kernel
def decode_action(action: Index, edge_cloud_count: Index) -> tuple[Index, Index]:
    """Return the compute and storage locations of `action`, given `edge_cloud_count` ECs."""
    compute = action // edge_cloud_count
    return compute, action - compute * edge_cloud_count + edge_cloud_count * (compute == edge_cloud_count)


@inline_kernel
def decode_action_unsigned(action: Index, edge_cloud_count: Index) -> tuple[Index, Index]:
    """Return `decode_action(action, edge_cloud_count)` as uint32 values, which are faster indices in a kernel."""
    compute, storage = decode_action(np.uint32(action), np.uint32(edge_cloud_count))
    return np.uint32(compute), np.uint32(storage)


@inline_kernel
def convert_action(action: Index, source_count: Index, target_count: Index) -> Index:
    """Convert `action` from the encoding for `source_count` ECs to the encoding for `target_count` ECs.

    An action with an EC index >= `target_count` is converted to the cloud action.
    """
    compute, storage = decode_action(action, source_count)
    is_at_edge = (action < get_cloud_action(source_count)) & (compute < target_count) & (storage < target_count)
    fallback = get_cloud_action(target_count) + (action == get_null_action(source_count))
    return is_at_edge * encode_action(compute, storage, target_count) + (1 - is_at_edge) * fallback


def flatten_actions(grid: ArrayOrTensor) -> ArrayOrTensor:
    """Reshape the [..., compute EC, storage EC] `grid` to [..., M²]."""
    return grid.reshape(*grid.shape[:-2], grid.shape[-1] ** 2)


def sum_per_action(compute: ArrayOrTensor, storage: ArrayOrTensor) -> ArrayOrTensor:
    """Return `compute[..., i] + storage[..., j]` for each action (i, j), as [..., M²]."""
    return flatten_actions(compute[..., :, None] + storage[..., None, :])
