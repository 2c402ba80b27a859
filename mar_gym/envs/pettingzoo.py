"""The PettingZoo environment, in which each active session is an agent and each `step()` processes one slot."""

import copy
import functools
import inspect
import traceback
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.error import ResetNeeded

from mar_gym.common.arrays import Array
from mar_gym.common.errors import InputError, require_extra
from mar_gym.envs.options import EnvScenario
from mar_gym.envs.single import PlacementEnv
from mar_gym.envs.spaces import Classes
from mar_gym.simulator.flattening import count_flat_columns
from mar_gym.simulator.observation_schema import UNBOUNDED
from mar_gym.simulator.single import SingleValues, format_agent_name

with require_extra("pettingzoo", "SessionsEnv"):
    from pettingzoo import ParallelEnv

type ByAgent[Value] = dict[str, Value]

# These modules end an episode when its first agent terminates, or index every possible agent.
_FIXED_AGENT_WRAPPERS = {"tianshou.env.pettingzoo_env": "Tianshou", "torchrl.envs.libs.pettingzoo": "TorchRL"}


class SessionsEnv(ParallelEnv):  # type: ignore[misc]
    """A PettingZoo `ParallelEnv` in which all sessions act simultaneously, and are placed in arrival order.

    Each session observes its own request on the empty network, and gets its own reward. An agent's `info` has the
    result keys of `MarPlacement-v0` for its last request, and two flags for the slot that it now observes:
    `is_active`, whether it has a request, and `is_new`, whether that request is the first of a session.

    Args:
        scenario: A scenario with one network. The default is `sessions`.
        observation_format: The format of each session's observation.
        fixed_agents: If False, each session is an agent that joins and terminates with it. If True, the same agents
            run from the start of an episode to its end, and a new session is assigned to the first inactive one. An
            inactive agent observes zeros and a mask with only action 0, its action is ignored, and its reward is 0.
        **arguments: The other arguments of `gymnasium.make("MarPlacement-v0")`.
    """

    metadata = {"name": "mar_sessions_v0", **PlacementEnv.metadata}  # noqa: RUF012

    def __init__(
        self,
        scenario: EnvScenario = None,
        observation_format: str = "masked",
        *,
        fixed_agents: bool = False,
        **arguments: Any,
    ) -> None:
        if fixed_agents not in (True, False):
            raise InputError(f"fixed_agents must be True or False, got {fixed_agents!r}")
        self._env = env = PlacementEnv(
            scenario, observation_format=observation_format, default_scenario="sessions", **arguments
        )
        if env.options.family:
            raise InputError("SessionsEnv requires one network, but the scenario is a family: pass one of its members")
        self.options, self.fixed_agents, self.render_mode = env.options, fixed_agents, env.render_mode
        dimensions = env.options.dimensions
        if fixed_agents:
            self.possible_agents = [f"agent_{index}" for index in range(dimensions.max_slot_requests)]
        else:
            agent_count = dimensions.max_sessions if dimensions.slot_count > 1 else dimensions.max_slot_requests
            self.possible_agents = list(map(format_agent_name, range(agent_count)))
        self.agents: list[str] = []
        self._action_spaces: ByAgent[Classes] = {}  # separate objects, as each may be seeded
        self._observations: ByAgent[SingleValues] = {}
        self._agent_by_session: dict[str, str] = {}  # of the current slot, in the order of placement
        self._new_agents: set[str] = set()
        self._empty_result: SingleValues | None = None  # None until the first reset

    def observation_space(self, agent: str) -> spaces.Space[SingleValues]:
        """Return the observation space of `agent`. All agents share this space."""
        return self._env.observation_space

    def action_space(self, agent: str) -> Classes:
        """Return the `Discrete` action space of `agent`, which is created on first use and cached."""
        if agent not in self._action_spaces:
            self._action_spaces[agent] = self.options.make_action_space()
        return self._action_spaces[agent]

    @functools.cached_property
    def state_space(self) -> spaces.Box:
        """The space of `state()`: one flat observation for each request of the largest possible slot."""
        size = self.options.dimensions.max_slot_requests * count_flat_columns(self.options.formatter.schema)
        return spaces.Box(-UNBOUNDED, UNBOUNDED, (size,), np.float32)

    def reset(
        self, seed: int | None = None, options: dict[str, object] | None = None
    ) -> tuple[ByAgent[SingleValues], ByAgent[SingleValues]]:
        """Start the first episode of `seed`, or the next episode if `seed` is None. `options` must be empty."""
        # PettingZoo's API test passes the key "options", and expects it to be ignored.
        options = {key: value for key, value in (options or {}).items() if key != "options"}
        _, self._empty_result = self._env.reset(seed=seed, options=options)
        del self._empty_result["action_mask"]
        self._agent_by_session = {}
        observations = self._observe_slot()
        if not self.fixed_agents and (self.options.dimensions.slot_count > 1 or self.agents != self.possible_agents):
            _reject_fixed_agent_wrapper()
        return observations, self._build_infos(observations, {})

    def step(self, actions: Mapping[str, int]) -> tuple[Mapping[str, object], ...]:
        """Place the requests of the current slot according to `actions`, which maps each active agent to its action."""
        if not self.agents:
            raise ResetNeeded("no episode is running: call reset() before step()")
        action_space, active_agents = self._env.action_space, self._agent_by_session.values()
        for agent in active_agents:  # Validate first, so that an error leaves the state unchanged.
            if agent not in actions or not action_space.contains(actions[agent]):
                raise InputError(f"actions[{agent!r}] must be in {action_space}, got {actions.get(agent)!r:.60}")
        rewards, results, previous_observations = {}, {}, self._observations
        for agent in active_agents:
            _, rewards[agent], _, _, results[agent] = self._env.step(actions[agent])
            del results[agent]["action_mask"]  # It belongs to the next agent.
        observations, running_agents = previous_observations | self._observe_slot(), set(self.agents)
        terminations = {agent: agent not in running_agents for agent in observations}
        rewards, truncations = dict.fromkeys(observations, 0.0) | rewards, dict.fromkeys(observations, False)
        return observations, rewards, terminations, truncations, self._build_infos(observations, results)

    def state(self) -> Array:
        """Return the concatenated flat observations of `agents`, with zeros for inactive agents and as padding."""
        if self._empty_result is None:
            raise ResetNeeded("no episode has started: call reset() before state()")
        simulator, indices = self._env.simulator, {agent: index for index, agent in enumerate(self.agents)}
        state = np.zeros(self.state_space.shape, np.float32)
        rows = state.reshape(self.options.dimensions.max_slot_requests, -1)
        for session in simulator.iter_slot_requests():
            rows[indices[self._agent_by_session[session]]] = simulator.get_flat_observation()
        return state

    def render(self) -> object:
        """Render the network, the load of each EC and the route of the last request in `render_mode`."""
        return self._env.render()

    def _observe_slot(self) -> ByAgent[SingleValues]:
        """Assign an agent to each session of the current slot, update `agents`, and return the observations."""
        by_session = self.options.formatter.read_slot_observations(self._env.simulator)
        self._assign_agents(list(by_session))
        observations = dict(zip(self._agent_by_session.values(), by_session.values(), strict=True))
        if self.fixed_agents:
            observations = {
                agent: observations.get(agent) or self._make_inactive_observation() for agent in self.possible_agents
            }
        self._observations, self.agents = observations, list(observations) if by_session else []
        return dict(observations)

    def _assign_agents(self, sessions: list[str]) -> None:
        """Keep the agents of the continuing `sessions`, and assign one to each new session."""
        previous = self._agent_by_session
        free_agents = new_sessions = [session for session in sessions if session not in previous]
        if self.fixed_agents:
            busy_agents = {previous.get(session) for session in sessions}
            free_agents = [agent for agent in self.possible_agents if agent not in busy_agents]
        assigned = dict(zip(new_sessions, free_agents, strict=False))
        self._agent_by_session = {session: previous.get(session) or assigned[session] for session in sessions}
        self._new_agents = set(assigned.values())

    def _build_infos(self, agents: Iterable[str], results: ByAgent[SingleValues]) -> ByAgent[SingleValues]:
        """Return the `info` of each of `agents`, with its entry of `results` if it has just placed a request."""
        assert self._empty_result is not None
        active_agents = set(self._agent_by_session.values())
        return {
            agent: results.get(agent, self._empty_result)
            | {"is_active": agent in active_agents, "is_new": agent in self._new_agents}
            for agent in agents
        }

    def _make_inactive_observation(self) -> SingleValues:
        return {name: copy.copy(value) for name, value in self._inactive_observation.items()}

    @functools.cached_property
    def _inactive_observation(self) -> SingleValues:
        formatter = self.options.formatter
        zeros = {
            name: np.zeros(space.shape, space.dtype) if space.shape else 0 for name, space in formatter.space.items()
        }
        return formatter.add_mask(zeros, np.arange(formatter.mask_size) == 0)


def _reject_fixed_agent_wrapper() -> None:
    """Raise `InputError` if the caller is one of `_FIXED_AGENT_WRAPPERS`, each of which resets in its constructor.

    Only the call stack identifies them: their calls are also valid uses of an environment whose agents change.
    """
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if library := _FIXED_AGENT_WRAPPERS.get(frame.f_globals.get("__name__", "")):
            raise InputError(
                f"{library}'s PettingZoo wrapper cannot run whole episodes whose agents change: pass "
                "fixed_agents=True to SessionsEnv, got fixed_agents=False"
            )
