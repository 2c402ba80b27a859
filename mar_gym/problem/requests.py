"""Requests as flat arrays, and the mobility patterns of their users."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import override

import numpy as np
from scipy import sparse

from mar_gym.common import limits
from mar_gym.common.arrays import Array, ReadOnlyArrays, make_read_only, make_writable
from mar_gym.common.errors import InputError
from mar_gym.common.jit import kernel

NONE = -1  # The padding of a request's objects, and the value of an unknown `moved_to`.
SIGNATURES_PER_SOURCE = 10**9


@dataclass(frozen=True, eq=False)
class Mobility(ReadOnlyArrays):
    """P mobility patterns among N routers. Many requests can share one pattern."""

    source: Array  # [P] The router at which the user starts.
    moves: sparse.csr_array  # [P, N] The probability of moving to each router. Otherwise the user stays at the source.

    @classmethod
    def from_moves(cls, source: Array, router_count: int, pattern: Array, end: Array, probability: Array) -> Mobility:
        """Build one pattern for each router in `source`, among `router_count` routers, from a list of moves.

        Move `k` belongs to the pattern `pattern[k]`, and goes to the router `end[k]` with `probability[k]`.
        """
        is_move = (end != source[pattern]) & (probability > 0)
        entries = probability[is_move], (pattern[is_move], end[is_move])
        return cls(source, sparse.csr_array(entries, shape=(len(source), router_count)))

    @classmethod
    def from_destinations(cls, source: Array, router_count: int, destination: Array) -> Mobility:
        """Build deterministic patterns from `source[k]` to `destination[k]`, among `router_count` routers."""
        return cls.from_moves(source, router_count, np.arange(len(source)), destination, np.ones(len(source)))

    def select_patterns(self, patterns: Array) -> Mobility:
        """Return the mobility of the rows `patterns`. Indexing `moves` would take several times as long."""
        moves, starts = self.moves, np.zeros(len(patterns) + 1, self.moves.indptr.dtype)
        counts = moves.indptr[patterns + 1] - moves.indptr[patterns]
        np.cumsum(counts, out=starts[1:])
        entries = np.arange(starts[-1]) + (moves.indptr[patterns] - starts[:-1]).repeat(counts)
        arrays = moves.data[entries], moves.indices[entries], starts
        return Mobility(self.source[patterns], sparse.csr_array(arrays, shape=(len(patterns), moves.shape[1])))

    @cached_property
    def end_probabilities(self) -> sparse.csr_array:
        """The [P, N] distribution of the end router: `moves`, plus the remaining probability at `source`."""
        stay_entries = 1 - self.moves.sum(axis=1), self.source, np.arange(len(self.source) + 1)
        return make_read_only(self.moves + sparse.csr_array(stay_entries, shape=self.moves.shape))

    @cached_property
    def destination(self) -> Array:
        """The [P] row-wise argmax of `end_probabilities`. Ties prefer a non-`source` router, then the lowest index."""
        ends = self.end_probabilities.tocoo()
        order = np.lexsort((ends.col, ends.col == self.source[ends.row], -np.round(ends.data, 9), ends.row))
        return make_read_only(np.asarray(ends.col[order][self.end_probabilities.indptr[:-1]], dtype=np.int64))

    @cached_property
    def pattern_hashes(self) -> Array:
        """[P] An integer hash of each pattern. Equal patterns have equal hashes, also across `Mobility` objects."""
        weights = np.sin(1.0 + np.arange(self.moves.shape[1])) ** 2
        move_hashes = np.rint(self.moves @ weights * 1e8).astype(np.int64)
        return make_read_only(np.asarray(self.source * SIGNATURES_PER_SOURCE + move_hashes))

    @cached_property
    def stationary_mobility(self) -> Mobility:
        """A `Mobility` with the same `source` and an all-zero `moves` matrix."""
        return Mobility.from_destinations(self.source, self.moves.shape[1], self.source)


@dataclass(frozen=True, eq=False)
class Requests:
    """R requests in arrival order.

    Args:
        mobility: The mobility patterns of the users.
        pattern: [R] Each request's row in `mobility`.
        compute_mcycles: [R] The work of the compute function.
        storage_mcycles: [R] The work of the storage function.
        objects: [R, K] The indices of the requested objects, padded with -1.
        moved_to: [R] The router at which each user actually ended, or None if it is unknown.
        deadline_ms: [R] The deadlines, or None if all requests have the objective's default.
        request_type: [R] Indices into `type_names`, or None without request types.
        type_names: The names of the request types.
    """

    mobility: Mobility
    pattern: Array
    compute_mcycles: Array
    storage_mcycles: Array
    objects: Array
    moved_to: Array | None = None
    deadline_ms: Array | None = None
    request_type: Array | None = None
    type_names: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.pattern)

    @property
    def source(self) -> Array:
        """The [R] start router index of each request's user, `mobility.source[pattern]`."""
        return self.mobility.source.take(self.pattern)

    @property
    def destination(self) -> Array:
        """The [R] most probable end router index of each request's user, `mobility.destination[pattern]`."""
        return self.mobility.destination.take(self.pattern)

    @classmethod
    def concatenate(cls, parts: Sequence[Requests]) -> Requests:
        """Concatenate the requests of `parts`. An optional column is kept only if all parts have it."""
        source = np.concatenate([part.source for part in parts])
        moves = sparse.vstack([part.mobility.moves[part.pattern] for part in parts], format="csr")
        objects = np.full((len(source), max(part.objects.shape[1] for part in parts)), NONE, np.int32)
        for part, end in zip(parts, np.cumsum([len(part) for part in parts]), strict=True):
            objects[end - len(part) : end, : part.objects.shape[1]] = part.objects
        columns = {
            name: np.concatenate([getattr(part, name) for part in parts])
            for name in ("compute_mcycles", "storage_mcycles", "moved_to", "deadline_ms", "request_type")
            if all(getattr(part, name) is not None for part in parts)
        }
        pattern = np.arange(len(source))
        return cls(Mobility(source, moves), pattern, objects=objects, type_names=parts[0].type_names, **columns)

    def select_rows(self, rows: slice | Array) -> Requests:
        """Return the requests that `rows` selects."""
        return self._map_columns(lambda column: column[rows])

    def to_writable(self) -> Requests:
        """Return the requests with a writable copy in place of each read-only column."""
        return self._map_columns(make_writable)

    def to_read_only(self) -> Requests:
        """Return a copy whose columns, including `source` and `destination`, are read-only."""
        return _ReadOnlyRequests(**vars(self._map_columns(np.copy)))

    def _map_columns(self, function: Callable[[Array], Array]) -> Requests:
        columns = {name: function(column) for name, column in vars(self).items() if isinstance(column, np.ndarray)}
        return Requests(self.mobility, type_names=self.type_names, **columns)

    def repeat_with_work_factors(self, factors: Array) -> Requests:
        """Repeat each request once for each of `factors`, with its compute work multiplied by that factor."""
        repeated = self._map_columns(lambda column: column.repeat(len(factors), axis=0))
        return replace(repeated, compute_mcycles=np.outer(self.compute_mcycles, factors).ravel())

    def to_standalone(self) -> Requests:
        """Return a copy whose `moved_to` is None and whose `mobility` contains only these requests' patterns."""
        mobility = self.mobility.select_patterns(self.pattern)
        return replace(self, mobility=mobility, pattern=np.arange(len(self)), moved_to=None)

    def to_stationary(self) -> Requests:
        """Return a copy whose `mobility` is replaced by `mobility.stationary_mobility`."""
        return replace(self, mobility=self.mobility.stationary_mobility)

    def to_realised(self) -> Requests:
        """Return a copy whose `mobility` moves each user from `source` to `moved_to` with probability 1."""
        assert self.moved_to is not None
        mobility = Mobility.from_destinations(self.source, self.mobility.moves.shape[1], self.moved_to)
        return replace(self, mobility=mobility, pattern=np.arange(len(self)))

    def validate(self, router_count: int, object_count: int) -> Requests:
        """Check the requests, and return them with the dtypes and memory layout that the kernels require.

        Args:
            router_count: The number of routers in the network.
            object_count: The number of objects in the network's catalogue.

        Raises:
            InputError: If a column has a wrong shape, or a value that is out of range.
        """
        mobility, request_count = self.mobility, len(self)
        if not request_count:
            raise InputError("requests must contain at least one request, got 0")
        if mobility.moves.shape != (shape := (len(mobility.source), router_count)):
            raise InputError(f"requests.mobility.moves must have the shape {shape}, got {mobility.moves.shape}")
        check_index("requests.mobility.source", mobility.source, router_count, "router")
        max_indices = {"pattern": shape[0] - 1, "moved_to": router_count - 1, "request_type": len(self.type_names) - 1}
        columns = {}
        for name in *max_indices, "compute_mcycles", "storage_mcycles", "deadline_ms":
            if (column := getattr(self, name)) is not None:
                maximum = max_indices.get(name, limits.MAX_MAGNITUDE)
                dtype = np.int64 if name in max_indices else np.float64
                columns[name] = column = make_writable(np.ascontiguousarray(column, dtype))
                if column.shape != (request_count,):
                    raise InputError(f"requests.{name} must have the shape ({request_count},), got {column.shape}")
                if not _is_in_range(column, maximum):
                    invalid_value = column[~((column >= 0) & (column <= maximum))][0]
                    raise InputError(f"requests.{name} must be in [0, {maximum:,.0f}], got {invalid_value}")
        objects = np.asarray(self.objects)
        if objects.ndim != 2 or len(objects) != request_count:
            raise InputError(f"requests.objects must have the shape ({request_count}, K), got {objects.shape}")
        if objects.dtype.kind not in "iu":
            raise InputError(f"requests.objects must contain integers, padded with {NONE}, got dtype {objects.dtype}")
        objects, invalid_object = _deduplicate_objects(objects.astype(np.int64), object_count)
        if invalid_object != NONE:
            check_index("requests.objects", int(invalid_object), object_count, "object")
        return Requests(mobility, objects=objects, type_names=self.type_names, **columns)


