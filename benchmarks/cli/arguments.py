"""The Typer option types that several commands share, and the parser for `NAME=VALUE` arguments."""

import re
import tomllib
from typing import TYPE_CHECKING, Annotated, Any

import typer

import mar_gym
from mar_gym.common.errors import InputError
from mar_gym.scenarios.overrides import expand_dotted_keys

if TYPE_CHECKING:
    from mar_gym.scenarios.world import World

SCENARIO_HELP = "A preset such as paper, crowded, frames, mixed, metro, sessions or networks, or a TOML file."
ScenarioOption = Annotated[str, typer.Option(metavar="S", help=SCENARIO_HELP)]
SetOption = Annotated[
    list[str] | None, typer.Option("--set", metavar="FIELD=VALUE", help="Override a scenario field. Repeatable.")
]
SeedOption = Annotated[
    int, typer.Option(min=0, metavar="K", help="The random seed. The same seed gives the same result.")
]
SolverOption = Annotated[
    str,
    typer.Option(
        metavar="NAME", help="The solver: exact, search, scipy, cvxpy, or cvxpy:BACKEND such as cvxpy:GUROBI."
    ),
]
TimeLimitOption = Annotated[
    float | None,
    typer.Option(metavar="SECONDS", help="The time limit per instance. The default is a deterministic work limit."),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print the result as one JSON document.")]
WorkersOption = Annotated[
    int | None,
    typer.Option(min=1, metavar="N", help="The number of processes. By default, long jobs use all cores."),
]
RayOption = Annotated[str | None, typer.Option(metavar="ADDRESS", help="The address of a Ray cluster to run on.")]


def parse_assignments(assignments: list[str] | None) -> dict[str, Any]:
    """Parse `assignments` of the form `NAME=VALUE`. A value that is not valid TOML is kept as a string."""
    values: dict[str, Any] = {}
    for assignment in assignments or ():
        name, separator, text = (part.strip() for part in assignment.partition("="))
        if not (name and separator):
            raise InputError(f"an assignment must have the form NAME=VALUE, got {assignment!r}")
        try:
            values[name] = tomllib.loads(f"value = {text}")["value"]
        except tomllib.TOMLDecodeError:
            if text.startswith("[") or re.fullmatch(r"[\d.]+(,[\d.]+)+", text):
                raise InputError(
                    f"{name} must be a valid TOML list, got {text!r}: "
                    """write a list as 'NAME=[20, 30]' or 'NAME=["Bonn", "Ulm"]'"""
                ) from None
            values[name] = text
    return values


def build_world(scenario: str, assignments: list[str] | None, **overrides: object) -> World:
    """Build the `World` of `scenario`, applying the `--set` values in `assignments` and then `overrides`."""
    return mar_gym.make_world(scenario, **expand_dotted_keys(parse_assignments(assignments)) | overrides)
