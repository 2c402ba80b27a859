"""Writing of instance files to a directory, and loading of the scenario in its `demand.toml`."""

import logging
import os
from os import PathLike
from pathlib import Path

from mar_gym.common.atomic_output import write_file_atomically, write_output_directory
from mar_gym.common.errors import InputError
from mar_gym.common.parallel import make_progress_bar
from mar_gym.problem.instance_io import format_instance
from mar_gym.scenarios.config import Scenario
from mar_gym.scenarios.description import format_toml
from mar_gym.scenarios.loader import load_scenario, serialize_scenario
from mar_gym.scenarios.world import ScenarioLike, World, make_world

log = logging.getLogger(__name__)

DEMAND_FILE = "demand.toml"


def write_instances(scenario: ScenarioLike, count: int, out: str | PathLike[str], seed: int = 0) -> list[Path]:
    """Write the first test episodes of a scenario, which `evaluate` also uses, as JSON instance files.

    Args:
        scenario: A preset name, the path of a TOML file, a `Scenario` or a `World`. It must have a single network.
        count: The number of episodes.
        out: The output directory.
        seed: The seed of the episodes.

    Returns:
        The paths of the instance files.
    """
    world, directory = make_world(scenario), Path(out)
    world.instance(0, seed)  # an invalid seed or a family fails before the directory is created
    names = [f"instance-{index:0{max(len(str(count)), 4)}}.json" for index in range(count)]
    with write_output_directory(directory, ["instance-*.json", DEMAND_FILE]) as staging_directory:
        with make_progress_bar("Writing instances", count) as bar:
            for index, name in enumerate(names):
                instance = world.instance(index, seed).validate()
                write_file_atomically(staging_directory / name, format_instance(instance))
                bar.update()
        if is_serializable(world.scenario):
            write_file_atomically(staging_directory / DEMAND_FILE, _format_demand_toml(world.scenario, directory))
    return [directory / name for name in names]


def _format_demand_toml(scenario: Scenario, directory: Path) -> str:
    """Return the content of the scenario file for `scenario`, with paths relative to `directory`."""
    fields = serialize_scenario(scenario)
    for name in {"topology", "trace", "users"} & fields.keys():
        if name != "topology" or Path(fields[name]).is_file():
            fields[name] = _make_paths_relative(fields[name], directory)
    return f"# The scenario from which these instances were drawn.\n{format_toml(fields)}"


def _make_paths_relative(paths: str | list[str], directory: Path) -> str | list[str]:
    if isinstance(paths, list):
        return [os.path.relpath(path, directory) for path in paths]
    return os.path.relpath(paths, directory)


def load_demand_world(instances: Path) -> World | None:
    """Build the `World` of the `DEMAND_FILE` that accompanies `instances`, an instance file or instance directory.

    Return None if the scenario is missing or invalid, or refers to code. Loading instances never runs code.
    """
    path = (instances if instances.is_dir() else instances.parent) / DEMAND_FILE
    if not path.exists():
        return None
    try:
        scenario = load_scenario(path)
        return make_world(scenario) if is_serializable(scenario) else None
    except InputError as error:
        log.warning("the instances are evaluated without their demand: %s", error)
        return None


def is_serializable(scenario: Scenario) -> bool:
    """Return whether `scenario` contains no code and no in-memory object, so that a TOML file can store it."""
    sources = scenario.topology, scenario.trace, scenario.users
    has_only_paths = all(isinstance(source, str | Path | list | None) for source in sources)
    return has_only_paths and scenario.delay_model is None and scenario.migration_model is None and not scenario.costs
