"""Construction of the user generators of a scenario from a trace, which is split by time."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple

import numpy as np

from mar_gym.common import limits
from mar_gym.common.arrays import Array
from mar_gym.common.errors import InputError
from mar_gym.common.serialization import compute_digest
from mar_gym.generators.coverage import TraceCoverage
from mar_gym.generators.rng import Split
from mar_gym.generators.trace_processing import (
    estimate_mobility,
    expand_intervals,
    find_sites_at_offset,
    label_segments,
    resample_trace_to_slots,
)
from mar_gym.generators.trace_replay import TraceSessions, TraceUsers
from mar_gym.generators.users import UserGenerator, compute_poisson_upper_bound
from mar_gym.problem.network import Topology
from mar_gym.problem.requests import NONE
from mar_gym.readers.trace import Trace
from mar_gym.scenarios.config import Scenario

_VALIDATION_FRACTION = 0.2  # of the slots before the test split


class Population(NamedTuple):
    """The `UserGenerator` of each split, with the `source_weights` of the routers and the input files' metadata."""

    users: Mapping[Split, UserGenerator]
    source_weights: Array  # [N] the demand at each router before the test split
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    content_digest: str = ""  # of the trace or the table of users
    coverage: Mapping[Split, TraceCoverage] = MappingProxyType({})  # empty without a trace


def build_trace_population(trace: Trace, topology: Topology, scenario: Scenario) -> Population:
    """Split `trace` by time, and build the users of `scenario` on `topology` for each split."""
    summary = f"trace: {len(trace.site):,} records of {np.count_nonzero(np.diff(trace.user)) + 1:,} users"
    content_digest = compute_digest(trace.user, trace.time_s, trace.site, trace.end_s)
    trace = expand_intervals(trace, min(scenario.slot_s, scenario.max_gap_s))
    test_start_s = float(np.quantile(trace.time_s, scenario.train_share, method="higher"))
    build = _build_single_slot_population if scenario.slots == 1 else _build_session_population
    population = build(trace, topology.routers, scenario, test_start_s)
    training_coverage, test_coverage = TraceCoverage.split_trace(
        trace, topology.names, test_start_s, scenario.time_zone
    )
    move_note, *other_notes = population.notes
    return population._replace(
        notes=(*trace.notes, f"{summary}; {move_note}", *other_notes),
        warnings=trace.warnings,
        content_digest=content_digest,
        coverage={"train": training_coverage, "validation": training_coverage, "test": test_coverage},
    )


