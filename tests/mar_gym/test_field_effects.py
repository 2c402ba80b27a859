"""Changing any scenario field changes the episodes, or is rejected."""

import json
import random

import pytest
from fixtures import SITES, format_csv, format_sites_csv, generate_trace_rows, write_file

from mar_gym import InputError, Scenario, make_world
from mar_gym.problem.instance_io import serialize_instance
from mar_gym.scenarios import builder, world
from mar_gym.scenarios.presets import PRESETS

pytestmark = pytest.mark.usefixtures("working_directory")

FRAME = {"pixels": 123, "work": 0.7, "upload_ms": 1, "accuracy": 0.5}
DELAY_MODEL_SOURCE = """
import numpy as np
def get_delays(network, requests):
    shape = len(requests), network.edge_clouds
    return np.ones(shape), np.ones((shape[1], shape[1])), np.ones(shape), np.ones(shape[0])
def get_migration_costs(network):
    return np.full((network.edge_clouds + 1,) * 2, 7)
"""
# For each field, a value that no preset has.
FIELD_OVERRIDES = {
    "topology": "grid:3x4",
    "topology_columns": {"delay": "hops"},
    "coordinates": "km",
    "link_ms": 1.7,
    "ms_per_km": 0.3,
    "network_seed": 77,
    "family": {"networks": 2, "test_networks": 2, "routers": 9},
    "edge_clouds": 2,
    "units": 5,
    "cache_mb": 77,
    "cores": 3,
    "unit_ghz_per_core": 0.77,
    "specialised": True,
    "backups": 0,
    "gateway": 0,
    "cloud_penalty_ms": 77,
    "cloud_ghz": 7,
    "objects": 17,
    "object_mb": 7,
    "zipf": 3,
    "objects_per_request": 7,
    "requests": 7,
    "compute_mcycles": 77,
    "storage_mcycles": 77,
    "storage_mcycles_per_mb": 7,
    "mobility": 0.07,
    "hot_spots": {1: 77},
    "prediction_error": 0.97,
    "request_types": [{"name": "other", "share": 1}],
    "slots": 2,
    "session_slots": 1.1,
    "migration_ms": 7,
    "migration_ms_per_mb": 7,
    "migration_model": "model.py:get_migration_costs",
    "surge_rate": 0.9,
    "surge_slots": 1,
    "surge_arrivals": 17,
    "daily_profile": [7],
    "failure_rate": 0.7,
    "repair_slots": 77,
    "frame_rate_hz": 7,
    "core_ghz": 7,
    "payload_kb": {"features": 7},
    "link_mbps": 77,
    "deadline_ms": 7,
    "late_penalty_ms": 77,
    "frames": [FRAME],
    "accuracy_ms": 77,
    "costs": {"extra": {"model": "model.py:get_delays"}},
    "users": "users.csv",
    "trace": "other-trace.csv",
    "trace_columns": {"site": "other_site"},
    "time_format": "2s",
    "time_zone": "Asia/Tokyo",
    "horizon_s": 120,
    "max_gap_s": 30,
    "slot_s": 120,
    "train_share": 0.4,
    "delay_model": "model.py:get_delays",
}
CITY_FIELDS = {"topology": "sites.csv", "edge_clouds": 3, "requests": 8}
FAMILY = {"networks": 2, "test_networks": 2, "routers": 12, "load": 0.5, "variants": [{"zipf": 1}, {"zipf": 2}]}
BASE_SCENARIOS = {name: (name, {}) for name in ("paper", "frames", "mixed", "sessions", "sessions-mixed")} | {
    "queueing": ("queueing", {"requests": 8, "specialised": False}),
    "surges": ("sessions", {"surge_rate": 0.5}),
    "family": ("paper", {"family": FAMILY}),
    "edge cloud list": ("paper", {"edge_clouds": [{"router": k, "units": 9, "cores": 4} for k in (2, 5)]}),
    "sites": ("paper", CITY_FIELDS),
    "trace": ("paper", CITY_FIELDS | {"trace": "trace.csv"}),
    "trace with slots": ("sessions", CITY_FIELDS | {"trace": "trace.csv", "failure_rate": 0.3}),
}


@pytest.fixture(autouse=True)
def input_files(working_directory):
    rng, rows = random.Random(0), generate_trace_rows()
    write_file("model.py", DELAY_MODEL_SOURCE)
    write_file("sites.csv", format_sites_csv())
    write_file("users.csv", format_csv("lat,lon", [SITES[0][1:]] * 50))
    write_file("trace.csv", format_csv("user,time,site,other_site", [(*row, rng.randint(1, 9)) for row in rows]))
    write_file("other-trace.csv", format_csv("user,time,site", [(*row[:2], rng.randint(1, 9)) for row in rows]))


@pytest.fixture
def cached_readers(monkeypatch):
    """Parse each input file once for each combination of its settings, since parsing dominates the test time."""
    read_topology, read_trace, results = world.read_topology, builder.read_trace, {}

    def read_topology_cached(*arguments):
        key = repr(arguments)
        if key not in results:
            results[key] = read_topology(*arguments)
        return results[key]

    def read_trace_cached(path, named_topology, *settings):
        key = repr((path, named_topology.topology.names, settings))
        if key not in results:
            results[key] = read_trace(path, named_topology, *settings)
        return results[key]

    monkeypatch.setattr(world, "read_topology", read_topology_cached)
    monkeypatch.setattr(builder, "read_trace", read_trace_cached)


def serialize_episodes(preset, fields):
    members = make_world(preset, **fields).members("test")
    return [json.dumps(serialize_instance(member.instance(index))) for member in members for index in range(2)]


def test_field_overrides_cover_all_scenario_fields():
    assert FIELD_OVERRIDES.keys() == Scenario.model_fields.keys()


@pytest.mark.usefixtures("cached_readers")
@pytest.mark.parametrize("base", BASE_SCENARIOS)
def test_scenario_field_override_changes_episodes_or_is_rejected(base):
    preset, fields = BASE_SCENARIOS[base]
    fields = fields | ({"slots": 8} if "slots" in PRESETS[preset] else {})
    unchanged, ineffective = serialize_episodes(preset, fields), []
    for name, value in FIELD_OVERRIDES.items():
        try:
            if serialize_episodes(preset, fields | {name: value}) == unchanged:
                ineffective.append(name)
        except InputError:
            continue
    assert ineffective == []


@pytest.mark.parametrize(
    ("preset", "field", "reason"),
    [
        ("sessions-mixed", "mobility", "every entry of request_types overrides it"),
        ("mixed", "compute_mcycles", "every entry of request_types overrides it"),
        ("paper", "failure_rate", "without slots > 1"),
    ],
)
def test_ineffective_field_error_contains_field_and_reason(preset, field, reason):
    with pytest.raises(InputError, match=f"{field} has no effect.* {reason}"):
        make_world(preset, **{field: FIELD_OVERRIDES[field]})
