"""Running agents on the tasks of the suite, through the evaluation loop of `evaluate` and studies."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from mar_gym.agents.checkpoints.checkpoint import Checkpoint
from mar_gym.agents.evaluation.jobs import JobRunner
from mar_gym.agents.spec import AgentSpec
from mar_gym.benchmarks.evaluation.agent_configs import AgentRunConfig
from mar_gym.benchmarks.evaluation.evaluator import EvaluationConfig, prepare_agent_run, run_evaluations
from mar_gym.benchmarks.evaluation.results import AgentResult
from mar_gym.benchmarks.suite.entries import RankingKind, TaskRuns, Training
from mar_gym.benchmarks.suite.tasks import Task
from mar_gym.common.errors import InputError


@dataclass
class AgentOutcome:
    """The outcome of one agent. Each task is a key of one of `runs`, `incompatibilities` and `failures`."""

    runs: dict[str, TaskRuns] = field(default_factory=dict)
    incompatibilities: dict[str, str] = field(default_factory=dict)  # Causes that were found before running.
    failures: dict[str, str] = field(default_factory=dict)  # Exceptions and invalid actions.
    checkpoints: dict[tuple[str, int], Checkpoint] = field(default_factory=dict)  # By task name and training seed.


def run_tasks(specs: Mapping[str, AgentSpec], tasks: Sequence[Task], runner: JobRunner) -> dict[str, AgentOutcome]:
    """Train and evaluate the agents `specs` on `tasks` with `runner`, and return their outcomes by agent name."""
    outcomes, configs = {name: AgentOutcome() for name in specs}, []
    for task in tasks:
        agents = []
        for name, spec in specs.items():
            try:
                agents += _create_run_configs(name, spec, task)
            except InputError as error:
                outcomes[name].incompatibilities[task.name] = str(error)
        configs.append(EvaluationConfig(task.episodes, agents, None, with_outage_cost=False))

    for task, results in zip(tasks, run_evaluations(configs, runner), strict=True):
        errors = dict(results.errors)
        for name, outcome in outcomes.items():
            if name in errors:
                outcome.failures[task.name] = errors[name]
            elif agent_results := [result for result in results.agent_results if result.name == name]:
                outcome.runs[task.name] = _collect_task_runs(task, agent_results)
                for result in agent_results:
                    if result.training and result.training.checkpoint:
                        outcome.checkpoints[task.name, result.config.seed or 0] = result.training.checkpoint
    return outcomes


def _create_run_configs(name: str, spec: AgentSpec, task: Task) -> list[AgentRunConfig]:
    """Return a config for each run of the agent `spec` on `task`. Raise an `InputError` if it cannot run there."""
    implementation = spec.select_implementation(task.world.dimensions)
    needs_seeds = implementation.kind == "learner" and implementation.depends_on_seed
    seeds = task.training_seeds if needs_seeds else task.training_seeds[:1]
    configs = [AgentRunConfig(name, spec, seed=seed, world=task.world) for seed in seeds]
    prepare_agent_run(configs[0], EvaluationConfig(task.episodes, configs, None))
    return configs


def _collect_task_runs(task: Task, results: Sequence[AgentResult]) -> TaskRuns:
    records = [result.record for result in results]
    trainings = [
        Training(
            seed=result.config.seed or 0,
            steps=max(dict(training.curve), default=None),
            duration_s=float(np.nansum([training.labelling_s, training.training_s])),
        )
        for result in results
        if (training := result.training)
    ]
    actions = np.array([record.final_action for record in records])
    cost_ms = np.array([record.compute_episode_means(record.cost_ms) for record in records])
    return TaskRuns(_get_ranking_kind(task, results), actions, cost_ms, trainings)


def _get_ranking_kind(task: Task, results: Sequence[AgentResult]) -> RankingKind:
    """Return the kind of `results` that observes most. With one slot, a planner observes the same as a controller."""
    kinds = {result.kind for result in results}
    if "planner" in kinds and task.world.dimensions.slot_count > 1:
        return "planner"
    return "online" if kinds == {"online"} else "controller"
