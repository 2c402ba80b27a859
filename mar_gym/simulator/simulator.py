"""The batched `Simulator`, which the environments, evaluation, serving and the solvers' plan verification use."""

import functools
import operator
from collections.abc import Callable, Hashable
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from mar_gym.common.array_pool import ArrayPool
from mar_gym.common.arrays import Array
from mar_gym.common.jit import compile_for_arguments
from mar_gym.common.references import Reference
from mar_gym.common.threads import map_in_threads
from mar_gym.problem.action_encoding import get_cloud_action
from mar_gym.problem.episodes import Episodes
from mar_gym.problem.padding import Padding
from mar_gym.problem.requests import NONE
from mar_gym.simulator.blocks import EpisodeBlock
from mar_gym.simulator.errors import InvalidActionError
from mar_gym.simulator.flattening import Flattener
from mar_gym.simulator.observation_schema import (
    PERSISTENT_KEYS,
    STEP_RESULT,
    ObservationFlags,
    Observations,
    declare_observation,
    list_result_keys,
)
from mar_gym.simulator.optional_observations import observe_optional_keys
from mar_gym.simulator.state_allocation import allocate_scratch, allocate_state, get_buffers, replace_buffers
from mar_gym.simulator.transition import advance_episodes, find_out_of_range_action
from mar_gym.simulator.types import Scratch, State

NO_ACTIONS = np.empty(0, np.int64)  # With these actions, `advance` only starts and observes episodes.

_NO_FLAGS = ObservationFlags()
_get_address, _get_variant = operator.attrgetter("reference.address"), operator.attrgetter("variant")
_entry_points: dict[Hashable, Callable[..., None]] = {}


class _Kernels(NamedTuple):
    """The entry points for one variant of `ProblemData` and `State`, with the first two arguments bound."""

    advance: Callable[[Reference[State], Reference[Scratch], Array, Array], None]
    observe_optional_keys: Callable[[Reference[State], Array], None] | None


