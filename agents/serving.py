"""Placing live requests without an environment: one at a time, or one slot at a time."""

import contextlib
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, TypeIs

import numpy as np

from mar_gym.agents.adapters.action_sources import get_plan_actions, start_online_agent
from mar_gym.agents.adapters.introspection import AgentHandle
from mar_gym.agents.base import AgentError, Context, Controller
from mar_gym.agents.checkpoints.policy import CheckpointPolicy
from mar_gym.agents.evaluation.errors import describe_exception
from mar_gym.agents.evaluation.request_types import reindex_request_types
from mar_gym.agents.live_requests import RequestParser
from mar_gym.agents.live_slots import LiveEpisode, assign_session_numbers
from mar_gym.agents.registry import find_agent
from mar_gym.agents.spec import AgentSpec
from mar_gym.agents.training.train import train_agent
from mar_gym.common import limits
from mar_gym.common.arrays import Array
from mar_gym.common.errors import InputError
from mar_gym.generators.rng import derive_agent_seeds
from mar_gym.problem.action_encoding import decode_action, get_null_action
from mar_gym.problem.episodes import Episodes
from mar_gym.problem.instance import Instance
from mar_gym.problem.queueing import compute_wait_factor
from mar_gym.problem.requests import NONE, check_index
from mar_gym.problem.slot import Slot
from mar_gym.scenarios.world import ScenarioLike, make_world
from mar_gym.simulator.allocation import update_allocation, update_cache
from mar_gym.simulator.rollout import run_rollout
from mar_gym.simulator.simulator import Simulator
from mar_gym.simulator.single import SingleSimulator, SingleValues

_BUSY_TOLERANCE_MS = 1e-9  # A smaller busy time is the rounding error that releases leave on an idle resource.


@dataclass(frozen=True)
class Placement:
    """The ECs that serve a request after the feasibility check, and the resulting delay and cost.

    Attributes:
        compute_ec: The edge cloud of the compute function, or None for the cloud.
        storage_ec: The edge cloud of the storage function, or None for the cloud.
        objects_to_cache: The request's objects that were not yet cached at `storage_ec`.
        delay_ms: The expected delay. With a frame rate, it includes the queueing under the load after this call.
        cost_ms: The cost under the scenario's objective, with that delay.
        frame_pixels: The frame size to send, if the scenario has frame sizes.
    """

    compute_ec: int | None
    storage_ec: int | None
    objects_to_cache: list[int]
    delay_ms: float
    cost_ms: float
    frame_pixels: int | None


class Move(NamedTuple):
    """The migration of the `function` of `session` between two locations.

    `from_ec` and `to_ec` are EC indices, or None for the cloud.
    """

    session: Hashable
    function: Literal["compute", "storage"]
    from_ec: int | None
    to_ec: int | None


class SlotPlan(NamedTuple):
    """The `placements` of a slot by session, and the `migrations` that they require."""

    placements: dict[Hashable, Placement]
    migrations: list[Move]


class _Session(NamedTuple):
    number: int
    age: int
    current_action: int


