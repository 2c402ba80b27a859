"""Families: scenarios that draw the network of each episode."""

import copy
import functools

import gymnasium
import networkx
import numpy as np
import pytest
from fixtures import write_file
from gymnasium.utils.env_checker import check_env
from hypothesis import given, settings
from hypothesis import strategies as st

import mar_gym
from mar_gym import InputError
from mar_gym.problem.action_encoding import convert_action

ENV_ID = "mar_gym:MarPlacement-v0"
SPLITS = "train", "validation", "test"
SMALL_FAMILY = {"edge_clouds": [2, 5], "units": [3, 6], "load": [0.5, 1.1], "routers": [4, 9], "networks": 6}
SCENARIOS = {
    "plain": {"family": SMALL_FAMILY},
    "sessions": {"scenario": "sessions-failing", "slots": 4, "family": SMALL_FAMILY},
    "variants": {"family": SMALL_FAMILY | {"variants": [{}, mar_gym.PRESETS["mixed"], mar_gym.PRESETS["frames"]]}},
}


def build_world(scenario="paper", **fields):
    return mar_gym.make_world(scenario, **fields)


@functools.cache
def get_family_world(scenario_name):
    return build_world(**SCENARIOS[scenario_name])


def get_topology_names(world, split):
    return {member.scenario.topology for member in world.members(split)}


def test_family_members_are_within_configured_ranges():
    ranges = {"edge_clouds": [3, 9], "load": [0.5, 0.9], "unit_ghz_per_core": [0.1, 0.2], "routers": [10, 12]}
    members = build_world(family=ranges, cores=5).members("train")
    assert {member.network.edge_clouds for member in members} == set(range(3, 10))
    assert {member.network.topology.routers for member in members} == {10, 11, 12}
    loads, speeds = np.array([(member.load_factor, member.network.compute_ghz[0]) for member in members]).T
    assert 0.47 < loads.min() < 0.55 and 0.85 < loads.max() < 0.93
    assert 0.5 <= speeds.min() < 0.55 and 0.95 < speeds.max() <= 1


def test_load_sweep_does_not_change_networks():
    low, high = (build_world(family=SMALL_FAMILY | {"load": load}).members("test") for load in (0.5, 0.9))
    assert [member.network.fingerprint for member in low] == [member.network.fingerprint for member in high]


def test_splits_have_disjoint_topologies(tmp_path):
    graphs = [networkx.random_labeled_tree(12, seed=seed) for seed in range(6)]
    graphs.append(networkx.relabel_nodes(graphs[0], lambda node: 11 - node))
    for k, graph in enumerate(graphs):
        networkx.write_edgelist(graph, tmp_path / f"net{k}.edges", data=False)
    file = write_file(
        tmp_path / "family.toml", 'family = {topologies = ["net*.edges"], edge_clouds = [2, 4], networks = 6}'
    )
    world, reseeded = build_world(file), build_world(file, network_seed=5)
    names = [get_topology_names(world, split) for split in SPLITS]
    assert list(map(len, names)) == [4, 1, 1] and len(set.union(*names)) == 6  # the renumbered copy counts once
    assert [get_topology_names(reseeded, split) for split in SPLITS] == names

    with_test = build_world(file, family={"test_topologies": [str(tmp_path / "net6.edges")]})
    assert not {"net0.edges", "net6.edges"} & {
        name[-10:] for split in SPLITS[:2] for name in get_topology_names(with_test, split)
    }
    random_family = build_world(family=SMALL_FAMILY)
    assert len(set.union(*(get_topology_names(random_family, split) for split in SPLITS))) == 6 + 20 + 20


def test_family_assigns_topology_versions_to_same_split():
    world = build_world(family={"topologies": ["topozoo/Garr2011*", "topozoo/A[a-i]*"], "networks": 20})
    assert sum(any("Garr" in name for name in get_topology_names(world, split)) for split in SPLITS) == 1
    world = build_world(world, family={"test_topologies": "topozoo/Garr201012"})
    assert not any("Garr" in name for split in SPLITS[:2] for name in get_topology_names(world, split))


