"""Generation of the compute work, the storage work and the objects of requests."""

from typing import NamedTuple

import numpy as np

from mar_gym.common.arrays import Array
from mar_gym.common.jit import inline_kernel, non_allocating_kernel
from mar_gym.generators.rng import WORKLOAD_STREAM, Categorical, derive_key, draw_uniform, invert_cdf
from mar_gym.problem.requests import NONE

_MAX_REJECTIONS = 8  # duplicate objects that are redrawn before the fallback to a linear search


class Workload(NamedTuple):
    """The workload distribution. A [T, 2] array contains the bounds of a uniform range for each request type."""

    compute_mcycles: Array  # [T, 2]
    storage_mcycles: Array  # [T, 2]
    storage_mcycles_per_kb: float
    object_counts: Array  # [T, 2]
    object_kb: Array
    popularity: Array
    object_distribution: Categorical


def draw_workload(keys: Array, user_counts: Array, user_type: Array, workload: Workload) -> tuple[Array, Array, Array]:
    """Draw the compute work, storage work and objects of `user_counts[b]` users from `keys[b]`, for each b."""
    compute_mcycles, storage_mcycles = np.empty(len(user_type)), np.empty(len(user_type))
    objects = np.full((len(user_type), max(workload.object_counts.max(), 1)), NONE, np.int32)
    last_user = np.full(len(workload.object_kb), NONE)
    _fill_workload(keys, user_counts, user_type, workload, compute_mcycles, storage_mcycles, objects, last_user)
    return compute_mcycles, storage_mcycles, objects


@non_allocating_kernel
def _fill_workload(
    keys: Array,
    user_counts: Array,
    user_type: Array,
    workload: Workload,
    compute_mcycles: Array,
    storage_mcycles: Array,
    objects: Array,
    last_user: Array,
) -> None:
    """Fill the output arrays of `draw_workload`. `last_user` contains the last user who requested each object."""
    start = 0
    for b in range(len(keys)):
        stream_key = derive_key(keys[b], WORKLOAD_STREAM)
        for user in range(start, start + user_counts[b]):
            key, t = derive_key(stream_key, user - start), np.uint64(user_type[user])
            min_objects, max_objects = workload.object_counts[t, 0], workload.object_counts[t, 1]
            counter, size_kb = 3, 0  # the counters 0 to 2 draw the object count and the work
            for k in range(int(min_objects + (max_objects + 1 - min_objects) * draw_uniform(key, 0))):
                for _ in range(_MAX_REJECTIONS):
                    item = np.uint64(invert_cdf(workload.object_distribution, draw_uniform(key, counter)))
                    counter += 1
                    if last_user[item] != user:
                        break
                else:
                    item = np.uint64(
                        _select_unrequested_object(workload.popularity, last_user, user, draw_uniform(key, counter))
                    )
                    counter += 1
                objects[user, k], last_user[item] = item, user
                size_kb += workload.object_kb[item]
            compute_mcycles[user] = _interpolate_range(workload.compute_mcycles, t, draw_uniform(key, 1))
            storage_mcycles[user] = _interpolate_range(workload.storage_mcycles, t, draw_uniform(key, 2))
            storage_mcycles[user] += size_kb * workload.storage_mcycles_per_kb
        start += user_counts[b]


@inline_kernel
def _interpolate_range(ranges: Array, row: np.uint64, quantile: float) -> float:
    return float(ranges[row, 0] + (ranges[row, 1] - ranges[row, 0]) * quantile)


@inline_kernel
def _select_unrequested_object(popularity: Array, last_user: Array, user: int, quantile: float) -> int:
    """Return the object at `quantile` of `popularity`, among the objects that `user` has not requested."""
    remaining_weight = 0.0
    for item in range(len(popularity)):
        if last_user[item] != user:
            remaining_weight += popularity[item]
    remaining_weight *= quantile
    selected = NONE
    for item in range(len(popularity)):
        if last_user[item] != user:
            selected, remaining_weight = item, remaining_weight - popularity[item]
            if remaining_weight < 0:
                break
    return selected
