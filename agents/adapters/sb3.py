"""An adapter for Stable-Baselines3 models, which reproduces their training observations or raises an error."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any, Self

import gymnasium
import numpy as np
from gymnasium import spaces, wrappers

from mar_gym.agents.adapters.cloud_action import append_cloud_action
from mar_gym.agents.adapters.introspection import AgentHandle, get_signature
from mar_gym.agents.base import AgentError, Context, Policy
from mar_gym.common.arrays import Array
from mar_gym.common.errors import InputError, require_extra
from mar_gym.envs.formats import ObservationFormatter
from mar_gym.envs.sb3 import SB3VecEnv as SB3VecEnv
from mar_gym.envs.single import PlacementEnv
from mar_gym.envs.vector import PlacementVectorEnv
from mar_gym.problem.action_encoding import get_cloud_action
from mar_gym.simulator.observation_schema import Observations, declare_observation

with require_extra("rl", "from_sb3"):
    from stable_baselines3.common import vec_env
    from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

_TRANSFORMING_WRAPPERS = gymnasium.ObservationWrapper, gymnasium.ActionWrapper, vec_env.VecEnvWrapper
_REPRODUCED_WRAPPERS = wrappers.FlattenObservation, wrappers.FilterObservation, vec_env.VecNormalize
_PASSIVE_WRAPPERS = vec_env.VecMonitor, vec_env.VecCheckNan, vec_env.VecVideoRecorder


def from_sb3(model: Any, vec_normalize: Any = None, *, has_keys: Collection[str] = ()) -> SB3Agent:
    """Wrap a Stable-Baselines3 model that was trained on a mar-gym environment as an agent.

    Args:
        model: The model. It receives the action masks if its `predict` has the parameter `action_masks`.
        vec_normalize: The `VecNormalize` to apply to the observations. It defaults to the one around the model's
            environment. A model that is loaded from a file has none, so pass it here.
        has_keys: The keys among `ec_mask`, `ec_delay`, `moves` and `slot` that the format `flat` contains. They are
            read from the model's environment. A model that is loaded from a file has none, so pass them here.

    Raises:
        InputError: If the `VecNormalize` statistics are missing, or the model was trained under an unsupported wrapper.
    """
    vec_normalize = vec_normalize or model.get_vec_normalize_env()
    if vec_normalize is None and _was_trained_under_vec_normalize(model):
        raise InputError(
            "from_sb3: the model was trained under VecNormalize, whose statistics are not in its file: pass "
            "vec_normalize, as in from_sb3(model, VecNormalize.load(path, env))"
        )
    unflattened_space, flat_keys = None, set(has_keys)
    for env in _iter_wrapped_envs(model.get_env()):
        if isinstance(env, _TRANSFORMING_WRAPPERS) and not isinstance(env, _REPRODUCED_WRAPPERS + _PASSIVE_WRAPPERS):
            raise InputError(
                f"from_sb3: the model was trained under {type(env).__name__}, which an evaluation cannot reproduce: "
                "write an agent whose start() applies the same transformation and calls model.predict"
            )
        if isinstance(env, wrappers.FlattenObservation) and unflattened_space is None:
            unflattened_space = env.env.observation_space
        if isinstance(env, PlacementEnv | PlacementVectorEnv) and env.options.formatter.is_flat:
            flat_keys |= {name for name, key in env.options.formatter.schema.items() if key.is_observed}
    return SB3Agent(model, vec_normalize, unflattened_space, frozenset(flat_keys))


@dataclass(frozen=True)
class SB3Agent:
    """A Stable-Baselines3 model as a batched online agent. `from_sb3` builds it."""

    model: Any
    vec_normalize: vec_env.VecNormalize | None
    unflattened_space: Any  # The observation space inside `FlattenObservation`, or None if that is unknown.
    has_keys: frozenset[str]

    def __deepcopy__(self, memo: object) -> Self:
        return self  # `start` changes no state, and a model may hold a large replay buffer.

    @property
    def observe_slot(self) -> bool:
        """Whether the model's observations include the key `slot`, which describes all requests of the slot."""
        return "slot" in self._observation_keys

    @property
    def observe_graph(self) -> bool:
        """Whether the model's observations include the key `ec_delay`, the delays between the ECs."""
        return "ec_delay" in self._observation_keys

    @property
    def observe_moves(self) -> bool:
        """Whether the model's observations include the key `moves`, the user's move probabilities."""
        return "moves" in self._observation_keys

    @property
    def padded(self) -> bool:
        """Whether the model's observations include the key `ec_mask`, as the padded observations of a family do."""
        return "ec_mask" in self._observation_keys

    @property
    def _observation_keys(self) -> set[str]:
        """The union of `has_keys` and the keys of `unflattened_space`, or else of `model.observation_space`."""
        return set(getattr(self.unflattened_space or self.model.observation_space, "spaces", ())) | self.has_keys

    @property
    def _observation_format_name(self) -> str:
        keys = set(getattr(self.model.observation_space, "spaces", ()))
        if "action_mask" not in keys:
            return "plain"
        return "flat" if keys == {"observation", "action_mask"} else "masked"

    def start(self, context: Context, seeds: Array) -> Policy:
        """Return the model's deterministic policy for `context`. `seeds` is unused.

        Raise an `AgentError` if the model's action or observation space is incompatible with `context`.
        """
        handle = AgentHandle(self, "start")
        network = handle.get_padding(context) or context.network
        cloud_action, action_count = get_cloud_action(network.edge_clouds), self.model.action_space.n
        if action_count not in (cloud_action, cloud_action + 1):
            hint = ", or pass has_keys=['ec_mask'] if it was trained on this family" if context.padding else ""
            raise AgentError(
                f"the model has {action_count} actions, expected {cloud_action} (or {cloud_action + 1} with "
                f"allow_cloud=True) for edge_clouds={network.edge_clouds}: train it on this network{hint}"
            )
        schema = declare_observation(network, context.dimensions, *handle.observation_flags)
        formatter = ObservationFormatter(self._observation_format_name, schema, action_count)
        env_space, model_space = formatter.space, self.model.observation_space
        if self.unflattened_space is not None:
            _check_observation_space(self.unflattened_space, env_space)
            env_space = self.unflattened_space
        _check_observation_space(model_space, env_space)
        accepts_masks = "action_masks" in get_signature(self.model.predict).parameters
        recurrent_state = None

        def predict_actions(observations: Observations, masks: Array) -> Array:
            nonlocal recurrent_state
            if action_count > cloud_action:
                masks = append_cloud_action(observations, masks)
            inputs = _convert_observations(formatter.convert_observations(observations, masks), env_space, model_space)
            if self.vec_normalize:
                inputs = self.vec_normalize.normalize_obs(inputs)
            mask_arguments = {"action_masks": masks} if accepts_masks else {}
            actions, recurrent_state = self.model.predict(inputs, recurrent_state, deterministic=True, **mask_arguments)
            return np.asarray(actions)

        return predict_actions