def test_family_variants_apply_to_every_topology_and_accept_overrides():
    variants = [{"units": 5}, {"units": 9, "family": {"load": 0.9}}]
    family = {"test_topologies": ["sndlib/polska", "sndlib/abilene"], "test_networks": 4, "variants": variants}
    world = build_world(family=family)
    assert len({(member.scenario.topology, member.scenario.units) for member in world.members("test")}) == 4
    assert {
        (member.scenario.units, member.load_factor)
        for member in build_world(world, units=10, family={"load": 0.5}).members("test")
    } == {(10, 0.5)}
    assert build_world("crowded", family={"load": 0.5}).members("test")[0].scenario.requests == (21, 21)


def test_family_presets_use_random_topologies_outside_test_split():
    for preset in "networks", "networks-varied":
        world = build_world(preset, family={"networks": 20})
        assert all(name.startswith("random:") for split in SPLITS[:2] for name in get_topology_names(world, split))
    assert len(get_topology_names(build_world("networks", family={"networks": 1}), "test")) >= 20


def test_random_topology_is_determined_by_its_name():
    first, repeated, reseeded = (build_world(topology=f"random:30:2000km:{seed}").network for seed in (1, 1, 2))
    assert first.topology.routers == 30 and first.layout_digest == repeated.layout_digest != reseeded.layout_digest
    assert first.topology.link_ms.max() > 2 and (build_world(topology="random:30").network.topology.link_ms == 1).all()


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"family": {}, "topology": "sndlib/polska"}, "topology has no effect in a family"),
        ({"family": {"load": 0.5}, "requests": 10}, "requests has no effect because family.load overrides it"),
        ({"family": {}, "edge_clouds": [1, 2]}, "edge_clouds must be an integer"),
        ({"family": {"lod": 1}}, "did you mean 'load'"),
        ({"family": {"load": [0.9, 0.5]}}, r"must be \[min, max\]"),
        ({"family": {"topologies": ["sndlib/polska", "sndlib/geant"]}}, "at least 3 distinct topologies"),
        ({"family": {"topologies": ["nowhere/*"]}}, "no file and no topohub network matches"),
        ({"family": {"topologies": ["sndlib/*"], "routers": 5}}, "applies to random networks"),
        ({"family": {"variants": [{"slots": 3}]}}, r"variants\[0\]: slots must be the same for the whole family"),
        ({"family": {"variants": [{}, {"unit": 3}]}}, r"variants\[1\].*did you mean 'units'"),
        ({"scenario": "networks", "edge_clouds": 6}, "edge_clouds has no effect"),
        ({"family": {"variants": [{}, {}, {}], "networks": 2}}, "each of the 3 variants, got 2"),
        ({"family": {"networks": 10**6}}, "family.networks"),
    ],
)
def test_invalid_family_is_rejected(fields, message):
    with pytest.raises(InputError, match=message):
        build_world(**fields)


def test_single_network_operations_reject_family(tmp_path):
    world = build_world(family=SMALL_FAMILY)
    for operation in (
        lambda: mar_gym.agents.label(world),
        lambda: mar_gym.agents.Placer("price", world),
        lambda: mar_gym.write_instances(world, 1, tmp_path),
        lambda: mar_gym.save_map(world, tmp_path / "map.png"),
        lambda: mar_gym.SessionsEnv(world),
    ):
        with pytest.raises(InputError, match=r"(a single|one) network"):
            operation()
    assert "20 for test" in mar_gym.describe_scenario(world)


@pytest.mark.parametrize("scenario_name", SCENARIOS)
def test_env_passes_gymnasium_checker(scenario_name):
    world = get_family_world(scenario_name)
    env = gymnasium.make(ENV_ID, observe_graph=True, observe_slot=True, scenario=world)
    check_env(env.unwrapped, skip_render_check=True)
    train, test = (gymnasium.make(ENV_ID, split=split, scenario=world) for split in ("train", "test"))
    assert train.observation_space == test.observation_space and train.action_space == test.action_space


