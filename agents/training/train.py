"""`train` and `train_agent`, which run a built-in or user-defined learner on a scenario."""

import contextlib
import functools
import json
import logging
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

from mar_gym.agents.adapters.introspection import inspect_agent
from mar_gym.agents.base import AgentError, Context, Run
from mar_gym.agents.builtin import BUILTIN_AGENTS
from mar_gym.agents.checkpoints.policy import CheckpointPolicy
from mar_gym.agents.checkpoints.scenario_record import record_scenario
from mar_gym.agents.common.config import VALIDATION_GAP_TAG
from mar_gym.agents.registry import find_agent, resolve_checkpoint
from mar_gym.agents.spec import AgentSpec, has_save_and_load
from mar_gym.agents.training.baselines import compute_baseline_gaps_ms
from mar_gym.agents.training.labels import Labels, label, load_labels
from mar_gym.agents.training.progress import LearnerProgress, log_saved_progress_on_error, wrap_user_errors
from mar_gym.agents.training.validation import Validator
from mar_gym.common.atomic_output import acquire_write_lock, require_writable_file_path
from mar_gym.common.errors import InputError, format_suggestion
from mar_gym.common.parallel import Pool, resolve_pool
from mar_gym.common.seeding import fork_global_rngs
from mar_gym.common.serialization import compute_digest
from mar_gym.common.user_code import UserCode
from mar_gym.common.versions import get_package_versions
from mar_gym.scenarios.world import ScenarioLike, World, make_world

log = logging.getLogger(__name__)

# Receives an agent's name, a step and that step's metrics.
type ReportCallback = Callable[[str, int, Mapping[str, float]], None]


class TrainingConfig(NamedTuple):
    """The arguments of one training, as `train` documents them."""

    seed: int = 0
    options: Mapping[str, object] = {}
    labels: Labels | None = None
    device: str = "cpu"
    out: Path | None = None
    pool: Pool | None = None
    variants: Sequence[str] = ()  # Other agents with the same weights, whose validation gaps are also reported.
    references_ms: Sequence[float] | None = None  # See `Validator`.


def train(
    agent: object,
    scenario: ScenarioLike = "paper",
    *,
    out: str | PathLike[str] | None = None,
    labels: Labels | str | PathLike[str] | None = None,
    seed: int = 0,
    options: Mapping[str, object] | None = None,
    device: str = "cpu",
    report: ReportCallback | None = None,
    workers: int | None = None,
    pool: Pool | None = None,
) -> Any:
    """Train a built-in or user-defined learner.

    Args:
        agent: The learner, in any form that `load_agent` accepts.
        scenario: The scenario whose training and validation splits are used.
        out: The path of the checkpoint. It has the best validated agent so far, and the same call resumes an
            interrupted training. A user's learner needs `save` and `load`, and resumes if it calls `run.save_state`.
            The tuners `weighted`, `lyapunov` and `lookahead` write it only at the end.
        labels: The result of `label`, or its path. By default, a learner that requires labels computes them.
        seed: The seed of the training.
        options: The learner's options, which `mar-gym agents NAME` lists for a built-in learner.
        device: A torch device, such as `cuda`.
        report: Called as `report(name, step, metrics)`. It also receives the baselines' validation gaps.
        workers: The number of processes that solve episodes for labels and validation. By default, one per core once
            the work is long enough.
        pool: A `Pool`, to solve them on a Ray cluster.

    Returns:
        The trained agent, which is the best validated one if the learner has `save` and `load`. For a
        built-in learner, it has `name`, `metadata` and `save(path)`.

    Raises:
        InputError: If an argument is invalid or would have no effect.
        AgentError: If a user's learner raises an exception. Also, after `out` is written, if it ignored `options`,
            `device` or `labels`. Without `out`, that is a warning.
    """
    pool, world = resolve_pool(pool, workers), make_world(scenario)
    if isinstance(labels, str | PathLike):
        labels = load_labels(labels)
    config = TrainingConfig(seed, options or {}, labels, device, Path(out) if out else None, pool)
    spec = find_agent(agent).select_trainable_implementation(world.dimensions)
    spec.reject_ineffective_options(config.options, labels is not None)
    trained_agent, _ = _run_training(spec, world, config, report)
    return trained_agent


