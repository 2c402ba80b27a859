"""A check of a new agent against the contract that the evaluation loop relies on."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from mar_gym.agents.adapters.introspection import AgentHandle
from mar_gym.agents.base import AgentError, Context
from mar_gym.agents.evaluation.rollout import run_episodes
from mar_gym.agents.registry import find_agent
from mar_gym.agents.spec import AgentSpec
from mar_gym.agents.training.train import TrainingConfig, train_agent
from mar_gym.generators.rng import derive_agent_seeds
from mar_gym.problem.episodes import Episodes
from mar_gym.problem.padding import Padding
from mar_gym.scenarios.presets import PRESETS
from mar_gym.scenarios.world import ScenarioLike, World, make_world
from mar_gym.simulator.observation_schema import declare_observation

_EPISODE_COUNT = 4
# The presets and overrides that are tried in this order. The last one has the observation keys of all the others.
_DEFAULT_SCENARIOS: list[tuple[str, dict[str, object]]] = [
    ("paper", {}),
    ("sessions", {"slots": 6}),
    ("mixed", {}),
    ("queueing", {}),
    ("sessions-mixed", {"slots": 6}),
    ("sessions-queueing", {"slots": 6}),
    ("sessions-queueing", {"slots": 6, "request_types": PRESETS["mixed"]["request_types"]}),
]
_DETERMINISM_HINT = "draw random numbers from `rng` or `seeds`, and keep each episode's state in a class"


def check_agent(agent: object, scenario: ScenarioLike | None = None, **options: object) -> None:
    """Check that an agent returns legal actions, is reproducible, and shares no state between episodes.

    The agent must also handle an overloaded network, outages, and episodes of unequal length.

    Args:
        agent: A function, class or object, a registered name, or `file.py:name`. A learner is trained first.
        scenario: The scenario to run. The default is the one that a checkpoint records. Otherwise it is `paper`, or
            a small scenario with sessions, request types or queueing if the agent reads their observation keys.
        **options: The agent's options, such as a learner's training options.

    Raises:
        AgentError: If the agent fails a check.
    """
    spec = find_agent(agent).with_options(options)
    if world := spec.load_training_world() if scenario is None else make_world(scenario):
        _check_agent_in_world(spec, world, options)
        return
    metadata = spec.checkpoint.metadata if spec.checkpoint else {}
    required_keys = {"slots_left"} if spec.kind == "controller" or metadata.get("slots", 1) > 1 else set()
    required_keys |= {"utilization"} if metadata.get("has_queueing") else set()
    last_error = None
    for preset, fields in _DEFAULT_SCENARIOS:
        world = make_world(preset, **fields)
        absent_keys = {
            name for name, key in declare_observation(world.network, world.dimensions).items() if not key.is_observed
        }
        if required_keys & absent_keys:
            continue
        try:
            _check_agent_in_world(spec, world, options)
        except AgentError as error:
            # The message is all that remains of a `KeyError` in a job, such as a learner's validation.
            if not (missing_keys := {name for name in absent_keys if repr(name) in str(error)}):
                raise
            required_keys, last_error = required_keys | missing_keys, error
        else:
            return
    assert last_error is not None
    raise last_error


def _check_agent_in_world(spec: AgentSpec, world: World, options: Mapping[str, object]) -> None:
    spec = spec.select_implementation(world.dimensions)
    if spec.kind == "learner":
        spec.reject_ineffective_options(options)
        spec = train_agent(spec, world, TrainingConfig(options=options))
    handle, validation_world = spec.load_handle(), world.members("validation")[0]
    try:
        with spec.enter_code_context():
            _check_determinism(handle, validation_world, world.padding)
            _check_overload_handling(handle, validation_world, world.padding)
    except AgentError as error:
        raise AgentError(f"{spec.name}: {error}") from error


def _check_determinism(handle: AgentHandle, world: World, padding: Padding | None) -> None:
    """Run episodes of unequal length twice as a batch, then individually in reverse order, and compare the actions."""
    context = replace(Context.from_world(world), padding=padding)
    seeds = derive_agent_seeds(0, np.arange(_EPISODE_COUNT))
    instances = [
        instance.select_requests(slice(max(len(instance.requests) - index, 1)))
        for index, instance in enumerate(world.samplers["validation"].episodes(_EPISODE_COUNT))
    ]

    def collect_actions(start: int, stop: int) -> list[int]:
        episodes = Episodes.from_instances(instances[start:stop], context.dimensions)
        return list(run_episodes(handle, episodes, context, seeds[start:stop], start).final_action)

    batch_actions = collect_actions(0, _EPISODE_COUNT)
    if batch_actions != collect_actions(0, _EPISODE_COUNT):
        raise AgentError(f"the agent's actions differ in a second run with the same seeds: {_DETERMINISM_HINT}")
    single_actions = [collect_actions(index, index + 1) for index in reversed(range(_EPISODE_COUNT))]
    if batch_actions != [action for actions in reversed(single_actions) for action in actions]:
        raise AgentError(f"the agent's actions differ between a single episode and a batch: {_DETERMINISM_HINT}")


def _check_overload_handling(handle: AgentHandle, world: World, padding: Padding | None) -> None:
    """Run episodes with at most one unit on each EC, and with outages if there is more than one slot."""
    outages = {"failure_rate": 0.3} if world.dimensions.slot_count > 1 else {}
    world = make_world(world, units=min(world.scenario.units, 1), **outages)
    context = replace(Context.from_world(world), padding=padding)
    seeds = derive_agent_seeds(0, np.arange(_EPISODE_COUNT))
    run_episodes(handle, world.samplers["validation"].episodes(_EPISODE_COUNT), context, seeds)
