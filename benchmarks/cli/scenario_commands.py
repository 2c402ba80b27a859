"""The commands `instances`, `solve`, `scenario show` and `scenario init`."""

import json
import logging
import shlex
from pathlib import Path
from typing import Annotated

import typer

import mar_gym
from mar_gym.benchmarks.cli.arguments import (
    SCENARIO_HELP,
    JsonOption,
    ScenarioOption,
    SeedOption,
    SetOption,
    SolverOption,
    TimeLimitOption,
    build_world,
)
from mar_gym.benchmarks.cli.printing import redirect_output_to_stderr


def export_instances(
    output_directory: Annotated[Path, typer.Option("--out", metavar="DIR", help="The output directory.")],
    scenario: ScenarioOption = "paper",
    assignments: SetOption = None,
    instance_count: Annotated[
        int, typer.Option("--count", min=1, max=1_000_000, metavar="N", help="The number of instances.")
    ] = 10,
    seed: SeedOption = 0,
) -> None:
    """Write test episodes as JSON instance files."""
    paths = mar_gym.write_instances(build_world(scenario, assignments), instance_count, output_directory, seed)
    print(f"Wrote {len(paths)} instances to {output_directory}")


def solve_instance(
    file: Annotated[Path, typer.Argument(help="An instance file.")],
    solver: SolverOption = "exact",
    time_limit: TimeLimitOption = None,
    seed: SeedOption = 0,
    as_json: JsonOption = False,
) -> None:
    """Find the minimum-cost placement for one instance."""
    from mar_gym.benchmarks.reporting.score_tables import build_solution_table

    instance = mar_gym.load_instance(file)
    with redirect_output_to_stderr():
        solution = mar_gym.solvers.solve(instance, solver, time_limit_s=time_limit, seed=seed)
    if as_json:
        print(json.dumps(vars(solution) | {"actions": solution.actions.tolist()}))
    else:
        print(build_solution_table(instance, solution).to_text())


def show_scenario(
    scenario: Annotated[str, typer.Argument(metavar="S", help=SCENARIO_HELP)] = "paper",
    assignments: SetOption = None,
    map_path: Annotated[
        Path | None, typer.Option("--map", metavar="FILE", help="Also draw the map, as PNG, SVG or PDF.")
    ] = None,
) -> None:
    """Print the resolved fields of a scenario and its expected load."""
    logging.getLogger("mar_gym").setLevel(logging.WARNING)  # the description already includes the readers' notes
    world = build_world(scenario, assignments)
    if map_path:
        mar_gym.save_map(world, map_path)
    print(mar_gym.describe_scenario(world), end="")


def init_scenario(
    file: Annotated[Path, typer.Argument(help="The file to write.")] = Path("scenario.toml"),
    preset: Annotated[str, typer.Option(metavar="NAME", help="The preset that the file is based on.")] = "paper",
) -> None:
    """Write a scenario file in which every field is documented and commented out."""
    mar_gym.write_scenario_template(file, preset)
    print(f"Wrote {file}. Edit it, then run: mar-gym scenario show {shlex.quote(str(file))}")
