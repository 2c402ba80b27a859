"""Data leakage checks, which reject test episodes that overlap an agent's training traces or topologies."""

from collections.abc import Mapping
from typing import Any

from mar_gym.agents.base import AgentError
from mar_gym.agents.evaluation.episode_sets import EpisodeSet
from mar_gym.generators.coverage import TopologyCoverage, TraceCoverage, group_topology_versions


def reject_data_leakage(agent_name: str, metadata: Mapping[str, Any], episodes: EpisodeSet) -> None:
    """Raise an `AgentError` if `episodes` use a trace interval or a topology that `agent_name` was trained on.

    `metadata` is the metadata of a checkpoint, or the result of `describe_training_data`.
    """
    if episodes.features.networks and metadata.get("topologies"):
        _reject_topology_leakage(agent_name, list(map(TopologyCoverage.from_json, metadata["topologies"])), episodes)
    if "trained_on" not in metadata:
        return
    training_trace = TraceCoverage.from_json(metadata["trained_on"])
    for group in episodes.groups:
        if group.trace and (overlap_s := training_trace.find_overlap(group.trace)):
            raise AgentError(
                f"{agent_name} was trained on the trace of the test episodes, with an overlap from "
                f"{overlap_s[0]:.0f} s to {overlap_s[1]:.0f} s: evaluate on its training scenario, or on other "
                "users or times. If different users share the same IDs, rename them"
            )


def _reject_topology_leakage(agent_name: str, trained: list[TopologyCoverage], episodes: EpisodeSet) -> None:
    tested, networks = {}, {}
    for group in episodes.groups:
        if (demand := group.context.demand) and demand.provenance:
            source = demand.provenance.topology
            tested[source.name], networks[source.name] = TopologyCoverage.from_source(source), demand.network
    version_groups = group_topology_versions([*trained, *tested.values()])
    trained_groups = set(version_groups[: len(trained)])
    # A checkpoint from before release 0.3.0 has only the isomorphism digest at the link delays of its training.
    trained_digests = {coverage.isomorphism_digest for coverage in trained if not coverage.link_count}
    for (name, network), version_group in zip(networks.items(), version_groups[len(trained) :], strict=True):
        if version_group in trained_groups or network.topology.isomorphism_digest in trained_digests:
            raise AgentError(
                f"{agent_name} was trained on {name} or a version of it, which is a test topology of this family: "
                "evaluate on its training family, or list other topologies in family.test_topologies"
            )
