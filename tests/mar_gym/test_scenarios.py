"""Scenario fields, scenario files, and the networks and episodes that they generate."""

import itertools

import gymnasium
import networkx as nx
import numpy as np
import pytest
from fixtures import write_file
from oracle import get_known_instance_path

import mar_gym
from mar_gym import InputError, make_world
from mar_gym.scenarios.overrides import expand_dotted_keys, merge_fields

ENERGY_MODEL_SOURCE = """
import mar_gym

def delays(network, requests):
    standard = mar_gym.standard_delays(network, requests)
    return standard._replace(compute_ms=standard.compute_ms + 30 * network.compute_ghz**2)
"""


def test_paper_preset_matches_reference_network():
    actual, expected = make_world().network, mar_gym.load_instance(get_known_instance_path("paper")).network
    assert (actual.layout_digest, actual.gateway) == (expected.layout_digest, 7)
    assert actual.compute_ghz == pytest.approx(np.array([4, 8, 6, 5, 7, 6]) * 2.5 / 14)
    assert make_world(edge_clouds=8).network.ec_router[6:].tolist() == [5, 19]
    assert make_world("specialised").network.storage_ghz == pytest.approx(np.array([8, 4, 6, 7, 5, 6]) * 2.5 / 14)


def test_requests_follow_configured_distributions():
    world = make_world(mobility=0.5, hot_spots={"3": 21}, compute_mcycles=(16, 48))
    requests = world.samplers["train"].episodes(4000).instance.requests
    assert (requests.source == 3).mean() == pytest.approx(21 / 40, abs=0.01)
    assert sorted(requests.mobility.moves[requests.pattern[requests.source == 7][:1]].data) == pytest.approx(
        [0.1 / 3] * 3 + [0.4]
    )
    assert (requests.destination == requests.source).all()
    assert np.percentile(requests.compute_mcycles, [0, 50, 100]) == pytest.approx([16, 32, 48], abs=0.2)
    is_requested = requests.objects >= 0
    assert np.bincount(is_requested.sum(axis=1))[1:] / len(requests) == pytest.approx([0.25] * 4, abs=0.01)
    popularity = np.arange(1, 101) ** -0.8
    assert np.bincount(requests.objects[:, 0]) / len(requests) == pytest.approx(
        popularity / popularity.sum(), abs=0.004
    )
    size_mb = np.where(is_requested, world.network.object_kb[requests.objects], 0).sum(axis=1) / 1000
    assert requests.storage_mcycles == pytest.approx(2 + size_mb)


def test_objects_are_drawn_without_replacement_at_high_skew():
    objects = make_world(objects=5, objects_per_request=5, zipf=10).instance().requests.objects
    assert (np.sort(objects) == np.arange(5)).all()


def test_episode_depends_only_on_split_seed_and_index():
    world = make_world()
    batch = world.samplers["test"].episodes(9, seed=3)
    np.testing.assert_array_equal(batch[7].delays.storage_ms, make_world().instance(7, 3).delays.storage_ms)
    keys = itertools.product(range(5), range(5), ["train", "validation", "test"])
    assert len({world.instance(*key).requests.source.tobytes() for key in keys}) == 75


def test_draw_instance_matches_recorded_source_routers():
    assert make_world().instance(0, 0, "train").requests.source[:8].tolist() == [15, 3, 3, 7, 15, 17, 18, 17]


def test_network_seed_changes_catalogue_but_not_users():
    world, reseeded = make_world(), make_world(network_seed=1)
    assert (world.network.object_kb != reseeded.network.object_kb).any()
    assert (world.instance().requests.source == reseeded.instance().requests.source).all()


def test_site_selection_returns_weighted_medians():
    path = nx.path_graph(15)
    assert make_world(topology=path, edge_clouds=3).network.ec_router.tolist() == [2, 7, 12]
    assert make_world(topology=path, edge_clouds=1, hot_spots={14: 100}).network.ec_router.tolist() == [14]
    assert make_world(topology=nx.path_graph(2), edge_clouds=3).network.ec_router.tolist() == [0, 0, 1]


def test_scenario_file_loads_and_round_trips(tmp_path, monkeypatch):
    write_file(tmp_path / "city/links.csv", "source,target,delay_ms\nA,B,2\nB,C,3\n")
    text = """
        preset = "congested"
        topology = "links.csv"
        requests = [3, 6]
        objects = [1.5, 0.25, 1, 1]
        gateway = "C"
        edge_clouds = ["A", {router = "C", cores = 14, units = 3, cache_mb = 2, storage_ghz = 9}]
    """
    monkeypatch.chdir(tmp_path)
    world = make_world(write_file(tmp_path / "city/city.toml", text, "utf-8-sig"), backups=0)
    network = world.network
    assert (network.ec_router.tolist(), network.units.tolist(), network.cache_kb[1]) == ([0, 2], [10, 3], 2000)
    assert (network.compute_ghz[1], network.storage_ghz[1], network.gateway, network.backups) == (2.5, 9, 2, 0)
    assert set(world.samplers["test"].episodes(100).request_counts) == {3, 4, 5, 6}
    description = mar_gym.describe_scenario(world)
    assert "9 units requested of 13 available" in description
    assert make_world(write_file(tmp_path / "description.toml", description)).network.fingerprint == network.fingerprint


def test_expand_dotted_keys_builds_nested_tables():
    assignments = {"hot_spots.St. Louis": 2, "hot_spots.Ulm": 3, "costs.energy.weight": 4, "units": 5}
    expected = {"hot_spots": {"St. Louis": 2, "Ulm": 3}, "costs": {"energy": {"weight": 4}}, "units": 5}
    assert expand_dotted_keys(assignments) == expected


