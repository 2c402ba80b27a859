"""The addition of per-EC resource prices to `Costs` objects and to action cost tables."""

from typing import TYPE_CHECKING, overload

import numpy as np

from mar_gym.common.arrays import Array
from mar_gym.problem.action_encoding import sum_per_action
from mar_gym.problem.costs import Costs

if TYPE_CHECKING:
    from torch import Tensor

UNITS, CACHE = 0, 1  # the rows of [2, M] prices, supply and demand


@overload
def add_prices(costs: Costs, compute_price: Array, storage_price: Array) -> Costs: ...
@overload
def add_prices[Table: (Array, Tensor)](
    costs: Table, compute_price: Table, storage_price: Table, colocation_price: Table | None = None
) -> Table: ...
def add_prices(costs, compute_price, storage_price, colocation_price=None):  # type: ignore[no-untyped-def]
    """Return a copy of `costs` in which the prices of its ECs are added to each action except the cloud action.

    Args:
        costs: A `Costs`, or a [..., M² + 1] NumPy or torch table of action costs.
        compute_price: [..., M] the price of computing at each EC. All prices broadcast to the rows of `costs`.
        storage_price: [..., M] the price of storing at each EC.
        colocation_price: [..., M] the surcharge for both functions at one EC. Only a table accepts it.
    """
    if isinstance(costs, Costs):
        return costs._replace(compute_ms=costs.compute_ms + compute_price, storage_ms=costs.storage_ms + storage_price)
    edge_prices = sum_per_action(compute_price, storage_price)
    if colocation_price is not None:
        edge_prices[..., :: compute_price.shape[-1] + 1] += colocation_price  # the actions (i, i)
    table = costs.copy() if isinstance(costs, np.ndarray) else costs.clone()
    table[..., :-1] += edge_prices
    return table
