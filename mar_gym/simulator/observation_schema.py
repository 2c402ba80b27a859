"""The schema of the observation keys and step results, from which spaces, buffers and `info` are derived."""

import functools
import math
from typing import NamedTuple

import numpy as np

from mar_gym.common.arrays import Array
from mar_gym.problem.action_encoding import get_cloud_action, get_null_action
from mar_gym.problem.instance import ProblemDimensions
from mar_gym.problem.network import Network
from mar_gym.problem.padding import Padding
from mar_gym.simulator.types import DELAY_UNIT_MS, QueueingBuffers, SessionBuffers

type Observations = dict[str, Array]
type ObservationSchema = dict[str, ObservationKey]

UNBOUNDED = 1e20  # Gymnasium requires finite bounds.
MAX_APPEAL_MS = 5.0
MAX_CACHE_NEEDED = 2.0  # The observed fraction of a cache is clipped here. Above 1, the objects never fit.
EC_FEATURE_COUNT = 6
SLOT_REQUEST_COLUMNS, SLOT_COLUMNS_PER_EC = 6, 4
CATEGORICAL_KEYS = "source", "destination", "current", "request_type"  # The other integer keys are counts.
PERSISTENT_KEYS = "requests_left", "free_units", "held_units"  # A step updates these, and rewrites all other keys.

# The result of a step. `migrations` counts the functions that moved, and `forced` those that left an EC that is down.
STEP_RESULT = np.dtype(
    (
        np.record,
        [(name, np.int64) for name in ("final_action", "outcome")]
        + [(name, float) for name in ("regret", "cost_ms", "delay_ms", "compute_ms", "between_ms", "storage_ms")]
        + [("frame", np.int64), ("migrations", np.int64), ("forced", np.int64), ("migration_ms", float)]
        + [("queueing_ms", float)],
    )
)


class ObservationFlags(NamedTuple):
    """The arguments of an environment, and the attributes of an agent, that add optional observation keys."""

    observe_slot: bool = False  # `slot`
    observe_graph: bool = False  # `ec_features` and `ec_delay`
    observe_moves: bool = False  # `moves`


class ObservationKey(NamedTuple):
    """The `shape` for one episode, the inclusive bounds `low` and `high`, and the `dtype` of a key."""

    shape: tuple[int, ...]
    low: float = 0
    high: float | Array = UNBOUNDED
    dtype: type[np.generic] = np.float64
    is_observed: bool = True

    @property
    def byte_count(self) -> int:
        """The size in bytes of an array of `shape` and `dtype`, or 0 if `is_observed` is False."""
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize if self.is_observed else 0


