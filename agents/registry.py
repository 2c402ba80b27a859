"""Resolving an agent from a built-in name, a plugin name, a checkpoint or a `file.py:name` reference."""

import contextlib
import functools
import inspect
import logging
import pkgutil
from dataclasses import dataclass, replace
from importlib import metadata
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

from mar_gym.agents.adapters.introspection import AgentHandle, get_agent_name
from mar_gym.agents.base import AgentError
from mar_gym.agents.builtin import BUILTIN_AGENTS
from mar_gym.agents.checkpoints.checkpoint import Checkpoint
from mar_gym.agents.checkpoints.file_references import find_reference, map_tagged_paths, normalize_path
from mar_gym.agents.checkpoints.policy import CheckpointPolicy
from mar_gym.agents.checkpoints.user_checkpoint import extract_saved_files
from mar_gym.agents.spec import AgentSpec
from mar_gym.common import limits
from mar_gym.common.errors import InputError, format_suggestion
from mar_gym.common.file_io import read_bytes
from mar_gym.common.file_tracking import FileDigests, hash_packages, track_reads
from mar_gym.common.serialization import compute_digest
from mar_gym.common.user_code import UserCode, is_code_reference
from mar_gym.common.versions import get_package_versions

log = logging.getLogger(__name__)

ENTRY_POINT_GROUP = "mar_gym.agents"

_files_by_plugin: dict[str, FileDigests] = {}


class AgentInfo(NamedTuple):
    """The `name`, `kind` and one-line `summary` of a registered agent, as `list_agents` returns them."""

    name: str
    kind: str  # online, controller, planner, learner or broken
    summary: str


def load_agent(agent: object) -> Any:
    """Resolve a reference to an agent, and return the agent object.

    Args:
        agent: A registered name, `file.py:name`, the path of a checkpoint, or a function, class or object.
            `PATH:lstm-masked` selects a variant of the checkpoint at `PATH`.

    Returns:
        The agent. If it is loaded from a built-in learner's checkpoint, it has `name`, `metadata` and `save(path)`.

    Raises:
        InputError: If `agent` is unknown or fails to load.
    """
    return find_agent(agent).load_handle().agent


def list_agents() -> list[AgentInfo]:
    """Return the name, kind and summary of every registered agent.

    A plugin that fails to load has the kind `broken`, and the error message as its summary.
    """
    agents = []
    for name in *BUILTIN_AGENTS, *_find_plugins():
        try:
            spec = find_agent(name)
            agents.append(AgentInfo(name, spec.kind, spec.summary))
        except InputError as error:
            agents.append(AgentInfo(name, "broken", str(error)))
    return agents


def is_registered(name: str) -> bool:
    """Return whether `name` is a built-in agent or an installed plugin."""
    return name in BUILTIN_AGENTS or name in _find_plugins()


def find_agent(agent: object) -> AgentSpec:
    """Return the spec of `agent`, which is a spec or anything that `load_agent` accepts."""
    if isinstance(agent, AgentSpec):
        return agent
    if isinstance(agent, CheckpointPolicy):
        return resolve_checkpoint(agent.checkpoint)
    if not isinstance(agent, str | PathLike):
        return AgentSpec.from_object(get_agent_name(agent), agent)
    reference = str(agent)
    if reference in BUILTIN_AGENTS:
        return BUILTIN_AGENTS[reference]
    if is_code_reference(reference):
        return _resolve_user_code(UserCode.from_reference(reference))
    if reference in (plugins := _find_plugins()):
        return _resolve_plugin(plugins[reference])
    path, _, variant = reference.rpartition(":")
    if variant not in BUILTIN_AGENTS:
        path, variant = reference, ""
    if Path(path).is_file():
        return resolve_checkpoint(load_checkpoint(Path(path)), BUILTIN_AGENTS.get(variant))
    if Path(path).suffix or len(Path(path).parts) > 1:
        raise InputError(f"unknown agent {reference!r}: there is no checkpoint file {path}")
    hint = format_suggestion(reference, [*BUILTIN_AGENTS, *plugins])
    raise InputError(f"unknown agent {reference!r}, expected a name, a checkpoint file or file.py:name: {hint}")


def load_checkpoint(path: Path) -> Checkpoint:
    """Read the checkpoint file at `path`."""
    checkpoint = Checkpoint.from_bytes(read_bytes(path, limits.MAX_SERIALIZED_BYTES), str(path))
    return replace(checkpoint, directory=normalize_path(path).parent)


