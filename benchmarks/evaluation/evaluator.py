"""The function `run_evaluations`, which runs the labelling, training and rollout jobs of `evaluate` and studies."""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from mar_gym.agents.base import AgentError, Context
from mar_gym.agents.checkpoints.checkpoint import require_same_network
from mar_gym.agents.checkpoints.metadata import describe_training_data
from mar_gym.agents.evaluation.episode_sets import EpisodeSet
from mar_gym.agents.evaluation.jobs import Job, JobRunner
from mar_gym.agents.evaluation.request_types import check_request_types
from mar_gym.agents.evaluation.rollout_jobs import RolloutJobs
from mar_gym.agents.registry import resolve_checkpoint
from mar_gym.agents.spec import AgentSpec
from mar_gym.agents.training.baselines import SESSION_BASELINES
from mar_gym.agents.training.labels import Labels, create_labelling_jobs
from mar_gym.agents.training.train import TrainingConfig
from mar_gym.agents.training.validation import Validator
from mar_gym.benchmarks.evaluation.agent_configs import AgentRunConfig
from mar_gym.benchmarks.evaluation.leakage import reject_data_leakage
from mar_gym.benchmarks.evaluation.results import AgentResult, EvaluationResults, TrainingSummary
from mar_gym.benchmarks.evaluation.training_jobs import InProcessEvaluation, TrainingResult, run_training_job
from mar_gym.common.errors import InputError
from mar_gym.common.file_tracking import hash_named_files
from mar_gym.common.serialization import compute_digest
from mar_gym.simulator.record import Record

_LABEL_SEED = 0  # All training seeds use the same labels.


@dataclass(frozen=True)
class EvaluationConfig:
    """The `agents` to compare on `episodes`, and the planner that computes the `optimum`, or None to skip it."""

    episodes: EpisodeSet
    agents: Sequence[AgentRunConfig]
    optimum: AgentSpec | None
    is_test: bool = True  # Validation episodes may share their trace or topologies with the training.
    with_outage_cost: bool = True  # It runs each agent a second time on episodes that have outages.


@dataclass
class _AgentRun:
    """The state of one agent in one evaluation. Each stage of `run_evaluations` fills in more fields."""

    agent: AgentRunConfig
    evaluation: EvaluationConfig
    label_jobs: RolloutJobs | None = None
    references_ms: Sequence[float] | None = None  # See `Validator`.
    training: TrainingSummary | None = None
    rollout_jobs: RolloutJobs | None = None
    in_process: InProcessEvaluation | None = None  # An agent that cannot be saved runs inside its training job.
    training_error: AgentError | None = None


def run_evaluations(configs: Sequence[EvaluationConfig], runner: JobRunner) -> list[EvaluationResults]:
    """Label, train and evaluate the agents of `configs`, and return one `EvaluationResults` per config.

    Each stage submits the jobs of all `configs` to `runner` together, so they run in parallel and equal jobs run once.
    Invalid input raises an `InputError` before any job starts. Agent failures are reported in the results.
    """
    # Resolve the agents.
    runs_by_config = [[prepare_agent_run(agent, config) for agent in config.agents] for config in configs]
    runs = [run for config_runs in runs_by_config for run in config_runs]
    learners = [run for run in runs if run.agent.spec.kind == "learner"]
    optima = [RolloutJobs.from_spec(config.optimum, config.episodes) if config.optimum else None for config in configs]

    # Label the training episodes.
    runner.run_jobs(_list_rollout_jobs(run.label_jobs for run in learners), "Labelling")

    # Solve the validation episodes. A single uncached training solves them itself, only if it validates.
    if len(learners) > 1 or runner.has_cache:
        _solve_validation_episodes([run for run in learners if run.agent.spec.computes_validation_gap], runner)

    # Train. The rollouts that need no training are queued behind the trainings, to keep all workers busy.
    training_jobs = [_make_training_job(run, runner) for run in learners]
    rollout_jobs = _list_rollout_jobs([*optima, *(run.rollout_jobs for run in runs)])
    runner.run_jobs([*training_jobs, *rollout_jobs], "Training and evaluating" if learners else "Evaluating")

    # Run the trained agents.
    for run, job in zip(learners, training_jobs, strict=True):
        _apply_training_result(run, job, runner)
    runner.run_jobs(_list_rollout_jobs(run.rollout_jobs for run in learners), "Evaluating")

    # Score.
    return [
        _collect_evaluation_results(
            config_runs, config.episodes, optimum.collect_record(runner) if optimum else None, runner
        )
        for config_runs, config, optimum in zip(runs_by_config, configs, optima, strict=True)
    ]


