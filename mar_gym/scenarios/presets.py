"""The built-in scenarios. `PRESETS` maps each preset name to the `Scenario` fields that it overrides."""

from typing import Any

_VARIABLE_WORK = {"compute_mcycles": (16, 48)}
_SESSIONS = {"slots": 40, "mobility": 0.5, "session_slots": 15, "migration_ms": 2, "migration_ms_per_mb": 0.5}
_CITY = {"topology": "grid:10x10", "edge_clouds": 16, "units": 48, "requests": 300}
_FRAMES = {
    "frames": [
        {"pixels": 200, "work": 0.7, "upload_ms": 0.8, "accuracy": 0.57},
        {"pixels": 300, "work": 0.8, "upload_ms": 1.8, "accuracy": 0.78},
        {"pixels": 400, "work": 1, "upload_ms": 3.2, "accuracy": 0.88},
        {"pixels": 500, "work": 1.3, "upload_ms": 5, "accuracy": 0.94},
        {"pixels": 600, "work": 1.8, "upload_ms": 7.2, "accuracy": 0.97},
    ],
    "accuracy_ms": 100,
    "deadline_ms": 35,
    "late_penalty_ms": 20,
}
_MIXED = {
    "late_penalty_ms": 20,
    "request_types": [
        {"name": "light", "share": 0.5, "compute_mcycles": 16, "deadline_ms": 25},
        {"name": "medium", "share": 0.3, "compute_mcycles": 32, "deadline_ms": 36},
        {"name": "heavy", "share": 0.2, "compute_mcycles": 64, "deadline_ms": 80},
    ],
}
_QUEUEING = {
    "frame_rate_hz": 30,
    "units": 28,
    "specialised": True,
    "compute_mcycles": (12, 36),
    "storage_mcycles": 14,
    "cloud_ghz": 20,
    "link_mbps": 400,
    "payload_kb": {"frame": 100, "features": 25, "result": 50},
}
# The training scenario of the pretrained agent `general`.
_VARIED_NETWORKS = {
    "family": {
        "edge_clouds": (3, 14),
        "units": (6, 22),
        "load": (0.45, 1.02),
        "link_ms": (0.5, 1.6),
        "unit_ghz_per_core": (0.12, 0.3),
        "unevenness": (0, 0.6),
        "networks": 1800,
        "variants": [
            {},
            {"family": {"span_km": 0, "routers": (10, 40)}},
            {"family": {"span_km": (0, 300), "load": (0.8, 1.02), "edge_clouds": (4, 9)}},
            {"family": {"span_km": 0, "routers": (10, 40), "load": (0.75, 1), "edge_clouds": (4, 18)}},
            {"family": {"span_km": (0, 1000), "load": (0.95, 1.02), "edge_clouds": (4, 9), "units": (6, 14)}},
            {"family": {"span_km": (0, 2000), "load": (1, 1.3), "units": (6, 16)}},
            {"family": {"span_km": (0, 2000), "load": (1.1, 2.5), "units": (6, 14)}, **_VARIABLE_WORK},
            {"family": {"span_km": (0, 2000), "load": (0.6, 1.6), "units": (6, 14)}, "cloud_penalty_ms": 20},
            {"family": {"span_km": (0, 500), "edge_clouds": (6, 28), "units": (8, 16)}},
            {"family": {"edge_clouds": (10, 32), "units": (8, 16)}},
            {"family": {"span_km": (4000, 20_000), "edge_clouds": (3, 24), "units": (8, 16)}},
            {"family": {"span_km": (0, 500), "unevenness": (0.5, 2)}, "specialised": True, "mobility": 0.3},
            {"family": {"span_km": (0, 1000), "units": (10, 18)}, "cache_mb": 10, **_VARIABLE_WORK},
            {"family": {"span_km": (0, 1000), "units": (10, 18)}, "cache_mb": 14, **_VARIABLE_WORK},
            {"family": {"span_km": (0, 1000), "unit_ghz_per_core": (0.15, 0.22)}, **_MIXED},
            {"family": {"span_km": (0, 1000), "unit_ghz_per_core": (0.15, 0.22)}, **_FRAMES},
            {"family": {"span_km": (0, 1000), "unevenness": (0, 2)}, **_VARIABLE_WORK},
            {
                "family": {"span_km": (0, 500), "routers": (80, 400), "edge_clouds": (10, 40), "units": (30, 80)},
                **_VARIABLE_WORK,
            },
        ],
    }
}
# The training scenario of `general` for networks with a frame rate.
_VARIED_QUEUEING_NETWORKS = {
    **_QUEUEING,
    "family": {
        "routers": (10, 60),
        "edge_clouds": (3, 12),
        "units": (20, 32),
        "load": (0.5, 0.85),
        "core_ghz": (2.2, 3),
        "link_mbps": (300, 700),
        "link_ms": (0.5, 1.6),
        "unevenness": (0, 0.6),
        "networks": 600,
        "variants": [
            {},
            {"family": {"span_km": 0, "routers": (10, 30), "edge_clouds": (4, 9)}},
            {"family": {"span_km": (0, 1000), "routers": (10, 30), "load": (0.6, 0.85)}},
            {"family": {"span_km": (0, 1000)}, "specialised": False},
            {"family": {"span_km": (2000, 10_000)}},
            {"family": {"span_km": (0, 2000), "load": (0.85, 1.1), "units": (12, 22)}},
            {"family": {"span_km": (0, 2000), "core_ghz": (1.6, 2.2)}},
            {"family": {"span_km": (0, 2000), "link_mbps": (180, 350), "routers": (10, 40)}},
            {"family": {"span_km": (0, 1000), "edge_clouds": (4, 9)}, "cache_mb": 20},
            {"family": {"span_km": (0, 500), "link_mbps": (1000, 10_000), "unevenness": (0.5, 1.5)}, "mobility": 0.3},
            {"family": {"span_km": (0, 2000), "edge_clouds": (10, 20), "units": (10, 16), "core_ghz": (1.2, 1.8)}},
            {
                "family": {"span_km": (0, 2000)},
                "frame_rate_hz": 15,
                "compute_mcycles": (10, 100),
                "cloud_penalty_ms": 25,
            },
        ],
    },
}

