"""The maintainers' commands, which write the data that ships with the suite: `python -m mar_gym.benchmarks.suite`."""

import gzip
import sys
from pathlib import Path
from typing import Annotated

import typer

from mar_gym.agents.evaluation.jobs import JobRunner
from mar_gym.benchmarks.reporting.file_names import make_file_stems
from mar_gym.benchmarks.suite import submission
from mar_gym.benchmarks.suite.leaderboard import format_leaderboard_page
from mar_gym.benchmarks.suite.references import REFERENCES_PATH, Reference, format_references
from mar_gym.benchmarks.suite.tasks import SUITE_NAME, load_tasks
from mar_gym.benchmarks.suite.verification import load_verified_entries
from mar_gym.common.atomic_output import write_file_atomically
from mar_gym.common.errors import InputError
from mar_gym.common.parallel import Pool

app = typer.Typer(no_args_is_help=True, add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)


@app.command("freeze")
def freeze_references(
    cache: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The job cache, from which a rerun resumes.")
    ] = None,
    workers: Annotated[int | None, typer.Option(min=1, metavar="N", help="The number of processes.")] = None,
) -> None:
    """Compute the digests, the costs of greedy and the bounds of a new suite."""
    if REFERENCES_PATH.exists():
        raise InputError(f"the suite {SUITE_NAME} is already frozen in {REFERENCES_PATH}: a change needs a new suite")
    runner = JobRunner(Pool(workers), cache)
    references = {name: Reference.from_task(task, runner) for name, task in load_tasks().items()}
    write_file_atomically(REFERENCES_PATH, format_references(references))


@app.command("publish")
def publish_submissions(
    files: Annotated[list[Path] | None, typer.Argument(metavar="FILE...", help="The submissions to add.")] = None,
    page: Annotated[Path, typer.Option(metavar="FILE", help="The page to generate.")] = Path("docs/leaderboard.md"),
) -> None:
    """Verify submissions, add their agents to the package, and generate the leaderboard.

    An agent replaces the shipped one of the same name.
    """
    entries = {entry.summary.name: entry for file in files or () for entry in load_verified_entries(file)}
    shipped_paths = submission.list_shipped_paths()
    paths = {entry.summary.name: path for path in shipped_paths for entry in submission.load_submission(path)}
    for name, entry in entries.items():
        path = submission.SHIPPED_DIRECTORY / f"{make_file_stems([name])[name]}{submission.SHIPPED_SUFFIX}"
        if name not in paths and path.name.casefold() in (other.name.casefold() for other in paths.values()):
            raise InputError(f"the agent {name!r} would replace another agent in {path.name}: rename it")
        content = gzip.compress(submission.serialize_submission([entry]))
        write_file_atomically(paths.setdefault(name, path), content)
    write_file_atomically(page, format_leaderboard_page(submission.load_shipped_summaries()))


if __name__ == "__main__":
    try:
        app()
    except InputError as error:
        sys.exit(f"Error: {error}")