def _make_rollout_jobs(spec: AgentSpec, config: EvaluationConfig) -> RolloutJobs:
    return RolloutJobs.from_spec(spec, config.episodes, timed=True, with_outage_cost=config.with_outage_cost)


def _list_rollout_jobs(rollouts: Iterable[RolloutJobs | None]) -> list[Job[Record]]:
    return [job for rollout in rollouts if rollout for job in rollout.jobs]


def _solve_validation_episodes(runs: Sequence[_AgentRun], runner: JobRunner) -> None:
    """Solve the validation episodes of the learners `runs` on `runner`, and set their `references_ms`."""
    worlds = {id(world): world for run in runs if (world := run.agent.world)}
    validators = {key: Validator(world, None) for key, world in worlds.items()}
    jobs = [job for validator in validators.values() for job in validator.list_reference_jobs()]
    runner.run_jobs(jobs, "Solving validation episodes")
    references_ms = {key: validator.collect_references_ms(runner) for key, validator in validators.items()}
    for run in runs:
        run.references_ms = references_ms[id(run.agent.world)]


def prepare_agent_run(agent: AgentRunConfig, evaluation: EvaluationConfig) -> _AgentRun:
    """Check that `agent` can run in `evaluation`, and create its labelling jobs (a learner) or its rollout jobs."""
    spec, world, episodes = agent.spec, agent.world, evaluation.episodes
    if spec.kind == "learner":
        # The slot count of the training selects the implementation, which may need no training.
        test_dimensions = episodes.group_with_max_slot_count.context.dimensions
        select_spec = (
            spec.select_trainable_implementation if test_dimensions.slot_count > 1 else spec.select_implementation
        )
        spec = select_spec(world.dimensions if world else test_dimensions)
    run = _AgentRun(replace(agent, spec=spec), evaluation)
    _check_agent_compatibility(run.agent, episodes, evaluation.is_test)
    if spec.kind != "learner":
        run.rollout_jobs = _make_rollout_jobs(spec, evaluation)
    elif spec.takes_labels and world:
        run.label_jobs = create_labelling_jobs(world, spec.validate_options(agent.options)["episodes"], _LABEL_SEED)
    return run


def _check_agent_compatibility(agent: AgentRunConfig, episodes: EpisodeSet, is_test: bool) -> None:
    """Raise an `InputError` if `agent` is incompatible with `episodes`, or if `is_test` and it was trained on them."""
    spec, name = agent.spec, agent.name
    _ = spec.load_handle().agent_copier  # This raises if the agent cannot be copied.
    training_data, required_network = {}, None
    if spec.kind == "learner":
        if agent.world is None:
            raise InputError(f"{name} must be trained first, but scenario is None: pass a scenario or a checkpoint")
        context = Context.from_world(agent.world)
        spec.require_trainable_context(context)
        spec.validate_options(agent.options)
        spec = replace(spec, request_types=spec.list_training_request_types(context))
        training_data = describe_training_data(context)
        required_network = agent.world.network if spec.policy_class_path and not context.family else None
    elif checkpoint := spec.checkpoint:
        name, training_data = checkpoint.origin, checkpoint.metadata
        required_network = checkpoint.network if checkpoint.is_network_specific else None
    if is_test:
        reject_data_leakage(name, training_data, episodes)
    for group in episodes.groups:
        check_request_types(spec, group.type_names)
        if required_network is not None:
            require_same_network(name, required_network, group.context.network)


