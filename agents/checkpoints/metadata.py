"""The metadata that a checkpoint stores about its training."""

from dataclasses import replace
from typing import Any

from mar_gym.agents.base import Context
from mar_gym.common.schema import Schema
from mar_gym.generators.coverage import TopologyCoverage
from mar_gym.problem.instance import ProblemDimensions
from mar_gym.problem.network_io import serialize_network


def create_metadata(
    name: str, config: Schema, seed: int, context: Context, reads_request_types: bool = False
) -> dict[str, Any]:
    """Return the checkpoint metadata of the built-in learner `name`, trained with `config` and `seed` in `context`.

    If `reads_request_types` is true, the metadata includes the request type names in index order.
    """
    sampler = context.demand
    assert sampler is not None
    dimensions = replace(sampler.dimensions, has_queueing=False)  # The network stores the frame rate.
    metadata = {
        "agent": name,
        "settings": config.model_dump(mode="json"),
        "seed": seed,
        "requests": sampler.requests_per_slot,
        "slots": sampler.dimensions.slot_count,
        # Whether the network alone is insufficient to reconstruct the context.
        "own_delays": bool(sampler.user_models) or dimensions != ProblemDimensions(sampler.requests_per_slot),
        "request_types": sampler.demand.types.names if reads_request_types else None,
        "has_queueing": context.dimensions.has_queueing,
    }
    if not context.family:
        metadata["network"] = serialize_network(context.network)
    return metadata | describe_training_data(context) | dict(context.checkpoint_metadata)


def describe_training_data(context: Context) -> dict[str, Any]:
    """Return the topologies and the trace interval of `context` as metadata, to detect overlap with a test set."""
    provenance = context.demand.provenance if context.demand else None
    assert provenance is not None
    topologies = context.family.topologies if context.family else [TopologyCoverage.from_source(provenance.topology)]
    trace = {"trained_on": provenance.trace.to_json()} if provenance.trace else {}
    return {"topologies": [coverage.to_json() for coverage in topologies], **trace}
