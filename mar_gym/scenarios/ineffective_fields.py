"""Detection of the scenario fields that have no effect, given the values of the other fields.

A reason completes the sentence "FIELD has no effect ...".
"""

from collections.abc import Collection, Sequence

from mar_gym.scenarios.config import FAMILY_RANGE_TARGETS, FamilySettings, RequestType, Scenario

_TRACE_FIELDS = "trace_columns", "time_format", "time_zone", "horizon_s", "max_gap_s", "slot_s", "train_share"
_ARRIVAL_FIELDS = "session_slots", "surge_rate", "surge_slots", "surge_arrivals", "daily_profile"
_SLOT_FIELDS = (
    *_ARRIVAL_FIELDS,
    "migration_ms",
    "migration_ms_per_mb",
    "migration_model",
    "failure_rate",
    "repair_slots",
)
_SINGLE_TOPOLOGY_FIELDS = "topology", "gateway", "hot_spots", "users", "trace"
_TYPE_FIELDS = tuple(name for name in RequestType.model_fields if name in Scenario.model_fields)
_TRACE_REASON = "because the trace determines the users and their moves"
_SINGLE_SLOT_REASON = "without slots > 1"
_NO_FRAME_RATE_REASON, _NO_PAYLOAD_REASON = "without frame_rate_hz", "without payload_kb"
_FRAME_RATE_REASON = "with frame_rate_hz, because core_ghz sets the speed"
_TOPOLOGY_REASONS = {
    "link_ms": "because every link has an explicit delay",
    "link_mbps": "because every link has an explicit bandwidth",
    "ms_per_km": "because no link delay depends on a length",
    "coordinates": "because the topology has no x and y",
    "topology_columns": "because the topology is generated",
}


def find_inactive_fields(scenario: Scenario) -> dict[str, str]:
    """Return a mapping from field name to reason, for the fields of the features that are disabled in `scenario`."""
    has_trace, has_slots = scenario.trace is not None, scenario.slots > 1
    ranges = [entry.objects_per_request or scenario.objects_per_request for entry in scenario.request_types]
    has_objects = any(max_objects for _, max_objects in ranges or [scenario.objects_per_request])
    rules = [
        (not has_trace, _TRACE_FIELDS, "without trace"),
        (not has_slots, _SLOT_FIELDS, _SINGLE_SLOT_REASON),
        (not scenario.failure_rate, ["repair_slots"], "without failure_rate"),
        (not scenario.surge_rate, ["surge_slots", "surge_arrivals"], "without surge_rate"),
        (scenario.migration_model is not None, ["migration_ms"], "because migration_model replaces it"),
        (not scenario.frame_rate_hz, ["core_ghz"], _NO_FRAME_RATE_REASON),
        (scenario.frame_rate_hz > 0, ["unit_ghz_per_core"], _FRAME_RATE_REASON),
        (not scenario.payload_kb, ["link_mbps"], _NO_PAYLOAD_REASON),
        (not scenario.frames, ["accuracy_ms"], "without frames"),
        (not isinstance(scenario.objects, int), ["object_mb"], "because objects lists the sizes"),
        (not has_objects, ["zipf", "storage_mcycles_per_mb"], "because no request has objects"),
        (has_trace, ["hot_spots", "users", "prediction_error", *_ARRIVAL_FIELDS], _TRACE_REASON),
        (has_trace and has_slots, ["horizon_s"], "with slots > 1, because moves are counted over slot_s"),
        (scenario.family is not None, _SINGLE_TOPOLOGY_FIELDS, "in a family, because it applies to a single topology"),
    ]
    return {name: reason for applies, names, reason in reversed(rules) if applies for name in names}


def find_overridden_fields(scenario: Scenario) -> dict[str, str]:
    """Return a mapping from field name to reason, for the fields of `scenario` that are always overridden.

    A field is always overridden if every request type, every edge cloud or every family network sets its own value.
    """
    reasons = {}
    for name in _TYPE_FIELDS:
        values = [getattr(request_type, name) for request_type in scenario.request_types]
        is_trace_scale = name == "mobility" and scenario.trace is not None
        if values and None not in values and not is_trace_scale:
            reasons[name] = "because every entry of request_types overrides it"
    if not isinstance(edge_clouds := scenario.edge_clouds, int):
        is_overridden = {
            "units": all(ec.units is not None for ec in edge_clouds),
            "cache_mb": all(ec.cache_mb is not None for ec in edge_clouds),
            "cores": all(ec.cores or (ec.compute_ghz and ec.storage_ghz) for ec in edge_clouds),
            "unit_ghz_per_core": all(ec.compute_ghz and ec.storage_ghz for ec in edge_clouds),
            "core_ghz": all(ec.compute_ghz and ec.storage_ghz for ec in edge_clouds),
            "specialised": all(ec.storage_ghz for ec in edge_clouds),
        }
        reason = "because every entry of edge_clouds overrides it"
        reasons |= {name: reason for name, applies in is_overridden.items() if applies}
    for key, name in FAMILY_RANGE_TARGETS.items():
        if scenario.family and getattr(scenario.family, key):
            reasons[name] = f"because family.{key} overrides it"
    return reasons


def find_ineffective_fields(scenario: Scenario) -> set[str]:
    """Return the fields of `scenario` that are inactive or overridden."""
    return {*find_inactive_fields(scenario), *find_overridden_fields(scenario)}


def find_ineffective_keys(scenario: Scenario) -> dict[str, str]:
    """Return a mapping from dotted key to reason, for the ineffective request type and family keys of `scenario`."""
    reasons = {}
    for name in "mobility", "session_slots":
        if any(getattr(request_type, name) is not None for request_type in scenario.request_types):
            if scenario.trace is not None:
                reasons[f"request_types.{name}"] = _TRACE_REASON
            elif name == "session_slots" and scenario.slots == 1:
                reasons[f"request_types.{name}"] = _SINGLE_SLOT_REASON
    if getattr(scenario.topology_columns, "bandwidth", None) and not scenario.payload_kb:
        reasons["topology_columns.bandwidth"] = _NO_PAYLOAD_REASON
    family = scenario.family
    if family and not any({"frame_rate_hz", "payload_kb"} & variant.keys() for variant in family.variants):
        for name, reason in find_inactive_fields(scenario).items():
            if name in FAMILY_RANGE_TARGETS and getattr(family, name):
                reasons[f"family.{name}"] = reason
    if scenario.family and scenario.family.topologies:
        for name in "routers", "span_km":
            if getattr(scenario.family, name) != FamilySettings.model_fields[name].default:
                reasons[f"family.{name}"] = "with family.topologies, because it applies to random networks"
    return reasons


def find_unused_topology_fields(used_fields: Collection[str]) -> dict[str, str]:
    """Return a mapping from field name to reason, for the topology reader fields that are not in `used_fields`."""
    return {name: reason for name, reason in _TOPOLOGY_REASONS.items() if name not in used_fields}


def find_variant_overrides(family: FamilySettings, variants: Sequence[Scenario]) -> dict[str, str]:
    """Return a mapping from field name to reason, for the fields that every variant of `family` overrides.

    `variants` contains the resolved scenario of each variant.
    """
    if not family.variants:
        return {}
    overridden = [
        {*fields, *find_overridden_fields(variant)} - {"family"}
        for fields, variant in zip(family.variants, variants, strict=True)
    ]
    return dict.fromkeys(set.intersection(*overridden), "because every entry of family.variants overrides it")
