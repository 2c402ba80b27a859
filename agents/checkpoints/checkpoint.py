"""The data of a trained agent and its file format: JSON metadata and arrays, without pickle."""

import logging
from dataclasses import dataclass, replace
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

from mar_gym.agents.base import AgentError
from mar_gym.agents.checkpoints.file_references import (
    find_reference,
    make_relative_reference,
    map_tagged_paths,
    tag_path,
)
from mar_gym.agents.checkpoints.migrations import migrate_metadata
from mar_gym.common.arrays import Array
from mar_gym.common.atomic_output import write_output_file
from mar_gym.common.errors import InputError
from mar_gym.common.schema import validate_model
from mar_gym.common.serialization import compute_digest, deserialize_arrays, serialize_arrays
from mar_gym.common.user_code import is_code_reference
from mar_gym.problem.network import Network
from mar_gym.problem.network_io import NetworkDocument, parse_network

log = logging.getLogger(__name__)

_FORMAT = "mar-gym-checkpoint/2"


@dataclass(frozen=True)
class Checkpoint:
    """The metadata and arrays of a trained agent. `registry.resolve_checkpoint` builds the agent from it.

    Attributes:
        metadata: The result of `create_metadata`, plus the training results, such as the best epoch.
        arrays: The weights and constants of a built-in learner, or the files that a user's learner saved.
        origin: The path or name that error messages use for this checkpoint.
        directory: The absolute directory of the file that the checkpoint was read from, if there is one.
    """

    metadata: dict[str, Any]
    arrays: dict[str, Array]
    origin: str = "the agent"
    directory: Path | None = None

    def __repr__(self) -> str:
        return f"<Checkpoint agent={self.name!r}, origin={self.origin!r}, arrays={len(self.arrays)}>"

    @classmethod
    def from_bytes(cls, content: bytes, origin: str) -> Checkpoint:
        """Deserialize `content`, which was read from `origin`, and migrate it to the current format."""
        metadata, arrays = deserialize_arrays(_FORMAT, content, origin)
        return cls(migrate_metadata(metadata), arrays, origin)

    def to_bytes(self, directory: Path | None = None) -> bytes:
        """Serialize the checkpoint as a safetensors file for `directory`, with paths that are relative to it."""

        def relocate_reference(reference: str) -> str:
            return make_relative_reference(find_reference(reference, self.directory) or reference, directory)

        metadata = map_tagged_paths(self.metadata, lambda reference: tag_path(relocate_reference(reference)))
        if is_code_reference(metadata.get("source", "")):
            metadata["source"] = relocate_reference(metadata["source"])
        return serialize_arrays(_FORMAT, metadata, self.arrays)

    def save(self, path: str | PathLike[str]) -> None:
        """Write the checkpoint to `path` atomically."""
        write_output_file(Path(path), self.to_bytes(Path(path).parent))

    def require_file(self, reference: str, alternative: str = "") -> str:
        """Return the absolute form of the stored path or `file.py:name` `reference`, and log the file if it is code.

        Raise an `InputError` if the file is missing. Its message suggests `alternative`, unless that is empty.
        """
        is_code = is_code_reference(reference)
        if not (found := find_reference(reference, self.directory)):
            file = f"source file {reference.rpartition(':')[0]}" if is_code else f"file {reference}"
            raise InputError(
                f"{self.origin} requires the {file}, which was not found: copy it to the directory of the checkpoint"
                + (f", or {alternative}" if alternative else "")
            )
        if is_code:
            log.warning("loading %s executes %s", self.origin, found.rpartition(":")[0])
        return found

    @property
    def name(self) -> str:
        """The agent's name from `metadata["agent"]`, such as "lstm-plus"."""
        return str(self.metadata["agent"])

    @property
    def is_user_defined(self) -> bool:
        """Whether `metadata` has the key "source", the user's learner or plugin that is required to load `arrays`."""
        return "source" in self.metadata

    @property
    def is_network_specific(self) -> bool:
        """Whether `metadata` has the key "network", which restricts the agent to its training network."""
        return "network" in self.metadata

    @property
    def request_types(self) -> tuple[str, ...] | None:
        """The request type names in their index order during training, or None if the agent does not use them."""
        names = self.metadata["request_types"]
        return None if names is None else tuple(names)

    @cached_property
    def network(self) -> Network:
        """The network on which the agent was trained. It is defined only if `is_network_specific` is true."""
        return parse_network(validate_model(NetworkDocument, self.metadata["network"], self.origin))

    @cached_property
    def fingerprint(self) -> str:
        """The digest of `metadata` and of the keys and values of `arrays`, in sorted key order."""
        return compute_digest(self.metadata, *(part for item in sorted(self.arrays.items()) for part in item))

    def to_variant(self, name: str) -> Checkpoint:
        """Return the same arrays as a checkpoint of the agent `name`, such as `lstm-masked` for `lstm`."""
        if name == self.name:
            return self
        gap_ms = self.metadata.get("validation_gaps_ms", {}).get(name)
        return replace(self, metadata=self.metadata | {"agent": name, "validation_gap_ms": gap_ms})


def require_same_network(agent_name: str, training_network: Network, network: Network) -> None:
    """Raise an `AgentError` for `agent_name` unless `network` has the routers, links and ECs of `training_network`."""
    if network.has_same_layout(training_network):
        return
    expected, actual = _describe_network(training_network), _describe_network(network)
    if actual == expected:
        actual = "different links or link delays: the topology file or its parser changed, see the changelog"
    raise AgentError(
        f"{agent_name} is trained for another network: expected {expected}; got {actual}. Retrain it on this network"
    )


def _describe_network(network: Network) -> str:
    topology = network.topology
    return f"{topology.routers} routers, {topology.graph.nnz // 2} links, ECs at {network.ec_router.tolist()[:8]}"
