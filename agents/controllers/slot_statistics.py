"""The load and the prices of slots, from which controllers estimate the cost-to-go."""

import numpy as np

from mar_gym.common.arrays import Array
from mar_gym.problem.instance import Instance


def compute_slot_loads(instance: Instance, starts: Array, units: Array) -> Array:
    """Return the [T] load of the slots of `instance`, which have the row boundaries `starts` and the [T, M] `units`.

    The load is the ratio of requested to available units. With queueing, it is the utilization of one processor that
    has the total speed of the available ECs.
    """
    network, requests = instance.network, instance.requests
    if not network.frame_rate_hz:
        return np.asarray(2 * np.diff(starts) / np.maximum(units.sum(axis=1), 1))
    mcycles = np.add.reduceat(np.c_[requests.compute_mcycles, requests.storage_mcycles], starts[:-1])
    ghz = np.c_[network.compute_ghz, network.storage_ghz]
    busy_ms = (mcycles / np.maximum((units > 0) @ ghz, ghz.min(axis=0))).sum(axis=1)
    return np.asarray(busy_ms * network.frame_rate_hz / 1000)


def stack_prices(units: Array, unit_ms: Array, busy_price: Array | None) -> np.ma.MaskedArray:
    """Return the [..., M] `unit_ms` and the [..., E] `busy_price` as one [..., M + E] array. E is 0 without queueing.

    The prices of the units and of the processor of an EC are masked where `units` is 0.
    """
    is_down = units == 0
    if busy_price is None:
        return np.ma.masked_array(unit_ms, is_down)
    link_mask = np.zeros_like(busy_price[..., units.shape[-1] :], bool)
    return np.ma.masked_array(np.hstack([unit_ms, busy_price]), np.hstack([is_down, is_down, link_mask]))
