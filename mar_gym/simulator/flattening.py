"""Flattening of observations to one vector, with categories one-hot encoded and counts divided by their maximum."""

import math
from typing import NamedTuple

import numpy as np

from mar_gym.common.array_pool import ArrayPool
from mar_gym.common.arrays import Array
from mar_gym.common.jit import compile_for_arguments, inline_kernel, non_allocating_kernel
from mar_gym.common.references import Reference, dereference
from mar_gym.simulator.observation_schema import CATEGORICAL_KEYS, ObservationKey, Observations, ObservationSchema

_CHUNK_SIZE = 32  # episodes, whose output rows stay in the CPU's first cache while all keys are written


class _Segment(NamedTuple):
    """One key, from the output column `start`. Its [B, width] values are in one of the arrays; the others are empty."""

    start: int
    float64: Array = np.empty((0, 0))
    float32: Array = np.empty((0, 0), np.float32)
    flags: Array = np.empty((0, 0), bool)
    categories: Array = np.empty((0, 0), np.int64)
    counts: Array = np.empty((0, 0), np.int64)
    divisors: Array = np.empty(0)  # of each column of `counts`


class Flattener:
    """A reader of the batched arrays `observations`, with the keys `schema`, as [B, `size`] vectors."""

    def __init__(self, schema: ObservationSchema, observations: Observations) -> None:
        self._segments, self.size = list[Reference[_Segment]](), 0
        for name, key in schema.items():
            if key.is_observed:
                self._segments.append(Reference(_build_segment(name, key, observations[name], self.size)))
                self.size += _count_columns(name, key)
        self._addresses = np.array([segment.address for segment in self._segments])
        self._indices = np.arange(len(observations["source"]))
        self._vector_pool = ArrayPool[list[Array]]()
        arguments = self._segments[0], self._addresses, self._indices, self.allocate_vectors()
        self._flatten = compile_for_arguments(_flatten_episodes, *arguments)

    def allocate_vectors(self) -> Array:
        """Return an uninitialized output for `fill_vectors`."""
        return self._vector_pool.acquire_output(self._allocate_output)[0][...]

    def _allocate_output(self) -> tuple[list[Array], list[Array]]:
        arrays = [np.empty((len(self._indices), self.size), np.float32)]
        return arrays, arrays

    def get_vectors(self) -> Array:
        """Return the current values of all episodes."""
        return self.fill_vectors(self._indices, self.allocate_vectors())

    def fill_vectors(self, indices: Array, vectors: Array) -> Array:
        """Write the current values of the episodes `indices` to those rows of `vectors`, and return `vectors`."""
        self._flatten(self._segments[0], self._addresses, indices, vectors)
        return vectors


def count_flat_columns(schema: ObservationSchema) -> int:
    """Return the length of the vector of an observation with the keys `schema`."""
    return sum(_count_columns(name, key) for name, key in schema.items() if key.is_observed)


def _count_columns(name: str, key: ObservationKey) -> int:
    return int(key.high) + 1 if name in CATEGORICAL_KEYS else math.prod(key.shape)


def _build_segment(name: str, key: ObservationKey, values: Array, start: int) -> _Segment:
    values = np.ascontiguousarray(values, key.dtype).reshape(len(values), -1)
    if name in CATEGORICAL_KEYS:
        return _Segment(start, categories=values)
    if key.dtype is np.int64:
        return _Segment(start, counts=values, divisors=np.maximum(key.high, np.ones(values.shape[1])))
    return _Segment(start, **{"flags" if key.dtype is np.bool_ else values.dtype.name: values})


@non_allocating_kernel
def _flatten_episodes(prototype: _Segment, addresses: Array, indices: Array, vectors: Array) -> None:
    for chunk_start in range(0, len(indices), _CHUNK_SIZE):
        chunk = indices[chunk_start : chunk_start + _CHUNK_SIZE]
        for b in chunk:
            vectors[np.uint64(b)] = 0
        for address in addresses:
            segment = dereference(prototype, address)
            start = np.uint64(segment.start)
            _copy_columns(segment.float64, chunk, vectors, start)
            _copy_columns(segment.float32, chunk, vectors, start)
            _copy_columns(segment.flags, chunk, vectors, start)
            for column in range(np.uint64(segment.counts.shape[1])):
                for b in chunk:
                    count = segment.counts[np.uint64(b), column]
                    vectors[np.uint64(b), start + column] = count / segment.divisors[column]
            if len(segment.categories):
                for b in chunk:
                    vectors[np.uint64(b), start + np.uint64(segment.categories[np.uint64(b), 0])] = 1


@inline_kernel
def _copy_columns(values: Array, indices: Array, vectors: Array, start: np.uint64) -> None:
    if len(values):
        for b in indices:
            for column in range(np.uint64(values.shape[1])):
                vectors[np.uint64(b), start + column] = values[np.uint64(b), column]