def _make_training_job(run: _AgentRun, runner: JobRunner) -> Job[TrainingResult]:
    """Return the `Job` that trains `run.agent`. Agents with the same `training_spec` and settings share a job key."""
    learner, world = run.agent, run.agent.world
    assert world is not None
    spec, seed = learner.spec.training_spec, learner.seed or 0
    options = learner.spec.validate_options(learner.options)
    variants = sorted({agent.spec.name for agent in run.evaluation.agents if agent.spec.base_learner is spec})
    labels = Labels.from_record(run.label_jobs.collect_record(runner), world, _LABEL_SEED) if run.label_jobs else None
    # An agent that cannot be saved must run on the test episodes inside this job.
    episodes = None if spec.is_saveable else run.evaluation.episodes
    key = compute_digest(
        spec.fingerprint or id(spec),
        [world.compute_fingerprint("train"), world.compute_fingerprint("validation"), repr(world.padding)],
        [seed, options, variants],
        hash_named_files([spec.arguments, options]),
        episodes and [episodes.fingerprint, len(episodes)],
    )
    resume_directory = runner.get_resume_directory(key) if spec.is_saveable else None
    config = TrainingConfig(seed, options, labels, variants=variants, references_ms=run.references_ms)
    task = functools.partial(run_training_job, spec, world, config, episodes, resume_directory)
    user_code = [*filter(None, [spec.code]), *world.user_code, *(episodes.user_code if episodes else ())]
    return Job(key, task, TrainingResult, user_code, is_portable=spec.fingerprint is not None, is_long=True)


def _apply_training_result(run: _AgentRun, job: Job[TrainingResult], runner: JobRunner) -> None:
    """Store the result of the training `job` in `run`, and create `run.rollout_jobs` for the trained agent."""
    try:
        result = runner.get_result(job)
    except AgentError as error:
        run.training_error = error
        return
    spec, checkpoint, labelling_s = run.agent.spec, None, np.nan
    if isinstance(result.outcome, InProcessEvaluation):
        run.in_process = result.outcome
    else:
        trained_spec = resolve_checkpoint(result.outcome, spec)
        checkpoint = trained_spec.checkpoint
        run.rollout_jobs = _make_rollout_jobs(trained_spec, run.evaluation)
    if run.label_jobs:
        label_record = run.label_jobs.collect_record(runner)
        labelling_s = float(label_record.decision_s @ label_record.request_counts)
    curve = result.curves.get(spec.name, [])
    baselines = {name: result.curves[name] for name in SESSION_BASELINES if name in result.curves and name != spec.name}
    run.training = TrainingSummary(curve, baselines, result.training_s, labelling_s, checkpoint)


def _collect_evaluation_results(
    runs: Sequence[_AgentRun], episodes: EpisodeSet, optimum: Record | None, runner: JobRunner
) -> EvaluationResults:
    """Collect the record or the error of each of `runs`, and compare the records with `optimum`."""
    results, errors = [], []
    for run in runs:
        try:
            if run.training_error:
                raise run.training_error
            if run.rollout_jobs:
                kind, record = run.rollout_jobs.kind, run.rollout_jobs.collect_record(runner)
            else:
                assert run.in_process is not None
                kind, record = run.in_process
        except AgentError as error:
            errors.append((run.agent.name, str(error)))
        else:
            results.append(AgentResult(run.agent, kind, record, run.training, episodes, optimum))
    if optimum is not None:
        records = [optimum, *(result.record for result in results)]
        best_cost_ms = np.min([record.compute_episode_means(record.cost_ms) for record in records], axis=0)
        results = [replace(result, best_cost_ms=best_cost_ms) for result in results]
    return EvaluationResults(episodes, optimum, results, errors)
