"""The `Record` type, which stores the per-request simulation results from which all metrics are computed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from mar_gym.common.arrays import Array, compute_segment_starts
from mar_gym.problem.costs import Costs
from mar_gym.problem.episodes import Episodes
from mar_gym.problem.frame_sizes import LATENESS_TOLERANCE_MS
from mar_gym.problem.instance import FRAME_DELAY_TABLE, Instance
from mar_gym.problem.requests import NONE
from mar_gym.simulator.final_queueing import compute_final_queueing

TERM_PREFIX = "cost."  # precedes a named term's name in `Record.optional_columns`

# After concatenation, episodes that lack a column have NaN in it, or one of these.
_FILL_VALUES = {"slot": 0, "session": NONE, "request_type": NONE}
_MIGRATION_KEYS = "migration_ms", "migrations", "forced"
_EPISODE_FIELDS = "request_counts", "edge_cloud_counts", "time_s", "bound_ms", "proven"
_REQUEST_FIELDS = "final_action", "outcome", "cost_ms", "delay_ms", "late"
_ARRAY_FIELDS = *_EPISODE_FIELDS, *_REQUEST_FIELDS, "decision_s"


@dataclass(frozen=True)
class Record:
    """The results of the N requests of E episodes. With queueing, costs and delays are final rather than marginal."""

    RESULT_KEYS: ClassVar = "final_action", "outcome", "cost_ms", "delay_ms", "queueing_ms", "frame", *_MIGRATION_KEYS

    request_counts: Array  # [E]
    edge_cloud_counts: Array  # [E]
    time_s: Array  # [E] in the trace, or NaN
    bound_ms: Array  # [E] a solver's lower bound on the mean cost, or NaN
    proven: Array  # [E] whether a solver proved its plan optimal
    decision_s: Array  # samples of the agent's time for one request
    final_action: Array  # [N] after the feasibility check
    outcome: Array  # [N] AS_REQUESTED, BACKUP or CLOUD
    cost_ms: Array  # [N]
    delay_ms: Array  # [N] in expectation over the user's moves
    late: Array  # [N]
    optional_columns: Mapping[str, Array]  # [N] each, for the features that only some scenarios have
    type_names: tuple[str, ...] = ()  # which the column `request_type` indexes

    @classmethod
    def from_results(
        cls,
        episodes: Episodes,
        request_counts: Array,
        rows: Array,
        results: Mapping[str, Array],
        decision_s: list[float],
    ) -> Record:
        """Build the record of `episodes` from the step `results` and the decision times `decision_s`.

        `results` covers the first `request_counts[b]` requests of episode b, whose indices in the instance are `rows`.
        """
        instance = episodes.instance
        columns = _build_optional_columns(instance, rows, results)
        if instance.queueing is not None:
            columns |= _build_queueing_columns(instance, request_counts, rows, results["final_action"])
            correction_ms = columns["queueing_ms"] - results["queueing_ms"]
            results = {**results, **{name: results[name] + correction_ms for name in ("cost_ms", "delay_ms")}}
            if "realised_ms" in columns:
                columns["realised_ms"] += columns["queueing_ms"]
        delay_ms = np.ascontiguousarray(results["delay_ms"])
        objective, deadline_ms = instance.objective, instance.requests.deadline_ms
        is_delay_only = objective.is_delay_only and instance.sessions is None
        return cls(
            request_counts=request_counts,
            edge_cloud_counts=np.full(len(episodes), instance.network.edge_clouds),
            time_s=episodes.time_s,
            bound_ms=np.full(len(episodes), np.nan),
            proven=np.zeros(len(episodes), bool),
            decision_s=np.array(decision_s),
            final_action=results["final_action"].astype(np.int32),
            outcome=results["outcome"].astype(np.int8),
            cost_ms=delay_ms if is_delay_only else np.ascontiguousarray(results["cost_ms"]),
            delay_ms=delay_ms,
            late=delay_ms
            > (objective.deadline_ms if deadline_ms is None else deadline_ms[rows]) + LATENESS_TOLERANCE_MS,
            optional_columns=columns,
            type_names=instance.requests.type_names,
        )

    @classmethod
    def concatenate(cls, parts: Sequence[Record]) -> Record:
        """Concatenate the episodes of `parts`, whose request types are matched by name."""
        type_names = tuple(dict.fromkeys(name for part in parts for name in part.type_names))
        optional_columns = {
            name: np.concatenate([part._get_aligned_column(name, type_names) for part in parts])
            for name in dict.fromkeys(name for part in parts for name in part.optional_columns)
        }
        is_delay_only = all(part.cost_ms is part.delay_ms for part in parts)  # Then both share one array.
        names = [name for name in _ARRAY_FIELDS if not (is_delay_only and name == "cost_ms")]
        columns = {name: np.concatenate([getattr(part, name) for part in parts]) for name in names}
        columns.setdefault("cost_ms", columns["delay_ms"])
        return cls(optional_columns=optional_columns, type_names=type_names, **columns)

    @classmethod
    def from_header_and_arrays(cls, header: Mapping[str, Any], arrays: Mapping[str, Array]) -> Record:
        """Restore a record from the `header` and `arrays` of `to_header_and_arrays`."""
        optional_columns = {name: arrays[f"optional/{name}"] for name in header["optional_columns"]}
        columns = {name: arrays[name] for name in _ARRAY_FIELDS}
        return cls(optional_columns=optional_columns, type_names=tuple(header["type_names"]), **columns)

    def to_header_and_arrays(self) -> tuple[dict[str, object], dict[str, Array]]:
        """Return the record as a JSON header and named arrays."""
        arrays = {name: getattr(self, name) for name in _ARRAY_FIELDS}
        arrays |= {f"optional/{name}": column for name, column in self.optional_columns.items()}
        return {"optional_columns": list(self.optional_columns), "type_names": self.type_names}, arrays

    def select_episodes(self, episodes: slice) -> Record:
        """Return the record of the episodes in the slice `episodes`. `decision_s` is not sliced."""
        rows = slice(self.request_counts[: episodes.start].sum(), self.request_counts[: episodes.stop].sum())
        columns = {name: getattr(self, name)[episodes] for name in _EPISODE_FIELDS}
        columns |= {name: getattr(self, name)[rows] for name in _REQUEST_FIELDS}
        optional_columns = {name: column[rows] for name, column in self.optional_columns.items()}
        return replace(self, optional_columns=optional_columns, **columns)

    def compute_episode_means(self, values: Array) -> Array:
        """Return the [E] per-episode means of the [N] per-request `values`."""
        sums = np.add.reduceat(values, compute_segment_starts(self.request_counts), dtype=float)
        return np.asarray(sums / self.request_counts)

    def _get_aligned_column(self, name: str, type_names: tuple[str, ...]) -> Array:
        if name not in self.optional_columns:
            return np.full(len(self.late), _FILL_VALUES.get(name, np.nan))
        if name == "request_type":
            return np.array(list(map(type_names.index, self.type_names))).take(self.optional_columns[name])
        return self.optional_columns[name]


def _build_optional_columns(instance: Instance, rows: Array, results: Mapping[str, Array]) -> dict[str, Array]:
    """Return the optional record columns of the requests `rows` of `instance`, given their step `results`.

    `results` lacks the named terms and the realised delay, so they are evaluated at the final action and frame size.
    """
    objective, frame = instance.objective, results.get("frame", 0)
    columns = {name: results[name].copy() for name in _MIGRATION_KEYS if name in results}
    tables = {TERM_PREFIX + term.name: instance.get_cost_table(term.name) for term in objective.terms}
    if "realised" in instance.mobility_views:
        tables["realised_ms"] = instance.get_cost_table(FRAME_DELAY_TABLE, "realised")
    for name, table in tables.items():
        columns[name] = Costs.from_delays(table.select_rows(rows).select_frame_size(frame)).evaluate_actions(
            results["final_action"]
        )
    if instance.network.has_transmission:
        times = instance.service_times.select_rows(rows)
        is_link = np.arange(times.resource_count) >= times.edge_cloud_count
        link_times = Costs.from_delays(times.compute_priced_parts(is_link.astype(float)))
        columns["transmission_ms"] = link_times.evaluate_actions(results["final_action"])
    if objective.frames:
        sizes = np.array([(size.pixels, size.accuracy, size.upload_ms) for size in objective.frames])
        columns["frame_pixels"], columns["frame_accuracy"], upload_ms = sizes[frame].T
        if "realised_ms" in columns:
            columns["realised_ms"] += upload_ms
    if instance.requests.request_type is not None:
        columns["request_type"] = instance.requests.request_type[rows]
    if instance.sessions is not None:
        columns |= {"slot": instance.sessions.slot[rows], "session": instance.sessions.session[rows]}
    return columns


def _build_queueing_columns(instance: Instance, request_counts: Array, rows: Array, actions: Array) -> dict[str, Array]:
    """Return the `FinalQueueing` columns of the requests `rows` of `instance`, which take the final `actions`.

    `request_counts` divides `rows` into episodes. The link columns are omitted if no link is a resource.
    """
    slot_starts = np.r_[0, np.cumsum(request_counts)]
    if instance.sessions is not None:
        slot_starts = np.union1d(slot_starts, np.flatnonzero(np.diff(instance.sessions.slot[rows])) + 1)
    times = instance.service_times.select_rows(rows)
    columns = compute_final_queueing(times, np.ascontiguousarray(actions, np.int64), slot_starts)._asdict()
    if not instance.network.directed_links:
        del columns["mean_link_utilization"], columns["max_link_utilization"]
    return columns
