"""The action mask of a policy that was trained with `allow_cloud=True`, from the mask of an evaluation."""

import numpy as np

from mar_gym.common.arrays import Array
from mar_gym.problem.action_encoding import get_cloud_action
from mar_gym.simulator.observation_schema import Observations


def append_cloud_action(observations: Observations, masks: Array) -> Array:
    """Return `masks` with an additional, always true column for the cloud action, as with `allow_cloud=True`.

    In the rows where `observations` show that no edge action is feasible, the edge actions are set to false.
    """
    free_units, fits_cache = observations["free_units"], observations["cache_needed"] <= observations["free_cache"]
    edge_cloud_counts = observations.get("ec_mask", np.ones_like(free_units)).sum(axis=1)
    # Without `allow_cloud`, a full mask means that all actions are feasible, or that none is. Action 0 tells which.
    is_full_mask = masks.sum(axis=1) == get_cloud_action(edge_cloud_counts)
    is_infeasible = is_full_mask & ~((free_units[:, 0] > 1) & fits_cache[:, 0])
    return np.column_stack([masks & ~is_infeasible[:, None], np.ones(len(masks), bool)])
