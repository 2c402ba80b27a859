"""Estimation of means with 95% confidence intervals, using Student's t-distribution and a block bootstrap."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import stdtr, stdtrit

from mar_gym.benchmarks.evaluation.averaging import compute_group_means
from mar_gym.common.arrays import Array

_MAX_BLOCKS = 8
_BOOTSTRAP_SAMPLES = 2000
_TIE_TOLERANCE = 1e-9  # A smaller difference is a rounding error.


class Estimate(NamedTuple):
    """A sample `mean` and the `half_width` of its 95% confidence interval."""

    mean: float
    half_width: float  # NaN if there is only one observation.

    def get_interval(self) -> list[float] | None:
        """Return the confidence interval as [lower, upper], with lower clipped at 0, or None if `half_width` is NaN."""
        return None if np.isnan(self.half_width) else [max(self.mean - self.half_width, 0), self.mean + self.half_width]


class EpisodeLayout(NamedTuple):
    """The dependencies among E episodes, which determine what counts as one observation."""

    time_s: Array | None = None  # [E] in a trace, whose episodes are correlated and need a block bootstrap
    network_index: Array | None = None  # [E] in a family, where each network is one observation


def estimate_mean(values: Array, time_s: Array | None = None, network_index: Array | None = None) -> Estimate:
    """Estimate the mean of `values` [training seeds, episodes], with a 95% interval for the variance along both axes.

    NaN values are ignored. `time_s` and `network_index` are the fields of `EpisodeLayout`.
    """
    values = _average_by_network(np.atleast_2d(values), network_index)
    is_defined = ~np.isnan(values).any(axis=0)
    if not is_defined.any():
        return Estimate(np.nan, np.nan)
    values = values[:, is_defined]
    defined_time_s = None if time_s is None or np.isnan(time_s).any() else time_s[is_defined]
    variances = [_estimate_episode_variance(values.mean(axis=0), defined_time_s), *_list_seed_variances(values)]
    return Estimate(float(values.mean()), _compute_interval_half_width(variances))


def estimate_difference(
    minuends: Sequence[Array], subtrahends: Sequence[Array], layouts: Sequence[EpisodeLayout]
) -> tuple[Estimate, float]:
    """Estimate the mean of `minuends` minus that of `subtrahends`, and the two-sided p-value of a zero difference.

    Each sequence has one entry per network seed: values of the shape [training seeds, episodes], and their `layouts`.
    Episodes and network seeds are paired. Training seeds are independent, and their counts may differ.
    """
    means, variances_by_network = [], []
    for minuend, subtrahend, (time_s, network_index) in zip(minuends, subtrahends, layouts, strict=True):
        first, second = _average_by_network(minuend, network_index), _average_by_network(subtrahend, network_index)
        difference = first.mean(axis=0) - second.mean(axis=0)
        episode_variance = _estimate_episode_variance(difference, time_s)
        variances_by_network.append([episode_variance, *_list_seed_variances(first), *_list_seed_variances(second)])
        means.append(difference.mean())
    # As in `pool_estimates`, the networks share their episode seeds, so pooling does not reduce these variances.
    variances = [(variance, degrees) for variance, degrees in np.mean(variances_by_network, axis=0)]
    if len(means) > 1:
        variances.append(_estimate_variance_of_mean(np.array(means)))
    mean, (standard_error, degrees_of_freedom) = float(np.mean(means)), _combine_variances(variances)
    if abs(mean) < _TIE_TOLERANCE and not np.isnan(standard_error):
        p_value = 1.0
    else:
        p_value = float(2 * stdtr(degrees_of_freedom, -abs(mean) / standard_error)) if standard_error else 0.0
    return Estimate(mean, _compute_interval_half_width(variances)), p_value


def apply_holm_correction(p_values: Array) -> Array:
    """Return `p_values` adjusted by Holm's step-down method, which controls the family-wise error rate. NaN is kept."""
    order, adjusted = np.argsort(p_values), np.empty(len(p_values))
    adjusted[order] = np.maximum.accumulate(p_values[order] * np.arange(len(p_values), 0, -1))
    return np.asarray(np.minimum(adjusted, 1))


def pool_estimates(estimates: Sequence[Estimate]) -> Estimate:
    """Return the mean of `estimates` (one per `network_seed`), with an interval that includes their variance.

    All estimates use the same episode seeds, so pooling does not reduce the sampling error of the episodes.
    """
    if len(estimates) == 1:
        return estimates[0]
    means, half_widths = np.array(estimates).T
    between_networks = _compute_interval_half_width([_estimate_variance_of_mean(means)])
    return Estimate(float(means.mean()), float(np.hypot(between_networks, half_widths.mean())))


def _average_by_network(values: Array, network_index: Array | None) -> Array:
    """Return the [seeds, networks] means of `values` [seeds, episodes], or `values` if `network_index` is None."""
    if network_index is None:
        return values
    return np.array([compute_group_means(row, np.ones(1), network_index, network_index[-1] + 1) for row in values])


def _estimate_episode_variance(sample: Array, time_s: Array | None) -> tuple[float, int]:
    """Return the variance of the mean of `sample`, which is from a trace unless `time_s` is None or NaN."""
    if time_s is None or np.isnan(time_s).any():
        return _estimate_variance_of_mean(sample)
    return _bootstrap_variance_of_mean(sample, time_s)


def _list_seed_variances(values: Array) -> list[tuple[float, int]]:
    """Return the variance that the training seeds add to the mean of `values`, or no entry for a single seed."""
    return [_estimate_variance_of_mean(values.mean(axis=1))] if len(values) > 1 else []


def _estimate_variance_of_mean(sample: Array) -> tuple[float, int]:
    """Return the variance of the mean of the independent `sample`, and its degrees of freedom."""
    return (float(sample.var(ddof=1) / len(sample)) if len(sample) > 1 else np.nan), len(sample) - 1


def _bootstrap_variance_of_mean(sample: Array, time_s: Array) -> tuple[float, int]:
    """Return the variance of the mean of `sample` by a block bootstrap over `time_s`, and its degrees of freedom."""
    unique_times_s, time_index = np.unique(time_s, return_inverse=True)
    block_count = min(_MAX_BLOCKS, len(unique_times_s))
    if block_count < 2:
        return np.nan, 0
    block_index = time_index * block_count // len(unique_times_s)
    resamples = np.random.default_rng(0).integers(block_count, size=(_BOOTSTRAP_SAMPLES, block_count))
    means = np.bincount(block_index, sample)[resamples].sum(axis=1) / np.bincount(block_index)[resamples].sum(axis=1)
    return float(means.var() * block_count / (block_count - 1)), block_count - 1


def _combine_variances(variances: Sequence[tuple[float, int]]) -> tuple[float, float]:
    """Return the standard error for the sum of `variances`, and Welch's degrees of freedom."""
    total = sum(variance for variance, _ in variances)
    if not total > 1e-30:
        return (0.0 if total >= 0 else np.nan), np.inf
    return total**0.5, total**2 / sum(variance**2 / degrees for variance, degrees in variances)


def _compute_interval_half_width(variances: Sequence[tuple[float, int]]) -> float:
    """Return the half-width of the 95% t-interval for the sum of `variances`."""
    standard_error, degrees_of_freedom = _combine_variances(variances)
    return float(stdtrit(degrees_of_freedom, 0.975) * standard_error)
