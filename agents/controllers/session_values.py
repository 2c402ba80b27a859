"""The expected cost-to-go of one session in each action, by value iteration at the prices of training episodes.

The state of a session is its mobility pattern and its group, which is defined by its type, compute work and data
size. A session pays for its units and, with queueing, for the busy time that it adds to processors and links. These
prices depend on the load of the network, so there is one table for each of a few load levels.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import sparse

from mar_gym.agents.controllers.slot_statistics import compute_slot_loads, stack_prices
from mar_gym.common import limits
from mar_gym.common.arrays import Array, make_writable
from mar_gym.generators.sampler import Sampler
from mar_gym.problem.episodes import Episodes
from mar_gym.problem.instance import Instance
from mar_gym.problem.requests import NONE, SIGNATURES_PER_SOURCE, Mobility, sum_object_sizes_kb
from mar_gym.problem.sessions import Migration
from mar_gym.problem.slot import Slot
from mar_gym.solvers import HindsightLabels
from mar_gym.solvers.bounds.queueing_relaxation import add_busy_prices
from mar_gym.solvers.multi_slot.shortest_paths import compute_bellman_backup
from mar_gym.solvers.prices import add_prices
from mar_gym.solvers.problem import Problem

_SAMPLE_SIZE = 400_000  # requests from which the transitions between patterns are estimated
_FINE_LEVELS, _COARSE_LEVELS = (4, 2, 5), (2, 1, 2)  # the number of levels of compute work, data size and load
_MAX_FINE_VALUES, _MAX_VALUES = 20_000_000, 200_000_000  # table entries with the fine levels, and with any
_FEATURE_WEIGHTS = 1e6, 1e3, 1  # A group is matched by type first, then by compute work, and then by data size.
_PRICE_DISCOUNT, _PRICE_HORIZON = 0.75, 30  # per slot, and in slots, of the price forecast
_UNPRICED_LOAD = 2 / 3  # as a fraction of the lowest priced load
_PRICING_STEPS, _VALUE_ITERATIONS = 120, 25


class SessionValues(NamedTuple):
    """The cost-to-go tables for L loads, G groups and P patterns. The field names are keys in checkpoints."""

    signatures: Array  # [P] of the patterns, in ascending order
    groups: Array  # [G, 3] the type, compute work and kB of a representative request
    loads: Array  # [L] values of `compute_slot_loads`, in ascending order
    to_come_ms: Array  # [L, G, P, M² + 1] the costs-to-go
    # [P, M] each pattern's expected delay from the user's next router to each EC. Checkpoints before 0.3.0 lack it.
    next_delay_ms: Array | None = None

    def predict_cost_to_go(self, slot: Slot) -> Array:
        """Return the [R, M² + 1] costs-to-go of the requests in `slot`, interpolated between the loads."""
        differences = np.abs(_extract_request_features(slot)[:, None] - self.groups)
        distance = differences / np.maximum(self.groups.mean(axis=0), 1e-9) * _FEATURE_WEIGHTS
        group, pattern = distance.sum(axis=2).argmin(axis=1), self._find_pattern_indices(slot)
        load = compute_slot_loads(slot, np.array([0, len(slot.requests)]), slot.network.units[None]).item()
        level = np.interp(load, self.loads, np.arange(len(self.loads)))
        lower, upper = (self.to_come_ms[k, group, pattern] for k in (math.floor(level), math.ceil(level)))
        return np.asarray(lower + (upper - lower) * (level % 1))

    def _find_pattern_indices(self, slot: Slot) -> Array:
        """Return the index in `self.signatures` of the mobility pattern of each request in `slot`.

        An unknown pattern maps to the stored pattern with the same source and the most similar expected delays.
        """
        mobility, rows, known_signatures = slot.requests.mobility, slot.requests.pattern, self.signatures
        signatures = mobility.pattern_hashes[rows]
        above = np.minimum(np.searchsorted(known_signatures, signatures), len(known_signatures) - 1)
        is_below_closer = (above > 0) & (
            signatures - known_signatures[above - 1] < known_signatures[above] - signatures
        )
        pattern = np.where(is_below_closer, above - 1, above)
        if self.next_delay_ms is not None:
            for r in np.flatnonzero(known_signatures[pattern] != signatures):
                candidates = np.flatnonzero(known_signatures // SIGNATURES_PER_SOURCE == mobility.source[rows[r]])
                next_delay_ms = mobility.end_probabilities[[rows[r]]] @ slot.network.to_ec_ms
                pattern[r] = candidates[np.abs(self.next_delay_ms[candidates] - next_delay_ms).sum(axis=1).argmin()]
        return pattern


def fit_session_values(sampler: Sampler, episode_count: int) -> SessionValues:
    """Compute the cost-to-go tables for `sampler`, with the hindsight prices of `episode_count` episodes."""
    episodes = sampler.episodes(max(_SAMPLE_SIZE // sampler.episode_requests, 1), seed=1)
    sample, action_count = episodes.instance, sampler.network.cloud_action + 1
    mobility, type_count = _add_stationary_patterns(sample.requests.mobility), max(sampler.dimensions.type_count, 1)
    signatures, patterns, state = np.unique(mobility.pattern_hashes, return_index=True, return_inverse=True)
    pattern_count = len(np.unique(sample.requests.mobility.pattern_hashes))
    is_large = type_count * pattern_count * action_count * math.prod(_FINE_LEVELS) > _MAX_FINE_VALUES
    work_levels, size_levels, load_levels = _COARSE_LEVELS if is_large else _FINE_LEVELS
    group_rows = _select_representative_rows(sample, work_levels, size_levels)
    loads, unit_prices_ms, busy_prices = _estimate_prices_by_load(sampler, episode_count, load_levels)
    shape = len(loads), len(group_rows), len(signatures), action_count
    limits.check_limit("lookahead: the number of cost-to-go values", math.prod(shape), _MAX_VALUES)

    groups = _extract_request_features(sample.select_episode_rows(group_rows))
    transitions = _estimate_transition_matrices(episodes, state, len(signatures), type_count)
    cost_to_go_ms = np.empty(shape, np.float32)
    for group, row in enumerate(group_rows):
        copies = sample.requests.select_rows(np.full(len(patterns), row))
        requests = replace(copies, mobility=mobility, pattern=patterns, moved_to=None)
        instance = Instance(sample.network, requests, sample.delay_model, objective=sample.objective)
        problem, transition = Problem.from_instance(instance), transitions[int(groups[group, 0])]
        for level, (unit_ms, busy_price) in enumerate(zip(unit_prices_ms, busy_prices, strict=True)):
            priced_ms = add_prices(add_busy_prices(problem, busy_price).to_table(), unit_ms, unit_ms)
            cost_to_go_ms[level, group] = _run_value_iteration(priced_ms, instance.migration_costs, transition)
    next_delay_ms = mobility.end_probabilities[patterns] @ sample.network.to_ec_ms
    return SessionValues(signatures, groups, loads, cost_to_go_ms, next_delay_ms)


def _add_stationary_patterns(mobility: Mobility) -> Mobility:
    """Return `mobility` with one additional stationary pattern per router, for live requests without `moves`."""
    router_count = mobility.moves.shape[1]
    moves = sparse.vstack([mobility.moves, sparse.csr_array((router_count, router_count))], format="csr")
    return Mobility(np.r_[mobility.source, np.arange(router_count)], moves)


def _extract_request_features(instance: Instance) -> Array:
    """Return an [R, 3] array of the type index, compute work and data size in kB of each request in `instance`."""
    requests = instance.requests
    types = np.zeros(len(requests)) if requests.request_type is None else requests.request_type
    size_kb = sum_object_sizes_kb(make_writable(requests.objects), instance.network.object_kb)
    return np.column_stack([types, requests.compute_mcycles, size_kb])


def _select_representative_rows(sample: Instance, work_levels: int, size_levels: int) -> Array:
    """Return the row indices of the requests in `sample` that are nearest to the points of a per-type grid.

    The grid consists of `work_levels` quantiles of compute work and `size_levels` quantiles of data size.
    """
    features, rows = _extract_request_features(sample), []
    for request_type in np.unique(features[:, 0]):
        members = np.flatnonzero(features[:, 0] == request_type)[:20_000]
        points = features[members, 1:]
        works = np.unique(np.quantile(points[:, 0], (np.arange(work_levels) + 0.5) / work_levels))
        sizes = np.unique(np.quantile(points[:, 1], (np.arange(size_levels) + 0.5) / size_levels))
        grid = np.array([(work, size) for work in works for size in sizes])
        distance = (np.abs(points[:, None] - grid) / np.maximum(points.std(axis=0), 1e-9)).sum(axis=2)
        rows += members[distance.argmin(axis=0)].tolist()
    return np.unique(rows)


def _estimate_prices_by_load(sampler: Sampler, episode_count: int, level_count: int) -> tuple[Array, Array, Array]:
    """Return the [L] load levels, and the mean hindsight prices in the slots that follow each level.

    The prices are those of the units, [L, M], and of the busy times, [L, E], where E is 0 without queueing.
    Up to `level_count` levels are quantiles of the load in `episode_count` episodes of `sampler`. An additional first
    level has a lower load and zero prices, since a live network may have less load than any training episode.
    """
    network, loads, prices_ms, weights = sampler.network, [], [], []
    for instance in sampler.episodes(episode_count):
        problem = Problem.from_instance(instance)
        assert problem.slot_structure is not None
        units = problem.slot_structure.units
        lags = np.arange(min(len(units), _PRICE_HORIZON))
        lag_weights = np.where(lags, _PRICE_DISCOUNT**lags, 1e-6)
        forecast = sparse.diags_array(lag_weights, offsets=lags, shape=(len(units), len(units)))
        hindsight = HindsightLabels(instance, _PRICING_STEPS)
        prices = stack_prices(units, hindsight.unit_price_ms, hindsight.busy_price)
        loads.append(compute_slot_loads(instance, problem.slot_structure.starts, units))
        prices_ms.append(forecast @ prices.filled(0))
        weights.append(forecast @ ~prices.mask)
    load, price_ms, weight = map(np.concatenate, (loads, prices_ms, weights))
    levels = np.unique(np.quantile(load, np.linspace(0.03, 0.97, level_count)))
    bandwidth = np.maximum(np.ptp(levels) / level_count, 1e-3)
    similarity = np.exp(-(((load - levels[:, None]) / bandwidth) ** 2)) + 1e-9
    mean_price_ms = np.pad(similarity @ price_ms / np.maximum(similarity @ weight, 1e-300), ((1, 0), (0, 0)))
    mean_price_ms = np.where(weight.any(axis=0), mean_price_ms, limits.MAX_MAGNITUDE)
    unit_ms, busy_price = np.hsplit(mean_price_ms, [network.edge_clouds])
    unpriced_load = 0.0 if network.frame_rate_hz else _UNPRICED_LOAD * levels[0]  # Any load causes queueing.
    return np.r_[unpriced_load, levels], unit_ms, busy_price


def _estimate_transition_matrices(
    episodes: Episodes, pattern_state: Array, state_count: int, type_count: int
) -> list[sparse.csr_array]:
    """Return one [P, P] pattern transition matrix per request type, estimated from `episodes`, with P = `state_count`.

    One minus the sum of a row is the probability that the session ends.
    """
    instance, sessions = episodes.instance, episodes.instance.sessions
    assert sessions is not None
    previous = np.concatenate([episode.sessions.find_previous_rows() for episode in episodes if episode.sessions])
    previous = previous + episodes.starts.repeat(episodes.request_counts)
    state, types = pattern_state[instance.requests.pattern], _extract_request_features(instance)[:, 0]
    matrices = []
    for request_type in range(type_count):
        rows = np.flatnonzero((types == request_type) & (sessions.previous != NONE))
        visits = np.bincount(state[(types == request_type) & (sessions.slots_left > 1)], minlength=state_count)
        pairs = state[previous[rows]], state[rows]
        counts = sparse.csr_array((np.ones(len(rows)), pairs), shape=(state_count, state_count))
        # The prior, which dominates for rarely visited patterns, is that a session keeps its pattern.
        prior = sparse.eye_array(state_count) * (len(rows) / max(int(visits.sum()), 1))
        matrices.append(sparse.diags_array(1 / (visits + 1.0)) @ (counts + prior))
    return matrices


def _run_value_iteration(costs_ms: Array, migration: Migration, transition: sparse.csr_array) -> Array:
    cost_to_go_ms = np.zeros_like(costs_ms)
    for _ in range(_VALUE_ITERATIONS):
        cost_to_go_ms = transition @ compute_bellman_backup(costs_ms + cost_to_go_ms, migration)
    return np.asarray(cost_to_go_ms - cost_to_go_ms.min(axis=1, keepdims=True))
