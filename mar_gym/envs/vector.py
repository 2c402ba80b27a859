"""The Gymnasium `VectorEnv` of `MarPlacement-v0`, which steps all sub-environments in one batched `Simulator`."""

from collections.abc import Sequence
from typing import Any, override

import numpy as np
from gymnasium.error import ResetNeeded
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from numpy.typing import ArrayLike

from mar_gym.common import limits
from mar_gym.common.arrays import Array
from mar_gym.common.errors import InputError
from mar_gym.envs.episode_queue import EpisodeQueue
from mar_gym.envs.options import RENDER_MODES, EnvOptions, check_choice, check_reset_options
from mar_gym.problem.instance import Instance
from mar_gym.problem.network import Network
from mar_gym.simulator.memory import estimate_request_bytes, estimate_state_bytes
from mar_gym.simulator.observation_schema import Observations
from mar_gym.simulator.simulator import NO_ACTIONS, Simulator

type Info = dict[str, Any]  # Gymnasium's: an array for each key, or a nested `Info`


class PlacementVectorEnv(VectorEnv[Observations, Array, Array]):
    """A vectorized `PlacementEnv` whose sub-environments share one batched simulator.

    After `reset(seed=s)`, sub-environment `k` runs the episodes of a single environment with the seed `s + k`.

    Args:
        num_envs: The number of sub-environments.
        autoreset_mode: When a finished episode restarts. `"NextStep"`: in the next step, which ignores its action
            and has the reward 0. `"SameStep"`: at once. `"Disabled"`: when it is reset.
        num_threads: The number of threads that share the work of a step. It does not change the results.
        max_episode_steps: The number of steps after which an episode is truncated, by default never.
        **arguments: The arguments of `PlacementEnv`.
    """

    metadata = {"render_modes": RENDER_MODES, "render_fps": 4, "autoreset_mode": AutoresetMode.NEXT_STEP}  # noqa: RUF012

    def __init__(
        self,
        num_envs: int = 1,
        autoreset_mode: AutoresetMode | str = AutoresetMode.NEXT_STEP,
        num_threads: int = 1,
        max_episode_steps: int | None = None,
        **arguments: Any,
    ) -> None:
        mode_name = getattr(autoreset_mode, "value", autoreset_mode)
        check_choice("autoreset_mode", mode_name, [mode.value for mode in AutoresetMode])
        self.autoreset_mode = AutoresetMode(mode_name)
        self.metadata = self.metadata | {"autoreset_mode": self.autoreset_mode}
        limit = [] if max_episode_steps in (None, -1) else [("max_episode_steps", max_episode_steps)]
        for name, count in ("num_envs", num_envs), ("num_threads", num_threads), *limit:
            if not isinstance(count, int | np.integer) or count < 1:
                raise InputError(f"{name} must be an integer >= 1, got {count!r}")
        self.options = options = EnvOptions.from_arguments(**arguments)
        peak_bytes = num_envs * estimate_peak_bytes(options)
        limits.check_limit(f"num_envs={num_envs}: bytes of memory", peak_bytes, limits.MAX_BATCH_BYTES)
        self.num_envs, self.render_mode = num_envs, options.render_mode
        self.single_action_space = options.make_action_space()
        self.single_observation_space = options.formatter.space
        self.action_space = batch_space(self.single_action_space, num_envs)
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        thread_count = min(num_threads, num_envs)
        self._simulator = options.make_simulator(Simulator, batch_size=num_envs, thread_count=thread_count)
        seeds = self.np_random.integers(2**63, size=num_envs).astype(np.uint64)
        self._queue = EpisodeQueue(options, self._simulator, seeds)
        self._max_episode_steps = max_episode_steps if limit else None
        self._step_counts = np.zeros(num_envs, np.int64)
        self._all_true, self._is_started = np.ones(num_envs, bool), False

    @property
    def network(self) -> Network:
        """The `Network` that all sub-environments share. Access raises `AttributeError` if the scenario is a family."""
        if self.options.family:
            raise AttributeError("network is undefined for a family of networks: use get_attr('network')")
        return self.options.source.network

    @override
    def reset(
        self, *, seed: int | Sequence[int | None] | None = None, options: Info | None = None
    ) -> tuple[Observations, Info]:
        """Start new episodes in the sub-environments that `options["reset_mask"]` selects, by default in all.

        If `seed` is not None, those sub-environments are reseeded first. The first reset also starts all others.
        """
        check_reset_options(options, ("reset_mask",))
        reset_mask = np.asarray((options or {}).get("reset_mask", self._all_true), bool)
        if reset_mask.shape != (self.num_envs,):
            raise InputError(f"reset_mask must have the shape ({self.num_envs},), got {reset_mask.shape}")
        if seed is not None:
            self._set_seeds(seed, reset_mask)
        self._schedule_next_episodes(reset_mask | (not self._is_started))
        observations = self._get_observations(self._advance_all_episodes(NO_ACTIONS))
        return observations, self._get_rewards_and_info(~self._all_true)[1]

    @override
    def step(self, actions: ArrayLike) -> tuple[Observations, Array, Array, Array, Info]:
        """Place the current request of each sub-environment according to its entry of `actions`."""
        if not self._is_started:
            raise ResetNeeded("no episode is running: call reset() before step()")
        simulator = self._simulator
        was_running = simulator.requests_left > 0
        were_all_running = np.count_nonzero(was_running) == self.num_envs  # faster than all()
        if not were_all_running and self.autoreset_mode is AutoresetMode.DISABLED:
            raise ResetNeeded(f"sub-environment {was_running.argmin()} has ended: reset it with options['reset_mask']")
        actions = simulator.validate_actions(actions)
        if not were_all_running:
            self._schedule_next_episodes(~was_running)
        vectors = self._advance_all_episodes(actions)
        rewards, info = self._get_rewards_and_info(was_running)
        has_ended = terminated = simulator.requests_left == 0
        truncated = np.zeros(self.num_envs, bool)
        if self._max_episode_steps:
            self._step_counts += was_running
            truncated = self._step_counts >= self._max_episode_steps
            has_ended = terminated | truncated
        if self.autoreset_mode is AutoresetMode.SAME_STEP and has_ended.any():
            info = _add_final_episode_info(info, self._get_observations(vectors), has_ended)
            simulator.advance(NO_ACTIONS, self._schedule_next_episodes(has_ended), vectors)
            info |= self._get_mask_info()
        observations = self._get_observations(vectors)
        if self._max_episode_steps and self.autoreset_mode is not AutoresetMode.SAME_STEP:
            simulator.end_episodes(np.flatnonzero(truncated))
        return observations, rewards, terminated, truncated, info

    def call(self, name: str, *args: object, **kwargs: object) -> tuple[object, ...]:
        """Return each sub-environment's attribute `name`, or the result of that method with `args` and `kwargs`."""
        if name in ("action_masks", "render"):
            rows = getattr(self, name)(*args, **kwargs)
            return (None,) * self.num_envs if rows is None else tuple(rows)
        if name == "network":
            return tuple(block.network for block in self._simulator.blocks)
        if name not in ("render_mode", "metadata", "spec", "action_space", "observation_space"):
            raise AttributeError(f"the sub-environments have no attribute {name!r}")
        return (getattr(self, f"single_{name}" if name.endswith("space") else name),) * self.num_envs

    def get_attr(self, name: str) -> tuple[object, ...]:
        """Return a tuple with the value of the attribute `name` for each sub-environment."""
        return self.call(name)

    def action_masks(self) -> Array:
        """Return a [num_envs, action count] boolean mask that is true for each valid action."""
        return self._simulator.mask.copy()

    @override
    def render(self) -> Any:
        """Return a rendering of each sub-environment in `render_mode`."""
        if self.render_mode is None:
            return None
        return tuple(self.options.render_episode(self._simulator, index) for index in range(self.num_envs))

    def _schedule_next_episodes(self, reset_mask: Array) -> Array:
        """Schedule a reset of the sub-environments where `reset_mask` is true, and return their indices."""
        indices = np.flatnonzero(reset_mask)
        self._is_started = False  # If the draw is interrupted, all sub-environments need a reset.
        self._queue.schedule_next_episodes(indices)
        self._is_started, self._step_counts[indices] = True, 0
        return indices

    def _get_rewards_and_info(self, has_stepped: Array) -> tuple[Array, Info]:
        """Return the last step results, which are valid in the sub-environments where `has_stepped` is true."""
        results, info = self._simulator.copy_step_results(), self._get_mask_info()
        rewards = 0.0 - results[self.options.reward_key]
        del results["regret"]
        for name, values in results.items():
            info[name], info[f"_{name}"] = values, has_stepped.copy()
        return rewards, info

    def _advance_all_episodes(self, actions: Array) -> Array | None:
        """Advance the simulator by `actions` into new arrays. Return the flat observations, if the format has them."""
        simulator, vectors = self._simulator, None
        if self.options.formatter.is_flat:
            vectors = simulator.flattener.allocate_vectors()
        else:
            simulator.renew_observations()
        simulator.advance(actions, simulator.indices, vectors)
        return vectors

    def _get_observations(self, vectors: Array | None) -> Observations:
        values = self._simulator.share_observations() if vectors is None else vectors
        return self.options.formatter.add_mask(values, self._simulator.mask)

    def _get_mask_info(self) -> Info:
        return {"action_mask": self.action_masks(), "_action_mask": self._all_true.copy()}

    def _set_seeds(self, seed: int | Sequence[int | None], reset_mask: Array) -> None:
        """Set `seed` in the sub-environments where `reset_mask` is true. A None entry keeps the existing seed."""
        seeds = range(seed, int(seed) + self.num_envs) if isinstance(seed, int | np.integer) else seed
        requested = {index: int(value) for index, value in enumerate(seeds) if value is not None}
        if len(seeds) != self.num_envs or min(requested.values(), default=0) < 0:
            raise InputError(f"seed must be an integer >= 0 or a list of {self.num_envs} of them, got {seed!r:.60}")
        super().reset(seed=next(iter(requested.values()), None))
        indices = [index for index in requested if reset_mask[index]]
        self._queue.set_seeds(indices, np.array([requested[index] % 2**64 for index in indices], np.uint64))