def test_merge_fields_merges_family_and_costs_and_replaces_other_tables():
    base = {"family": {"load": 1, "units": 2}, "costs": {"energy": {"model": "m.py:f"}}, "hot_spots": {"Ulm": 2}}
    overrides = {"family": {"load": 3}, "costs": {"energy": {"weight": 4}}, "hot_spots": {"Bonn": 5}}
    assert merge_fields(base, overrides) == {
        "family": {"load": 3, "units": 2},
        "costs": {"energy": {"model": "m.py:f", "weight": 4}},
        "hot_spots": {"Bonn": 5},
    }
    assert merge_fields(base, {"costs": {}})["costs"] == {}


def test_write_scenario_template_lists_all_fields_and_rejects_existing_file(tmp_path):
    mar_gym.write_scenario_template(path := tmp_path / "s.toml", "crowded")
    assert mar_gym.load_scenario(path) == mar_gym.load_scenario("crowded")
    lines = [line[2:] for line in path.read_text().splitlines() if line.split(" = ")[0][2:].isidentifier()]
    assert [line.split()[0] for line in lines[1:]] == list(mar_gym.Scenario.model_fields)
    with_trace = "\n".join(line for line in lines[1:] if not line.startswith(("hot_spots", "users", "family")))
    [family] = (line for line in lines if line.startswith("family"))
    assert mar_gym.load_scenario(write_file(tmp_path / "family.toml", family)).family.load == (0.5, 0.95)
    assert mar_gym.load_scenario(write_file(tmp_path / "all.toml", with_trace)).trace == tmp_path / "users.csv"
    with pytest.raises(InputError, match="exists"):
        mar_gym.write_scenario_template(path)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"mobilty": 1}, "did you mean 'mobility'"),
        ({"edge_clouds": [{"router": 1, "core": 4}]}, r"edge_clouds\[0\].core.*did you mean 'cores'"),
        ({"edge_clouds": [20]}, r"edge_clouds\[0\].router: unknown router 20"),
        ({"edge_clouds": 10**6}, "edge_clouds: .* less than"),
        ({"mobility": 1.5}, "mobility"),
        ({"cache_mb": float("nan")}, "cache_mb"),
        ({"link_ms": -1}, "link_ms"),
        ({"cloud_penalty_ms": float("inf")}, "cloud_penalty_ms"),
        ({"requests": 10**8}, "requests"),
        ({"requests": (9, 3)}, "requests: a range"),
        ({"hot_spots": {"Paris": 2}}, "hot_spots: unknown router 'Paris'"),
        ({"objects": 2}, "objects_per_request"),
        ({"topology": "grid:99999x99999"}, "routers.*must be <="),
        ({"topology": "sndlib/germany5"}, "did you mean 'sndlib/germany50'"),
        ({"topology": "missing.gml"}, "cannot read missing.gml"),
        ({"specialised": True, "cores": 12}, "specialised"),
    ],
)
def test_make_world_error_names_invalid_field(fields, message):
    with pytest.raises(InputError, match=message):
        make_world(**fields)


def test_delay_model_applies_to_env_solver_and_stored_instance(tmp_path):
    model = f"{write_file(tmp_path / 'energy.py', ENERGY_MODEL_SOURCE)}:delays"
    instance, default_instance = make_world(delay_model=model).instance(), make_world().instance()
    solution = mar_gym.solvers.solve(instance)
    assert (
        solution.mean_delay_ms
        < instance.costs.evaluate_actions(mar_gym.solvers.solve(default_instance).actions).mean() - 0.5
    )
    env = gymnasium.make("mar_gym:MarPlacement-v0", delay_model=model, split="test", allow_cloud=True)
    env.reset(seed=0)
    assert np.mean([env.step(action)[4]["delay_ms"] for action in solution.actions]) == pytest.approx(
        solution.mean_delay_ms
    )

    mar_gym.save_instance(instance, tmp_path / "a.json")
    stationary_delay_ms = mar_gym.solvers.solve(instance, mobility=False).mean_delay_ms
    (tmp_path / "energy.py").unlink()
    loaded = mar_gym.load_instance(tmp_path / "a.json")
    assert "energy" not in (tmp_path / "a.json").read_text()
    assert mar_gym.solvers.solve(loaded).mean_delay_ms == solution.mean_delay_ms
    assert mar_gym.solvers.solve(loaded, mobility=False).mean_delay_ms == stationary_delay_ms


@pytest.mark.parametrize(
    ("corrupt_delays", "message"),
    [
        (lambda delays: delays[:3], "four arrays"),
        (lambda delays: delays._replace(cloud_ms=delays.cloud_ms[:1]), "cloud_ms .*shape"),
        (lambda delays: delays._replace(storage_ms=delays.storage_ms * np.nan), "storage_ms must be in .*got nan"),
        (lambda delays: 1 / 0, "ZeroDivisionError"),
    ],
)
def test_invalid_delay_model_is_rejected(corrupt_delays, message):
    with pytest.raises(InputError, match=f"delay_model.*{message}"):
        gymnasium.make(
            "mar_gym:MarPlacement-v0",
            delay_model=lambda *arguments: corrupt_delays(mar_gym.standard_delays(*arguments)),
        )


def test_preset_edge_clouds_are_unchanged_when_extended_or_listed():
    reference = mar_gym.make_world(edge_clouds=8).network
    for edge_clouds in 9, 25, reference.ec_router.tolist():
        network = mar_gym.make_world(edge_clouds=edge_clouds).network
        assert network.ec_router[:8].tolist() == reference.ec_router.tolist()
        assert network.compute_ghz[:8].tolist() == reference.compute_ghz.tolist()
        assert len(set(network.ec_router)) == min(network.edge_clouds, 20)
