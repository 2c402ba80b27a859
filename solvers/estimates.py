"""Solver run time estimates, which depend only on the problem size so that default episode counts are reproducible."""

from mar_gym.simulator.memory import EpisodeSource


def estimate_episode_count(source: EpisodeSource, budget_s: float, min_count: int, max_count: int) -> int:
    """Estimate the number of episodes of `source` that the exact solver solves in `budget_s` seconds.

    The result is clipped to [`min_count`, `max_count`].
    """
    network, slot_count = source.network, source.dimensions.slot_count
    slot_requests, cache_kb = source.episode_requests / slot_count, network.cache_kb.min()
    can_overflow = network.object_kb.sum() > cache_kb and (
        source.max_request_objects * network.object_kb.mean() * min(network.units.max(), slot_requests) > cache_kb
    )
    slot_s = slot_requests * (1e-5 * max(network.edge_clouds / 6, 1) ** 2)
    if slot_count > 1:  # Computing the slots' prices dominates.
        episode_s = slot_count * (10 * slot_s + (0.01 if can_overflow else 0)) + 0.03
    else:
        episode_s = slot_s + (0.3 if can_overflow else 0)
    if source.dimensions.has_queueing:  # for annealing, and for the prices of busy time
        episode_s += source.episode_requests * (1.2e-3 if slot_count == 1 else 6e-4) + 20 * slot_count * slot_s
    return min(max(int(float(f"{budget_s / episode_s:.2g}")), min_count), max_count)
