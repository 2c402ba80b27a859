"""The commands `benchmark` and `verify`. Each docstring is the help text of its command."""

import json
import sys
from pathlib import Path
from typing import Annotated

import typer

import mar_gym
from mar_gym.benchmarks.cli import arguments, printing


def run_benchmark(
    agents: Annotated[
        list[str],
        typer.Argument(metavar="AGENT...", help="The agents, as for mar-gym evaluate. A learner trains on each task."),
    ],
    out: Annotated[
        Path, typer.Option(metavar="DIR", help="The directory for the submission and the job cache.")
    ] = Path("runs/benchmark"),
    task: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Run only this task, without a total score. Repeatable.")
    ] = None,
    as_json: arguments.JsonOption = False,
    workers: arguments.WorkersOption = None,
    ray: arguments.RayOption = None,
) -> None:
    """Score and rank agents on the frozen suite. Rerun the command to resume."""
    from mar_gym.benchmarks.suite.api import SUBMISSION_FILE_NAME

    with printing.print_resume_hint_on_interrupt(), printing.redirect_output_to_stderr():
        results = mar_gym.benchmarks.run_benchmark(agents, out, tasks=task or None, pool=mar_gym.Pool(workers, ray))
    print(json.dumps(results.summary, indent=2) if as_json else results)
    print(f"Submission: {out / SUBMISSION_FILE_NAME}", file=sys.stderr if as_json else sys.stdout)
    printing.raise_on_failures(results.failures)


def verify_submission(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A submission that mar-gym benchmark wrote.")],
    as_json: arguments.JsonOption = False,
) -> None:
    """Replay the actions of a submission, and fail if a metric differs."""
    results = mar_gym.benchmarks.verify_submission(file)
    print(json.dumps(results.summary, indent=2) if as_json else results)
    print(f"Verified: {file}", file=sys.stderr if as_json else sys.stdout)
