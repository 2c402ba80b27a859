"""Resampling of the records of a trace, and estimation of move probabilities from them.

A segment is a maximal sequence of one user's records without a gap longer than `max_gap_s`.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import sparse

from mar_gym.common import limits
from mar_gym.common.arrays import Array, compute_segment_positions
from mar_gym.problem.requests import NONE, Mobility
from mar_gym.readers.trace import Trace

_MIN_HISTORY_SAMPLES = 20  # that a pair of previous and current site needs for a separate estimate
_PRIOR_SAMPLES = 5  # the weight of the current site's move probabilities as a prior for that estimate


class SlotRequests(NamedTuple):
    """The requests of a resampled trace, sorted by segment: one for each slot that starts within a segment."""

    session: Array  # the rank of the segment's start time
    slot: Array
    site: Array  # the last known site at the start of the slot
    moved_to: Array  # the last known site at the start of the next slot
    has_successor: Array  # whether the session has a request in the next slot


def expand_intervals(trace: Trace, step_s: float) -> Trace:
    """Convert the presence intervals of `trace`, if it has any, to one record every `step_s` and one at each end."""
    if trace.end_s is None:
        return trace
    user, start_s, origin_s = trace.user, trace.time_s, trace.time_s.min()
    user_offset_s = user * (trace.end_s.max() - origin_s + 1)  # so that one running maximum covers all users
    end_s = np.round(np.maximum.accumulate(trace.end_s - origin_s + user_offset_s) - user_offset_s, 4) + origin_s
    # Where a user's intervals overlap, the later interval determines the site.
    next_start_s = np.where(np.diff(user, append=-1) == 0, np.roll(start_s, -1), np.inf)
    duration_s = np.maximum(np.minimum(end_s, next_start_s) - start_s, 0)
    record_counts = np.ceil(np.round(duration_s / step_s, 6)).astype(np.int64) + (end_s < next_start_s)
    description = "trace: records for the presence intervals (increase slot_s)"
    limits.check_limit(description, int(record_counts.sum()), limits.MAX_TRACE_ROWS)
    row = np.repeat(np.arange(len(user)), record_counts)
    time_s = np.minimum(start_s[row] + compute_segment_positions(record_counts) * step_s, end_s[row])
    return replace(trace, user=user[row], time_s=time_s, site=trace.site[row], end_s=None)


def label_segments(trace: Trace, max_gap_s: float) -> Array:
    """Return the segment index of each record of `trace`, where a gap longer than `max_gap_s` starts a segment."""
    return np.cumsum(np.r_[False, (np.diff(trace.user) != 0) | (np.diff(trace.time_s) > max_gap_s)])


def resample_trace_to_slots(trace: Trace, segment: Array, slot_s: float) -> SlotRequests:
    """Resample the records of `trace`, which are labeled with their `segment`, to slots of length `slot_s`."""
    slot_time = np.round((trace.time_s - trace.time_s.min()) / slot_s, 6)
    is_last = np.diff(segment, append=-1) != 0
    # A record is the latest known one from the first slot at or after it until the first slot of the next record.
    first_slot = np.ceil(slot_time).astype(np.int64)
    slot_counts = np.where(is_last, np.floor(slot_time).astype(np.int64) + 1, np.roll(first_slot, -1)) - first_slot
    limits.check_limit("trace: requests in all slots (increase slot_s)", int(slot_counts.sum()), limits.MAX_TRACE_ROWS)
    record = np.repeat(np.arange(len(segment)), slot_counts)
    site, has_successor = trace.site[record], np.diff(segment[record], append=-1) == 0
    moved_to = np.where(has_successor, np.roll(site, -1), trace.site[is_last][segment[record]])
    start_rank = np.argsort(np.argsort(slot_time[np.roll(is_last, 1)], kind="stable"))
    slot = first_slot[record] + compute_segment_positions(slot_counts)
    return SlotRequests(start_rank[segment[record]], slot, site, moved_to, has_successor)


def find_sites_at_offset(trace: Trace, segment: Array, offset_s: float) -> tuple[Array, Array]:
    """Return the user's site `offset_s` seconds after each record of `trace`, and the time of its observation.

    The site is `NONE` if that time is outside the record's `segment`.
    """
    starts = np.flatnonzero(np.r_[True, np.diff(segment) != 0])
    elapsed_s = trace.time_s - trace.time_s[starts][segment]
    durations_s = elapsed_s[np.r_[starts[1:], len(segment)] - 1]
    clock_s = elapsed_s + np.r_[0, np.cumsum(np.ceil(durations_s) + 1)][segment]  # increases across all segments
    is_in_segment = (elapsed_s + offset_s >= 0) & (elapsed_s + offset_s <= durations_s[segment])
    record_before = np.searchsorted(clock_s, clock_s + offset_s + 1e-4, "right") - 1
    record_after = np.minimum(np.searchsorted(clock_s, clock_s + offset_s - 1e-4), len(segment) - 1)
    return np.where(is_in_segment, trace.site[record_before], NONE), trace.time_s[record_after]


def estimate_mobility(
    previous_site: Array, site: Array, moved_to: Array, is_training: Array, router_count: int, scale: float
) -> tuple[Mobility, Array]:
    """Estimate the probabilities of the destinations `moved_to` from the rows in the mask `is_training`.

    There is one pattern for each of the `router_count` sites, followed by one for each frequent history, which is a
    pair of `previous_site` and `site`. The probabilities are multiplied by `scale`. Return the `Mobility`, and the
    pattern index of each row.
    """
    row_history = (previous_site.astype(np.int64) + 1) * router_count + site
    history, target = row_history[is_training], moved_to[is_training]
    histories, sample_counts = np.unique(history[history >= router_count], return_counts=True)
    histories = histories[sample_counts >= _MIN_HISTORY_SAMPLES]
    is_frequent = np.isin(history, histories)

    site_probabilities = _normalize_rows(
        _build_transition_count_matrix(history % router_count, target, (router_count, router_count))
    )
    history_indices = np.searchsorted(histories, history[is_frequent])
    history_counts = _build_transition_count_matrix(
        history_indices, target[is_frequent], (len(histories), router_count)
    )
    prior_counts = _PRIOR_SAMPLES * site_probabilities[histories % router_count]
    moves = sparse.vstack([site_probabilities, _normalize_rows(history_counts + prior_counts)]).tocoo()

    source = np.r_[np.arange(router_count), histories % router_count]
    pattern = np.where(np.isin(row_history, histories), router_count + np.searchsorted(histories, row_history), site)
    return Mobility.from_moves(source, router_count, moves.row, moves.col, scale * moves.data), pattern


def _build_transition_count_matrix(rows: Array, columns: Array, shape: tuple[int, int]) -> sparse.csr_array:
    return sparse.csr_array((np.ones(len(rows)), (rows, columns)), shape=shape)


def _normalize_rows(matrix: sparse.csr_array) -> sparse.csr_array:
    return sparse.diags_array(1 / np.maximum(matrix.sum(axis=1), 1)) @ matrix
