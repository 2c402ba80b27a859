"""An adapter from `PlacementVectorEnv` to the Stable-Baselines3 `VecEnv` interface."""

import functools
from collections.abc import Collection, Sequence
from typing import Any, override

import numpy as np

from mar_gym.common.arrays import Array
from mar_gym.common.errors import InputError, require_extra
from mar_gym.envs.options import EnvScenario, check_choice, check_reset_options
from mar_gym.envs.vector import Info, PlacementVectorEnv
from mar_gym.simulator.observation_schema import Observations, list_result_keys

with require_extra("rl", "ppo or the SB3 adapter"):
    from stable_baselines3.common.vec_env import VecEnv
    from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices

_SUB_ENV_METHODS = "action_masks", "render", "reset", "get_wrapper_attr"


class SB3VecEnv(VecEnv):
    """A Stable-Baselines3 (SB3) `VecEnv` whose sub-environments share one batched simulator.

    Its results, including every `info` key, equal those of a `DummyVecEnv` of single environments.

    Args:
        num_envs: The number of sub-environments.
        scenario: A preset name, a scenario file, a `Scenario` or a `World`. The default is `paper`.
        info_keys: The keys to include in each `info`, by default all. A step is faster with fewer. The keys that SB3
            needs at the end of an episode are always included.
        **options: The other arguments of `gymnasium.make("MarPlacement-v0")`.
    """

    def __init__(
        self, num_envs: int, scenario: EnvScenario = None, *, info_keys: Collection[str] | None = None, **options: Any
    ) -> None:
        self.envs = envs = PlacementVectorEnv(num_envs, autoreset_mode="Disabled", scenario=scenario, **options)
        all_keys = [key for key in (*list_result_keys(envs.options.dimensions), "action_mask") if key != "regret"]
        self._info_keys = all_keys if info_keys is None else list(info_keys)
        for key in self._info_keys:
            check_choice("info_keys", key, all_keys)
        self._returns, self._lengths = np.zeros(num_envs), np.zeros(num_envs, int)
        super().__init__(num_envs, envs.single_observation_space, envs.single_action_space)

    @override
    def reset(self) -> Observations:
        pending_options, self._options = self._options, [{} for _ in range(self.num_envs)]
        for options in pending_options:
            check_reset_options(options)
        observations = self._reset_episodes(np.ones(self.num_envs, bool), self._seeds[0])
        self._reset_seeds()
        return observations

    @override
    def step_async(self, actions: Array) -> None:
        self._actions = actions

    @override
    def step_wait(self) -> tuple[Observations, Array, Array, list[Info]]:
        observations, rewards, terminated, truncated, info = self.envs.step(self._actions)
        self._returns += rewards
        self._lengths += 1
        infos, dones = self._split_info(info, slice(None), {"TimeLimit.truncated": False}), terminated | truncated
        if dones.any():  # SB3 expects the next episode to start within the same step.
            for index in np.flatnonzero(dones).tolist():
                infos[index]["terminal_observation"] = _get_row(observations, index)
                infos[index]["TimeLimit.truncated"] = not terminated[index]
                infos[index]["episode"] = {"r": float(self._returns[index]), "l": int(self._lengths[index])}
            observations = self._reset_episodes(dones)
        return observations, rewards.astype(np.float32), dones, infos

    @override
    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> list[Any]:
        """Call `method_name` with `args` and `kwargs` on the sub-environments `indices`, and return the results.

        The methods are `action_masks`, `render`, `reset` and `get_wrapper_attr`. If `indices` is None, all are called.
        """
        if method_name not in _SUB_ENV_METHODS:
            raise AttributeError(f"method_name must be one of {', '.join(_SUB_ENV_METHODS)}, got {method_name!r}")
        if method_name == "reset":
            return [self._reset_sub_env(index, *args, **kwargs) for index in self._get_indices(indices)]
        if method_name == "get_wrapper_attr":
            [attr_name] = *args, *kwargs.values()
            return self.get_attr(attr_name, indices)
        return self._select_rows(self.envs.call(method_name, *args, **kwargs), indices)

    @override
    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[object]:
        """Return the attribute `attr_name` of the sub-environments `indices`, or of all if `indices` is None."""
        if attr_name in _SUB_ENV_METHODS:
            return [functools.partial(self._call_sub_env, attr_name, index) for index in self._get_indices(indices)]
        return self._select_rows(self.envs.get_attr(attr_name), indices)

    @override
    def set_attr(self, attr_name: str, value: object, indices: VecEnvIndices = None) -> None:
        raise InputError(f"set_attr is not supported: pass {attr_name!r} to a new SB3VecEnv instead")

    @override
    def env_is_wrapped(self, wrapper_class: type, indices: VecEnvIndices = None) -> list[bool]:
        return [False for _ in self._get_indices(indices)]

    @override
    def get_images(self) -> Sequence[Array | None]:
        return list(self.envs.render())

    @override
    def close(self) -> None:
        self.envs.close()

    def _reset_episodes(self, reset_mask: Array, seed: int | list[int | None] | None = None) -> Observations:
        """Reset the sub-environments where `reset_mask` is true with `seed`, and return the observations of all."""
        observations, info = self.envs.reset(seed=seed, options={"reset_mask": reset_mask})
        indices = np.flatnonzero(reset_mask)
        self._returns[indices], self._lengths[indices] = 0, 0
        for index, reset_info in zip(indices.tolist(), self._split_info(info, indices, {}), strict=True):
            self.reset_infos[index] = reset_info
        return observations

    def _reset_sub_env(
        self, index: int, *, seed: int | None = None, options: Info | None = None
    ) -> tuple[Observations, Info]:
        check_reset_options(options)
        reset_mask = np.zeros(self.num_envs, bool)
        reset_mask[index] = True
        return _get_row(self._reset_episodes(reset_mask, [seed] * self.num_envs), index), self.reset_infos[index]

    def _split_info(self, info: Info, indices: Array | slice, defaults: Info) -> list[Info]:
        """Return one dictionary for each of the rows `indices` of the batched `info`, which also has `defaults`."""
        template = dict.fromkeys(self._info_keys) | defaults  # Overwriting keys is faster than inserting them.
        infos = [template.copy() for _ in range(len(self._returns[indices]))]
        for key in self._info_keys:
            values = info[key][indices]
            for row_info, value in zip(infos, values.tolist() if values.ndim == 1 else values):  # noqa: B905 (it is slow)
                row_info[key] = value
        return infos

    def _call_sub_env(self, method_name: str, index: int, /, *args: object, **kwargs: object) -> object:
        return self.env_method(method_name, *args, indices=[index], **kwargs)[0]

    def _select_rows(self, rows: Sequence[object], indices: VecEnvIndices) -> list[object]:
        return list(rows) if indices is None else [rows[index] for index in self._get_indices(indices)]


def _get_row(observations: Observations, index: int) -> Observations:
    return {name: values[index] for name, values in observations.items()}