class Placer:
    """Places live requests with an agent, and tracks the allocated units, the cache and the load of its network.

    Use `place` and `release` with an online agent on one slot, and `decide` with a controller or with any agent on
    sessions.

    Args:
        agent: A registered name, `file.py:name`, a checkpoint's path or an agent object. A learner is trained first.
        scenario: The network and the demand. By default, the one that a checkpoint was trained on.
        requests: The expected number of concurrent requests, by default that of the scenario or of the training.
            Above this count, or after a release, the placer assumes a steady state with the same load.
        seed: The seed of the agent.
    """

    def __init__(
        self, agent: object, scenario: ScenarioLike | None = None, requests: int | None = None, seed: int = 0
    ) -> None:
        spec, context = find_agent(agent), None
        if scenario is not None:
            world = make_world(scenario)
            context = Context.from_sampler(world.samplers["train"])
            spec = spec.select_trainable_implementation(context.dimensions)
            spec = train_agent(spec, world) if spec.kind == "learner" else spec
        handle = spec.load_handle()
        if (context := context or _load_training_context(spec, handle)) is None:
            raise InputError(f"{spec.name} requires a scenario to place requests on, as in Placer({agent!r}, 'paper')")
        if handle.kind == "planner":
            raise InputError(f"{spec.name} cannot place live requests: a planner needs the whole episode in advance")
        self._uses_slots = handle.method == "decide" or context.dimensions.slot_count > 1
        if handle.kind == "controller" and not self._uses_slots:
            raise InputError(
                f"{spec.name} cannot place live requests with slots=1: it observes a whole slot, so it needs decide() "
                "as its method, or a scenario with slots > 1"
            )
        self.network, self._context, self._spec, self._handle = context.network, context, spec, handle
        default_count = context.demand.requests_per_slot if context.demand else context.dimensions.max_slot_requests
        self._expected_count = default_count if requests is None else _parse_positive_count("requests", requests)
        self._parser, self._formatter = RequestParser(context), handle.make_formatter(context)
        self._seed, self._episode_index, self._is_steady = seed, 0, False
        self._restart_agent()
        self._references = np.zeros((len(self.network.object_kb), self.network.edge_clouds), np.int32)
        self._simulator: SingleSimulator | None = None
        self._placements: dict[int, tuple[Placement, Instance, int]] = {}  # by identity, with the request and action
        self._busy_ms = np.zeros(self.network.edge_clouds + self.network.directed_links)
        self._sessions: dict[Hashable, _Session] = {}
        self._next_number = 0  # of a new session

    @property
    def utilization(self) -> Array:
        """The [M] current utilization of each EC's processor. It is 0 without a frame rate."""
        return self._busy_ms[: self.network.edge_clouds] * self.network.utilization_per_ms

    @property
    def link_utilization(self) -> dict[tuple[int, int], float]:
        """The current utilization of each direction of each link that routes use, by its start and end router."""
        utilization = self._busy_ms[self.network.edge_clouds :] * self.network.utilization_per_ms
        links = self.network.routes.links.tolist()
        return {(start, end): value for (start, end), value in zip(links, utilization.tolist(), strict=True)}

    def place(self, source: int | str, moves: Mapping[int | str, float] | None = None, **work: object) -> Placement:
        """Place one request, allocate its units and cache, and return its `Placement`.

        Args:
            source: The user's router, by number or name.
            moves: The probability that the user moves to each router. By default, the user is stationary.
            **work: `compute_mcycles` and `storage_mcycles`, and optionally `objects`, `type` and `deadline_ms`.
        """
        if self._uses_slots:
            raise InputError(
                f"place() requires an online agent and one slot, got the {self._handle.kind} agent {self._spec.name} "
                f"and slots={self._context.dimensions.slot_count}: for sessions, use decide()"
            )
        request = reindex_request_types(
            self._spec, self._parser.parse_instance([{"source": source, "moves": moves, **work}])
        )
        episodes = Episodes.from_instances(
            [request.select_episode_rows(np.zeros(2, np.int64))], self._context.dimensions
        )
        simulator = self._simulator or self._handle.make_simulator(SingleSimulator, episodes, self._context)
        self._simulator = simulator
        if self._step_count >= self._expected_count or (self._step_count and not self._placements):
            self._is_steady = bool(self._placements)
            self._restart_agent()
        simulator.set_request(episodes, self._estimate_requests_left(int(simulator.state.buffers.free_units.sum())))
        with self._enter_agent_context():
            simulator.step(self._select_action(simulator))
        self._step_count += 1
        [result] = self._compute_final_results(request, simulator, simulator.step_results)
        placement = self._register_placement(result, request.requests.objects[0], self._references)
        self._placements[id(placement)] = placement, request, result["final_action"]
        return placement

    def release(self, placement: Placement) -> list[int]:
        """Free the units, cache and load of `placement`, and return the objects that its storage EC can evict."""
        if self._simulator is None or id(placement) not in self._placements:
            raise InputError(f"placement must be an unreleased result of this Placer's place(), got {placement!r}")
        (_, request, action), state = self._placements.pop(id(placement)), self._simulator.state
        objects, self._is_steady = request.requests.objects[0], True
        if request.queueing is not None:
            self._busy_ms -= request.queueing.compute_busy_ms(np.array([action]))
            self._busy_ms[self._busy_ms < _BUSY_TOLERANCE_MS] = 0
        if (i := placement.compute_ec) is None or (j := placement.storage_ec) is None:
            return []
        free_units, object_kb = state.buffers.free_units[0], self.network.object_kb
        update_allocation(free_units, state.free_kb[0], self._references, objects, object_kb, i, j, -1)
        state.cached[0, :, j] = self._references[:, j] > 0
        return [item for item in objects[objects != NONE].tolist() if not self._references[item, j]]

    def decide(
        self, sessions: Mapping[Hashable, Mapping[str, object]], down: Iterable[int] = (), slots_left: int | None = None
    ) -> SlotPlan:
        """Place one request per session for the next slot, and return the placements and migrations.

        Args:
            sessions: The arguments of `place` for each active session. A session that is absent has ended.
            down: The indices of the edge clouds that have an outage.
            slots_left: The number of remaining slots, including this one. By default max(the scenario's slots, 2).
        """
        if not self._uses_slots:
            raise InputError(
                f"decide() requires a controller or a scenario with slots > 1, got the online agent {self._spec.name} "
                "and slots=1: use place()"
            )
        if not isinstance(sessions, Mapping):
            raise InputError(f"sessions must be a mapping, got {type(sessions).__name__}")
        default_slots = max(self._context.dimensions.slot_count, 2)
        slots_left = default_slots if slots_left is None else _parse_positive_count("slots_left", slots_left)
        is_down, null_action = (
            _parse_outage_mask(down, self.network.edge_clouds),
            get_null_action(self.network.edge_clouds),
        )
        new_keys = [key for key in sessions if key not in self._sessions]
        active = {key: session for key, session in self._sessions.items() if key in sessions}  # the oldest first
        new_numbers = self._number_new_sessions(active, len(new_keys))
        active |= {key: _Session(number, 0, null_action) for key, number in zip(new_keys, new_numbers, strict=True)}
        plan, references = SlotPlan({}, []), np.zeros_like(self._references)
        if active:
            instance = reindex_request_types(self._spec, self._parser.parse_instance([sessions[key] for key in active]))
            final_results = self._run_slot(instance, active.values(), slots_left, is_down)
            for (key, session), result, objects in zip(
                active.items(), final_results, instance.requests.objects, strict=True
            ):
                plan.placements[key] = self._register_placement(result, objects, references)
                if session.age:
                    plan.migrations.extend(self._list_migrations(key, session.current_action, result["final_action"]))
                active[key] = _Session(session.number, session.age + 1, result["final_action"])
        else:
            self._busy_ms = np.zeros_like(self._busy_ms)
        self._sessions, self._references = active, references
        self._next_number = new_numbers[-1] + 1 if new_keys else self._next_number
        self._step_count += 1
        if self._handle.method != "decide" and (slots_left == 1 or self._step_count >= default_slots):
            self._restart_agent()
        return plan

    def _number_new_sessions(self, active: Mapping[Hashable, _Session], count: int) -> Sequence[int]:
        if self._handle.method == "decide":
            return range(self._next_number, self._next_number + count)
        numbers = {session.number for session in active.values()}
        return assign_session_numbers(self._context, numbers, self._next_number, count)

    def _run_slot(
        self, instance: Instance, sessions: Iterable[_Session], slots_left: int, is_down: Array
    ) -> list[SingleValues]:
        """Place the requests `instance` of `sessions` with the outages `is_down`, and return their final results."""
        number, age, current = np.array(list(sessions)).T
        simulator: Simulator
        with self._enter_agent_context():
            if self._handle.method == "decide":
                network = self.network.disable_edge_clouds(is_down)
                slot = Slot.from_instance(replace(instance, network=network), current, number, age, slots_left)
                simulator = SingleSimulator(Episodes.from_instances([slot]))
                results = run_rollout(simulator, get_plan_actions(self._controller.decide(slot), len(current)).tolist())
            else:
                simulator, results = self._episode.run_slot(instance, current, number, age, slots_left, is_down)
        return self._compute_final_results(instance, simulator, results)

    @contextlib.contextmanager
    def _enter_agent_context(self) -> Iterator[None]:
        """Run the agent's code. A `KeyError`, which may be for an absent observation key, becomes an `AgentError`."""
        try:
            with self._spec.enter_code_context():
                yield
        except KeyError as error:
            raise AgentError(f"{self._spec.name}: {describe_exception(error)}") from error

    def _restart_agent(self) -> None:
        """Start a new episode of the agent, since its internal state is valid only up to the episode length."""
        seeds = derive_agent_seeds(self._seed, np.array([self._episode_index]))
        with self._enter_agent_context():
            if self._handle.method == "decide":
                self._controller: Controller = self._handle.bind_episode(self._context, int(seeds[0]))
            elif self._uses_slots:
                self._episode = LiveEpisode(self._handle, self._context, seeds)
            else:
                self._select_action = start_online_agent(self._handle, self._context, seeds, self._formatter)
        self._episode_index, self._step_count = self._episode_index + 1, 0

    def _estimate_requests_left(self, free_units: int) -> int:
        """Return how many requests the agent should reserve `free_units` for, including the current one."""
        remaining = self._expected_count - len(self._placements)
        if not self._is_steady:
            return remaining
        if self.network.frame_rate_hz:  # The load, not the free units, limits the requests.
            return max(remaining, 1)
        load = 2 * max(self._expected_count, len(self._placements) + 1) / max(self.network.units.sum(), 1)
        return int(max(remaining, round(load * free_units / 2), 1))

    def _compute_final_results(
        self, instance: Instance, simulator: Simulator, results: Mapping[str, Array]
    ) -> list[SingleValues]:
        """Return the step `results` of the requests of `instance`, with their own queueing in place of the marginal.

        The load is that of `simulator`, whose busy times `self._busy_ms` then refers to.
        """
        columns = {name: column.ravel() for name, column in results.items()}
        if (times := instance.queueing) is not None and (buffers := simulator.state.queueing_buffers) is not None:
            self._busy_ms = buffers.busy_ms[0]
            wait_factors = compute_wait_factor(self._busy_ms * times.utilization_per_ms)
            correction_ms = times.to_matrix(columns["final_action"]) @ wait_factors - columns["queueing_ms"]
            columns |= {name: columns[name] + correction_ms for name in ("cost_ms", "delay_ms")}
        rows = zip(*(column.tolist() for column in columns.values()), strict=True)
        return [dict(zip(columns, row, strict=True)) for row in rows]

    def _register_placement(self, result: SingleValues, objects: Array, references: Array) -> Placement:
        """Return the `Placement` for the step result `result`, and increment the counts of `objects` in `references`.

        Its `objects_to_cache` excludes the objects that were already counted in `references` or `self._references`.
        """
        (i, j), missing = self._decode_action(result["final_action"]), []
        if j is not None:
            is_cached = self._references[:, j] | references[:, j]
            missing = [item for item in objects[objects != NONE].tolist() if not is_cached[item]]
            update_cache(references, objects, self.network.object_kb, j, 1)
        frames = self._parser.objective.frames
        frame_pixels = frames[result["frame"]].pixels if frames else None
        return Placement(i, j, missing, result["delay_ms"], result["cost_ms"], frame_pixels)

    def _list_migrations(self, session: Hashable, previous_action: int, action: int) -> list[Move]:
        (previous_i, previous_j), (i, j) = self._decode_action(previous_action), self._decode_action(action)
        moves = Move(session, "compute", previous_i, i), Move(session, "storage", previous_j, j)
        return [move for move in moves if move.from_ec != move.to_ec]

    def _decode_action(self, action: int) -> tuple[int | None, int | None]:
        return (None, None) if action >= self.network.cloud_action else decode_action(action, self.network.edge_clouds)


