"""`AgentSpec`, the common description of built-in agents, plugins, checkpoints and user-defined agents."""

import contextlib
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol

from mar_gym.agents.adapters.introspection import AgentHandle, get_signature, inspect_agent, instantiate_agent
from mar_gym.agents.base import AgentError, AgentKind, Context
from mar_gym.agents.checkpoints.checkpoint import Checkpoint
from mar_gym.agents.checkpoints.scenario_record import load_recorded_world
from mar_gym.agents.common.config import LearnerConfig
from mar_gym.common.errors import InputError
from mar_gym.common.file_tracking import FileDigests
from mar_gym.common.schema import validate_model
from mar_gym.common.seeding import fork_global_rngs
from mar_gym.common.serialization import compute_digest
from mar_gym.problem.instance import ProblemDimensions
from mar_gym.scenarios.world import World


class TrackedCode(Protocol):
    """A user's or a plugin's code, whose file accesses are recorded."""

    @property
    def accessed_files(self) -> FileDigests:
        """A mapping from the path of each file that the code has read to the digest of that file."""

    def enter_code_context(self) -> contextlib.AbstractContextManager[None]:
        """Return the context manager that must enclose every call into the code."""


def has_save_and_load(learner: object) -> bool:
    """Return whether `learner` has the methods `save` and `load`."""
    return all(callable(getattr(learner, method, None)) for method in ("save", "load"))