def _was_trained_under_vec_normalize(model: Any) -> bool:
    """Return whether the last observations that `model` stores, also in its file, show the use of `VecNormalize`."""
    original, last = model._last_original_obs, model._last_obs
    if original is None or not isinstance(model, OffPolicyAlgorithm):
        return original is not None
    if last is None:  # `load(path, env)` discards it, and `env` has no `VecNormalize`.
        return False
    # An off-policy model always stores `original`. Normalization converts each array to float32, and the arrays that
    # already are float32 contain a flag of exactly 1, which it changes.
    pairs = [(original[key], last[key]) for key in original] if isinstance(original, dict) else [(original, last)]
    return any(
        seen.dtype == np.float32 and (raw.dtype != np.float32 or (1 in raw and 1 not in seen)) for raw, seen in pairs
    )


def _iter_wrapped_envs(env: object) -> Iterator[object]:
    """Yield `env` and the environments that it wraps, outermost first. For a `DummyVecEnv`, use `envs[0]`."""
    while env is not None:
        yield env
        sub_envs = vars(env).get("envs")
        sub_env = sub_envs[0] if isinstance(sub_envs, list) else sub_envs
        env = vars(env).get("venv") or vars(env).get("env") or sub_env


def _check_observation_space(model_space: spaces.Space[Any], env_space: spaces.Dict) -> None:
    """Raise an `AgentError` unless a model trained on `model_space` accepts the observations of `env_space`."""
    if not isinstance(model_space, spaces.Dict):
        if model_space != (flat_space := spaces.flatten_space(env_space)):
            raise AgentError(
                f"model.observation_space must be {flat_space} under FlattenObservation, got {model_space}: train the "
                "model with this scenario's values of topology, edge_clouds, units and requests"
            )
        return
    for key, space in model_space.spaces.items():
        if key not in env_space.spaces or space.shape != env_space[key].shape:
            actual = f"shape {env_space[key].shape}" if key in env_space.spaces else "no such key"
            hint = ": pass its optional keys as has_keys, or use its training scenario" if key == "observation" else ""
            raise AgentError(
                f"the model expects the observation {key!r} with shape {space.shape}, got {actual} in this scenario"
                f"{hint}"
            )
        # SB3 one-hot encodes discrete values, so the model has no input for a value above its training range.
        model_sizes, env_sizes = _get_discrete_sizes(space), _get_discrete_sizes(env_space[key])
        if (env_sizes > model_sizes).any():
            raise AgentError(
                f"the model accepts {key} up to {model_sizes.max() - 1}, but this scenario reaches "
                f"{env_sizes.max() - 1}: train on a scenario that is at least as large"
            )


def _get_discrete_sizes(space: spaces.Space[Any]) -> Array:
    """Return the number of values in each dimension of a discrete `space`, or 1 for any other space."""
    return np.asarray(getattr(space, "n", getattr(space, "nvec", 1)))


def _convert_observations(
    observations: Observations, env_space: spaces.Dict, model_space: spaces.Space[Any]
) -> dict[str, Array] | Array:
    """Filter or flatten a batch of `observations` from `env_space` to `model_space`."""
    if isinstance(model_space, spaces.Dict):
        return {key: observations[key] for key in model_space.spaces}
    rows = zip(*observations.values(), strict=True)
    return np.array([spaces.flatten(env_space, dict(zip(observations, row, strict=True))) for row in rows])