def estimate_peak_bytes(options: EnvOptions) -> int:
    """Estimate the peak memory usage in bytes of one sub-environment with `options`."""
    source, schema = options.source, options.formatter.schema
    # Besides the state there are two observations, the caller's and the next, and the bounds of the batched space.
    peak_bytes = 3 * estimate_state_bytes(source) + 10 * schema["slot"].byte_count + 5 * schema["ec_delay"].byte_count
    peak_bytes += 5 * schema["moves"].byte_count
    if isinstance(source, Instance):
        return peak_bytes
    # The running episodes stay in memory while the next ones are drawn.
    return peak_bytes + 3 * source.mean_episode_requests * estimate_request_bytes(source)


def _add_final_episode_info(info: Info, observations: Observations, has_ended: Array) -> Info:
    """Return `info` with the data of each episode that `has_ended` under the keys `final_info` and `final_obs`.

    `final_obs` contains a copy of the rows of `observations` of those episodes.
    """
    final_observations = np.full(len(has_ended), None, object)
    rows = zip(*(values[has_ended] for values in observations.values()), strict=True)
    final_observations[has_ended] = [dict(zip(observations, row)) for row in rows]  # noqa: B905 (it is slow)
    final_info, running_info = (
        {key: value & selected if key.startswith("_") else value.copy() for key, value in info.items()}
        for selected in (has_ended, ~has_ended)
    )
    masks = {"_final_obs": has_ended.copy(), "_final_info": has_ended.copy()}
    return running_info | {"final_obs": final_observations, "final_info": final_info} | masks
