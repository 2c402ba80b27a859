"""Construction of the test `EpisodeSet`, by sampling from a `World` or by loading instance files."""

import math
from collections.abc import Sequence
from os import PathLike
from pathlib import Path

from mar_gym.agents.evaluation.episode_sets import EpisodeSet
from mar_gym.common.atomic_output import require_complete_directory
from mar_gym.common.errors import InputError
from mar_gym.problem.instance import Instance
from mar_gym.problem.instance_io import load_instance
from mar_gym.scenarios.instance_directory import load_demand_world
from mar_gym.scenarios.world import World
from mar_gym.solvers.estimates import estimate_episode_count

type InstancesLike = str | PathLike[str] | Sequence[Instance | str | PathLike[str]]

_SOLVER_BUDGET_S = 30
_MIN_EPISODES = 5


def draw_test_episodes(world: World, episode_count: int | None, seed: int) -> EpisodeSet:
    """Sample `episode_count` test episodes from `world` with `seed`, by default `estimate_test_episode_count`."""
    episode_count = estimate_test_episode_count(world) if episode_count is None else episode_count
    return EpisodeSet.from_world(world, "test", episode_count, seed)


def estimate_test_episode_count(world: World) -> int:
    """Return the default number of test episodes of `world`, which the solver solves in about `_SOLVER_BUDGET_S`."""
    samplers = world.list_samplers("test")
    max_episodes = 400 if world.scenario.slots == 1 else 100
    # Each network of a family gets the same number of episodes.
    budget_s = _SOLVER_BUDGET_S / len(samplers)
    bounds = math.ceil(_MIN_EPISODES / len(samplers)), math.ceil(max_episodes / len(samplers))
    return len(samplers) * min(estimate_episode_count(sampler, budget_s, *bounds) for sampler in samplers)


def load_stored_episodes(
    instances: InstancesLike, seed: int, world: World | None
) -> tuple[EpisodeSet, list[str], World | None]:
    """Load `instances` as an episode set with `seed`, and return it with the episode names and the demand `World`.

    The demand `World` is `world` if that is set. Otherwise it is the scenario stored with the instance files, or None
    if no stored scenario matches the instances. The episodes of a sequence are named by their index in it.
    """
    demand_world = world
    if isinstance(instances, str | PathLike):
        instances_by_name = _load_instance_files(Path(instances))
        demand_world = world or load_demand_world(Path(instances))
    else:
        instances_by_name = {str(index): _load_list_item(index, item) for index, item in enumerate(instances)}
    episodes = EpisodeSet.from_instances(list(instances_by_name.values()), seed, demand_world)
    if world and not episodes.has_demand:
        raise InputError(
            "scenario must have the same network and cost model as instances to provide their demand: "
            "pass the scenario that generated them, or omit scenario"
        )
    names = list(instances_by_name)
    episode_names = [names[index] for index in episodes.instance_indices]
    return episodes, episode_names, demand_world if episodes.has_demand else None


def _load_list_item(index: int, item: object) -> Instance:
    if isinstance(item, str | PathLike):
        return load_instance(item)
    if not isinstance(item, Instance):
        raise InputError(f"instances[{index}] must be an Instance or the path of an instance file, got {item!r:.60}")
    return item


def _load_instance_files(path: Path) -> dict[str, Instance]:
    require_complete_directory(path)
    files = sorted(file for file in path.iterdir() if file.suffix.lower() == ".json") if path.is_dir() else [path]
    if not files:
        raise InputError(f"the directory {path} contains no .json instance file")
    return {file.name: load_instance(file) for file in files}