def train_agent(
    spec: AgentSpec, world: World, config: TrainingConfig | None = None, report: ReportCallback | None = None
) -> AgentSpec:
    """Train the learner `spec` on `world` with `config` and `report`, and return the spec of the trained agent.

    The result includes the request types of the training, and the checkpoint if the learner is saveable.
    """
    _, trained_spec = _run_training(spec, world, config or TrainingConfig(), report)
    return trained_spec


def _run_training(
    spec: AgentSpec, world: World, config: TrainingConfig, report: ReportCallback | None
) -> tuple[object, AgentSpec]:
    """Return the object that the learner's `train` method returned, and the spec of the trained agent."""
    context, spec = Context.from_world(world), spec.with_options(config.options)
    _validate_training_config(spec, world, context, config)
    metadata = {"scenario": record_scenario(world), "versions": get_package_versions(*spec.packages)}
    context = replace(context, checkpoint_metadata=metadata)
    learner = spec.load_handle(config.seed).agent_copier()  # Training must not modify the user's object.
    validator, progress, checkpoint = Validator(world, config.pool, config.references_ms), None, None
    if not spec.builtin_kind and has_save_and_load(learner):
        progress = LearnerProgress(learner, spec, context, validator, config.seed, config.out)
        validator.on_validation = progress.observe_validation
    with contextlib.ExitStack() as stack:
        if config.out:
            stack.enter_context(acquire_write_lock(config.out))
            if progress:
                progress.resume_training(_compute_resume_key(spec, world, config))
            stack.enter_context(log_saved_progress_on_error(config.out, bool(progress and progress.resume_directory)))
        agent, unused_input = _call_train_method(learner, spec, world, context, config, report, validator, progress)
        if progress:
            agent, checkpoint = progress.finish_training(agent)

    if checkpoint:
        trained_spec = resolve_checkpoint(checkpoint, spec)
        trained_spec.load_handle()  # An invalid checkpoint must fail in training rather than in evaluation.
    elif isinstance(agent, CheckpointPolicy):
        trained_spec = find_agent(agent)
    else:
        trained_spec = AgentSpec.from_object(spec.name, inspect_agent(agent, trained=True))
        trained_spec = replace(trained_spec, code=spec.code, request_types=spec.list_training_request_types(context))
    if unused_input and config.out:
        raise AgentError(f"{unused_input}. The trained agent is saved in {config.out}")
    if unused_input:  # An error would discard the trained agent.
        log.warning(unused_input)
    return agent, trained_spec


def _compute_resume_key(spec: AgentSpec, world: World, config: TrainingConfig) -> str:
    """Return the digest of the inputs of a user's training.

    `spec.fingerprint` is unsuitable: it covers every file that the source names, which may be the checkpoint itself.
    """
    files = spec.code.files if isinstance(spec.code, UserCode) else ()
    return compute_digest(
        [spec.name, spec.code_digest, config.seed, config.labels and config.labels.fingerprint],
        json.dumps([dict(spec.arguments), dict(config.options)], sort_keys=True, default=repr),
        [world.compute_fingerprint("train"), world.compute_fingerprint("validation")],
        *(content for _, content in files),
    )


def _validate_training_config(spec: AgentSpec, world: World, context: Context, config: TrainingConfig) -> None:
    if spec.kind != "learner":
        learners = ", ".join(name for name, builtin in BUILTIN_AGENTS.items() if builtin.kind == "learner")
        raise InputError(f"{spec.name} is not a learner: use one of {learners}, or a class with a train() method")
    if not 0 <= config.seed < 2**63:
        raise InputError(f"seed must be >= 0 and < 2**63, got {config.seed}")
    spec.require_trainable_context(context)
    spec.validate_options(config.options)
    if config.device != "cpu":
        _initialize_device(spec, config.device)
    if config.out is not None:
        if not spec.is_saveable:
            raise InputError(
                f"{spec.name} cannot be saved to {config.out}: pass it as file.py:Name, "
                "and define save(directory) and load(directory)"
            )
        require_writable_file_path(config.out)
    if config.labels is not None:
        config.labels.require_same_scenario(world)


