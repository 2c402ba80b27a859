"""The submission file format: each agent's summary as JSON, and its actions and episode costs as arrays."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from pydantic import Field

from mar_gym.benchmarks.suite.entries import AgentSummary, Entry, TaskRuns
from mar_gym.benchmarks.suite.tasks import SUITE_DIRECTORY, SUITE_NAME, load_tasks
from mar_gym.common.arrays import Array
from mar_gym.common.errors import InputError
from mar_gym.common.file_io import read_bytes
from mar_gym.common.schema import Schema, validate_model
from mar_gym.common.serialization import deserialize_arrays, serialize_arrays

SHIPPED_DIRECTORY = SUITE_DIRECTORY / "submissions"
SHIPPED_SUFFIX = ".safetensors.gz"

_FORMAT = "mar-gym-submission/1"


class _Header(Schema):
    suite: str
    agents: list[AgentSummary] = Field(min_length=1)


def serialize_submission(entries: Sequence[Entry]) -> bytes:
    """Return the safetensors file of `entries`."""
    arrays = {}
    for index, entry in enumerate(entries):
        for task, runs in entry.runs.items():
            arrays[f"{index}/{task}/actions"] = runs.actions.astype(np.min_scalar_type(runs.actions.max()))
            arrays[f"{index}/{task}/cost_ms"] = runs.cost_ms
    header = _Header(suite=SUITE_NAME, agents=[entry.summary for entry in entries])
    return serialize_arrays(_FORMAT, header.model_dump(mode="json"), arrays)


def load_submission(path: Path) -> list[Entry]:
    """Read the entries of the submission file at `path`, without replaying them.

    Raises:
        InputError: If the file is corrupt or incomplete, or belongs to another suite.
    """
    document, arrays = deserialize_arrays(_FORMAT, read_bytes(path), path)
    header = validate_model(_Header, document, path)
    if header.suite != SUITE_NAME:
        raise InputError(f"{path} is for the suite {header.suite!r:.60}, but this release has the suite {SUITE_NAME}")
    try:
        return [_parse_entry(index, summary, arrays) for index, summary in enumerate(header.agents)]
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def load_shipped_summaries() -> list[AgentSummary]:
    """Return the summaries of the verified submissions in `SHIPPED_DIRECTORY`."""
    return [entry.summary for path in list_shipped_paths() for entry in load_submission(path)]


def list_shipped_paths() -> list[Path]:
    """Return the sorted paths of the submissions in `SHIPPED_DIRECTORY`, each of which has one agent."""
    return sorted(SHIPPED_DIRECTORY.glob(f"*{SHIPPED_SUFFIX}"))


def _parse_entry(index: int, summary: AgentSummary, arrays: Mapping[str, Array]) -> Entry:
    tasks, listed_tasks = load_tasks(), sorted([*summary.tasks, *summary.errors])
    if listed_tasks != sorted(tasks):
        raise InputError(f"{summary.name} must list each of the tasks {sorted(tasks)} once, got {listed_tasks}")
    runs = {}
    for name, task_summary in summary.tasks.items():
        task, run_count = tasks[name], len(task_summary.scores)
        seeds = tuple(training.seed for training in task_summary.trainings)
        if seeds not in (task.training_seeds, task.training_seeds[:1], ()) or run_count != max(len(seeds), 1):
            raise InputError(
                f"{summary.name} on {name} must have one run, or one for each of the training seeds "
                f"{task.training_seeds}, got {run_count} with the seeds {seeds}"
            )
        actions = _get_array(arrays, f"{index}/{name}/actions", np.unsignedinteger, run_count)
        cost_ms = _get_array(arrays, f"{index}/{name}/cost_ms", np.float64, run_count)
        runs[name] = TaskRuns(task_summary.kind, actions, cost_ms, task_summary.trainings)
    return Entry(summary, runs)


def _get_array(arrays: Mapping[str, Array], key: str, dtype: type[np.generic], row_count: int) -> Array:
    if (array := arrays.get(key)) is None:
        raise InputError(f"the array {key} is missing")
    if not np.issubdtype(array.dtype, dtype) or array.shape[:-1] != (row_count,):
        raise InputError(
            f"the array {key} must have the type {dtype.__name__} and the shape ({row_count}, N), "
            f"got {array.dtype} and {array.shape}"
        )
    return array
