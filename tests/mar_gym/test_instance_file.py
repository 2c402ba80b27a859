"""Saving and loading instance files, and the errors for invalid ones."""

import json

import numpy as np
import pytest
from fixtures import write_file
from oracle import generate_instance, get_known_instance_path

import mar_gym
from mar_gym import InputError


@pytest.mark.parametrize("seed", range(20))
def test_instance_round_trips_through_file(seed, tmp_path):
    instance = generate_instance(seed) if seed else mar_gym.make_world(topology="sndlib/polska").instance()
    mar_gym.save_instance(instance, tmp_path / "a.json")
    loaded = mar_gym.load_instance(tmp_path / "a.json")
    assert loaded.network.fingerprint == instance.network.fingerprint
    assert loaded.network.topology.names == instance.network.topology.names
    for actual, expected in zip(loaded.delays, instance.delays, strict=True):
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        (["format"], "mar-gym-instance/9", "format"),
        (["routers"], 10**9, "routers"),
        (["routers"], 6, "not connected"),
        (["links", 0, 2], -1, r"links\[0\]\[2\]"),
        (["links", 0, 1], 5, r"links\[0\]: there is no router 5"),
        (["edge_clouds", 1, "router"], 9, r"edge_clouds\[1\].router"),
        (["edge_clouds", 0, "compute_ghz"], 0, "compute_ghz"),
        (["edge_clouds", 0, "units"], True, "units"),
        (["edge_clouds", 0, "unit"], 3, "did you mean 'units'"),
        (["edge_clouds"], [], "edge_clouds"),
        (["cloud", "penalty_ms"], float("inf"), "penalty_ms"),
        (["requests", 2, "compute_mcycles"], float("nan"), r"requests\[2\].compute_mcycles"),
        (["requests", 0, "moves"], [[0, 0.7], [1, 0.4]], r"requests\[0\].moves.*must be <= 1, got 1.1"),
        (["requests", 0, "objects"], [3], "no object 3"),
        (["requests", 0, "moved_to"], 1, "every request"),
        (["requests"], [], "requests"),
        (["delays"], {"expected": {}}, "delays.expected"),
    ],
)
def test_load_instance_error_names_invalid_field(path, value, message, tmp_path):
    parent = document = json.loads(get_known_instance_path("boundaries").read_text())
    for key in path[:-1]:
        parent = parent[key]
    parent[path[-1]] = value
    with pytest.raises(InputError, match=f"bad.json.*{message}"):
        mar_gym.load_instance(write_file(tmp_path / "bad.json", json.dumps(document)))


@pytest.mark.parametrize("text", ["", "[1]", '{"format": ', "[" * 100_000])
def test_load_instance_rejects_malformed_json(text, tmp_path):
    with pytest.raises(InputError, match=r"bad\.json"):
        mar_gym.load_instance(write_file(tmp_path / "bad.json", text))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_load_instance_accepts_windows_encodings_and_line_endings(encoding, tmp_path):
    path = write_file(tmp_path / "a.json", get_known_instance_path("paper").read_text().replace("\n", "\r\n"), encoding)
    assert len(mar_gym.load_instance(path).requests) == 30


def test_write_instances_backs_up_previous_instances(tmp_path):
    previous_text = mar_gym.write_instances("paper", 3, tmp_path)[2].read_text()
    assert mar_gym.write_instances("congested", 1, tmp_path) == list(tmp_path.glob("*.json"))
    assert (tmp_path / "previous/1/instance-0002.json").read_text() == previous_text