def _initialize_device(spec: AgentSpec, device: str) -> None:
    """Initialize `device`, so that `fork_global_rngs` seeds it. Raise an `InputError` if `spec` cannot use it."""
    if not spec.uses_device:
        raise InputError(f"{spec.name} runs only on the CPU, so device {device!r} would have no effect: omit it")
    import torch

    try:
        torch.empty(1, device=device).cpu()
    except (AssertionError, ImportError, RuntimeError) as error:
        raise InputError(f"device {device!r} is not available: {str(error).splitlines()[0][:200]}") from None


class _MonitoredRun(Run):
    """A `Run` that records in `read_attributes` whether its attributes `options` and `device` were read."""

    read_attributes = frozenset[str]()

    def __getattribute__(self, name: str) -> object:
        if name in ("options", "device"):
            object.__setattr__(self, "read_attributes", self.read_attributes | {name})
        return super().__getattribute__(name)


def _call_train_method(
    learner: Any,
    spec: AgentSpec,
    world: World,
    context: Context,
    config: TrainingConfig,
    report: ReportCallback | None,
    validator: Validator,
    progress: LearnerProgress | None,
) -> tuple[object, str]:
    """Return the result of `learner.train`, and a message if it ignored the options, device or labels of `config`."""
    names = tuple(dict.fromkeys((spec.name, *config.variants)))

    @functools.cache
    def get_baseline_gaps_ms() -> dict[str, float]:
        tuner_config = TrainingConfig(pool=config.pool)
        return compute_baseline_gaps_ms(
            world, validator, lambda tuner: _run_training(tuner, world, tuner_config, None)[0]
        )

    send_metrics = functools.partial(_report_metrics, report, names, get_baseline_gaps_ms)
    has_labels = config.labels is not None
    are_labels_read = False

    def report_metrics(step: int, metrics: Mapping[str, float]) -> None:
        if progress:
            progress.reports.append((step, dict(metrics)))
        send_metrics(step, metrics)

    def get_labels(episodes: int | None = None) -> Labels:
        nonlocal are_labels_read
        are_labels_read = True
        return config.labels or label(world, episodes, seed=config.seed, pool=config.pool)

    options, resume_arguments = dict(config.options), dict[str, Any]()
    if progress:
        resume_arguments = {"save_state": progress.save_state, "resume_directory": progress.resume_directory}
        for step, metrics in progress.reports:
            send_metrics(step, metrics)
    arguments = (
        config.seed,
        validator,
        report_metrics,
        get_labels,
        has_labels,
        options,
        config.device,
        config.out,
        names,
    )
    run = _MonitoredRun(*arguments, **resume_arguments)
    with wrap_user_errors(spec, "training"), fork_global_rngs(config.seed):
        agent = inspect_agent(learner.train(context.copy_for_agent(), run), trained=True).agent

    if progress and progress.resume_directory:  # The interrupted run may have read the inputs.
        return agent, ""
    read_attributes, run_reference = run.read_attributes, weakref.ref(run)
    del run  # An agent that keeps a reference to the run may still read the options during evaluation.
    if not (spec.config_class or "options" in read_attributes or run_reference()):
        parameters = spec.constructor_parameters
        if unused := sorted(config.options.keys() - parameters):
            hint = format_suggestion(unused[0], parameters) if parameters else "omit it"
            return agent, f"{spec.name} never read run.options, so {unused[0]!r} had no effect: {hint}"
    if config.device != "cpu" and "device" not in read_attributes:
        return agent, f"{spec.name} never read run.device, so {config.device!r} had no effect: omit it"
    if has_labels and not are_labels_read:
        return agent, f"{spec.name} never called run.labels, so the labels had no effect: omit them"
    return agent, ""


def _report_metrics(
    report: ReportCallback | None,
    names: Sequence[str],
    get_baseline_gaps_ms: Callable[[], Mapping[str, float]],
    step: int,
    metrics: Mapping[str, float],
) -> None:
    """Report `metrics` for each variant in `names`. For the variant `name`, the metric `tag:name` replaces `tag`."""
    if report is None:
        return
    tags = [tag for tag in metrics if tag.rpartition(":")[2] not in names]
    for name in names:
        report(name, step, {tag: metrics.get(f"{tag}:{name}", metrics[tag]) for tag in tags})
    if VALIDATION_GAP_TAG in metrics:
        for name, gap_ms in get_baseline_gaps_ms().items():
            report(name, step, {VALIDATION_GAP_TAG: gap_ms})