PRESETS: dict[str, dict[str, Any]] = {
    "paper": {},
    "congested": {"units": 10},
    "crowded": {"requests": 40},
    "static": {"mobility": 0},
    "tight-cache": {"cache_mb": 12, **_VARIABLE_WORK},
    "specialised": {"specialised": True},
    "metro": {"topology": "grid:20x20", "edge_clouds": 50, "units": 88, "requests": 2000, **_VARIABLE_WORK},
    "frames": _FRAMES,
    "mixed": _MIXED,
    "sessions": _SESSIONS,
    "sessions-crowded": _SESSIONS | {"requests": 38},
    "sessions-failing": _SESSIONS | {"failure_rate": 0.02},
    "sessions-city": {**_SESSIONS, **_CITY, **_VARIABLE_WORK},
    "sessions-mixed": {
        **_SESSIONS,
        "link_ms": 2,
        "migration_ms": 12,
        "migration_ms_per_mb": 1,
        "request_types": [
            {"name": "walking", "share": 0.4, "mobility": 0.1, "session_slots": 30},
            {"name": "driving", "share": 0.4, "mobility": 1, "session_slots": 15},
            {"name": "glancing", "share": 0.2, "mobility": 0.3, "session_slots": 3},
        ],
    },
    "queueing": _QUEUEING | {"requests": 60},
    "sessions-queueing": _SESSIONS | _QUEUEING | {"requests": 56},
    "sessions-surge": {
        **_SESSIONS,
        **_QUEUEING,
        "requests": 36,
        "surge_rate": 0.08,
        "surge_slots": 5,
        "surge_arrivals": 5,
        "daily_profile": (0.6, 1.4, 1, 1.4, 0.6),
    },
    "networks": {"family": {"edge_clouds": (4, 30), "load": (0.5, 0.95), "test_topologies": ["sndlib/*"]}},
    "networks-queueing": {
        **_QUEUEING,
        "family": {"edge_clouds": (4, 12), "load": (0.5, 0.8), "test_topologies": ["sndlib/*"]},
    },
    "networks-varied": _VARIED_NETWORKS,
    "networks-varied-queueing": _VARIED_QUEUEING_NETWORKS,
}
