import numpy as np
import pytest
import torch

import mar_gym
from mar_gym.agents.heuristics.pricing import select_priced_actions
from mar_gym.solvers.bounds.subgradient import AscentConfig, maximize_dual
from mar_gym.solvers.prices import add_prices


@pytest.mark.parametrize("convert", [np.array, torch.tensor])
def test_add_prices_updates_edge_actions_without_mutating_input(convert):
    table = convert([0.5] * 5)
    priced = add_prices(table, convert([1.0, 2.0]), convert([10.0, 20.0]), convert([100.0, 200.0]))
    assert priced.tolist() == [111.5, 21.5, 12.5, 222.5, 0.5]
    assert table.tolist() == [0.5] * 5


def test_add_prices_returns_same_result_for_costs_and_table():
    costs = mar_gym.make_world("frames").instance().costs
    prices_ms = np.random.default_rng(0).random((2, *costs.compute_ms.shape))
    assert add_prices(costs, *prices_ms).to_table() == pytest.approx(add_prices(costs.to_table(), *prices_ms))


def test_select_priced_actions_skips_invalid_actions_and_prefers_cloud_on_tie():
    regret, masks = np.tile([0.0, 1.0, 1.0, 2.0], (2, 1)), np.tile([False, True, True, True], (2, 1))
    prices_ms = np.zeros((2, 2, 3))
    prices_ms[:, 0, 0] = 5  # Computing on EC 0 makes action 1 more expensive than action 2.
    assert select_priced_actions(regret, np.array([[9.0], [1.0]]), masks, prices_ms).tolist() == [2, 4]


def test_maximize_dual_clips_only_constrained_multipliers():
    def evaluate_dual_function(peak, point, subgradient):
        subgradient[:] = 2 * (peak - point)
        return -((point - peak) ** 2).sum()

    def apply_ascent_step(peak, point, direction, value_ms, best_ms):
        point += 0.1 * direction
        return next(remaining_steps, False)

    remaining_steps, multipliers = iter([True] * 100), np.ones((1, 3))
    config = AscentConfig(momentum=0.5, unconstrained_columns=1)
    best_ms = maximize_dual(
        np.array([[-1.0, -2.0, 3.0]]), evaluate_dual_function, apply_ascent_step, multipliers, config
    )
    assert best_ms == pytest.approx(-4)
    assert multipliers[0] == pytest.approx([-1, 0, 3], abs=1e-6)