@pytest.mark.parametrize("scenario_name", SCENARIOS)
@settings(max_examples=8, deadline=None, derandomize=True)
@given(seed=st.integers(0, 2**32), allow_cloud=st.booleans())
def test_padded_episode_matches_unpadded_episode(scenario_name, seed, allow_cloud):
    world, rng = get_family_world(scenario_name), np.random.default_rng(seed)
    env = gymnasium.make(ENV_ID, scenario=world, allow_cloud=allow_cloud, observe_graph=True, disable_env_checker=True)
    (padded, info), max_ec_count = env.reset(seed=seed), world.padding.edge_clouds
    [member] = [candidate for candidate in world.members("train") if candidate.network is env.unwrapped.network]
    member_env = gymnasium.make(ENV_ID, scenario=member, allow_cloud=True, observe_graph=True, disable_env_checker=True)
    unpadded, ec_count, terminated = member_env.reset(seed=seed)[0], member.network.edge_clouds, False
    valid_actions = convert_action(np.arange(ec_count**2), ec_count, max_ec_count)
    while not terminated:
        assert padded in env.observation_space and padded["ec_mask"].tolist() == [
            ec < ec_count for ec in range(max_ec_count)
        ]
        assert not np.delete(info["action_mask"][: max_ec_count**2], valid_actions).any()
        assert (info["action_mask"][valid_actions] >= member_env.unwrapped.action_masks()[:-1]).all()
        for name, value in unpadded.items():
            if name in ("regret", "appeal"):
                assert padded[name][valid_actions] == pytest.approx(value) or (name == "appeal" and not allow_cloud)
            elif name == "current":
                assert padded[name] == convert_action(value, ec_count, max_ec_count)
            else:
                padded_value = np.array(padded[name], ndmin=1)
                region = tuple(map(slice, np.array(value, ndmin=1).shape))
                assert padded_value[region] == pytest.approx(value) and np.count_nonzero(
                    padded_value
                ) == np.count_nonzero(value)
        action = rng.integers(env.action_space.n)
        member_action, regret = (
            convert_action(action, max_ec_count, ec_count),
            padded["regret"][min(action, max_ec_count**2 - 1)],
        )
        padded, reward, terminated, _, info = env.step(action)
        unpadded, member_reward, member_terminated, _, member_info = member_env.step(member_action)
        assert (reward, terminated) == (pytest.approx(member_reward), member_terminated)
        assert info["final_action"] == convert_action(member_info["final_action"], ec_count, max_ec_count)
        if action < max_ec_count**2 and member_action == ec_count**2:
            assert (info["outcome"], reward) == (2, pytest.approx(-regret))


@pytest.mark.parametrize("scenario_name", SCENARIOS)
def test_vector_env_matches_sync_vector_env(scenario_name):
    vector_env, sync_env = (
        gymnasium.make_vec(
            ENV_ID, 5, mode, observe_graph=True, observe_slot=True, scenario=get_family_world(scenario_name)
        )
        for mode in ("vector_entry_point", "sync")
    )
    vector_env.reset(seed=3), sync_env.reset(seed=3), vector_env.action_space.seed(0)
    distinct_size_counts = set()
    for step in range(80):
        vector_env = copy.deepcopy(vector_env) if step == 7 else vector_env
        actions = vector_env.action_space.sample()
        observation, *results, info = vector_env.step(actions)
        expected_observation, *expected_results, expected_info = sync_env.step(actions)
        assert all(np.array_equal(observation[name], expected_observation[name]) for name in expected_observation)
        assert np.array_equal(results, expected_results) and np.array_equal(
            info["action_mask"], expected_info["action_mask"]
        )
        assert observation["ec_mask"].sum(axis=1).tolist() == [
            network.edge_clouds for network in vector_env.get_attr("network")
        ]
        distinct_size_counts.add(len(set(observation["ec_mask"].sum(axis=1))))
    assert max(distinct_size_counts) > 1


def test_family_env_rejects_invalid_action_without_state_change():
    envs = gymnasium.make_vec(ENV_ID, 2, family=SMALL_FAMILY)
    requests_left = envs.reset(seed=0)[0]["requests_left"]
    with pytest.raises(InputError, match="action 25 is out of range"):
        envs.step([0, 25])
    assert (envs.step([0, 0])[0]["requests_left"] == requests_left - 1).all()


def test_graph_observation_matches_network():
    env = gymnasium.make(ENV_ID, observe_graph=True)
    observation, network = env.reset(seed=0)[0], env.unwrapped.network
    assert observation["ec_delay"] * mar_gym.DELAY_UNIT_MS == pytest.approx(network.between_ms)
    assert observation["ec_features"][0] == pytest.approx([1.4, 4 * 2.5 / 14, 4 * 2.5 / 14, 16, 0.2, 0.29], abs=0.01)
