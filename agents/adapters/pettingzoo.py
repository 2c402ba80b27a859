"""An adapter for a policy that was trained in `SessionsEnv`, where each session is a separate agent."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from mar_gym.agents.adapters.cloud_action import append_cloud_action
from mar_gym.agents.adapters.introspection import AgentHandle
from mar_gym.agents.base import Context
from mar_gym.common.errors import InputError
from mar_gym.envs.formats import ObservationFormatter
from mar_gym.envs.options import EnvOptions
from mar_gym.simulator.single import SingleValues


@dataclass(frozen=True)
class SharedPolicy:
    """A controller that applies one policy to every session."""

    policy: Callable[[Any], int]
    observation_format: str
    observe_slot: bool
    observe_graph: bool
    observe_moves: bool

    def decide_each(self, observations: Mapping[str, SingleValues]) -> dict[str, int]:
        """Return the policy's action for each session in `observations`."""
        return {session: self.policy(observation) for session, observation in observations.items()}


@dataclass(frozen=True)
class SharedCloudPolicy(SharedPolicy):
    """A `SharedPolicy` that converts "masked" observations to `policy_format`, with the cloud action in the mask."""

    policy_format: str

    def decide_each(self, observations: Mapping[str, SingleValues], context: Context) -> dict[str, int]:  # type: ignore[override]
        """Return the policy's action for each session in `observations`, which belong to an episode of `context`."""
        rows = list(observations.values())
        batch = {name: np.array([row[name] for row in rows]) for name in rows[0]}
        masks = append_cloud_action(batch, batch.pop("action_mask"))
        schema = AgentHandle(self, "decide_each").make_formatter(context).schema
        batch = ObservationFormatter(self.policy_format, schema, masks.shape[1]).convert_observations(batch, masks)
        return {
            session: self.policy({name: values[index] for name, values in batch.items()})
            for index, session in enumerate(observations)
        }


def from_pettingzoo(
    policy: Callable[[Any], int], observation_format: str | None = None, *, env: Any = None
) -> SharedPolicy:
    """Wrap a per-session policy as a controller. It may be trained with either value of `fixed_agents`.

    Args:
        policy: A function from one session's observation in `SessionsEnv` to its action. Without `env`, its attributes
            `observation_format`, `observe_slot`, `observe_graph` and `observe_moves` apply, if it has them.
        observation_format: The format of the observations on which `policy` was trained. The default is `masked`.
        env: The `SessionsEnv` in which `policy` was trained. `policy` then gets the observations of that environment:
            its format, its optional keys, and the cloud action if it has `allow_cloud=True`.

    Raises:
        InputError: If `env` is not a `SessionsEnv`, or has a format other than `observation_format`.
    """
    if env is None:
        observation_format = observation_format or getattr(policy, "observation_format", "masked")
        return SharedPolicy(policy, observation_format, *AgentHandle(policy, "place").observation_flags)
    options = getattr(getattr(env, "unwrapped", None), "options", None)
    if not isinstance(options, EnvOptions):
        raise InputError(f"from_pettingzoo: env must be a SessionsEnv, got {env!r:.60}")
    env_format = options.formatter.name
    if observation_format not in (None, env_format):
        raise InputError(
            f"from_pettingzoo: observation_format must be {env_format!r}, as in env, got {observation_format!r}"
        )
    if options.allow_cloud:
        return SharedCloudPolicy(policy, "masked", *options.flags, env_format)
    return SharedPolicy(policy, env_format, *options.flags)
