"""The verification of a submission, which replays its actions in the simulator and recomputes every metric."""

import math
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from mar_gym.benchmarks.suite.entries import Entry, TaskRuns
from mar_gym.benchmarks.suite.references import load_references
from mar_gym.benchmarks.suite.submission import load_submission
from mar_gym.benchmarks.suite.tasks import Task, load_tasks
from mar_gym.common.arrays import Array
from mar_gym.common.errors import InputError
from mar_gym.problem.action_encoding import get_cloud_action
from mar_gym.problem.episodes import Episodes
from mar_gym.simulator.record import Record
from mar_gym.simulator.rollout import run_rollout
from mar_gym.simulator.simulator import Simulator

_TOLERANCE = 1e-9  # Relative and absolute. It covers the rounding differences between CPUs.


def load_verified_entries(path: Path) -> list[Entry]:
    """Return the entries of the submission at `path`. Raise an `InputError` at the first difference from a replay."""
    entries = load_submission(path)
    for name in {name for entry in entries for name in entry.runs}:
        load_tasks()[name].require_digest(load_references()[name].digest)
    for entry in entries:
        try:
            _verify_entry(entry)
        except InputError as error:
            raise InputError(f"{path} failed verification: {entry.summary.name}: {error}") from None
    return entries


def _verify_entry(entry: Entry) -> None:
    stored = entry.summary
    runs = {name: _replay_runs(load_tasks()[name], stored_runs) for name, stored_runs in entry.runs.items()}
    replayed = Entry.from_runs(stored.name, runs, stored.errors, stored.versions).summary
    if difference := next(_iter_differences("", stored.model_dump(), replayed.model_dump()), None):
        raise InputError(difference)


def _replay_runs(task: Task, runs: TaskRuns) -> TaskRuns:
    """Return `runs` with the episode costs of a replay on `task`. Raise an `InputError` if the stored ones differ."""
    batch_ends = np.cumsum([len(batch.rows) for batch in task.batches])
    if runs.actions.shape[1] != batch_ends[-1] or runs.cost_ms.shape[1] != task.episode_count:
        raise InputError(
            f"a run on {task.name} must have {batch_ends[-1]} actions and {task.episode_count} episode costs, "
            f"got {runs.actions.shape[1]} and {runs.cost_ms.shape[1]}"
        )
    replayed_ms = np.empty(runs.cost_ms.shape)
    for run, (actions, stored_ms) in enumerate(zip(runs.actions, runs.cost_ms, strict=True)):
        actions_by_batch = np.split(actions, batch_ends[:-1])
        record = Record.concatenate(list(map(_replay_actions, task.batches, actions_by_batch, strict=True)))
        replayed_ms[run] = record.compute_episode_means(record.cost_ms)
        # The stored actions are final, so the feasibility check must not change them.
        if len(changed := np.flatnonzero(record.final_action != actions)):
            raise InputError(
                f"{task.name}, run {run}, request {changed[0]}: the action {actions[changed[0]]} is infeasible"
            )
        if len(differing := np.flatnonzero(~np.isclose(stored_ms, replayed_ms[run], _TOLERANCE, _TOLERANCE))):
            raise InputError(
                f"{task.name}, run {run}, episode {differing[0]}: the stored cost is {stored_ms[differing[0]]} ms, "
                f"but the replay gives {replayed_ms[run, differing[0]]} ms"
            )
    return runs._replace(cost_ms=replayed_ms)


def _replay_actions(episodes: Episodes, actions: Array) -> Record:
    """Return the record of `episodes` under `actions`, which has one action per request in episode order."""
    episode, step = episodes.compute_request_indices()
    plan = np.zeros((episodes.request_counts.max(), len(episodes)), np.int64)
    # An action that is out of range becomes the cloud, so the caller reports it as infeasible.
    plan[step, episode] = np.minimum(actions, np.uint32(get_cloud_action(episodes.instance.network.edge_clouds)))
    results = run_rollout(Simulator(episodes, len(episodes)), plan)
    results = {name: results[name][step, episode] for name in Record.RESULT_KEYS if name in results}
    return Record.from_results(episodes, episodes.request_counts, episodes.rows, results, [])


def _iter_differences(key: str, stored: object, replayed: object) -> Iterator[str]:
    """Yield a message for each value of the nested `stored` and `replayed` that differs. `key` is their dotted path."""
    if isinstance(stored, Mapping) and isinstance(replayed, Mapping):
        for name in replayed:
            yield from _iter_differences(f"{key}.{name}".lstrip("."), stored[name], replayed[name])
    elif isinstance(stored, list | tuple) and isinstance(replayed, list | tuple) and len(stored) == len(replayed):
        for index, pair in enumerate(zip(stored, replayed, strict=True)):
            yield from _iter_differences(f"{key}[{index}]", *pair)
    elif stored != replayed and not (
        isinstance(stored, float)
        and isinstance(replayed, float)
        and math.isclose(stored, replayed, rel_tol=_TOLERANCE, abs_tol=_TOLERANCE)
    ):
        yield f"the stored {key} is {stored!r:.80}, but the replay gives {replayed!r}"