@dataclass(frozen=True, eq=False)
class _ReadOnlyRequests(ReadOnlyArrays, Requests):
    """`Requests` that reject an assignment to any column, also to those that are computed on access."""

    @override
    def to_read_only(self) -> Requests:
        return self

    @property
    @override
    def source(self) -> Array:
        return make_read_only(super().source)

    @property
    @override
    def destination(self) -> Array:
        return make_read_only(super().destination)


def check_index(field: str, indices: Array | int, item_count: int, item_name: str) -> None:
    """Raise `InputError` if any of `indices` is outside `range(item_count)`.

    The message names the input field `field` and the kind of item, `item_name`.
    """
    index = indices if isinstance(indices, int) else int(indices[((indices < 0) | (indices >= item_count)).argmax()])
    if not 0 <= index < item_count:
        raise InputError(f"{field}: there is no {item_name} {index}; the {item_count} {item_name}s are numbered from 0")


@kernel
def sum_object_sizes_kb(objects: Array, object_kb: Array) -> Array:
    """Return the total size of each row of the [R, K] indices `objects`, given the size `object_kb` of each object."""
    total_kb = np.zeros(len(objects), np.int64)
    for r in range(len(objects)):
        for k in range(objects.shape[1]):
            if objects[r, k] != NONE:
                total_kb[r] += object_kb[objects[r, k]]
    return total_kb


@kernel
def _is_in_range(values: Array, maximum: float) -> bool:
    is_in_range = True
    for r in range(len(values)):
        is_in_range &= 0 <= values[r] <= maximum
    return bool(is_in_range)


@kernel
def _deduplicate_objects(objects: Array, object_count: int) -> tuple[Array, int]:
    """Return `objects` without duplicates in each row, and the first index outside `range(object_count)`.

    The rows are padded with NONE at the end. The second value is NONE if all indices are valid.
    """
    distinct = np.full((len(objects), max(objects.shape[1], 1)), NONE, np.int32)
    last_row = np.full(object_count, NONE)  # The last row in which each object occurred.
    for r in range(len(objects)):
        distinct_count = 0
        for index in objects[r]:
            if not NONE <= index < object_count:
                return distinct, index
            if index != NONE and last_row[index] != r:
                distinct[r, distinct_count], last_row[index] = index, r
                distinct_count += 1
    return distinct, NONE