@functools.lru_cache(maxsize=8)
def declare_observation(
    network: Network | Padding,
    dimensions: ProblemDimensions,
    observe_slot: bool = False,
    observe_graph: bool = False,
    observe_moves: bool = False,
) -> ObservationSchema:
    """Return the ordered schema of the observation keys for episodes of `dimensions` on `network`.

    The last three arguments are the fields of `ObservationFlags`.
    """
    edge_cloud_count, is_padded = network.edge_clouds, isinstance(network, Padding)
    if isinstance(network, Padding):
        router_count, units, dimensions = network.routers, np.full(edge_cloud_count, network.units), network.dimensions
    else:
        router_count, units = network.topology.routers, network.units
    per_ec, per_action = (edge_cloud_count,), (get_cloud_action(edge_cloud_count),)
    has_slots, has_deadlines = dimensions.slot_count > 1, has_deadline_observation(dimensions)
    has_queueing, per_action_or_cloud = dimensions.has_queueing, (get_cloud_action(edge_cloud_count) + 1,)
    link_count = network.directed_links if has_queueing else 0
    slot_shape = dimensions.max_slot_requests, SLOT_REQUEST_COLUMNS + SLOT_COLUMNS_PER_EC * edge_cloud_count
    return {
        "source": _make_integer_key(router_count - 1),
        "destination": _make_integer_key(router_count - 1),
        "requests_left": _make_integer_key(dimensions.max_slot_requests),
        "free_units": ObservationKey(per_ec, 0, units, np.int64),
        "compute_delay": ObservationKey(per_ec),
        "storage_delay": ObservationKey(per_ec),
        "cloud_delay": ObservationKey((1,)),
        "regret": ObservationKey(per_action, -UNBOUNDED),
        "free_cache": ObservationKey(per_ec, 0, 1),
        "cache_needed": ObservationKey(per_ec, 0, MAX_CACHE_NEEDED),
        "cloud_regret": ObservationKey((1,), -UNBOUNDED, is_observed=has_deadlines or has_slots or has_queueing),
        "deadline": ObservationKey((1,), is_observed=has_deadlines),
        "request_type": _make_integer_key(dimensions.type_count - 1, dimensions.type_count > 0),
        "slots_left": _make_integer_key(dimensions.slot_count, has_slots),
        "current": _make_integer_key(get_null_action(edge_cloud_count), has_slots),
        "age": _make_integer_key(dimensions.slot_count - 1, has_slots),
        "session": _make_integer_key(dimensions.max_sessions - 1, has_slots),
        "held_units": ObservationKey(per_ec, 0, units, np.int64, has_slots),
        "spare_units": ObservationKey(per_ec, -1, 2, is_observed=has_slots),
        "move_compute": ObservationKey(per_ec, is_observed=has_slots),
        "move_storage": ObservationKey(per_ec, is_observed=has_slots),
        "appeal": ObservationKey(per_action, 0, MAX_APPEAL_MS, is_observed=has_slots),
        "move_cloud": ObservationKey((1,), is_observed=has_slots and has_queueing),
        "utilization": ObservationKey(per_ec, is_observed=has_queueing),
        "link_utilization": ObservationKey((link_count,), is_observed=link_count > 0),
        "compute_load": ObservationKey(per_ec, is_observed=has_queueing),
        "storage_load": ObservationKey(per_ec, is_observed=has_queueing),
        "uplink_utilization": ObservationKey(per_ec, is_observed=has_queueing),
        "between_utilization": ObservationKey(per_action, is_observed=has_queueing),
        "downlink_utilization": ObservationKey(per_ec, is_observed=has_queueing),
        "own_queueing": ObservationKey(per_action_or_cloud, is_observed=has_queueing),
        "idle_regret": ObservationKey(per_action_or_cloud, -UNBOUNDED, is_observed=has_queueing),
        "ec_mask": ObservationKey(per_ec, 0, 1, np.bool_, is_padded),
        "ec_features": ObservationKey((edge_cloud_count, EC_FEATURE_COUNT), is_observed=observe_graph),
        "ec_delay": ObservationKey((edge_cloud_count, edge_cloud_count), is_observed=observe_graph),
        "slot": ObservationKey(slot_shape, dtype=np.float32, is_observed=observe_slot),
        "moves": ObservationKey((router_count,), 0, 1, is_observed=observe_moves),
    }


def describe_key_condition(name: object) -> str | None:
    """Return the condition under which observations have the key `name`, or None unless it is a conditional key."""
    conditions = {
        "a scenario with slots > 1": SessionBuffers._fields,
        "a scenario with frame_rate_hz > 0": QueueingBuffers._fields,
        "a scenario with costs or request types": ("deadline", "cloud_regret"),
        "a scenario with request types": ("request_type",),
        "the agent's attribute padded = True": ("ec_mask",),
        "the agent's attribute observe_slot = True": ("slot",),
        "the agent's attribute observe_graph = True": ("ec_features", "ec_delay"),
        "the agent's attribute observe_moves = True": ("moves",),
        "the agent's attribute observation_format": ("action_mask", "observation", "obs", "observations", "mask"),
    }
    return next((condition for condition, names in conditions.items() if name in names), None)


def list_result_keys(dimensions: ProblemDimensions) -> list[str]:
    """Return the fields of `STEP_RESULT` that apply to episodes of `dimensions`."""
    is_reported = dict.fromkeys(("migrations", "forced", "migration_ms"), dimensions.slot_count > 1)
    is_reported |= {"frame": has_deadline_observation(dimensions), "queueing_ms": dimensions.has_queueing}
    return [name for name in STEP_RESULT.names or () if is_reported.get(name, True)]


def has_deadline_observation(dimensions: ProblemDimensions) -> bool:
    """Return whether `deadline` is observed, which is when `dimensions.has_costs` or `dimensions.type_count > 0`."""
    return dimensions.has_costs or dimensions.type_count > 0


def get_cloud_regret(observations: Observations, between_ms: Array) -> Array:
    """Return the [B, 1] `cloud_regret` of `observations`, or compute it if that key is absent.

    Without the key, costs equal delays, so the minimum cost is the delay of action 0 minus its regret. `between_ms`
    is the [M, M] delay between ECs.
    """
    if "cloud_regret" in observations:
        return observations["cloud_regret"]
    ec_delay = observations["compute_delay"][:, :1] + observations["storage_delay"][:, :1]
    action_delay = ec_delay + between_ms[0, 0] / DELAY_UNIT_MS
    return np.asarray(observations["cloud_delay"] - action_delay + observations["regret"][:, :1])


def _make_integer_key(high: int, is_observed: bool = True) -> ObservationKey:
    return ObservationKey((), 0, high, np.int64, is_observed)