def resolve_checkpoint(checkpoint: Checkpoint, learner: AgentSpec | None = None) -> AgentSpec:
    """Return the spec of the trained agent in `checkpoint`.

    `learner` selects a variant of a built-in learner, or the code that loads a user's checkpoint. By default, it is
    the learner that `checkpoint` names.
    """
    if checkpoint.is_user_defined:
        return _resolve_user_checkpoint(checkpoint, learner)
    stored_learner = BUILTIN_AGENTS.get(checkpoint.name)
    if not (stored_learner and stored_learner.policy_class_path):
        raise InputError(
            f"{checkpoint.origin} contains the agent {checkpoint.name!r}, which this release does not support"
        )
    if learner:
        variant = BUILTIN_AGENTS.get(learner.name)
        if not variant or variant.training_spec is not stored_learner.training_spec:
            raise _create_learner_mismatch_error(checkpoint, learner)
        checkpoint = checkpoint.to_variant(learner.name)
    if checkpoint.metadata["slots"] > 1:
        stored_learner = stored_learner.multi_slot_spec or stored_learner
    policy_class = pkgutil.resolve_name(f"mar_gym.agents.{stored_learner.policy_class_path}")
    return AgentSpec(
        checkpoint.name,
        functools.partial(policy_class, checkpoint),
        checkpoint.fingerprint,
        checkpoint=checkpoint,
        reads_request_types=checkpoint.request_types is not None,
        request_types=checkpoint.request_types,
    )


def _resolve_user_checkpoint(checkpoint: Checkpoint, learner: AgentSpec | None) -> AgentSpec:
    if learner is None:
        source = checkpoint.metadata["source"]
        if is_code_reference(source):
            source = checkpoint.require_file(source)
        elif source not in _find_plugins():
            raise InputError(f"{checkpoint.origin} requires the plugin {source!r}, which is not installed")
        learner = find_agent(source)
    if not learner.source:
        raise _create_learner_mismatch_error(checkpoint, learner)
    if learner.code_digest != checkpoint.metadata["code"]:
        log.warning("%s has changed since %s was trained; using the current code", learner.name, checkpoint.origin)
    arguments = map_tagged_paths(
        checkpoint.metadata["arguments"], lambda path: find_reference(path, checkpoint.directory) or path
    )
    return AgentSpec(
        learner.name,
        functools.partial(_load_user_agent, checkpoint, replace(learner, arguments=arguments)),
        compute_digest(checkpoint.fingerprint, learner.fingerprint),
        code=learner.code,
        checkpoint=checkpoint,
        request_types=checkpoint.request_types,
    )


def _create_learner_mismatch_error(checkpoint: Checkpoint, learner: AgentSpec) -> InputError:
    return InputError(
        f"{checkpoint.origin} is a checkpoint of {checkpoint.name}, and cannot be loaded as {learner.name}"
    )


def _load_user_agent(checkpoint: Checkpoint, spec: AgentSpec) -> AgentHandle:
    """Construct the learner `spec`, and call its `load` method with the files of `checkpoint`."""
    directory = extract_saved_files(checkpoint.arrays, checkpoint.origin)
    try:
        handle = spec.load_saved_agent(directory, checkpoint.metadata["seed"])
    except AgentError as error:
        stored = checkpoint.metadata.get("versions", {})
        current = get_package_versions(*stored)
        changes = [
            f"{name} {version} (now {current.get(name, 'not installed')})"
            for name, version in stored.items()
            if version != current.get(name)
        ]
        if not changes:
            raise
        raise AgentError(f"{error}. {checkpoint.origin} was trained with {', '.join(changes)}") from error
    return replace(handle, rebuild=lambda: _load_user_agent(checkpoint, spec).agent)


def _resolve_user_code(code: UserCode) -> AgentSpec:
    return AgentSpec(
        f"{code.path.name}:{code.name}",
        code.load_object,
        code.fingerprint,
        code=code,
        summary=_get_docstring_summary(code.load_object()),
        source=f"{code.path}:{code.name}",
        code_digest=code.source_digest,
        packages=code.imported_packages,
    )


def _resolve_plugin(entry_point: metadata.EntryPoint) -> AgentSpec:
    plugin = _Plugin(entry_point.name)
    summary = _get_docstring_summary(plugin.load_object())
    code_digest = hash_packages(entry_point.module.partition(".")[0])
    return AgentSpec(
        plugin.name,
        plugin.load_object,
        compute_digest(entry_point.value, code_digest),
        code=plugin,
        summary=summary,
        source=plugin.name,
        code_digest=code_digest,
        packages=(entry_point.dist.name,) if entry_point.dist else (),
    )


@dataclass(frozen=True)
class _Plugin:
    """The `TrackedCode` of the entry point `name`."""

    name: str

    @property
    def accessed_files(self) -> FileDigests:
        return _files_by_plugin.setdefault(self.name, {})

    def enter_code_context(self) -> contextlib.AbstractContextManager[None]:
        return track_reads(self.accessed_files)

    def load_object(self) -> object:
        try:
            with self.enter_code_context():
                return _find_plugins()[self.name].load()
        except (Exception, SystemExit) as error:
            raise InputError(f"the plugin {self.name!r} failed to load: {type(error).__name__}: {error}") from error


def _get_docstring_summary(agent: object) -> str:
    return inspect.cleandoc(agent.__doc__ or "").partition("\n")[0]


def _find_plugins() -> dict[str, metadata.EntryPoint]:
    entry_points = metadata.entry_points(group=ENTRY_POINT_GROUP)
    return {point.name: point for point in entry_points if point.name not in BUILTIN_AGENTS}
