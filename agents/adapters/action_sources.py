"""Generator functions, one per agent protocol method, that yield the actions that `run_rollout` applies.

The adapter, and not the agent, determines what the agent observes.
"""

import copy
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numba.core.event import install_timer
from numpy.typing import ArrayLike

from mar_gym.agents.adapters.introspection import AgentHandle
from mar_gym.agents.base import Context, Controller, MultiAgentController, Planner, SingleEpisodeAgent
from mar_gym.common.arrays import Array
from mar_gym.common.seeding import seed_global_rngs
from mar_gym.envs.formats import ObservationFormatter
from mar_gym.problem.episodes import Episodes
from mar_gym.problem.instance import Instance
from mar_gym.problem.slot import SlotSplitter
from mar_gym.simulator.errors import InvalidActionError
from mar_gym.simulator.simulator import Simulator
from mar_gym.simulator.single import SingleSimulator
from mar_gym.solvers import Solution


@dataclass
class RolloutState:
    """The inputs of an adapter, and the outputs that it updates: `solutions`, `decision_s`, `episode` and `step`."""

    handle: AgentHandle
    context: Context
    episodes: Episodes
    seeds: Array  # [E]
    step_counts: Array  # [E]
    simulator: Simulator  # with all episodes if the agent's method is in BATCHED_METHODS, and otherwise with one
    solutions: dict[int, Solution] = field(default_factory=dict)  # of a planner, by episode
    decision_s: list[float] = field(default_factory=list)  # the time for one request
    episode: int | None = None  # the current one, unless all run at once
    step: int | None = None

    @property
    def single_simulator(self) -> SingleSimulator:
        """`simulator`, if the agent's method is not in `BATCHED_METHODS`."""
        assert isinstance(self.simulator, SingleSimulator)
        return self.simulator

    def iter_seeded_episodes(self) -> Iterator[int]:
        """For each episode, set `self.episode`, seed the global random generators, and yield the episode's seed."""
        for episode, seed in enumerate(self.seeds.tolist()):
            self.episode, self.step = episode, None
            seed_global_rngs(seed)
            yield seed

    def iter_started_episodes(self) -> Iterator[tuple[int, int]]:
        """Reset the single-episode simulator to each episode in order, and yield the episode's index and seed."""
        for episode, seed in enumerate(self.iter_seeded_episodes()):
            self.single_simulator.start_episode(self.single_simulator.block, episode)
            yield episode, seed


def start_online_agent(
    handle: AgentHandle,
    context: Context,
    seeds: Array,
    formatter: ObservationFormatter,
    decision_s: list[float] | None = None,
) -> Callable[[Any], ArrayLike]:
    """Start `handle` on the episodes of `seeds`, and return the function that selects its actions in a simulator.

    The agent gets `context`, and observations from `formatter`. The time of each call is appended to `decision_s`.
    """
    if handle.method == "start":
        policy = _wrap_with_timer(handle.start_policy(context, seeds), decision_s)
        return lambda simulator: policy(formatter.read_observations(simulator), simulator.mask.copy())
    agent: SingleEpisodeAgent = handle.bind_episode(context, int(seeds[0]))
    place = _wrap_with_timer(agent.place, decision_s)

    def select_action(simulator: SingleSimulator) -> int:
        return simulator.validate_action(place(formatter.read_observation(simulator), simulator.copy_mask()))

    return select_action


def iter_multi_agent_slot_actions(
    controller: MultiAgentController,
    simulator: SingleSimulator,
    formatter: ObservationFormatter,
    decision_s: list[float],
) -> Iterator[int]:
    """Yield the actions of `controller` in the current slot of `simulator`, given observations from `formatter`.

    Its time per request is appended to `decision_s`.
    """
    observations = formatter.read_slot_observations(simulator)
    agent_names, start_s = list(observations), time.perf_counter()
    actions = controller.decide_each(observations)
    decision_s.append((time.perf_counter() - start_s) / len(agent_names))
    for name in agent_names:
        yield simulator.validate_action(actions[name])


def get_plan_actions(plan: ArrayLike | Solution, request_count: int) -> Array:
    """Return `plan` as an action array. Raise an `InvalidActionError` unless it has `request_count` integers."""
    actions = np.asarray(plan.actions if isinstance(plan, Solution) else plan)
    if actions.shape != (request_count,) or actions.dtype.kind not in "iu":
        raise InvalidActionError(
            f"a plan must contain {request_count} integers, got {actions.dtype} of shape {actions.shape}"
        )
    return actions


