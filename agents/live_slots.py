"""Running an agent that reads observations on live slots, with the observations that it would get in an episode."""

import functools
import itertools
from collections.abc import Collection, Iterator
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from mar_gym.agents.adapters.action_sources import iter_multi_agent_slot_actions, start_online_agent
from mar_gym.agents.adapters.introspection import AgentHandle
from mar_gym.agents.base import Context
from mar_gym.common.arrays import Array
from mar_gym.common.errors import InputError
from mar_gym.problem.action_encoding import get_null_action
from mar_gym.problem.episodes import Episodes
from mar_gym.problem.instance import Instance
from mar_gym.problem.requests import NONE
from mar_gym.problem.sessions import Sessions
from mar_gym.simulator.rollout import run_rollout
from mar_gym.simulator.single import SingleSimulator


class LiveEpisode:
    """One episode of the online or multi-agent `handle` with the [1] `seeds` in `context`, given one slot at a time."""

    def __init__(self, handle: AgentHandle, context: Context, seeds: Array) -> None:
        self._handle, self._context, self._formatter = handle, context, handle.make_formatter(context)
        if handle.method == "decide_each":
            self._controller = handle.bind_episode(context, int(seeds[0]))
        else:
            self._select_action = start_online_agent(handle, context, seeds, self._formatter)
        self._simulator: SingleSimulator | None = None

    def run_slot(
        self, instance: Instance, current: Array, session: Array, age: Array, slots_left: int, is_down: Array
    ) -> tuple[SingleSimulator, dict[str, Array]]:
        """Place the requests of `instance`, and return the simulator after the last of them, and the step results.

        `current`, `session`, `age` and `slots_left` are those of a `Slot`, and `is_down` is the [M] outage mask.
        """
        dimensions, request_count = self._context.dimensions, len(current)
        is_new = current == get_null_action(instance.network.edge_clouds)
        make_column = functools.partial(np.full, request_count, dtype=np.int32)
        # A live session can outlast an episode, but its observation must stay in the space that the agent knows.
        sessions = Sessions(
            slot=make_column(1),
            slots_left=make_column(min(slots_left, dimensions.slot_count)),
            session=make_column(session),
            age=make_column(np.minimum(age, dimensions.slot_count - 1)),
            previous=make_column(np.where(is_new, NONE, np.arange(request_count))),
            down=np.tile(is_down, (request_count, 1)),
        )
        episodes = Episodes.from_instances([replace(instance, sessions=sessions)], dimensions)
        self._simulator = simulator = self._simulator or self._handle.make_simulator(
            SingleSimulator, episodes, self._context
        )
        simulator.continue_episode(simulator.build_block(episodes), current)
        return simulator, run_rollout(simulator, self._iter_actions(simulator, request_count))

    def _iter_actions(self, simulator: SingleSimulator, request_count: int) -> Iterator[ArrayLike]:
        if self._handle.method == "decide_each":
            return iter_multi_agent_slot_actions(self._controller, simulator, self._formatter, [])
        return (self._select_action(simulator) for _ in range(request_count))


def assign_session_numbers(context: Context, active: Collection[int], first: int, count: int) -> list[int]:
    """Return `count` numbers from `first` for new sessions. They wrap around in the observation space of `context`.

    The numbers `active` are skipped. Raise `InputError` if a slot of that many sessions is outside the space.
    """
    max_sessions = context.dimensions.max_sessions
    if len(active) + count > (limit := min(context.dimensions.max_slot_requests, max_sessions)):
        raise InputError(
            f"sessions has {len(active) + count} entries, but the observations of this scenario hold at most {limit}: "
            "raise the scenario's field requests, which defines the observation space"
        )
    numbers = (number % max_sessions for number in itertools.count(first))
    return list(itertools.islice((number for number in numbers if number not in active), count))
