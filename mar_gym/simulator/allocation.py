"""Allocating and releasing units and cache. An EC stores an object once, for all requests that reference it."""

import numpy as np

from mar_gym.common.arrays import Array, Index
from mar_gym.common.jit import inline_kernel
from mar_gym.problem.requests import NONE


@inline_kernel
def update_allocation(
    units: Array, free_kb: Array, references: Array, objects: Array, object_kb: Array, i: Index, j: Index, sign: int
) -> None:
    """Allocate (`sign` = 1) or release (`sign` = -1) one unit at each of ECs `i` and `j`, and `objects` at `j`.

    The free `units`, `free_kb` and the reference counts `references` are updated in place.
    """
    units[i] -= sign
    units[j] -= sign
    free_kb[j] -= sign * update_cache(references, objects, object_kb, j, sign)


@inline_kernel
def update_cache(references: Array, objects: Array, object_kb: Array, ec: Index, sign: int) -> int:
    """Add `sign` to the reference count of each of `objects` at `ec`, and return the kB allocated or freed.

    `references` contains the [O, M] reference counts. It may be boolean if nothing is ever released.
    """
    changed_kb = 0
    for k in range(len(objects)):
        item = objects[k]
        if item == NONE:
            break
        changed_kb += object_kb[item] * (references[item, ec] == (sign < 0))
        references[item, ec] = references[item, ec] + sign
    return changed_kb


@inline_kernel
def fill_missing_kb(references: Array, objects: Array, object_kb: Array, missing_kb: Array) -> int:
    """Write the total size of the `objects` that are not cached at each EC to `missing_kb`.

    `references` contains the [O, M] reference counts. Return the total size of all `objects` in kB.
    """
    object_count = total_kb = 0
    while object_count < len(objects) and objects[object_count] != NONE:
        total_kb += object_kb[np.uint32(objects[object_count])]
        object_count += 1
    for ec in range(np.uint64(len(missing_kb))):
        missing_kb[ec] = total_kb
    for k in range(object_count):
        item = np.uint32(objects[k])
        size_kb = object_kb[item]
        for ec in range(np.uint64(len(missing_kb))):
            missing_kb[ec] -= size_kb * (references[item, ec] != 0)
    return total_kb
