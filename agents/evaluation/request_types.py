"""Remapping of request type indices, by type name, to the indices that an agent was trained with."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from mar_gym.agents.base import AgentError
from mar_gym.agents.spec import AgentSpec
from mar_gym.problem.instance import Instance


def check_request_types(agent: AgentSpec, type_names: Sequence[str]) -> None:
    """Raise an `AgentError` if `agent` depends on the request type, and has not been trained on all `type_names`."""
    if not agent.request_types:
        return
    unknown_names = [repr(name) for name in type_names if name not in agent.request_types]
    if unknown_names or (agent.reads_request_types and not type_names):
        raise AgentError(
            f"{agent.name} is trained on the request types {', '.join(agent.request_types)}, and these requests have "
            f"{', '.join(unknown_names) or 'none'}: train on this scenario"
        )


def reindex_request_types(agent: AgentSpec, instance: Instance) -> Instance:
    """Return `instance` with its request type indices remapped to the order in which `agent` was trained."""
    requests, trained_names = instance.requests, agent.request_types
    check_request_types(agent, requests.type_names)
    if trained_names is None or requests.request_type is None or trained_names == requests.type_names:
        return instance
    indices = np.array([trained_names.index(name) if trained_names else 0 for name in requests.type_names])
    type_names = trained_names or requests.type_names
    reindexed = replace(requests, request_type=indices[requests.request_type], type_names=type_names)
    return replace(instance, requests=reindexed)
