"""Type aliases and helper functions for NumPy arrays."""

from typing import Any, Self, cast

import numpy as np
from numpy.typing import NDArray

type Array = NDArray[Any]
type Index = Any  # A signed or unsigned integer in a numba kernel.


def make_read_only[Value](value: Value) -> Value:
    """Make the arrays in `value` (an array, a CSR matrix or a tuple of them) read-only, and return `value`."""
    if isinstance(value, np.ndarray):
        value.flags.writeable = False
    elif hasattr(value, "indptr"):
        make_read_only(tuple(vars(value).values()))
    elif isinstance(value, tuple) and not (value and isinstance(value[0], str)):  # A tuple of names can be long.
        for item in value:
            make_read_only(item)
    return value


def make_read_only_views[Value](value: Value) -> Value:
    """Return `value` (an array or nested named tuples) with read-only views of its arrays, which stay writable."""
    if isinstance(value, np.ndarray):
        return cast(Value, make_read_only(value.view()))
    if isinstance(value, tuple):
        return cast(Value, type(value)(*map(make_read_only_views, value)))
    return value


def make_writable(array: Array) -> Array:
    """Return `array`, or a copy if it is read-only, for which numba would compile a kernel a second time."""
    return array if array.flags.writeable else array.copy()


class ReadOnlyArrays:
    """Base class of dataclasses that agents receive without a copy. Their arrays are read-only, also when unpickled."""

    def __post_init__(self) -> None:
        make_read_only(tuple(vars(self).values()))

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        ReadOnlyArrays.__post_init__(self)


def argsort_delays(delay_ms: Array) -> Array:
    """Return the indices that stably sort the last axis of `delay_ms`, after rounding to 1e-9 ms."""
    return np.argsort(np.round(delay_ms, 9), axis=-1, kind="stable")


def compute_segment_starts(lengths: Array) -> Array:
    """Return the start index of each segment, for consecutive segments of the given `lengths`."""
    return np.asarray(np.cumsum(lengths) - lengths)


def compute_segment_positions(lengths: Array) -> Array:
    """Return the index of each element within its segment, for consecutive segments of the given `lengths`."""
    return np.asarray(np.arange(lengths.sum()) - np.repeat(compute_segment_starts(lengths), lengths))
