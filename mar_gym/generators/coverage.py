"""Signatures of topologies and traces, used to detect overlap between training and test data across file formats."""

import base64
import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from mar_gym.common.arrays import Array
from mar_gym.common.serialization import compute_digest
from mar_gym.problem.network import Topology
from mar_gym.readers.time_zones import parse_time_zone
from mar_gym.readers.topology import TopologySource
from mar_gym.readers.trace import Trace

# Stored signatures depend on these values of `link_ms` and `ms_per_km`, so they must not change.
REFERENCE_DELAYS = 1.0, 0.005

_SHARED_LINK_FRACTION = 0.5  # two topologies with more links in common are versions of the same network
_MAX_SPANS = 64
_MIN_GAP_S = 1800
_HASH_FIELDS = "users", "sample_keys", "sample_sites"
_SAMPLE_SIZE = 256
_MIN_COMMON_RECORDS = 10
_PREFIX_RECORDS = 200


def _make_empty_hash_array() -> Array:
    return np.empty(0, np.uint64)


@dataclass(frozen=True, eq=False)
class TopologyCoverage:
    """The signature of a topology, which is independent of the scenario's `link_ms` and `ms_per_km`."""

    isomorphism_digest: str  # at `REFERENCE_DELAYS`
    link_count: int = 0
    named_links: Array = field(default_factory=_make_empty_hash_array)  # hashes of the links whose routers have names

    @classmethod
    def from_source(cls, source: TopologySource) -> TopologyCoverage:
        """Compute the coverage of the parsed topology `source`."""
        return cls.from_topology(source.build_topology(*REFERENCE_DELAYS).topology)

    @classmethod
    def from_topology(cls, topology: Topology) -> TopologyCoverage:
        """Compute the coverage of `topology`, which must be built with `REFERENCE_DELAYS`."""
        endpoints = (sorted(map(topology.get_router_name, link)) for link in topology.links.tolist())
        named_links = _hash_strings("\n".join(names) for names in endpoints if not any(map(str.isdecimal, names)))
        return cls(topology.isomorphism_digest, len(topology.links), named_links)

    @classmethod
    def from_json(cls, data: str | Mapping[str, Any]) -> TopologyCoverage:
        """Parse `data`, which is a result of `to_json`, or a digest string from a checkpoint older than 0.3.0."""
        if isinstance(data, str):
            return cls(data)
        return cls(data["shape"], data["link_count"], _decode_hashes(data["named_links"]))

    def to_json(self) -> dict[str, Any]:
        """Return a JSON object with `isomorphism_digest` (key "shape"), `link_count` and Base64 `named_links`."""
        named_links = _encode_hashes(self.named_links)
        return {"shape": self.isomorphism_digest, "link_count": self.link_count, "named_links": named_links}


def group_topology_versions(topologies: Sequence[TopologyCoverage]) -> list[int]:
    """Return a group index for each of `topologies`. Isomorphic topologies and versions of a network form a group.

    Two topologies are versions of a network if they share more than half of the links of either, by router names.
    """
    if not topologies:
        return []
    link_hashes = [topology.named_links for topology in topologies]
    link_indices = np.unique(np.concatenate(link_hashes), return_inverse=True)[1]
    row_starts = np.cumsum([0, *map(len, link_hashes)])
    shape = len(topologies), link_indices.max(initial=0) + 1
    links = sparse.csr_array((np.ones(len(link_indices)), link_indices, row_starts), shape)
    link_counts = np.array([topology.link_count for topology in topologies])
    is_version = (links @ links.T).toarray() > _SHARED_LINK_FRACTION * link_counts
    digests = np.array([topology.isomorphism_digest for topology in topologies])
    return list(csgraph.connected_components(is_version | (digests == digests[:, None]))[1])


