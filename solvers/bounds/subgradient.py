"""Projected subgradient ascent with momentum, which maximizes every Lagrangian dual of the solvers."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from mar_gym.common.arrays import Array
from mar_gym.common.jit import non_allocating_kernel, register_callee


class AscentConfig(NamedTuple):
    """The parameters of the subgradient ascent.

    The direction of a step is `momentum` × the previous direction + `subgradient_weight` × the subgradient.
    """

    momentum: float
    subgradient_weight: float = 1.0
    min_improvement_ms: float = 0.0  # A smaller increase of the dual value does not count as an improvement.
    unconstrained_columns: int = 0  # The multipliers in this many leading columns may be negative.


@register_callee
def maximize_dual[Dual](
    dual: Dual,
    evaluate: Callable[[Dual, Array, Array], float],
    apply_ascent_step: Callable[[Dual, Array, Array, float, float], bool],
    multipliers: Array,
    config: AscentConfig,
) -> float:
    """Return the highest dual value found. Both Python code and kernels can call this function.

    Args:
        dual: The first argument of both callbacks.
        evaluate: `evaluate(dual, point, subgradient)` returns the dual value at `point`, and fills `subgradient`.
        apply_ascent_step: A function of `(dual, point, direction, value_ms, best_ms)` that moves `point` along
            `direction` in place, and returns whether to continue.
        multipliers: The two-dimensional initial point. It is overwritten with the best point.
        config: The momentum and the constraints.
    """
    point, subgradient, direction = multipliers.copy(), np.zeros(multipliers.shape), np.zeros(multipliers.shape)
    best_ms = -np.inf
    while True:
        value_ms = evaluate(dual, point, subgradient)
        is_maximum = _update_direction(
            direction, subgradient, point, config.momentum, config.subgradient_weight, config.unconstrained_columns
        )
        if is_maximum or value_ms > best_ms + config.min_improvement_ms:
            best_ms = value_ms
            _project_multipliers(point, multipliers, config.unconstrained_columns)
        if is_maximum or not apply_ascent_step(dual, point, direction, value_ms, best_ms):
            return best_ms
        _project_multipliers(point, point, config.unconstrained_columns)


@non_allocating_kernel
def compute_squared_norm(direction: Array) -> float:
    """Return the sum of the squares of `direction`."""
    total = 0.0
    for component in direction.flat:
        total += component**2
    return total


@non_allocating_kernel
def _update_direction(
    direction: Array, subgradient: Array, point: Array, momentum: float, weight: float, unconstrained_columns: int
) -> bool:
    """Set `direction` to `momentum * direction` plus `weight` times the `subgradient` projected at `point`.

    Return whether the projected subgradient is zero.
    """
    is_zero = True
    for row in range(point.shape[0]):
        for column in range(point.shape[1]):
            slope = subgradient[row, column]
            if column >= unconstrained_columns and point[row, column] == 0:
                slope = max(slope, 0.0)
            direction[row, column] = weight * slope + momentum * direction[row, column]
            is_zero &= slope == 0
    return is_zero


@non_allocating_kernel
def _project_multipliers(source: Array, target: Array, unconstrained_columns: int) -> None:
    """Copy `source` to `target`, clipping negative values to 0 except in the first `unconstrained_columns`."""
    for row in range(source.shape[0]):
        for column in range(source.shape[1]):
            target[row, column] = max(source[row, column], -np.inf if column < unconstrained_columns else 0.0)