def _load_training_context(spec: AgentSpec, handle: AgentHandle) -> Context | None:
    """Return the context that the checkpoint of `spec` was trained in, or None if that is unknown or a family."""
    # A built-in learner's checkpoint contains its network, and then needs no file of the scenario.
    if isinstance(handle.agent, CheckpointPolicy) and (context := handle.agent.default_context):
        return context
    world = spec.load_training_world()
    return Context.from_world(world) if world and not world.padding else None


def _is_integer(value: object) -> TypeIs[int | np.integer]:
    return isinstance(value, int | np.integer) and not isinstance(value, bool)


def _parse_positive_count(name: str, value: object) -> int:
    if not _is_integer(value) or not 1 <= value <= limits.MAX_MAGNITUDE:
        raise InputError(f"{name} must be an integer from 1 to {limits.MAX_MAGNITUDE:,.0f}, got {value!r:.60}")
    return int(value)


def _parse_outage_mask(down: Iterable[int], edge_cloud_count: int) -> Array:
    if not isinstance(down, Iterable):
        raise InputError(f"down must be a list of edge cloud indices, got {down!r:.60}")
    is_down = np.zeros(edge_cloud_count, bool)
    for ec in down:
        if not _is_integer(ec):
            raise InputError(f"down must contain edge cloud indices, got {ec!r}")
        check_index("down", int(ec), edge_cloud_count, "edge cloud")
        is_down[ec] = True
    return is_down
