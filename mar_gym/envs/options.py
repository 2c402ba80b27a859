"""Validation of the constructor arguments and `reset` options that all environment classes share."""

import inspect
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from os import PathLike
from typing import Any

import numpy as np

from mar_gym.common.arrays import Array
from mar_gym.common.errors import InputError, format_suggestion
from mar_gym.envs.formats import OBSERVATION_FORMATS, ObservationFormatter
from mar_gym.envs.spaces import Classes
from mar_gym.generators.rng import SPLITS, Split
from mar_gym.generators.sampler import FamilySampler, Sampler
from mar_gym.problem.action_encoding import get_cloud_action
from mar_gym.problem.episodes import Episodes
from mar_gym.problem.instance import Instance, ProblemDimensions
from mar_gym.problem.instance_io import load_instance
from mar_gym.rendering.scene import Scene
from mar_gym.scenarios.config import Scenario
from mar_gym.scenarios.world import ScenarioLike, make_world
from mar_gym.simulator.observation_schema import ObservationFlags, declare_observation
from mar_gym.simulator.simulator import Simulator

type EnvScenario = ScenarioLike | Sampler | FamilySampler | None

RENDER_MODES = ["rgb_array", "ansi"]
_REWARD_KEYS = {"regret": "regret", "cost": "cost_ms", "delay": "delay_ms"}


class UnknownArgumentError(InputError, TypeError):
    """An unknown keyword argument. TorchRL tries `frameskip`, and relies on Python's `TypeError` and its wording."""


@dataclass(frozen=True)
class EnvOptions:
    """The validated arguments of an environment."""

    source: Sampler | Instance  # in a family, the one with the most edge clouds
    family: FamilySampler | None
    dimensions: ProblemDimensions
    allow_cloud: bool
    flags: ObservationFlags
    reward_key: str  # The reward is the negative of this step result.
    render_mode: str | None
    formatter: ObservationFormatter

    @classmethod
    def from_arguments(
        cls,
        scenario: EnvScenario = None,
        instance: Instance | str | PathLike[str] | None = None,
        allow_cloud: bool = False,
        observe_slot: bool = False,
        observe_graph: bool = False,
        observe_moves: bool = False,
        observation_format: str = "plain",
        reward: str = "regret",
        split: Split | None = None,
        render_mode: str | None = None,
        default_scenario: str = "paper",
        **fields: object,
    ) -> EnvOptions:
        """Validate the arguments that `PlacementEnv` documents. `fields` override those of `scenario`."""
        flags = ObservationFlags(observe_slot, observe_graph, observe_moves)
        for name, flag in ("allow_cloud", allow_cloud), *flags._asdict().items():
            if flag not in (True, False):
                raise InputError(f"{name} must be True or False, got {flag!r}")
        _check_field_names(fields)
        check_choice("reward", reward, _REWARD_KEYS)
        check_choice("split", split or "train", SPLITS)
        check_choice("observation_format", observation_format, OBSERVATION_FORMATS)
        check_choice("render_mode", render_mode or "ansi", RENDER_MODES)
        source = _resolve_episode_source(scenario, instance, split, default_scenario, fields)
        family, source = (source, source.largest_sampler) if isinstance(source, FamilySampler) else (None, source)
        layout = family.padding if family else source.network
        dimensions = family.padding.dimensions if family else source.dimensions
        allow_cloud, flags = bool(allow_cloud), ObservationFlags(*map(bool, flags))
        schema = declare_observation(layout, dimensions, *flags)
        formatter = ObservationFormatter(observation_format, schema, get_cloud_action(layout.edge_clouds) + allow_cloud)
        reward_key = _REWARD_KEYS[reward]
        return cls(source, family, dimensions, allow_cloud, flags, reward_key, render_mode, formatter)

    @property
    def has_user_models(self) -> bool:
        """Whether drawing the episodes of `source` may call a user's delay or cost model."""
        return not isinstance(self.source, Sampler) or bool(self.source.user_models)

    def draw_episodes(self, seeds: Array, indices: Array) -> Iterator[tuple[Episodes, Array]]:
        """Draw episode `indices[k]` of the seed `seeds[k]` for each index k.

        Yield one pair per network: the episodes on that network, and the array of their indices k.
        """
        if self.family:
            sampler_indices = self.family.draw_sampler_indices(seeds, indices)
            order = np.argsort(sampler_indices, kind="stable")
            distinct_indices, starts = np.unique(sampler_indices[order], return_index=True)
            for sampler_index, rows in zip(distinct_indices.tolist(), np.split(order, starts[1:]), strict=True):
                yield self.family.samplers[sampler_index].draw_episodes(seeds[rows], indices[rows]), rows
        elif isinstance(self.source, Sampler):
            yield self.source.draw_episodes(seeds, indices), np.arange(len(seeds))
        else:
            starts, time_s = np.zeros(len(seeds), np.int64), np.full(len(seeds), np.nan)
            request_counts = np.full(len(seeds), self.source.episode_requests)
            yield Episodes(self.source, starts, request_counts, time_s, self.dimensions), np.arange(len(seeds))

    def make_simulator[Result: Simulator](self, simulator_class: type[Result], **arguments: Any) -> Result:
        """Return a `simulator_class` with these options and `arguments`, initialized with a placeholder episode."""
        placeholder, _ = next(self.draw_episodes(np.zeros(1, np.uint64), np.zeros(1, np.int64)))
        return simulator_class(
            placeholder,
            padding=self.family.padding if self.family else None,
            allow_cloud=self.allow_cloud,
            cloud_in_mask=self.allow_cloud,
            flags=self.flags,
            **arguments,
        )

    def make_action_space(self) -> Classes:
        """Return a new unbatched action space of M² actions for M ECs, plus the cloud action if `allow_cloud`."""
        return Classes(self.formatter.mask_size)

    def render_episode(self, simulator: Simulator, episode: int) -> Array | str | None:
        """Render the episode at batch index `episode` of `simulator` in `render_mode`."""
        if self.render_mode is None:
            return None
        scene = Scene.from_simulator(simulator, episode)
        if self.render_mode == "ansi":
            return scene.render_text()
        from mar_gym.rendering.viewer import render_rgb_array  # matplotlib is slow to import.

        return render_rgb_array(scene)


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    """Raise `InputError` if `value`, the value of the argument `name`, is not in `choices`."""
    if value not in choices:
        raise InputError(f"{name}: unknown value {value!r}: {format_suggestion(str(value), choices)}")