def _iter_batched_agent_actions(state: RolloutState) -> Iterator[ArrayLike]:
    decision_s = state.decision_s if len(state.seeds) == 1 else None
    formatter = state.handle.make_formatter(state.context)
    select_actions = start_online_agent(state.handle, state.context, state.seeds, formatter, decision_s)
    for step in range(state.step_counts.max()):
        state.step = step
        yield select_actions(state.simulator)


def _iter_single_episode_agent_actions(state: RolloutState) -> Iterator[ArrayLike]:
    decision_s = state.decision_s if len(state.seeds) == 1 else None
    formatter = state.handle.make_formatter(state.context)
    for episode, _ in state.iter_started_episodes():
        select_action = start_online_agent(state.handle, state.context, state.seeds[[episode]], formatter, decision_s)
        for step in range(state.step_counts[episode]):
            state.step = step
            yield select_action(state.simulator)


def _iter_controller_actions(state: RolloutState) -> Iterator[ArrayLike]:
    for episode, seed in state.iter_started_episodes():
        controller: Controller = state.handle.bind_episode(state.context, seed)
        splitter, final_actions = SlotSplitter(state.episodes[episode]), list[int]()
        for rows in splitter:
            state.step, slot = rows.start, splitter.build_slot(rows, np.array(final_actions, np.int64))
            actions = get_plan_actions(
                _call_and_record_decision_time(controller.decide, slot, state.decision_s), len(slot.requests)
            )
            final_actions.clear()
            for step, action in enumerate(actions.tolist(), rows.start):
                state.step = step
                yield action
                final_actions.append(state.simulator.step_results["final_action"].item())


def _iter_multi_agent_actions(state: RolloutState) -> Iterator[ArrayLike]:
    simulator, formatter = state.single_simulator, state.handle.make_formatter(state.context)
    for _, seed in state.iter_started_episodes():
        controller: MultiAgentController = state.handle.bind_episode(state.context, seed)
        state.step = 0
        while simulator.requests_left[0]:
            for action in iter_multi_agent_slot_actions(controller, simulator, formatter, state.decision_s):
                yield action
                state.step += 1


def _iter_planner_actions(state: RolloutState) -> Iterator[ArrayLike]:
    actions = np.zeros((state.step_counts.max(), len(state.seeds)), np.int64)
    for episode, seed in enumerate(state.iter_seeded_episodes()):
        planner: Planner = state.handle.bind_episode(state.context, seed)
        instance = _remove_realised_moves(state.episodes[episode])
        plan = _call_and_record_decision_time(planner.plan, instance, state.decision_s)
        actions[: state.step_counts[episode], episode] = get_plan_actions(plan, state.step_counts[episode])
        if isinstance(plan, Solution):
            state.solutions[episode] = plan
    state.episode = None
    for step, step_actions in enumerate(actions):
        state.step = step
        yield step_actions


# The agents of the other methods run one episode after another, so that no two episodes share an agent's state.
BATCHED_METHODS = "start", "plan"
ACTION_SOURCES: dict[str, Callable[[RolloutState], Iterator[ArrayLike]]] = {
    "start": _iter_batched_agent_actions,
    "place": _iter_single_episode_agent_actions,
    "decide": _iter_controller_actions,
    "decide_each": _iter_multi_agent_actions,
    "plan": _iter_planner_actions,
}


def _wrap_with_timer[**Parameters, Result](
    function: Callable[Parameters, Result], durations_s: list[float] | None
) -> Callable[Parameters, Result]:
    if durations_s is None:
        return function

    def call_with_timer(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        start_s = time.perf_counter()
        result = function(*args, **kwargs)
        durations_s.append(time.perf_counter() - start_s)
        return result

    return call_with_timer


def _call_and_record_decision_time[Problem: Instance, Plan](
    method: Callable[[Problem], Plan], instance: Problem, decision_s: list[float]
) -> Plan:
    """Call `method` on `instance`, and append its time per request, without kernel compilation, to `decision_s`."""
    request_count, compilation_s = len(instance.requests), list[float]()
    with install_timer("numba:compiler_lock", compilation_s.append):
        start_s = time.perf_counter()
        plan = method(instance)
        elapsed_s = time.perf_counter() - start_s
    decision_s.append((elapsed_s - sum(compilation_s)) / request_count)
    return plan


def _remove_realised_moves(instance: Instance) -> Instance:
    """Return a copy of `instance` without `requests.moved_to` and without its `realised` delay tables."""
    instance = instance.select_episode_rows(np.arange(len(instance.requests)))
    tables = {key: copy.deepcopy(table) for key, table in instance.explicit_tables.items() if key[1] != "realised"}
    return replace(instance, requests=replace(instance.requests, moved_to=None), explicit_tables=tables)
