"""The commands `label`, `train`, `dataset` and `agents`. Each docstring is the help text of its command."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import mar_gym
from mar_gym.benchmarks.cli import arguments, printing
from mar_gym.common.errors import InputError

if TYPE_CHECKING:
    from pydantic import BaseModel

_EpisodesOption = Annotated[
    int | None, typer.Option(min=1, metavar="N", help="The default is 2,000 episodes, or fewer if solving is slow.")
]


def label_episodes(
    out: Annotated[Path, typer.Option(metavar="PATH", help="The output file for the labels.")],
    scenario: arguments.ScenarioOption = "paper",
    fields: arguments.SetOption = None,
    episodes: _EpisodesOption = None,
    solver: arguments.SolverOption = "exact",
    time_limit: arguments.TimeLimitOption = None,
    seed: arguments.SeedOption = 0,
    workers: arguments.WorkersOption = None,
    ray: arguments.RayOption = None,
) -> None:
    """Solve training episodes for imitation learning. Rerun the command to resume."""
    world, pool = arguments.build_world(scenario, fields), mar_gym.Pool(workers, ray)
    with printing.print_resume_hint_on_interrupt():
        labels = mar_gym.agents.label(
            world, episodes, solver=solver, time_limit_s=time_limit, seed=seed, out=out, pool=pool
        )
    metric, means_ms = ("delay", labels.mean_delay_ms) if labels.mean_cost_ms is None else ("cost", labels.mean_cost_ms)
    print(
        f"Wrote {len(labels.proven):,} episodes to {out}: {labels.proven.sum():,} proven optimal, mean {metric} "
        f"{means_ms.mean():.3f} ms, lower bound {labels.lower_bound_ms.mean():.3f} ms"
    )


def train_agent(
    agent: Annotated[str, typer.Argument(help="A learner, such as lstm-plus or lookahead, or file.py:Name.")],
    out: Annotated[
        Path, typer.Option(metavar="PATH", help="The file for the best validated agent. Logs go to PATH.tensorboard.")
    ],
    scenario: arguments.ScenarioOption = "paper",
    fields: arguments.SetOption = None,
    labels: Annotated[
        Path | None, typer.Option(metavar="PATH", help="A file from mar-gym label. By default labels are computed.")
    ] = None,
    seed: arguments.SeedOption = 0,
    option: Annotated[
        list[str] | None, typer.Option(metavar="NAME=VALUE", help="An option from mar-gym agents AGENT. Repeatable.")
    ] = None,
    device: Annotated[str, typer.Option(metavar="NAME", help="A torch device, such as cuda.")] = "cpu",
    workers: arguments.WorkersOption = None,
) -> None:
    """Train an agent. After an interruption, a message states what was saved, and whether a rerun resumes."""
    from mar_gym.agents.registry import load_checkpoint

    world, log_directory = arguments.build_world(scenario, fields), f"{out}.tensorboard"
    options, pool = arguments.parse_assignments(option), mar_gym.Pool(workers)
    with mar_gym.benchmarks.training_board(log_directory) as report:
        mar_gym.agents.train(
            agent, world, out=out, labels=labels, seed=seed, options=options, device=device, report=report, pool=pool
        )
    checkpoint = load_checkpoint(out)
    metadata = checkpoint.metadata
    details = [f"{name} {value:.3g}" for name, value in metadata.get("tuned", {}).items()]
    if "epoch" in metadata:
        details.append(f"{'step' if checkpoint.is_user_defined else 'epoch'} {metadata['epoch']}")
    if metadata.get("validation_gap_ms") is not None:
        details.append(f"validation gap {metadata['validation_gap_ms']:.3f} ms")
    print(f"Wrote {out}: {', '.join(details)}" if details else f"Wrote {out}")
    print(f"Curves: {printing.format_tensorboard_command(log_directory)}")


def export_dataset(
    agent: Annotated[str, typer.Argument(help="Any agent, such as optim. A learner is trained first.")],
    scenario: arguments.ScenarioOption = "paper",
    fields: arguments.SetOption = None,
    episodes: _EpisodesOption = None,
    dataset_id: Annotated[
        str | None, typer.Option("--id", metavar="ID", help="The default is mar-gym/AGENT-v0.")
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The root directory of the data sets. The default is Minari's.")
    ] = None,
    observations: Annotated[str, typer.Option(metavar="FORMAT", help="flat, or masked for a dictionary.")] = "flat",
    seed: arguments.SeedOption = 0,
    workers: arguments.WorkersOption = None,
    ray: arguments.RayOption = None,
) -> None:
    """Write an agent's rollouts on training episodes as a Minari data set."""
    world, pool = arguments.build_world(scenario, fields), mar_gym.Pool(workers, ray)
    options: dict[str, Any] = {"dataset_id": dataset_id, "out": out, "seed": seed, "observation_format": observations}
    dataset = mar_gym.agents.write_dataset(agent, world, episodes, pool=pool, **options)
    size = f"{dataset.total_episodes:,} episodes, {dataset.total_steps:,} steps"
    print(f"Wrote {dataset.id}: {size}, in {dataset.storage.data_path}")


def list_agents(name: Annotated[str | None, typer.Argument(help="A learner whose options to list.")] = None) -> None:
    """List the registered agents, or the options of one learner."""
    from mar_gym.agents.builtin import BUILTIN_AGENTS
    from mar_gym.benchmarks.reporting.tables import Table

    config_classes = {key: spec.config_class for key, spec in BUILTIN_AGENTS.items() if spec.config_class}
    if name is None:
        print(Table(["agent", "kind", "description"], mar_gym.agents.list_agents(), text_columns=3).to_text())
    elif name in config_classes:
        print(_format_option_table(config_classes[name]))
        if (multi_slot_spec := BUILTIN_AGENTS[name].multi_slot_spec) and multi_slot_spec.config_class:
            print(f"\nWith more than one slot:\n{_format_option_table(multi_slot_spec.config_class)}")
    else:
        raise InputError(f"name must be a learner with options ({', '.join(config_classes)}), got {name!r}")


def _format_option_table(config_class: type[BaseModel]) -> str:
    from mar_gym.benchmarks.reporting.tables import Table

    fields = config_class.model_fields
    rows = [[name, json.dumps(field.default), field.description or ""] for name, field in fields.items()]
    return Table(["option", "default", "description"], rows, text_columns=3).to_text()