class Simulator:
    """A batch of running episodes, each from any `EpisodeBlock`, which one kernel call advances.

    Args:
        episodes: The initial episodes. They repeat if `batch_size` is larger.
        batch_size: The number of concurrent episodes, by default that of `episodes`.
        padding: The size to which observations and actions are padded, so that the networks may differ. An action
            with a padding EC selects the cloud.
        allow_cloud: Whether the action M², which selects the cloud, is in range.
        cloud_in_mask: Whether the mask has an entry for that action.
        flags: The optional keys that observations have.
        thread_count: The number of threads among which `advance` divides the episodes.
    """

    indices: Array  # [B] the indices of all episodes
    observation_views: Observations  # the buffers of the observed keys
    _buffer_pool: ArrayPool[tuple[Observations, Reference[State]]]

    def __init__(
        self,
        episodes: Episodes,
        batch_size: int | None = None,
        *,
        padding: Padding | None = None,
        allow_cloud: bool = True,
        cloud_in_mask: bool = False,
        flags: ObservationFlags = _NO_FLAGS,
        thread_count: int = 1,
    ) -> None:
        layout, batch_size = padding or episodes.instance.network, batch_size or len(episodes)
        self.dimensions = padding.dimensions if padding else episodes.dimensions
        self.action_count = int(get_cloud_action(layout.edge_clouds) + allow_cloud)
        self.schema = declare_observation(layout, self.dimensions, *flags)
        self.state = allocate_state(self.schema, self.dimensions, episodes.instance, batch_size, cloud_in_mask)
        self.blocks = np.full(batch_size, None, object)  # of each episode; they keep the cursors' addresses valid
        self.thread_count = thread_count
        self._bind_state()
        self.reset(self.indices, self.build_block(episodes), self.indices % len(episodes))

    def __len__(self) -> int:
        return len(self.blocks)

    def __getstate__(self) -> dict[str, object]:
        """Return the state to pickle, without the views and addresses, which `__setstate__` recreates."""
        names = "dimensions", "action_count", "schema", "state", "blocks", "thread_count"
        return {name: vars(self)[name] for name in names}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        self._bind_state()
        self._assign_blocks(self.indices, self.blocks)

    def build_block(self, episodes: Episodes) -> EpisodeBlock:
        """Return `episodes` as the `EpisodeBlock` that `reset` requires."""
        return EpisodeBlock.from_episodes(episodes, self.dimensions, self.schema["moves"].is_observed)

    def reset(self, indices: Array, block: EpisodeBlock, episodes: Array) -> None:
        """Start the `episodes` of `block` at the batch `indices`. The other episodes of the batch are unaffected."""
        self.schedule_reset(indices, np.full(len(indices), block), block.start_rows[episodes], block.end_rows[episodes])
        self.advance(NO_ACTIONS, np.ascontiguousarray(indices, np.int64))

    def schedule_reset(self, indices: Array, blocks: Array, start_rows: Array, end_rows: Array) -> None:
        """Make the next `advance` start an episode at each of the batch `indices`, and ignore its action.

        Episode `indices[k]` consists of the rows `start_rows[k]:end_rows[k]` of `blocks[k]`. After an interruption,
        the cursors may be inconsistent, so these episodes must be reset again before they advance.
        """
        self._assign_blocks(indices, blocks)
        cursor = self.state.cursor
        cursor["row"][indices], cursor["end_row"][indices], cursor["needs_reset"][indices] = start_rows, end_rows, True

    def step(self, actions: ArrayLike) -> None:
        """Place one request in each running episode according to its entry of `actions`.

        Invalid `actions` raise `InvalidActionError` and leave the state unchanged.
        """
        self.advance(self.validate_actions(actions), self.indices)

    def advance(self, actions: Array, indices: Array, vectors: Array | None = None) -> None:
        """Apply the validated [B] `actions` and the scheduled resets to the episodes `indices`, and observe them.

        Also write their flat observations to their rows of `vectors`, if it is given.
        """
        if self.thread_count == 1:
            self._advance_part(actions, vectors, (indices, self._scratches[0]))
        else:
            bounds = [len(indices) * part // self.thread_count for part in range(self.thread_count + 1)]
            parts = [(indices[bounds[k] : bounds[k + 1]], scratch) for k, scratch in enumerate(self._scratches)]
            map_in_threads(functools.partial(self._advance_part, actions, vectors), parts)

    def validate_actions(self, actions: ArrayLike) -> Array:
        """Return `actions` for `advance`. Raise `InvalidActionError` if that of a running episode is out of range."""
        requested = np.asarray(actions)
        if requested.shape != self.requests_left.shape:
            raise InvalidActionError(f"actions must have the shape ({len(self)},), got {requested.shape}")
        if requested.dtype.kind not in "iu":
            raise InvalidActionError(f"actions must be integers, got dtype {requested.dtype}")
        converted = np.ascontiguousarray(requested, np.int64)
        if (episode := find_out_of_range_action(converted, self.requests_left, self.action_count)) != NONE:
            raise InvalidActionError.from_action(requested[episode].item(), self.action_count, episode)
        return converted

    def get_observations(self) -> Observations:
        """Return a copy of the observations of all episodes."""
        return {name: view.copy() for name, view in self.observation_views.items()}

    def get_flat_observations(self) -> Array:
        """Return the observations of all episodes as [B, size] vectors."""
        return self.flattener.get_vectors()

    def renew_observations(self) -> None:
        """Give the kernels observation buffers that no caller holds, so that shared observations stay unchanged.

        The buffers are uninitialized until all episodes advance.
        """
        self.observation_views, self._state_reference = self._buffer_pool.acquire_output(self._allocate_buffers)
        self.state = self._state_reference.target
        vars(self).pop("flattener", None)

    def share_observations(self) -> Observations:
        """Return the observations of all episodes, without copying those that `renew_observations` replaces."""
        views = self.observation_views
        return {name: view.copy() if name in PERSISTENT_KEYS else view[...] for name, view in views.items()}

    def copy_step_results(self) -> dict[str, Array]:
        """Return a copy of the last step results of all episodes."""
        results = self.result_bytes.copy().view(STEP_RESULT)  # faster than copying a structured array
        return {name: results[name] for name in self.step_results}

    def count_remaining_steps(self) -> Array:
        """Return a [B] array with the number of steps until each episode terminates."""
        return np.asarray(self.state.cursor["end_row"] - self.state.cursor["row"])

    def end_episodes(self, indices: Array) -> None:
        """Terminate the episodes at the batch `indices` before their last request."""
        cursor = self.state.cursor
        cursor["end_row"][indices], self.requests_left[indices] = cursor["row"][indices], 0

    def reserve_units(self, units: Array) -> None:
        """Subtract the [B, M] `units` from the free units of one-slot episodes."""
        self.state.buffers.free_units[:] -= units
        self.advance(NO_ACTIONS, self.indices)

    @functools.cached_property
    def flattener(self) -> Flattener:
        """The reader of `observation_views` as vectors."""
        return Flattener(self.schema, self.observation_views)

    def _allocate_buffers(self) -> tuple[tuple[Observations, Reference[State]], list[Array]]:
        views = self.observation_views
        buffers = {name: np.empty_like(view) for name, view in views.items() if name not in PERSISTENT_KEYS}
        reference = Reference(replace_buffers(self.state, buffers), self._state_variant)
        return (views | buffers, reference), list(buffers.values())

    def _bind_state(self) -> None:
        state, buffers = self.state, get_buffers(self.state)
        self.observation_views = {name: buffers[name] for name, key in self.schema.items() if key.is_observed}
        self.step_results = {name: state.result[name] for name in list_result_keys(self.dimensions)}
        self.mask, self.requests_left, self.indices = state.mask, state.buffers.requests_left, np.arange(len(self))
        self.result_bytes = state.result.view(np.uint8)
        self._state_variant = tuple(field is None for field in state)
        has_queueing = self.dimensions.has_queueing
        self._scratches = [Reference(allocate_scratch(state), has_queueing) for _ in range(self.thread_count)]
        self._kernels: dict[int, _Kernels] = {}  # by the variant of a block
        self._set_state(state)

    def _set_state(self, state: State) -> None:
        self.state, self._state_reference = state, Reference(state, self._state_variant)
        self._buffer_pool = ArrayPool()

    def _assign_blocks(self, indices: Array, blocks: Array) -> None:
        """Make the episodes at the batch `indices` read `blocks`, which has one entry for each."""
        block_list = blocks.tolist()
        for block in set(block_list):
            self._prepare_for_block(block)
        for field, get_value in ("data_address", _get_address), ("variant", _get_variant):
            self.state.cursor[field][indices] = np.fromiter(map(get_value, block_list), np.int64)
        self.blocks[indices] = blocks

    def _prepare_for_block(self, block: EpisodeBlock) -> None:
        """Extend the state to the objects of `block`, and load the kernels of its variant."""
        batch_size, object_count, edge_cloud_count = self.state.cached.shape
        if len(block.network.object_kb) > object_count:
            cached = np.zeros((batch_size, len(block.network.object_kb), edge_cloud_count), bool)
            cached[:, :object_count] = self.state.cached
            self._set_state(self.state._replace(cached=cached))
        if block.variant not in self._kernels:
            bind_kernel = functools.partial(_bind_kernel, block, self._state_reference)
            advance = bind_kernel(advance_episodes, self._scratches[0], self.indices, self.indices)
            has_optional_keys = any(map(len, self.state.optional_buffers))
            observe = bind_kernel(observe_optional_keys, self.indices) if has_optional_keys else None
            self._kernels[block.variant] = _Kernels(advance, observe)

    def _advance_part(self, actions: Array, vectors: Array | None, part: tuple[Array, Reference[Scratch]]) -> None:
        indices, scratch = part
        for advance, observe in self._kernels.values():
            advance(self._state_reference, scratch, indices, actions)
            if observe:
                observe(self._state_reference, indices)
        if vectors is not None:
            self.flattener.fill_vectors(indices, vectors)


def _bind_kernel(
    block: EpisodeBlock, state: Reference[State], kernel: object, *arguments: object
) -> Callable[..., None]:
    """Return `kernel` for the variant of `block`, as a function of `state` and `arguments`."""
    if (key := (kernel, block.variant, state.type_key)) not in _entry_points:
        _entry_points[key] = compile_for_arguments(kernel, block.reference, block.variant, state, *arguments)
    return functools.partial(_entry_points[key], bytearray(), block.variant)  # A prototype is never read.