@dataclass(frozen=True, eq=False)
class AgentSpec:
    """The factory, arguments and requirements of an agent. The spec of a trained agent has a non-learner `kind`.

    Attributes:
        name: The name of the agent in results and messages.
        factory: Returns the agent's function, class or object. It is picklable unless `fingerprint` is None.
        fingerprint: A digest of the code or the weights. None for an object, which must run in this process.
        arguments: The keyword arguments of the constructor.
        code: The user's or plugin's code. The rollouts of such an agent are never cached.
        source: The `file.py:name` reference or the plugin name that locates `code`.
        code_digest: A digest of the source files of `code`.
        packages: The packages that `code` imports, whose versions a checkpoint records.
        checkpoint: The checkpoint that a trained agent is built from, if it has one.
        summary: The one-line description in `mar-gym agents`.
        builtin_kind: The `kind` of a built-in agent, stored to avoid importing it.
        config_class: The schema of a built-in learner's options. If None, options are not validated.
        base_learner: The learner whose weights this variant uses.
        takes_labels: Whether the learner requires labels for as many episodes as its option `episodes` specifies.
        policy_class_path: The `module:class` under `mar_gym.agents` that is built from the learner's checkpoints.
        depends_on_seed: Whether the result of the training depends on its seed.
        computes_validation_gap: Whether the learner may call `run.validate`, which needs the optimum.
        uses_device: Whether the learner can train on a torch device other than the CPU.
        multi_slot_spec: The spec to use instead if `slot_count > 1`.
        single_slot_spec: The spec to use instead if `slot_count == 1`.
        is_network_specific: Whether the trained policy is valid for one network only, which excludes families.
        needs_demand: Whether the agent performs worse without a sampler of training episodes.
        reads_request_types: Whether the decisions of a built-in agent depend on the request type.
        request_types: The request types of a trained agent in the order of training, if that order matters.
    """

    name: str
    factory: Callable[[], object]
    fingerprint: str | None
    arguments: Mapping[str, object] = field(default_factory=dict)
    code: TrackedCode | None = None
    source: str = ""
    code_digest: str = ""
    packages: tuple[str, ...] = ()
    checkpoint: Checkpoint | None = None
    summary: str = ""
    builtin_kind: AgentKind | None = None
    config_class: type[LearnerConfig] | None = None
    base_learner: AgentSpec | None = None
    takes_labels: bool = False
    policy_class_path: str = ""
    depends_on_seed: bool = True
    computes_validation_gap: bool = True
    uses_device: bool = True
    multi_slot_spec: AgentSpec | None = None
    single_slot_spec: AgentSpec | None = None
    is_network_specific: bool = False
    needs_demand: bool = False
    reads_request_types: bool = False
    request_types: tuple[str, ...] | None = None

    @classmethod
    def from_object(cls, name: str, agent: object) -> AgentSpec:
        """Return a spec named `name` for the in-process function, class or object `agent`."""
        return cls(name, lambda: agent, None)

    @functools.cached_property
    def kind(self) -> AgentKind:
        """`builtin_kind` if it is set, and otherwise the `kind` of the handle from `load_handle()`."""
        return self.builtin_kind or self.load_handle().kind

    @property
    def constructor_parameters(self) -> list[str]:
        """The parameter names of the constructor if the agent is a user's class, and otherwise an empty list."""
        definition = None if self.builtin_kind or self.checkpoint else self.factory()
        return list(get_signature(definition).parameters) if isinstance(definition, type) else []

    @property
    def training_spec(self) -> AgentSpec:
        """The spec that is trained to obtain this agent's weights: `base_learner` if set, and otherwise `self`."""
        return self.base_learner or self

    @property
    def is_saveable(self) -> bool:
        """Whether the learner has a `policy_class_path`, or has a `source` and the methods `save` and `load`."""
        if not self.source:
            return bool(self.policy_class_path)
        return has_save_and_load(self.load_handle().agent)

    def with_arguments(self, arguments: Mapping[str, object]) -> AgentSpec:
        """Return a copy that passes `arguments` to the agent's constructor."""
        if not arguments:
            return self
        if self.builtin_kind or self.checkpoint:
            raise AgentError(
                f"{self.name} takes no args, got {', '.join(arguments)}: a built-in learner takes options, "
                "and a checkpoint uses the args of its training"
            )
        fingerprint = self.fingerprint and compute_digest(self.fingerprint, arguments)
        return replace(self, arguments=arguments, fingerprint=fingerprint)

    def with_options(self, options: Mapping[str, object]) -> AgentSpec:
        """Return a copy whose `arguments` include the entries of `options` that are in `constructor_parameters`."""
        arguments = {name: value for name, value in options.items() if name in self.constructor_parameters}
        return self.with_arguments({**self.arguments, **arguments}) if arguments else self

    def select_implementation(self, dimensions: ProblemDimensions) -> AgentSpec:
        """Return the spec that implements this agent for the slot count of `dimensions`."""
        return (self.multi_slot_spec if dimensions.slot_count > 1 else self.single_slot_spec) or self

    def select_trainable_implementation(self, dimensions: ProblemDimensions) -> AgentSpec:
        """Return the implementation for `dimensions`, as `select_implementation` does.

        Raise an `InputError` if `dimensions.slot_count` is 1 and `single_slot_spec` is set.
        """
        if self.single_slot_spec and dimensions.slot_count == 1:
            raise InputError(
                f"{self.name} cannot be trained on a scenario with one slot, where it equals "
                f"{self.single_slot_spec.name}: set slots > 1"
            )
        return self.select_implementation(dimensions)

    def enter_code_context(self) -> contextlib.AbstractContextManager[None]:
        """Return the context manager that must enclose every call into the agent."""
        return self.code.enter_code_context() if self.code else contextlib.nullcontext()

    def load_handle(self, seed: int = 0) -> AgentHandle:
        """Return the agent's handle. A class is instantiated with the global random generators seeded by `seed`."""
        definition = self.factory()
        with self.enter_code_context(), fork_global_rngs(seed):
            agent = instantiate_agent(definition, dict(self.arguments))
        if isinstance(agent, AgentHandle):
            return agent
        rebuild = (lambda: self.load_handle(seed).agent) if isinstance(definition, type) else None
        return replace(inspect_agent(agent), rebuild=rebuild)

    def load_saved_agent(self, directory: Path, seed: int) -> AgentHandle:
        """Construct this user's learner with `seed`, and return the agent that its `load` reads from `directory`."""
        handle = self.load_handle(seed)
        learner = handle.agent if handle.rebuild else handle.agent_copier()  # An instance belongs to the user.
        try:
            with self.enter_code_context():
                agent = learner.load(directory)
        except Exception as error:
            raise AgentError(f"{self.name}: load() raised {type(error).__name__}: {error}") from error
        return inspect_agent(learner if agent is None else agent, trained=True)

    def load_training_world(self) -> World | None:
        """Build the world that `checkpoint` records, or return None if there is no checkpoint or no such record.

        Raises:
            InputError: If a file of the scenario is missing, or a field was a Python object.
        """
        return load_recorded_world(self.checkpoint) if self.checkpoint else None

    def validate_options(self, options: Mapping[str, object]) -> dict[str, Any]:
        """Validate `options` against a built-in learner's schema, and return them with the defaults added."""
        if self.config_class is None:
            return dict(options)
        return validate_model(self.config_class, options, f"options of {self.name}").model_dump()

    def reject_ineffective_options(self, options: Mapping[str, object], has_labels: bool = False) -> None:
        """Raise an `InputError` if a built-in learner would ignore one of `options`, or labels if `has_labels`."""
        if self.config_class is None:
            return
        config = validate_model(self.config_class, options, f"options of {self.name}")
        if has_labels and not config.uses_labels:
            raise InputError(f"{self.name} does not use labels on this scenario with these options: omit the labels")
        reasons = config.find_inactive_options() | ({"episodes": "with labels"} if has_labels else {})
        if ineffective := sorted(reasons.keys() & config.model_dump(exclude_defaults=True).keys()):
            raise InputError(f"options of {self.name}: {ineffective[0]} has no effect {reasons[ineffective[0]]}")

    def list_training_request_types(self, context: Context) -> tuple[str, ...] | None:
        """Return the request type names of `context` in index order, or None if the learner is independent of them."""
        type_lists = {sampler.demand.types.names for sampler in context.samplers} - {()}
        if self.builtin_kind:
            return next(iter(type_lists), ()) if self.reads_request_types else None
        return type_lists.pop() if len(type_lists) == 1 else None

    def require_trainable_context(self, context: Context) -> None:
        """Raise an `AgentError` if the learner is network-specific and `context` is a family."""
        if self.is_network_specific and context.family:
            raise AgentError(
                f"{self.name} is network-specific, but a family tests on unseen networks: use a scenario with one "
                "network, or an agent that generalizes, such as general, price or weighted"
            )
