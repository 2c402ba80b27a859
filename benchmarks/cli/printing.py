"""Console output of the CLI commands: stdout redirection, evaluation tables, resume hints and agent errors."""

import contextlib
import json
import os
import shlex
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from mar_gym.common.errors import InputError

if TYPE_CHECKING:
    from mar_gym.benchmarks.api import Evaluation


@contextlib.contextmanager
def redirect_output_to_stderr() -> Iterator[None]:
    """Redirect stdout to stderr inside the block, including the output of workers and native solver libraries."""
    sys.stdout.flush()
    saved_descriptor = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(saved_descriptor, 1)
        os.close(saved_descriptor)


@contextlib.contextmanager
def print_resume_hint_on_interrupt() -> Iterator[None]:
    """Print a hint on how to resume to stderr if the `with` block raises `KeyboardInterrupt`, and re-raise it."""
    try:
        yield
    except KeyboardInterrupt:
        print("Interrupted. Run the same command to reuse the work that was saved.", file=sys.stderr)
        raise


def print_evaluation(run_evaluation: Callable[[], Evaluation], output_directory: Path, as_json: bool = False) -> None:
    """Call `run_evaluation` and print its results, even if it fails to write them into `output_directory`."""
    from mar_gym.benchmarks.api import SaveError

    save_error = None
    try:
        with redirect_output_to_stderr():
            evaluation = run_evaluation()
    except SaveError as error:
        evaluation, save_error = error.evaluation, error
    failures = [f"{name}: {error}" for name, error in evaluation.failures.items()]
    if not (evaluation.agent_results or as_json):
        raise InputError("\n".join(failures))
    print(json.dumps(evaluation.summary, indent=2) if as_json else evaluation)
    if save_error:
        raise save_error
    stream = sys.stderr if as_json else sys.stdout
    print(f"Results: {output_directory / 'summary.json'} and {output_directory / 'episodes.csv'}", file=stream)
    print(f"Curves: {format_tensorboard_command(output_directory / 'tensorboard')}", file=stream)
    raise_on_failures(failures)


def format_tensorboard_command(log_directory: str | Path) -> str:
    """Return the shell command that starts TensorBoard on `log_directory`.

    The command contains the path of the executable if its directory is not on PATH.
    """
    program = Path(sys.executable).with_name("tensorboard")
    is_on_path = str(program.parent) in os.get_exec_path() or not program.exists()
    executable = program.name if is_on_path else min(os.path.relpath(program), str(program), key=len)
    return shlex.join([executable, "--logdir", str(log_directory)])


def raise_on_failures(failures: Sequence[str]) -> None:
    """Raise an `InputError` that lists the messages in `failures`, if it is not empty."""
    if failures:
        raise InputError("\n".join(["these agents failed; the results of the other agents are saved:", *failures]))
