"""The frozen references of each task: its episode digest, and the costs at which its score is 0 and 1."""

import functools
import json
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from mar_gym.agents.builtin import BUILTIN_AGENTS, OPTIMUM
from mar_gym.agents.evaluation.jobs import JobRunner
from mar_gym.agents.evaluation.rollout_jobs import RolloutJobs
from mar_gym.benchmarks.suite.tasks import SUITE_DIRECTORY, Task
from mar_gym.common.arrays import Array
from mar_gym.common.file_io import read_json

REFERENCES_PATH = SUITE_DIRECTORY / "references.json"


class Reference(NamedTuple):
    """The `digest` of a task, and the [E] mean cost of `greedy` and hindsight bound of each of its episodes."""

    digest: str
    greedy_ms: Array
    bound_ms: Array

    @classmethod
    def from_task(cls, task: Task, runner: JobRunner) -> Reference:
        """Run `greedy` and the exact solver on the episodes of `task`, using `runner`."""
        greedy, optimum = (
            RolloutJobs.from_spec(BUILTIN_AGENTS[name], task.episodes).run_rollouts(runner, f"{name} on {task.name}")
            for name in ("greedy", OPTIMUM)
        )
        return cls(task.digest, greedy.compute_episode_means(greedy.cost_ms), optimum.bound_ms)


@functools.cache
def load_references() -> dict[str, Reference]:
    """Return the `Reference` of each task in `REFERENCES_PATH`, by task name."""
    return {
        name: Reference(entry["digest"], np.array(entry["greedy_ms"]), np.array(entry["bound_ms"]))
        for name, entry in read_json(REFERENCES_PATH).items()
    }


def format_references(references: Mapping[str, Reference]) -> str:
    """Return the JSON text of `references`, which `load_references` reads."""
    document = {name: reference._asdict() for name, reference in references.items()}
    return json.dumps(document, indent=0, default=np.ndarray.tolist) + "\n"
