"""The marginal costs of each request at each location, relative to its best action."""

import numpy as np

from mar_gym.common.arrays import Array
from mar_gym.common.jit import kernel
from mar_gym.problem.action_encoding import decode_action, encode_action, get_cloud_action
from mar_gym.problem.costs import Costs, fill_action_costs


@kernel
def compute_location_regrets(costs: Costs) -> Array:
    """Return the [3, R, M + 1] minimum regret in ms of each request in `costs` at each EC and at the cloud.

    The first axis selects which function is fixed at the location: compute, storage, or both.
    """
    request_count, ec_count = costs.compute_ms.shape
    regrets_ms, row_ms = np.full((3, request_count, ec_count + 1), np.inf), np.empty(get_cloud_action(ec_count) + 1)
    for r in range(request_count):
        fill_action_costs(costs, r, row_ms)
        row_ms -= row_ms.min()
        regrets_ms[:, r, ec_count] = row_ms[get_cloud_action(ec_count)]
        for i in range(ec_count):
            regrets_ms[2, r, i] = row_ms[encode_action(i, i, ec_count)]
            for j in range(ec_count):
                regrets_ms[0, r, i] = min(regrets_ms[0, r, i], row_ms[encode_action(i, j, ec_count)])
                regrets_ms[1, r, j] = min(regrets_ms[1, r, j], row_ms[encode_action(i, j, ec_count)])
    return regrets_ms


@kernel
def compute_unit_values(costs: Costs) -> Array:
    """Return the [M, 2R] marginal value in ms of a unit at each EC for each request in `costs`.

    Columns 2r and 2r + 1 are the cost reductions of request r from the first and the second unit.
    """
    request_count, ec_count = costs.compute_ms.shape
    values_ms, row_ms = np.empty((ec_count, 2 * request_count)), np.empty(get_cloud_action(ec_count) + 1)
    one_unit_ms = np.empty(ec_count)
    for r in range(request_count):
        fill_action_costs(costs, r, row_ms)
        best_i, best_j = decode_action(row_ms.argmin(), ec_count)
        one_unit_ms[:] = np.inf
        without_i_ms = without_j_ms = row_ms[get_cloud_action(ec_count)]
        for i in range(ec_count):
            for j in range(ec_count):
                cost_ms = row_ms[encode_action(i, j, ec_count)]
                if i != j:
                    one_unit_ms[i], one_unit_ms[j] = min(one_unit_ms[i], cost_ms), min(one_unit_ms[j], cost_ms)
                without_i_ms = without_i_ms if best_i in (i, j) else min(without_i_ms, cost_ms)
                without_j_ms = without_j_ms if best_j in (i, j) else min(without_j_ms, cost_ms)
        min_cost_ms = row_ms.min()
        for ec in range(ec_count):
            no_unit_ms = without_i_ms if ec == best_i else without_j_ms if ec == best_j else min_cost_ms
            two_units_ms = row_ms[encode_action(ec, ec, ec_count)]
            # Two units that reduce the cost only together each get half of the reduction.
            midpoint_ms = min(one_unit_ms[ec], (no_unit_ms + two_units_ms) / 2)
            values_ms[ec, 2 * r], values_ms[ec, 2 * r + 1] = no_unit_ms - midpoint_ms, midpoint_ms - two_units_ms
    return values_ms
