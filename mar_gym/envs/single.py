"""The non-vectorized Gymnasium environment `MarPlacement-v0`. Minari data sets store this module's import path."""

from typing import Any, override

import gymnasium
import numpy as np
from gymnasium.error import ResetNeeded

from mar_gym.common.arrays import Array
from mar_gym.envs.options import RENDER_MODES, EnvOptions, EnvScenario, check_reset_options
from mar_gym.problem.network import Network
from mar_gym.simulator.blocks import EpisodeBlock
from mar_gym.simulator.memory import estimate_episode_bytes
from mar_gym.simulator.single import SingleSimulator, SingleValues

_PREFETCH_BYTES = 1_000_000  # Drawing many episodes at once amortizes the overhead of a draw.


class PlacementEnv(gymnasium.Env[SingleValues, np.int64]):
    """Place each arriving request's compute and storage functions on M edge clouds (ECs).

    **Action.** Action `i·M + j` computes on EC `i` and stores on EC `j`. An invalid action is accepted: a function
    that does not fit goes to a backup EC, and failing that the request goes to the cloud.

    **Observation.** A flat `Dict`, with delays in units of 10 ms: `source`, `destination`, `requests_left`
    (including this one), `free_units`, `compute_delay`, `storage_delay`, `cloud_delay`, each action's `regret`,
    and `free_cache` and `cache_needed` as fractions of each EC's cache. Slots, a frame rate, or costs besides the delay
    add keys that `docs/env.md` lists. On a family, all keys are padded and `ec_mask` flags the real ECs.

    **Reward.** The negative regret: the request's cost minus its minimum cost on an empty network, in units of 10 ms.

    **Termination.** After the last request.

    **Info.** A boolean `action_mask` for the next request. For the request just placed: `final_action`, `outcome`
    (0 as requested, 1 backup, 2 cloud), `cost_ms`, `delay_ms` and its parts `compute_ms`, `between_ms`, `storage_ms`.
    With a frame rate, costs and delays are marginal, and `queueing_ms` is a fourth part. `reset` returns the same keys,
    with `final_action` -1 and the others 0.

    Args:
        scenario: A preset name, a scenario file, a `Scenario` or a `World`. The default is `paper`.
        render_mode: `"rgb_array"` or `"ansi"`.
        **arguments: Any scenario field, and these:
            `instance`: an instance or its file, to replay at every reset instead of a scenario;
            `allow_cloud`: adds the action `M²`, which selects the cloud;
            `observe_slot`, `observe_graph`, `observe_moves`: add the whole slot as a table, the ECs as a graph, and the
            probability that the user moves to each router;
            `observation_format`: `"plain"`, `"masked"`, `"flat"`, `"tianshou"` or `"rllib"`;
            `reward`: `"regret"`, or `"cost"` or `"delay"` for the negative of those in ms;
            `split`: `"train"`, `"validation"` or `"test"`.
    """

    metadata = {"render_modes": RENDER_MODES, "render_fps": 4}  # noqa: RUF012

    def __init__(self, scenario: EnvScenario = None, render_mode: str | None = None, **arguments: Any) -> None:
        self.options = options = EnvOptions.from_arguments(scenario, render_mode=render_mode, **arguments)
        self.render_mode = render_mode
        self.action_space = options.make_action_space()
        self.observation_space = options.formatter.space
        self.simulator = options.make_simulator(SingleSimulator)
        self._max_prefetch_count = max(_PREFETCH_BYTES // estimate_episode_bytes(options.source), 1)
        self._seed: int | None = None
        self._episode_index = 0
        self._prefetched: dict[int, tuple[EpisodeBlock, int]] = {}  # by episode index
        self._is_running = False

    @property
    def network(self) -> Network:
        """The `Network` of the current episode, which can change at each `reset()` if the scenario is a family."""
        return self.simulator.block.network

    @override
    def reset(
        self, *, seed: int | None = None, options: dict[str, object] | None = None
    ) -> tuple[SingleValues, SingleValues]:
        """Start the first episode of `seed`, or the next episode if `seed` is None. `options` must be empty."""
        check_reset_options(options)
        super().reset(seed=seed)
        self._is_running = False  # until the reset has completed
        if seed is not None or self._seed is None:
            self._seed = int(self.np_random.integers(2**63)) if seed is None else seed % 2**64
            self._episode_index, self._prefetched = 0, {}
        if self._episode_index not in self._prefetched:
            self._prefetch_episodes(self._seed)
        self.simulator.start_episode(*self._prefetched.pop(self._episode_index))
        self._episode_index, self._is_running = self._episode_index + 1, True
        return self.options.formatter.read_observation(self.simulator), self._get_reward_and_info()[1]

    @override
    def step(self, action: int | np.integer) -> tuple[SingleValues, float, bool, bool, SingleValues]:
        """Place the current request according to `action`.

        An out-of-range `action` raises `InvalidActionError` and leaves the state unchanged.
        """
        if not self._is_running:
            raise ResetNeeded("no episode is running: call reset() before step()")
        simulator = self.simulator
        simulator.place_request(action)
        reward, info = self._get_reward_and_info()
        self._is_running = is_running = simulator.requests_left.item() > 0
        return self.options.formatter.read_observation(simulator), reward, not is_running, False, info

    def action_masks(self) -> Array:
        """Return a boolean mask of the actions that need no fallback, or an all-true mask if there are none."""
        return self.simulator.copy_mask()

    @override
    def render(self) -> Any:
        """Render the network, the load of each EC and the route of the last request in `render_mode`."""
        return self.options.render_episode(self.simulator, 0)

    def _get_reward_and_info(self) -> tuple[float, SingleValues]:
        info = self.simulator.get_result()
        reward = -info[self.options.reward_key]
        del info["regret"]
        info["action_mask"] = self.simulator.copy_mask()
        return reward, info

    def _prefetch_episodes(self, seed: int) -> None:
        indices = self._episode_index + np.arange(min(max(self._episode_index, 1), self._max_prefetch_count))
        for episodes, rows in self.options.draw_episodes(np.full(len(indices), seed, np.uint64), indices):
            block = self.simulator.build_block(episodes)
            for episode, index in enumerate(indices[rows].tolist()):
                self._prefetched[index] = block, episode
