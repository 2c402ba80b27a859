"""The upcoming episodes of a vector environment, which are drawn in advance and in batches."""

import numpy as np

from mar_gym.common.arrays import Array
from mar_gym.common.threads import map_in_threads
from mar_gym.envs.options import EnvOptions
from mar_gym.simulator.memory import estimate_episode_bytes
from mar_gym.simulator.simulator import Simulator

# A draw has a fixed overhead for each network. To amortize it, a draw covers at least a number of bytes, a fraction of
# the sub-environments, and a number of episodes for each network, as far as a maximum number of bytes allows.
_MIN_DRAW_BYTES, _MIN_DRAW_FRACTION, _EPISODES_PER_NETWORK, _MAX_DRAW_BYTES = 3_000_000, 1 / 8, 16, 100_000_000


class EpisodeQueue:
    """A queue of episodes of `options` for each batch index of `simulator`, at first those of `seeds`."""

    def __init__(self, options: EnvOptions, simulator: Simulator, seeds: Array) -> None:
        self._options, self._simulator, self._seeds = options, simulator, seeds
        sources, batch_size = options.family.samplers if options.family else [options.source], len(simulator)
        self._episode_length = int(np.mean([source.mean_episode_requests for source in sources]))
        episode_bytes = np.mean([estimate_episode_bytes(source) for source in sources])
        network_draw_size = min(_EPISODES_PER_NETWORK * (len(sources) - 1), _MAX_DRAW_BYTES / episode_bytes)
        self._draw_size = int(max(_MIN_DRAW_BYTES / episode_bytes, _MIN_DRAW_FRACTION * batch_size, network_draw_size))
        self._started_counts, self._drawn_counts = np.zeros((2, batch_size), np.int64)
        # Episode k of a sub-environment is in column k modulo the column count.
        self._blocks = np.full((batch_size, self._draw_size // batch_size + 1), None, object)
        self._start_rows, self._end_rows = np.zeros((2, *self._blocks.shape), np.int64)
        # Users' models need not be thread-safe, and the draws of a family are too short to release the GIL for long.
        self._thread_count = 1 if options.family or options.has_user_models else simulator.thread_count

    def set_seeds(self, indices: list[int], seeds: Array) -> None:
        """Make the queues at the batch `indices` restart with the first episodes of `seeds`."""
        self._drawn_counts[indices] = self._started_counts[indices] = 0
        self._seeds[indices], self._blocks[indices] = seeds, None

    def schedule_next_episodes(self, indices: Array) -> None:
        """Schedule a reset of the simulator to the next episode at each of the batch `indices`."""
        episode_indices = self._started_counts[indices]
        if (is_missing := episode_indices == self._drawn_counts[indices]).any():
            self._draw_episodes(indices[is_missing])
        entries = indices, episode_indices % self._blocks.shape[1]
        self._simulator.schedule_reset(
            indices, self._blocks[entries], self._start_rows[entries], self._end_rows[entries]
        )
        self._started_counts[indices], self._blocks[entries] = episode_indices + 1, None

    def _draw_episodes(self, required: Array) -> None:
        """Draw the next episodes at the batch indices `required`, and others in the order in which they will start."""
        steps_left, queue_lengths = self._simulator.count_remaining_steps(), self._drawn_counts - self._started_counts
        steps_left[required] = -1
        indices, offsets = np.nonzero(np.arange(self._blocks.shape[1]) >= queue_lengths[:, None])
        # The draws grow with the run, so that a short run draws few unused episodes.
        draw_size = max(min(self._draw_size, self._started_counts.sum()), len(required))
        selected = np.argsort(steps_left[indices] + offsets * self._episode_length, kind="stable")[:draw_size]
        entries = np.column_stack([indices, self._started_counts[indices] + offsets])[selected]
        map_in_threads(self._fill_entries, np.array_split(entries, min(self._thread_count, len(entries))))
        self._drawn_counts += np.bincount(entries[:, 0], minlength=len(self._seeds))

    def _fill_entries(self, entries: Array) -> None:
        """Draw and store the episode of each row of `entries`, which is a batch index and an episode index."""
        indices, episode_indices = np.ascontiguousarray(entries.T)
        for episodes, rows in self._options.draw_episodes(self._seeds[indices], episode_indices):
            block = self._simulator.build_block(episodes)
            cells = indices[rows], episode_indices[rows] % self._blocks.shape[1]
            self._blocks[cells], self._start_rows[cells], self._end_rows[cells] = (
                block,
                block.start_rows,
                block.end_rows,
            )
