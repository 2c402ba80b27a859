"""Two-stage metric averaging: within each network topology, and then across the topologies with a defined mean.

An undefined value is NaN. Episodes that are not from a family count as one network.
"""

import numpy as np

from mar_gym.common.arrays import Array


def compute_group_means(values: Array, weights: Array, group_index: Array, group_count: int) -> Array:
    """Return the weighted mean of the non-NaN `values` in each of `group_count` groups, or NaN for an empty group.

    `weights` and `group_index` give the weight and the group of each value.
    """
    weights = np.where(np.isnan(values), 0, weights)
    totals = np.bincount(group_index, np.nan_to_num(values) * weights, group_count)
    return _divide_or_nan(totals, np.bincount(group_index, weights, group_count))


def compute_mean_across_networks(means_by_network: Array) -> Array:
    """Return the mean of `means_by_network` along the first axis, ignoring NaN. It is NaN if all values are NaN."""
    return _divide_or_nan(np.nansum(means_by_network, axis=0), np.count_nonzero(~np.isnan(means_by_network), axis=0))


def compute_means_by_step(values: Array, step: Array, network: Array) -> Array:
    """Return the mean of `values` at each step, averaged within each network and then across networks.

    `step` and `network` contain the step index (such as the slot) and the network index of each value.
    """
    shape = network.max() + 1, step.max() + 1
    means = compute_group_means(values, np.ones(1), np.ravel_multi_index((network, step), shape), shape[0] * shape[1])
    return compute_mean_across_networks(means.reshape(shape))


def compute_running_means(values: Array, network: Array) -> Array:
    """Return the cumulative means of the per-episode `values`, in which each network has equal weight.

    `network` contains the network index of each episode, in ascending order.
    """
    running_means, total, network_count = [], 0.0, 0
    for network_values in np.split(values, np.flatnonzero(np.diff(network)) + 1):
        means = _divide_or_nan(np.nancumsum(network_values), np.cumsum(~np.isnan(network_values)))
        totals, counts = total + np.nan_to_num(means), network_count + ~np.isnan(means)
        running_means.append(_divide_or_nan(totals, counts))
        total, network_count = totals[-1], counts[-1]
    return np.concatenate(running_means)


def _divide_or_nan(totals: Array, weights: Array) -> Array:
    return np.asarray(totals / np.where(weights, weights, np.nan))
