"""A `Simulator` of one episode, whose values have no batch axis. It avoids NumPy's indexing, which would dominate."""

import functools
import operator
import struct
from collections.abc import Callable, Iterator
from typing import Any, override

import numpy as np
from numpy.typing import ArrayLike

from mar_gym.common.arrays import Array
from mar_gym.problem.episodes import Episodes
from mar_gym.simulator.blocks import EpisodeBlock
from mar_gym.simulator.errors import InvalidActionError
from mar_gym.simulator.observation_schema import STEP_RESULT
from mar_gym.simulator.simulator import NO_ACTIONS, Simulator

# The observation or `info` of one episode, as Gymnasium types it: Python numbers and arrays.
type SingleValues = dict[str, Any]


class SingleSimulator(Simulator):
    """A simulator of one episode at a time, at first the first of `episodes`. `options` are those of `Simulator`."""

    copy_mask: Callable[[], Array]

    def __init__(self, episodes: Episodes, **options: Any) -> None:
        super().__init__(episodes, 1, **options)

    @property
    def block(self) -> EpisodeBlock:
        """The block of the running episode."""
        block: EpisodeBlock = self.blocks[0]
        return block

    def start_episode(self, block: EpisodeBlock, episode: int) -> None:
        """Start the episode of index `episode` in `block`."""
        self._restart_at_rows(block, block.start_rows[episode], block.end_rows[episode])

    def continue_episode(self, block: EpisodeBlock, previous_actions: Array) -> None:
        """Start the first episode of `block`, which begins in slot 1, after the final `previous_actions` of slot 0."""
        assert self.state.session_buffers is not None
        self.state.session_buffers.slot_actions[0, 0, : len(previous_actions)] = previous_actions
        self.start_episode(block, 0)

    @override
    def step(self, actions: ArrayLike) -> None:
        """Place the current request according to `actions`, which is an integer or an array of one."""
        if isinstance(actions, np.ndarray) and actions.ndim:
            super().step(actions)
        else:
            self.place_request(actions)

    def place_request(self, action: object) -> None:
        """Place the current request according to the integer `action`. An invalid one leaves the state unchanged."""
        self._actions[0] = (
            action if type(action) is int and 0 <= action < self.action_count else self.validate_action(action)
        )
        for call_kernel in self._step_calls:
            call_kernel()

    def validate_action(self, action: object) -> int:
        """Return `action` as an integer. Raise `InvalidActionError` if it is none, or is out of range."""
        try:
            if 0 <= (index := operator.index(action)) < self.action_count:  # type: ignore[arg-type]
                return index
        except TypeError:
            pass
        raise InvalidActionError.from_action(action, self.action_count)

    def get_observation(self) -> SingleValues:
        """Return a copy of the observation."""
        observation = self._observation_template.copy()  # Overwriting keys is faster than inserting them.
        for name, read in self._observation_readers:
            observation[name] = read()
        return observation

    def get_flat_observation(self) -> Array:
        """Return the observation as a vector."""
        vector: Array = self.flattener.fill_vectors(self.indices, self._vectors)[0]
        return vector.copy()

    def get_result(self) -> SingleValues:
        """Return the last step result as Python scalars."""
        return dict(zip(self.step_results, self._result_struct.unpack(self._result_data)))  # noqa: B905 (it is slow)

    def set_request(self, episodes: Episodes, requests_left: int) -> None:
        """Set the current request to the first request of `episodes`, without resetting the allocation.

        The episode must have one slot. A step observes the next row, so `episodes` must contain a second request
        unless `requests_left` is 1.
        """
        self._assign_blocks(self.indices, np.full(1, self.build_block(episodes)))
        cursor = self.state.cursor[0]
        cursor.row, cursor.end_row, self.requests_left[0] = 0, min(requests_left, 2), requests_left
        self.advance(NO_ACTIONS, self.indices)

    def iter_slot_requests(self) -> Iterator[str]:
        """Observe each request of the current slot on the empty network, and yield the name of its agent.

        No request of the slot may have been placed yet.
        """
        rows, positions = self.state.cursor["row"], self.state.cursor["position"]
        start_row, request_count = rows.item(), self.requests_left.item()
        sessions = self.observation_views.get("session", positions)
        for position in range(request_count):
            rows[0], positions[0], self.requests_left[0] = start_row + position, position, request_count - position
            self._advance_part(NO_ACTIONS, None, self._part)
            yield format_agent_name(sessions.item())
        if request_count:
            self._restart_at_rows(self.block, start_row, self.state.cursor["end_row"].item())

    def _restart_at_rows(self, block: EpisodeBlock, start_row: int, end_row: int) -> None:
        """Run `schedule_reset` and `advance` for one episode, several times as fast."""
        self._prepare_for_block(block)
        cursor, self.blocks[0] = self.state.cursor, block
        cursor["data_address"], cursor["variant"] = block.reference.address, block.variant
        cursor["row"], cursor["end_row"], cursor["needs_reset"] = start_row, end_row, True
        self._advance_part(NO_ACTIONS, None, self._part)

    @override
    def _prepare_for_block(self, block: EpisodeBlock) -> None:
        super()._prepare_for_block(block)
        (advance, observe), state = self._kernels[block.variant], self._state_reference
        self._step_calls = [functools.partial(advance, state, self._scratches[0], self.indices, self._actions)]
        self._step_calls += [functools.partial(observe, state, self.indices)] if observe else []

    @override
    def _bind_state(self) -> None:
        super()._bind_state()
        self.copy_mask, self._result_data = self.mask[0].copy, self.result_bytes.data
        self._actions, self._part = np.zeros(1, np.int64), (self.indices, self._scratches[0])
        self._observation_template: SingleValues = dict.fromkeys(self.observation_views)

    @functools.cached_property
    def _observation_readers(self) -> list[tuple[str, Callable[[], object]]]:
        return [(name, view.item if view.ndim == 1 else view[0].copy) for name, view in self.observation_views.items()]

    @functools.cached_property
    def _vectors(self) -> Array:
        return self.flattener.allocate_vectors()

    @functools.cached_property
    def _result_struct(self) -> struct.Struct:
        """The `Struct` that unpacks one `STEP_RESULT` record, skipping the fields that are not in `step_results`."""
        names = STEP_RESULT.names or ()
        return struct.Struct("".join(STEP_RESULT[name].char if name in self.step_results else "8x" for name in names))


def format_agent_name(session: int) -> str:
    """Return the PettingZoo agent name of `session`."""
    return f"session_{session}"
