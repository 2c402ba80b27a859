"""The command line interface. Each command wraps a Python function, which it imports only when it runs."""

import atexit
import gc
import logging
import sys
from typing import Any

import typer

from mar_gym.benchmarks.cli import evaluation_commands, scenario_commands, suite_commands, training_commands
from mar_gym.common.errors import InputError

_TYPER_OPTIONS: dict[str, Any] = {"no_args_is_help": True, "add_completion": False, "rich_markup_mode": None}
app = typer.Typer(
    help="Study the placement of mobile augmented-reality functions on edge clouds. Start with: mar-gym demo",
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    **_TYPER_OPTIONS,
)
app.command("demo")(evaluation_commands.run_demo)
app.command("instances")(scenario_commands.export_instances)
app.command("solve")(scenario_commands.solve_instance)
app.command("label")(training_commands.label_episodes)
app.command("train")(training_commands.train_agent)
app.command("dataset")(training_commands.export_dataset)
app.command("evaluate")(evaluation_commands.evaluate_agents)
app.command("study")(evaluation_commands.run_study)
app.command("benchmark")(suite_commands.run_benchmark)
app.command("verify")(suite_commands.verify_submission)
app.command("replay")(evaluation_commands.save_replay)
app.command("agents")(training_commands.list_agents)
app.command("speed")(evaluation_commands.measure_speed)

scenario_app = typer.Typer(help="Inspect a scenario, or create a scenario file.", **_TYPER_OPTIONS)
scenario_app.command("show")(scenario_commands.show_scenario)
scenario_app.command("init")(scenario_commands.init_scenario)
app.add_typer(scenario_app, name="scenario")


def _skip_final_collections() -> None:
    """Skip the garbage collections at exit, which are slow, unless torch's extensions would then report leaks."""
    if "torch" not in sys.modules:
        gc.freeze()


def main() -> None:
    """Run the command in `sys.argv`. Report an `InputError` or `OSError` on stderr, and exit with status 2."""
    atexit.register(_skip_final_collections)
    # The encoding of a redirected stream can lack the characters ─ and ±.
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    logger = logging.getLogger("mar_gym")
    logger.addHandler(logging.StreamHandler())
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        app(prog_name="mar-gym")
    except (InputError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
