"""Selection of the agents' arguments and options on validation episodes, before any test episode runs."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from mar_gym.agents.evaluation.jobs import JobRunner
from mar_gym.benchmarks.evaluation.evaluator import EvaluationConfig, run_evaluations
from mar_gym.benchmarks.evaluation.metrics import COST
from mar_gym.benchmarks.studies.definition import StudyPoint
from mar_gym.benchmarks.studies.evaluation_configs import EvaluationConfigBuilder


class Trial(NamedTuple):
    """The validation result of `agent` with `values`, one for each of its keys in `Experiment.tune`."""

    agent: str
    values: dict[str, Any]
    episode_count: int
    cost_ms: float  # the mean over the training seeds, or NaN if any of them failed
    error: str | None
    is_selected: bool = False


class ValidationSearch:
    """A grid search over `Experiment.tune` at each of `points`. The constructor validates it with `builder`."""

    def __init__(self, points: Sequence[StudyPoint], builder: EvaluationConfigBuilder) -> None:
        self._points = points
        self._candidates: list[tuple[int, str, dict[str, Any], EvaluationConfig]] = [
            (index, agent, values, builder.build_validation_config(replace(point, tuned_values=values), agent))
            for index, point in enumerate(points)
            for agent, candidates in point.experiment.list_tuning_candidates().items()
            for values in candidates
        ]

    def run_trials(self, runner: JobRunner) -> list[list[Trial]]:
        """Run all candidates with `runner`, and return the trials of each point. The first of equal costs wins."""
        trials: list[list[Trial]] = [[] for _ in self._points]
        all_results = run_evaluations([config for *_, config in self._candidates], runner)
        for (index, agent, values, _), results in zip(self._candidates, all_results, strict=True):
            error = results.errors[0][1] if results.errors else None
            cost_ms = math.nan if error else float(np.mean([result.summary[COST] for result in results.agent_results]))
            trials[index].append(Trial(agent, values, len(results.episodes), cost_ms, error))
        return list(map(_mark_selected_trials, trials))


def apply_selected_values(point: StudyPoint, trials: Sequence[Trial]) -> StudyPoint:
    """Return `point` with the values of the selected `trials`."""
    values = {key: value for trial in trials if trial.is_selected for key, value in trial.values.items()}
    return replace(point, tuned_values=values)


def _mark_selected_trials(trials: Sequence[Trial]) -> list[Trial]:
    ranking = sorted(trials, key=lambda trial: math.inf if trial.error else trial.cost_ms)
    best_by_agent = {trial.agent: trial for trial in reversed(ranking)}
    return [trial._replace(is_selected=trial is best_by_agent[trial.agent]) for trial in trials]
