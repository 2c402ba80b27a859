"""The public functions `run_benchmark` and `verify_submission`, and their result."""

import contextlib
import json
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

from mar_gym.agents.evaluation.jobs import JobRunner
from mar_gym.benchmarks.evaluation.agent_configs import AgentsLike, resolve_agents
from mar_gym.benchmarks.reporting.agent_metrics import AgentMetrics, DataFrame, build_data_frame, format_short_repr
from mar_gym.benchmarks.reporting.file_names import make_file_stems
from mar_gym.benchmarks.reporting.tables import Section
from mar_gym.benchmarks.suite.entries import Entry
from mar_gym.benchmarks.suite.leaderboard import UNSELECTED_TASK, build_comparison
from mar_gym.benchmarks.suite.references import load_references
from mar_gym.benchmarks.suite.runner import AgentOutcome, run_tasks
from mar_gym.benchmarks.suite.submission import load_shipped_summaries, serialize_submission
from mar_gym.benchmarks.suite.tasks import SUITE_NAME, Task, load_tasks
from mar_gym.benchmarks.suite.verification import load_verified_entries
from mar_gym.common.atomic_output import (
    acquire_write_lock,
    require_writable_file_path,
    write_file_atomically,
    write_output_directory,
)
from mar_gym.common.errors import InputError, format_suggestion
from mar_gym.common.parallel import Pool, resolve_pool
from mar_gym.common.versions import get_package_versions

SUBMISSION_FILE_NAME = "submission.safetensors"


@dataclass(frozen=True, eq=False)
class BenchmarkResults(AgentMetrics):
    """The results of agents on the suite: a mapping from the name of each agent to its metrics.

    `results["greedy"]` is that agent's entry in `benchmark.json`. `print(results)` and notebooks rank the agents among
    the shipped submissions.

    Attributes:
        entries: The metrics, actions and episode costs of each agent.
        failures: A message for each task on which an agent raised an exception or returned an invalid action in
            this call of `run_benchmark`.
    """

    entries: Sequence[Entry]
    failures: Sequence[str] = ()

    def __repr__(self) -> str:
        return f"<BenchmarkResults agents={format_short_repr(list(self))}, failures={len(self.failures)}>"

    @cached_property
    def summary(self) -> dict[str, Any]:
        """The content of `benchmark.json`, with the metrics of each of `entries`."""
        agents = [entry.summary.model_dump(mode="json") for entry in self.entries]
        return {"format": "mar-gym-benchmark/1", "suite": SUITE_NAME, "agents": agents}

    def to_pandas(self) -> DataFrame:
        """Return a `DataFrame` with a row for each agent, indexed by name. It requires the extra `[pandas]`.

        The columns are `kind`, `score`, `score_low`, `score_high` and the mean score on each task, or NaN without one.
        """
        rows = []
        for agent in self.values():
            low, high = agent["score_interval"] or (None, None)
            scores = {name: statistics.mean(task["scores"]) for name, task in agent["tasks"].items()}
            totals = {"kind": agent["kind"], "score": agent["score"], "score_low": low, "score_high": high}
            rows.append(totals | dict.fromkeys(load_tasks()) | scores)
        return build_data_frame(rows, list(self))

    def _build_sections(self) -> list[Section]:
        return build_comparison([entry.summary for entry in self.entries], load_shipped_summaries())

    @property
    def _metrics_by_agent(self) -> dict[str, dict[str, Any]]:
        return {agent["name"]: agent for agent in self.summary["agents"]}


def run_benchmark(
    agents: AgentsLike,
    out: str | PathLike[str] | None = None,
    *,
    tasks: Sequence[str] | None = None,
    workers: int | None = None,
    pool: Pool | None = None,
) -> BenchmarkResults:
    """Run each agent on the frozen suite, and score it. A learner is trained on each task with three seeds.

    Args:
        agents: A list of agents, or a mapping from display names to agents, as for `evaluate`.
        out: The directory for the submission, `benchmark.json` and the checkpoints. Finished jobs are cached in it,
            so the same call resumes after an interruption.
        tasks: The names of the tasks to run. By default all run, which a total score requires.
        workers: The number of worker processes. By default, one per core once the work is long enough.
        pool: A `Pool`, to run on a Ray cluster.

    Returns:
        The results. For a task that an agent cannot run, its `errors` contain the cause.

    Raises:
        InputError: If an argument is invalid, or this installation does not generate the frozen episodes.
    """
    pool = resolve_pool(pool, workers)
    specs, selected_tasks = resolve_agents(agents), _select_tasks(tasks)
    directory = None if out is None else Path(out)
    if directory:
        require_writable_file_path(directory / SUBMISSION_FILE_NAME)
    for task in selected_tasks:
        task.require_digest(load_references()[task.name].digest)

    with acquire_write_lock(directory / SUBMISSION_FILE_NAME) if directory else contextlib.nullcontext():
        outcomes = run_tasks(specs, selected_tasks, JobRunner(pool, directory and directory / "cache"))
        entries, failures, versions = [], [], get_package_versions()
        for name, outcome in outcomes.items():
            errors = dict.fromkeys(load_tasks(), UNSELECTED_TASK) | outcome.incompatibilities | outcome.failures
            entries.append(Entry.from_runs(name, outcome.runs, errors, versions))
            failures += [f"{name} on {task}: {error}" for task, error in outcome.failures.items()]
        results = BenchmarkResults(entries, failures)
        if directory:
            _save_results(results, outcomes, directory)
    return results


def verify_submission(path: str | PathLike[str]) -> BenchmarkResults:
    """Replay the actions of a submission, and check that they give its metrics. No agent or solver runs.

    Args:
        path: The submission file, which may be compressed with gzip.

    Returns:
        The verified results.

    Raises:
        InputError: If the file is invalid, or an action or a metric differs from the replay.
    """
    return BenchmarkResults(load_verified_entries(Path(path)))


def _select_tasks(names: Sequence[str] | None) -> list[Task]:
    tasks = load_tasks()
    if names is not None and (isinstance(names, str) or not names):
        raise InputError(f'tasks must be a non-empty list of task names, such as ["paper"], got {names!r}')
    for name in names or ():
        if name not in tasks:
            raise InputError(f"unknown task {name!r}: {format_suggestion(str(name), tasks)}")
    return [task for name, task in tasks.items() if names is None or name in names]


def _save_results(results: BenchmarkResults, outcomes: Mapping[str, AgentOutcome], directory: Path) -> None:
    with write_output_directory(directory, ["checkpoints"]) as staging_directory:
        write_file_atomically(staging_directory / SUBMISSION_FILE_NAME, serialize_submission(results.entries))
        write_file_atomically(staging_directory / "benchmark.json", json.dumps(results.summary, indent=2) + "\n")
        for name, stem in make_file_stems(outcomes).items():
            for (task, seed), checkpoint in outcomes[name].checkpoints.items():
                path = staging_directory / "checkpoints" / stem / f"{task}-{seed}.safetensors"
                write_file_atomically(path, checkpoint.to_bytes(directory / "checkpoints" / stem))