@dataclass(frozen=True, eq=False)
class TraceCoverage:
    """The signature of one split of a trace: its time intervals `spans_s` and its hashed `users`.

    For stored instances, only `spans_s` is set.
    """

    spans_s: Array  # [K, 2] closed intervals
    prefix: str | None = None  # digest of the trace's first times and sites, invariant under renaming users
    users: Array = field(default_factory=_make_empty_hash_array)
    # The records of the whole trace whose hash of (site list, user, minute) is smallest, and their sites.
    sample_keys: Array = field(default_factory=_make_empty_hash_array)
    sample_sites: Array = field(default_factory=_make_empty_hash_array)
    zone_offset_s: float = 0.0  # the times in the file minus the times in `spans_s`

    @classmethod
    def split_trace(
        cls, trace: Trace, site_names: Sequence[str], boundary_s: float, time_zone: str | None
    ) -> tuple[TraceCoverage, TraceCoverage]:
        """Return the coverage of the records of `trace` before `boundary_s`, and that of the remaining records.

        `site_names` are the names of the routers, and `time_zone` is the zone in which the times were parsed.
        """
        last_index = min(_PREFIX_RECORDS, len(trace.site) - 1)
        is_in_prefix = trace.time_s <= np.partition(trace.time_s, last_index)[last_index]
        prefix = compute_digest(np.sort(trace.time_s[is_in_prefix]), np.sort(trace.site[is_in_prefix]))
        users = _hash_strings(name.removesuffix(".0") for name in trace.user_names)
        offset = datetime.fromtimestamp(boundary_s, parse_time_zone(time_zone)).utcoffset() if time_zone else None
        offset_s = offset.total_seconds() if offset else 0.0
        minutes = (trace.time_s + offset_s) // 60
        keyed_rows = np.flatnonzero(np.diff(minutes, prepend=np.nan) != 0)  # a user's first record in each minute
        user_keys = users ^ _hash_strings([compute_digest(site_names)])
        keys = user_keys[trace.user[keyed_rows]] + minutes[keyed_rows].view(np.uint64)
        for multiplier in 0xBF58476D1CE4E5B9, 0x94D049BB133111EB:  # SplitMix64's finalizer
            keys = (keys ^ (keys >> 31)) * np.uint64(multiplier)
        sample = np.argpartition(keys, min(_SAMPLE_SIZE, len(keys)) - 1)[:_SAMPLE_SIZE]
        sample = sample[np.argsort(keys[sample])]

        def build_coverage(rows: Array) -> TraceCoverage:
            split_users, sites = users[np.unique(trace.user[rows])], trace.site[keyed_rows[sample]].astype(np.uint64)
            return cls(
                _merge_times_into_intervals(trace.time_s[rows]), prefix, split_users, keys[sample], sites, offset_s
            )

        return build_coverage(trace.time_s < boundary_s), build_coverage(trace.time_s >= boundary_s)

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> TraceCoverage:
        """Parse `data`: a result of `to_json`, or the prefix and training end time in a checkpoint older than 0.3.0."""
        if "border_s" in data:
            return cls(np.array([[-np.inf, np.nextafter(data["border_s"], -np.inf)]]), data["trace"])
        hashes = {name: _decode_hashes(data[name]) for name in _HASH_FIELDS}
        return cls(np.array(data["spans_s"]), data["trace"], zone_offset_s=data["zone_offset_s"], **hashes)

    def to_json(self) -> dict[str, Any]:
        """Return a JSON object with `prefix` (key "trace"), `spans_s`, `zone_offset_s` and Base64 `_HASH_FIELDS`."""
        hashes = {name: _encode_hashes(getattr(self, name)) for name in _HASH_FIELDS}
        return {"trace": self.prefix, "spans_s": self.spans_s.tolist(), "zone_offset_s": self.zone_offset_s, **hashes}

    def find_overlap(self, test: TraceCoverage) -> tuple[float, float] | None:
        """Return the start and end in seconds of the overlap with the coverage `test`, or None if they are disjoint."""
        spans_s = self.spans_s
        if test.prefix:  # the same file may be read in another time zone
            spans_s = np.vstack([spans_s, spans_s + self.zone_offset_s - test.zone_offset_s])
        starts_s = np.maximum(spans_s[:, :1], test.spans_s[:, 0])
        ends_s = np.minimum(spans_s[:, 1:], test.spans_s[:, 1])
        is_overlapping = starts_s <= ends_s
        if not (is_overlapping.any() and self._may_have_common_records(test)):
            return None
        return starts_s[is_overlapping].min(), ends_s[is_overlapping].max()

    def _may_have_common_records(self, test: TraceCoverage) -> bool:
        if test.prefix in (None, self.prefix):
            return True
        # Two runs of a simulator have the same users at the same times, but at other sites.
        _, train_rows, test_rows = np.intersect1d(self.sample_keys, test.sample_keys, return_indices=True)
        is_same_site = self.sample_sites[train_rows] == test.sample_sites[test_rows]
        if len(is_same_site) >= _MIN_COMMON_RECORDS and is_same_site.mean() < 0.5:
            return False
        return bool(np.isin(test.users, self.users).any())


def _merge_times_into_intervals(times_s: Array) -> Array:
    """Return [K, 2] intervals that contain all of `times_s`, split at the longest gaps."""
    times_s = np.unique(times_s)
    gaps_s = np.diff(times_s)
    gap_indices = np.sort(np.argsort(gaps_s)[::-1][: _MAX_SPANS - 1])
    gap_indices = gap_indices[gaps_s[gap_indices] > _MIN_GAP_S]
    return np.column_stack([np.r_[times_s[:1], times_s[gap_indices + 1]], np.r_[times_s[gap_indices], times_s[-1:]]])


def _hash_strings(strings: Iterable[str]) -> Array:
    return np.frombuffer(b"".join(hashlib.blake2b(text.encode(), digest_size=8).digest() for text in strings), "<u8")


def _encode_hashes(hashes: Array) -> str:
    return base64.b64encode(hashes.astype("<u8").tobytes()).decode()


def _decode_hashes(text: str) -> Array:
    return np.frombuffer(base64.b64decode(text), "<u8")