def _build_single_slot_population(
    trace: Trace, router_count: int, scenario: Scenario, test_start_s: float
) -> Population:
    """Build generators that sample the users of one slot, with their moves within `horizon_s`."""
    segment = label_segments(trace, scenario.max_gap_s)
    previous_site, _ = find_sites_at_offset(trace, segment, -scenario.horizon_s)
    moved_to, move_known_s = find_sites_at_offset(trace, segment, scenario.horizon_s)
    slot = ((trace.time_s - trace.time_s.min()) // scenario.slot_s).astype(np.int64)
    is_active = np.r_[True, (np.diff(trace.user) != 0) | (np.diff(slot) != 0)] & (moved_to != NONE)
    is_before_test, is_test = is_active & (move_known_s < test_start_s), is_active & (trace.time_s >= test_start_s)
    if not (is_before_test.any() and is_test.any()):
        raise InputError(
            f"trace: no user in the {'test' if is_before_test.any() else 'train'} split has records over "
            f"horizon_s={scenario.horizon_s:g} without a gap longer than max_gap_s={scenario.max_gap_s:g} "
            f"(the trace spans {np.ptp(trace.time_s):g} s): decrease horizon_s or increase max_gap_s"
        )
    mobility, pattern = estimate_mobility(
        previous_site, trace.site, moved_to, is_before_test, router_count, scenario.mobility
    )

    request_count = scenario.requests[1]
    usable_slots = np.unique(slot[_select_records_in_usable_slots(slot, is_before_test, request_count, "train")])
    if len(usable_slots) < 2:
        raise InputError(
            f"trace: training and validation require 2 slots with requests={request_count} active users, got 1: "
            "decrease requests or slot_s"
        )
    is_train = slot <= usable_slots[int(len(usable_slots) * (1 - _VALIDATION_FRACTION)) - 1]
    masks: dict[Split, Array] = {
        "train": is_before_test & is_train,
        "validation": is_before_test & ~is_train,
        "test": is_test,
    }
    users = {}
    for split, mask in masks.items():
        records = _select_records_in_usable_slots(slot, mask, request_count, split)
        slots, starts = np.unique(slot[records], return_index=True)
        slot_time_s, slot_start = trace.time_s.min() + slots * scenario.slot_s, np.r_[starts, len(records)]
        users[split] = TraceUsers(
            mobility, slot_time_s, slot_start, pattern[records], moved_to[records].astype(np.int64)
        )
    slot_counts = ", ".join(f"{len(generator.slot_time_s):,} for {split}" for split, generator in users.items())
    notes = (
        _format_move_note((moved_to != trace.site)[is_before_test], scenario.horizon_s),
        f"trace: time slots with enough active users: {slot_counts}",
    )
    return Population(users, np.bincount(trace.site[is_before_test], minlength=router_count).astype(float), notes)


def _select_records_in_usable_slots(slot: Array, mask: Array, request_count: int, split: Split) -> Array:
    """Return the indices of the records selected by `mask` in slots with >= `request_count` selected records.

    `slot` is the slot index of each record, and the result is sorted by it. Raise `InputError` for `split` if no slot
    has enough records.
    """
    records = np.flatnonzero(mask)
    _, slot_index, user_counts = np.unique(slot[records], return_inverse=True, return_counts=True)
    if user_counts.max() < request_count:
        raise InputError(
            f"trace: at most {user_counts.max()} users are active in a slot of the {split} split, but "
            f"requests={request_count}: decrease requests, or increase slot_s"
        )
    records = records[user_counts[slot_index] >= request_count]
    return records[np.argsort(slot[records], kind="stable")]


def _build_session_population(trace: Trace, router_count: int, scenario: Scenario, test_start_s: float) -> Population:
    """Build generators that sample the sessions of `scenario.slots` consecutive slots."""
    start_s, slot_s = trace.time_s.min(), scenario.slot_s
    slot_count, test_start = int(np.ptp(trace.time_s) // slot_s) + 1, int(np.ceil((test_start_s - start_s) / slot_s))
    limits.check_limit("trace: time slots (increase slot_s)", slot_count, limits.MAX_TRACE_ROWS)
    segment = label_segments(trace, scenario.max_gap_s)
    session, slot, site, moved_to, has_successor = resample_trace_to_slots(trace, segment, slot_s)
    previous_site = np.where(np.r_[False, has_successor[:-1]], np.roll(site, 1), NONE)
    is_training = has_successor & (slot + 1 < test_start)
    mobility, pattern = estimate_mobility(previous_site, site, moved_to, is_training, router_count, scenario.mobility)

    active_counts = np.bincount(slot, minlength=slot_count)
    arrival_counts = np.bincount(slot[previous_site == NONE], minlength=slot_count)
    validation_start = int(test_start * (1 - _VALIDATION_FRACTION))
    slot_ranges: dict[Split, range] = {
        "train": range(validation_start),
        "validation": range(validation_start, test_start),
        "test": range(test_start, slot_count),
    }
    first_slots = {
        split: _find_episode_start_slots(scenario, active_counts, slots, split) for split, slots in slot_ranges.items()
    }
    # The capacity determines the observation space, so it is the same for all splits.
    capacity = _compute_max_session_counts(
        scenario, active_counts, arrival_counts, np.concatenate(list(first_slots.values()))
    )
    users = {}
    for split, slots in slot_ranges.items():
        rows = np.flatnonzero((slot >= slots.start) & (slot < slots.stop))
        rows = rows[np.lexsort((session[rows], slot[rows]))]
        users[split] = TraceSessions(
            mobility,
            start_s + np.array(slots) * slot_s,
            np.r_[0, np.cumsum(active_counts[slots.start : slots.stop])],
            pattern[rows],
            moved_to[rows].astype(np.int64),
            session[rows],
            first_slots[split] - slots.start,
            scenario.slots,
            capacity,
        )
    first_slot_counts = ", ".join(f"{len(slots):,} for {split}" for split, slots in first_slots.items())
    notes = (
        _format_move_note((moved_to != site)[is_training], slot_s),
        f"trace: {len(np.unique(session)):,} sessions, at most {active_counts.max():,} in one slot",
        f"trace: slots at which an episode can start: {first_slot_counts}",
    )
    return Population(users, np.bincount(site[slot < test_start], minlength=router_count).astype(float), notes)


def _find_episode_start_slots(scenario: Scenario, active_counts: Array, slots: range, split: Split) -> Array:
    """Return the slot indices in `slots` at which an episode of `split` can start.

    `active_counts` is the number of active sessions in each slot.
    """
    if len(slots) < scenario.slots:
        raise InputError(
            f"trace: the {split} split has {len(slots):,} slots of {scenario.slot_s:g} s, but "
            f"slots={scenario.slots:,}: decrease slots or slot_s, or use a longer trace"
        )
    candidates, request_count = np.arange(slots.start, slots.stop - scenario.slots + 1), scenario.requests[1]
    if active_counts[candidates].max() < request_count:
        raise InputError(
            f"trace: at most {active_counts[candidates].max()} sessions are active at the start of a {split} "
            f"episode, but requests={request_count}: decrease requests, or increase max_gap_s"
        )
    return candidates[active_counts[candidates] >= request_count]


def _compute_max_session_counts(
    scenario: Scenario, active_counts: Array, arrival_counts: Array, first_slots: Array
) -> tuple[int, int]:
    """Return upper bounds on the session count per slot and per episode, for episodes that start at `first_slots`."""
    from scipy.ndimage import maximum_filter1d  # Its import is slow, and only traces need it.

    length, request_count = scenario.slots, scenario.requests[1]
    initial_counts, cumulative_arrivals = active_counts[first_slots], np.cumsum(arrival_counts)
    peak_counts = maximum_filter1d(active_counts, length, origin=-(length // 2))[first_slots]
    total_counts = initial_counts + cumulative_arrivals[first_slots + length - 1] - cumulative_arrivals[first_slots]
    max_active = compute_poisson_upper_bound((request_count * peak_counts / initial_counts).max())
    limits.check_limit("trace: slots × peak requests", length * max_active, 10 * limits.MAX_EPISODE_REQUESTS)
    return max_active, compute_poisson_upper_bound((request_count * total_counts / initial_counts).max())


def _format_move_note(has_moved: Array, interval_s: float) -> str:
    return f"{has_moved.mean() if len(has_moved) else 0:.0%} of users change site in {interval_s:g} s"