def check_reset_options(options: Mapping[str, object] | None, supported: tuple[str, ...] = ()) -> None:
    """Raise `InputError` if the `options` argument of `reset` contains a key that is not in `supported`."""
    if unknown := [repr(name) for name in options or () if name not in supported]:
        raise InputError(
            f"reset: unsupported option {', '.join(unknown)}: pass scenario fields or an instance to "
            "gymnasium.make instead"
        )


def _check_field_names(names: Iterable[str]) -> None:
    """Raise `UnknownArgumentError` for the first of `names` that is not a scenario field."""
    for name in names:
        if name not in Scenario.model_fields:
            parameters = inspect.signature(EnvOptions.from_arguments).parameters
            hint = format_suggestion(name, [*parameters, *Scenario.model_fields])
            raise UnknownArgumentError(f"unexpected keyword argument {name!r}, which is an unknown field: {hint}")


def _resolve_episode_source(
    scenario: EnvScenario,
    instance: Instance | str | PathLike[str] | None,
    split: Split | None,
    default_scenario: str,
    fields: dict[str, object],
) -> Sampler | FamilySampler | Instance:
    if instance is not None:
        requested = [name for name, value in (("scenario", scenario), ("split", split)) if value is not None]
        if unused := [*fields, *requested]:
            raise InputError(f"instance cannot be combined with these arguments: omit {', '.join(unused)}")
        return instance.validate() if isinstance(instance, Instance) else load_instance(instance)
    if isinstance(scenario, Sampler | FamilySampler):
        if unused := list(fields) if split in (None, scenario.split) else [*fields, "split"]:
            raise InputError(
                f"a sampler cannot be combined with these arguments: omit {', '.join(unused)}, or pass a scenario"
            )
        return scenario
    return make_world(scenario or default_scenario, **fields).get_episode_source(split or "train")
