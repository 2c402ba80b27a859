"""Construction of the `EvaluationConfig` (test episodes and agents) for each `StudyPoint`."""

import functools
import json
from collections.abc import Iterator, Sequence
from typing import Any

from mar_gym.agents.evaluation.episode_sets import EpisodeSet
from mar_gym.agents.evaluation.rollout_jobs import make_optimum_spec
from mar_gym.agents.registry import find_agent, load_checkpoint, resolve_checkpoint
from mar_gym.agents.spec import AgentSpec
from mar_gym.benchmarks.evaluation.agent_configs import AgentRunConfig, check_option_agent_names, get_agent_options
from mar_gym.benchmarks.evaluation.episode_selection import (
    draw_test_episodes,
    estimate_test_episode_count,
    load_stored_episodes,
)
from mar_gym.benchmarks.evaluation.evaluator import EvaluationConfig
from mar_gym.benchmarks.studies.definition import AgentEntry, Study, StudyPoint
from mar_gym.common.errors import InputError
from mar_gym.scenarios.config import Scenario
from mar_gym.scenarios.loader import reject_ineffective_fields
from mar_gym.scenarios.world import World, resolve_world

_SEED_PLACEHOLDER = "{seed}"


class EvaluationConfigBuilder:
    """Builds an `EvaluationConfig` for each point of `study`, and caches the loaded agents and worlds."""

    def __init__(self, study: Study) -> None:
        self._study = study
        self._worlds: dict[str, tuple[World, dict[str, str]]] = {}
        self._find_agent = functools.cache(lambda reference: find_agent(study.resolve_agent_reference(reference)))
        self._find_checkpoint_spec = functools.cache(self._load_checkpoint_spec)

    def build_config(self, point: StudyPoint) -> EvaluationConfig:
        """Return the `EvaluationConfig` with the episodes and the agents of `point`."""
        study, experiment = self._study, point.experiment
        entries = [entry for item in study.experiments for entry in item.agents if entry.agent]
        specs = [(entry.name, self._find_agent(entry.agent)) for entry in entries]
        check_option_agent_names(experiment.options, specs, study.name)
        if experiment.instances:
            world = self._get_test_world(point) if experiment.has_scenario else None
            episodes, _, world = load_stored_episodes(study.directory / experiment.instances, experiment.seed, world)
        else:
            world = self._get_test_world(point)
            episodes = draw_test_episodes(world, experiment.episodes, experiment.seed)
        agents = [agent for entry in experiment.agents for agent in self._iter_agent_configs(entry, point, world)]
        return EvaluationConfig(episodes, agents, make_optimum_spec())

    def build_validation_config(self, point: StudyPoint, agent_name: str) -> EvaluationConfig:
        """Return the `EvaluationConfig` of the agent `agent_name` alone, on the validation episodes of `point`."""
        experiment, world = point.experiment, self._get_test_world(point)
        entry = experiment.agents[experiment.agent_names.index(agent_name)]
        episode_count = max(experiment.episodes or estimate_test_episode_count(world), len(world.members("validation")))
        episodes = EpisodeSet.from_world(world, "validation", episode_count, experiment.seed)
        return EvaluationConfig(
            episodes, list(self._iter_agent_configs(entry, point, world)), None, is_test=False, with_outage_cost=False
        )

    def reject_ineffective_fields(self, points: Sequence[StudyPoint]) -> None:
        """Raise an `InputError` for a scenario field that has no effect at any of the `points` of one experiment."""
        scenarios = [self._study.get_test_scenario(point) for point in points if point.experiment.has_scenario]
        resolved = [self._resolve_world(*scenario) for scenario in scenarios]
        for name, reason in (item for _, ineffective in resolved for item in ineffective.items()):
            if all(name in ineffective or _has_default_value(world, name) for world, ineffective in resolved):
                reject_ineffective_fields({name: reason})

    def get_scenario_overrides(self, point: StudyPoint) -> dict[str, Any]:
        """Return the scenario fields of `point` that differ from the defaults."""
        if not point.experiment.has_scenario:
            return {}
        return self._get_test_world(point).scenario.model_dump(mode="json", exclude_defaults=True)

    def _iter_agent_configs(
        self, entry: AgentEntry, point: StudyPoint, world: World | None
    ) -> Iterator[AgentRunConfig]:
        """Yield one config of `entry` for each training seed, or a single one if the seed has no effect."""
        experiment, arguments = point.experiment, entry.args | point.get_swept_values("args", entry.name)
        if entry.checkpoint and arguments:
            raise InputError(
                f"{entry.name}: args cannot be combined with checkpoint, which stores its training arguments, "
                f"got args={arguments}: omit args"
            )
        swept_options = point.get_swept_values("options", entry.name)

        def build_agent_config(seed: int | None, world: World | None) -> AgentRunConfig:
            if entry.checkpoint:
                spec = self._find_checkpoint_spec(_substitute_seed(entry.checkpoint, seed), entry.agent)
            else:
                spec = self._find_agent(entry.agent).with_arguments(_substitute_seed(arguments, seed))
            options = get_agent_options(entry.name, spec, experiment.options, swept_options)
            return AgentRunConfig(entry.name, spec.with_options(options), options, seed, world)

        example = build_agent_config(experiment.training_seeds[0], world)
        is_learner = example.spec.kind == "learner"
        if entry.train_on and not is_learner:
            raise InputError(f"{entry.name} is not a learner and accepts no train_on, got {entry.train_on!r}: omit it")
        if train_on := entry.train_on or experiment.train_on:
            training_world = self._get_training_world(point, train_on)
            world = training_world if is_learner else world
        if world and not swept_options:  # A swept option may disable another option at only some points.
            example.spec.select_implementation(world.dimensions).reject_ineffective_options(example.options)
        has_placeholder = _SEED_PLACEHOLDER in entry.checkpoint + json.dumps(arguments)
        depends_on_seed = has_placeholder or (is_learner and example.spec.depends_on_seed)
        for seed in experiment.training_seeds if depends_on_seed else [None]:
            yield build_agent_config(seed, world)

    def _load_checkpoint_spec(self, path: str, learner: str) -> AgentSpec:
        checkpoint = load_checkpoint(self._study.directory / path)
        return resolve_checkpoint(checkpoint, self._find_agent(learner) if learner else None)

    def _get_test_world(self, point: StudyPoint) -> World:
        return self._resolve_world(*self._study.get_test_scenario(point))[0]

    def _get_training_world(self, point: StudyPoint, train_on: str | dict[str, Any]) -> World:
        world, ineffective = self._resolve_world(*self._study.get_training_scenario(point, train_on))
        if isinstance(train_on, dict) and "scenario" not in train_on:
            # The fields inherited from the experiment are checked with its points.
            inherited = point.experiment.set.keys() - train_on
            ineffective = {name: reason for name, reason in ineffective.items() if name not in inherited}
        reject_ineffective_fields(ineffective)
        return world

    def _resolve_world(self, scenario: str, fields: dict[str, Any]) -> tuple[World, dict[str, str]]:
        """Return the cached world of `scenario` and `fields`, and a dict that maps ineffective fields to reasons."""
        if (key := repr((scenario, fields))) not in self._worlds:
            self._worlds[key] = resolve_world(scenario, fields)
        return self._worlds[key]


def _has_default_value(world: World, dotted_key: str) -> bool:
    """Return whether the top-level scenario field of `dotted_key` has its default value in `world`."""
    name = dotted_key.partition(".")[0]
    return bool(world.scenario.to_json().get(name) == Scenario().to_json().get(name))


def _substitute_seed(value: Any, seed: int | None) -> Any:
    """Replace `{seed}` in the strings of the JSON `value`. A string equal to `{seed}` becomes the int `seed`."""
    if isinstance(value, dict):
        return {key: _substitute_seed(item, seed) for key, item in value.items()}
    if isinstance(value, list):
        return [_substitute_seed(item, seed) for item in value]
    if value == _SEED_PLACEHOLDER:
        return seed
    return value.replace(_SEED_PLACEHOLDER, str(seed)) if isinstance(value, str) else value
