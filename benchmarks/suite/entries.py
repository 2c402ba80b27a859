"""The `Entry` of one agent in a submission: its actions, its episode costs, and the metrics that follow from them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Literal, NamedTuple

import numpy as np
from pydantic import AfterValidator, Field

from mar_gym.benchmarks.suite.references import load_references
from mar_gym.benchmarks.suite.scores import compute_task_scores, estimate_score
from mar_gym.common.arrays import Array
from mar_gym.common.schema import NonNegativeFloat, Schema, Seed
from mar_gym.common.serialization import compute_digest

type RankingKind = Literal["online", "controller", "planner"]
RANKING_KINDS: tuple[RankingKind, ...] = "online", "controller", "planner"  # Each observes more than the one before.


def _replace_control_characters(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)


type _Text = Annotated[str, AfterValidator(_replace_control_characters)]


class Training(Schema):
    """One training run of a learner on one task."""

    seed: Seed
    steps: Annotated[int, Field(ge=-(2**63), lt=2**63)] | None
    """The last step number that the learner passed to `run.report`, or None if it reported none."""
    duration_s: NonNegativeFloat
    """The wall-clock time of the labelling and the training."""


class TaskSummary(Schema):
    """The metrics of an agent on one task. Each list has one item per run."""

    episodes_digest: _Text
    kind: RankingKind
    mean_cost_ms: list[float] = Field(min_length=1)
    scores: list[float] = Field(min_length=1)
    trainings: list[Training]
    """It is empty unless the agent was trained on this task."""


class AgentSummary(Schema):
    """The metrics of an agent on the suite. `score` and `score_interval` are None unless it ran every task."""

    name: _Text
    kind: RankingKind | None
    score: float | None
    score_interval: tuple[float, float] | None
    actions_digest: _Text
    versions: dict[_Text, _Text]
    tasks: dict[str, TaskSummary]
    errors: dict[str, _Text]
    """The cause for each task that is not in `tasks`."""


class TaskRuns(NamedTuple):
    """The S runs of an agent on a task with N requests in E episodes."""

    kind: RankingKind
    actions: Array  # [S, N] after the feasibility check
    cost_ms: Array  # [S, E] the mean cost of each episode
    trainings: list[Training]


@dataclass(frozen=True, eq=False)
class Entry:
    """The `summary` of an agent, and the `runs` by task name that it was computed from."""

    summary: AgentSummary
    runs: Mapping[str, TaskRuns]

    @classmethod
    def from_runs(
        cls, name: str, runs: Mapping[str, TaskRuns], errors: Mapping[str, str], versions: Mapping[str, str]
    ) -> Entry:
        """Score the `runs` of the agent `name`. `errors` has the cause for each other task of the suite."""
        references = load_references()
        runs = {task: runs[task] for task in references if task in runs}
        score, score_interval = None, None
        if len(runs) == len(references):
            score, score_interval = estimate_score([item.cost_ms for item in runs.values()], list(references.values()))
        task_summaries = {
            task: TaskSummary(
                episodes_digest=references[task].digest,
                kind=item.kind,
                mean_cost_ms=item.cost_ms.mean(axis=1).tolist(),
                scores=compute_task_scores(item.cost_ms, references[task]).tolist(),
                trainings=item.trainings,
            )
            for task, item in runs.items()
        }
        summary = AgentSummary(
            name=name,
            kind=max((item.kind for item in runs.values()), key=RANKING_KINDS.index, default=None),
            score=score,
            score_interval=score_interval,
            actions_digest=compute_digest(list(runs), *(np.asarray(item.actions, "<i4") for item in runs.values())),
            versions=dict(versions),
            tasks=task_summaries,
            errors={task: errors[task] for task in references if task not in runs},
        )
        return cls(summary, runs)
