"""The commands `demo`, `evaluate`, `study`, `replay` and `speed`. Each docstring is the help text of its command."""

import time
from pathlib import Path
from typing import Annotated

import typer

import mar_gym
from mar_gym.benchmarks.cli import arguments, printing
from mar_gym.common.errors import InputError
from mar_gym.common.garbage_collection import preload_modules


def run_demo(
    topology: Annotated[
        str | None, typer.Option(metavar="T", help="A topology name, such as sndlib/germany50, or a topology file.")
    ] = None,
    out: Annotated[Path, typer.Option(metavar="DIR", help="The output directory.")] = Path("runs/demo"),
    scenario: arguments.ScenarioOption = "paper",
    fields: arguments.SetOption = None,
    workers: arguments.WorkersOption = None,
) -> None:
    """Label episodes, train the learners and compare all agents, in one or two minutes."""
    world = arguments.build_world(scenario, fields, **({"topology": topology} if topology else {}))
    printing.print_evaluation(lambda: mar_gym.benchmarks.run_demo(world, out, mar_gym.Pool(workers)), out)


def evaluate_agents(
    agents: Annotated[
        list[str],
        typer.Argument(
            metavar="AGENT...", help="A registered name, a checkpoint, or file.py:name. A learner is trained first."
        ),
    ],
    scenario: Annotated[
        str | None, typer.Option(metavar="S", help=f"{arguments.SCENARIO_HELP} The default is paper.")
    ] = None,
    fields: arguments.SetOption = None,
    episodes: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="The default is 400 episodes, or fewer if solving is slow.")
    ] = None,
    seed: arguments.SeedOption = 0,
    instances: Annotated[
        Path | None,
        typer.Option(metavar="PATH", help="An instance file or directory. --scenario then supplies their demand."),
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The output directory. The default is a new one in runs.")
    ] = None,
    requests: Annotated[
        str | None, typer.Option(metavar="FORMAT", help="Also write a row for each request, as parquet or csv.")
    ] = None,
    option: Annotated[
        list[str] | None,
        typer.Option(metavar="AGENT.NAME=VALUE", help="A learner's option, such as lstm.epochs=10. Repeatable."),
    ] = None,
    optimum: Annotated[bool, typer.Option(help="Whether to solve each episode, to compute the gap.")] = True,
    online_bound: Annotated[
        bool, typer.Option("--online-bound", help="Add the gap to a bound for agents that cannot observe later slots.")
    ] = False,
    solver: arguments.SolverOption = "exact",
    time_limit: arguments.TimeLimitOption = None,
    as_json: arguments.JsonOption = False,
    workers: arguments.WorkersOption = None,
    ray: arguments.RayOption = None,
) -> None:
    """Compare agents on the same episodes."""
    preload_modules("mar_gym.benchmarks.api", "mar_gym.benchmarks.reporting.tensorboard")
    out = out or Path("runs", time.strftime("evaluate-%Y%m%d-%H%M%S"))

    def run_evaluation() -> mar_gym.benchmarks.Evaluation:
        return mar_gym.benchmarks.evaluate(
            agents,
            arguments.build_world(scenario or "paper", fields) if scenario or fields else None,
            episodes=episodes,
            seed=seed,
            instances=instances,
            out=out,
            requests=requests,  # type: ignore[arg-type]
            optimum=optimum,
            online_bound=online_bound,
            solver=solver,
            time_limit_s=time_limit,
            options=_parse_agent_options(option, agents),
            pool=mar_gym.Pool(workers, ray),
        )

    printing.print_evaluation(run_evaluation, out, as_json)


def _parse_agent_options(assignments: list[str] | None, agents: list[str]) -> dict[str, dict[str, object]]:
    """Group `assignments` of the form AGENT.NAME=VALUE by agent.

    AGENT can contain dots, and NAME cannot. If AGENT is a path whose file name is unique in `agents`, the key is
    that file name.
    """
    options: dict[str, dict[str, object]] = {}
    file_names = [Path(agent).name for agent in agents]
    for key, value in arguments.parse_assignments(assignments).items():
        agent, separator, option_name = key.rpartition(".")
        if not separator:
            raise InputError(f"--option must have the form AGENT.NAME=VALUE, such as lstm.{key}=VALUE, got {key!r}")
        if file_names.count(Path(agent).name) == 1:
            agent = Path(agent).name
        options.setdefault(agent, {})[option_name] = value
    return options


def run_study(
    name_or_file: Annotated[str, typer.Argument(help="The built-in study paper, or a TOML file.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="The directory for the report and the job cache.")],
    quick: Annotated[bool, typer.Option("--quick", help="Use fewer episodes and seeds.")] = False,
    workers: arguments.WorkersOption = None,
    ray: arguments.RayOption = None,
) -> None:
    """Run a sweep and write its report. Rerun the command to resume."""
    from mar_gym.benchmarks.studies.tables import iter_panel_tables

    with printing.print_resume_hint_on_interrupt():
        results = mar_gym.benchmarks.run_study(name_or_file, out, quick=quick, pool=mar_gym.Pool(workers, ray))
    for panel in results.panels:
        if panel.agents:
            _, caption, table = next(iter_panel_tables(panel))
            print(f"{panel.experiment.title or results.study.name} ({panel.label}): {caption}\n{table.to_text()}\n")
    print(f"Report: {results.report}\nCurves: {printing.format_tensorboard_command(out / 'tensorboard')}")
    printing.raise_on_failures(results.failures)


def save_replay(
    agents: Annotated[list[str], typer.Argument(metavar="AGENT...", help="The agents, as for mar-gym evaluate.")],
    out: Annotated[Path, typer.Option(metavar="FILE.gif", help="The output file.")],
    scenario: arguments.ScenarioOption = "sessions",
    fields: arguments.SetOption = None,
    seed: arguments.SeedOption = 0,
    pictures: Annotated[int, typer.Option(min=1, max=1000, metavar="N", help="The maximum number of frames.")] = 100,
    workers: arguments.WorkersOption = None,
) -> None:
    """Animate agents side by side on one episode."""
    world = arguments.build_world(scenario, fields)
    mar_gym.benchmarks.save_replay(agents, out, world, seed=seed, pictures=pictures, pool=mar_gym.Pool(workers))
    print(f"Replay: {out}")


def measure_speed(
    only: Annotated[
        list[str] | None,
        typer.Option(metavar="PART", help="A part to run, such as envs, solvers, sessions or agents. Repeatable."),
    ] = None,
    quick: Annotated[bool, typer.Option("--quick", help="Reduce the workloads to a twentieth.")] = False,
    seed: Annotated[int | None, typer.Option(min=0, metavar="K", help="The default is a random seed.")] = None,
    markdown: Annotated[bool, typer.Option("--markdown", help="Print the table as Markdown.")] = False,
) -> None:
    """Benchmark each public interface against its baseline, in about 25 minutes."""
    table = mar_gym.benchmarks.measure_speed(only or (), quick, seed)
    print(table.to_markdown() if markdown else table.to_text())
