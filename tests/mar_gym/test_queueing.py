"""Routes, service times and queues: the simulator against the reference model and the known answers."""

import copy
import random
from dataclasses import replace

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import QUEUEING_ANSWERS, get_known_instance_path
from queueing_oracle import QueueingOracle, generate_queueing_document

import mar_gym
from mar_gym import InputError, make_world
from mar_gym.agents.base import Context
from mar_gym.agents.evaluation.rollout import run_episodes
from mar_gym.benchmarks import evaluate
from mar_gym.problem.episodes import Episodes
from mar_gym.problem.instance_io import parse_instance, serialize_instance
from mar_gym.problem.padding import Padding
from mar_gym.simulator.rollout import run_rollout
from mar_gym.simulator.simulator import Simulator
from mar_gym.simulator.single import SingleSimulator

ENV_ID = "mar_gym:MarPlacement-v0"
SEEDS = st.integers(0, 10**9)


class FixedPlanner:
    def __init__(self, actions):
        self.actions = actions

    def plan(self, instance):
        return np.array(self.actions)


def record_actions(instance, actions):
    """Return the `Record` of `instance` under `actions`."""
    context = Context(instance.network, instance.delays.between_ms, None, instance.dimensions)
    return run_episodes(FixedPlanner(actions), Episodes.from_instances([instance]), context, np.zeros(1, np.uint64))


@pytest.mark.parametrize("name", QUEUEING_ANSWERS)
def test_action_replay_matches_known_step_costs_and_final_delays(name):
    replay, path = QUEUEING_ANSWERS[name]["replay"], get_known_instance_path(name)
    env = gymnasium.make(ENV_ID, instance=path, reward="cost", allow_cloud=True)
    for _ in range(2):
        env.reset()
        _, rewards, _, _, infos = zip(*map(env.step, replay["actions"]), strict=True)
        assert [info["final_action"] for info in infos] == replay["final_actions"]
        assert np.negative(rewards) == pytest.approx(replay["step_costs_ms"], abs=1e-6)
    record = record_actions(mar_gym.load_instance(path), replay["actions"])
    assert record.delay_ms == pytest.approx(replay["final_delays_ms"], abs=1e-6)


@pytest.mark.parametrize("name", QUEUEING_ANSWERS)
def test_evaluation_matches_known_mean_costs(name):
    expected = {agent: cost_ms for agent, cost_ms in QUEUEING_ANSWERS[name].items() if agent != "replay"}
    evaluation = evaluate(
        list(expected), instances=[mar_gym.load_instance(get_known_instance_path(name))], pool=mar_gym.Pool(1)
    )
    assert {agent: evaluation[agent]["mean_cost_ms"] for agent in expected} == pytest.approx(expected, abs=1e-6)


def assert_load_observation(observation, oracle, request, utilization, links):
    """Assert that the utilization keys of `observation` match the `utilization` by resource of `oracle`."""
    ecs = range(oracle.edge_cloud_count)
    assert observation["utilization"] == pytest.approx([utilization[ec] for ec in ecs])
    assert observation.get("link_utilization", []) == pytest.approx([utilization[link] for link in links])
    legs = [oracle.list_leg_loads(request, action) for action in range(oracle.cloud_action)]
    maxima = np.array([[max([0, *(utilization[link] for link, _ in leg)]) for leg in row] for row in legs])
    assert observation["uplink_utilization"] == pytest.approx(maxima[:: len(ecs), 0])
    assert observation["between_utilization"] == pytest.approx(maxima[:, 1])
    assert observation["downlink_utilization"] == pytest.approx(maxima[: len(ecs), 2])
    for function in "compute", "storage":
        service_ms = np.array([request[f"{function}_mcycles"] / ec[f"{function}_ghz"] for ec in oracle.ecs])
        assert observation[f"{function}_load"] == pytest.approx(service_ms * oracle.document["frame_rate_hz"] / 1000)


@settings(max_examples=120)
@given(SEEDS)
def test_simulator_matches_reference_model(seed):
    document, rng = generate_queueing_document(seed, max_slots=3), random.Random(seed)
    instance, oracle, empty_oracle = (
        parse_instance(document, "test"),
        QueueingOracle(document),
        QueueingOracle(document),
    )
    actions, links = range(oracle.cloud_action + 1), list(map(tuple, instance.network.routes.links.tolist()))
    env = gymnasium.make(ENV_ID, instance=instance, allow_cloud=True)
    observation, _ = env.reset()
    final_actions, infos, expected = {}, [], []
    for slot, rows in oracle.group_rows_by_slot():
        oracle.start_slot(slot)
        empty_oracle.start_slot(slot)
        plan = []
        for position, row in enumerate(rows):
            request, earlier_rows = oracle.requests[row], rows[:position]
            assert observation in env.observation_space
            assert_load_observation(observation, oracle, request, oracle.compute_utilization(earlier_rows, plan), links)
            current = final_actions.get((slot - 1, request["session"]))
            min_ms = min(
                oracle.evaluate_action(row, a)[0] for a in actions if empty_oracle.resolve_action(request, a) == a
            )
            migration_ms = np.array([oracle.compute_migration_cost(row, current, a) for a in actions])
            idle_ms = migration_ms + [oracle.evaluate_action(row, a)[0] for a in actions]
            waits_ms = np.array([oracle.list_queueing_delays([*earlier_rows, row], [*plan, a]) for a in actions])
            increase_ms = waits_ms.sum(axis=1) - sum(oracle.list_queueing_delays(earlier_rows, plan))
            regret = np.r_[observation["regret"], observation["cloud_regret"]]
            assert 10 * regret == pytest.approx(idle_ms + increase_ms - min_ms, abs=1e-7)
            assert 10 * observation["idle_regret"] == pytest.approx(idle_ms - min_ms, abs=1e-7)
            assert 10 * observation["own_queueing"] == pytest.approx(waits_ms[:, -1], abs=1e-7)
            assert 10 * observation.get("move_cloud", np.zeros(1)) == pytest.approx(migration_ms[-1:])

            action = rng.choice(actions)
            observation, reward, _, _, info = env.step(action)
            final_actions[slot, request["session"]] = final_action = oracle.apply_action(request, action)
            assert info["final_action"] == final_action
            assert info["queueing_ms"] == pytest.approx(increase_ms[final_action], abs=1e-7)
            assert info["cost_ms"] == pytest.approx((idle_ms + increase_ms)[final_action], abs=1e-7)
            assert reward == pytest.approx(-regret[final_action], abs=1e-8)
            plan.append(final_action)
            infos.append(info)
        utilization = oracle.compute_utilization(rows, plan)
        for row, action, wait_ms in zip(rows, plan, oracle.list_queueing_delays(rows, plan), strict=True):
            request = oracle.requests[row]
            max_utilization = max([0, *map(utilization.get, oracle.compute_service_times(request, action))])
            delays_ms = oracle.compute_delay(request, action) + wait_ms, oracle.compute_transmission_ms(request, action)
            expected.append((*delays_ms, wait_ms, max_utilization > 0.9 + 1e-12))

    record = record_actions(instance, [info["final_action"] for info in infos])
    columns = record.optional_columns
    transmission_ms = columns.get("transmission_ms", np.zeros(len(infos)))
    actual = np.column_stack([record.delay_ms, transmission_ms, columns["queueing_ms"], columns["overloaded"]])
    assert actual == pytest.approx(np.array(expected), abs=1e-7)
    other_ms = sum(columns.get("migration_ms", ())) + 0.5 * sum(columns.get("cost.energy", ()))
    assert sum(info["cost_ms"] for info in infos) == pytest.approx(record.delay_ms.sum() + other_ms)
    assert record.cost_ms.sum() == pytest.approx(record.delay_ms.sum() + other_ms)


@settings(max_examples=30)
@given(SEEDS)
def test_final_delays_and_total_cost_are_independent_of_request_order(seed):
    instance, rng = make_world("queueing", units=120).instance(seed=seed), np.random.default_rng(seed)
    actions, order = rng.integers(37, size=60), rng.permutation(60)
    shuffled = instance.select_requests(order)
    delays_ms = record_actions(instance, actions).delay_ms
    assert record_actions(shuffled, actions[order]).delay_ms == pytest.approx(delays_ms[order])
    step_costs_ms = run_rollout(Simulator(Episodes.from_instances([shuffled])), actions[order, None])["cost_ms"]
    assert step_costs_ms.sum() == pytest.approx(delays_ms.sum())


@settings(max_examples=40)
@given(SEEDS)
def test_instance_file_round_trip_keeps_network_and_service_times(seed):
    instance = parse_instance(generate_queueing_document(seed), "test")
    document = serialize_instance(instance)
    restored = parse_instance(document, "test")
    assert document["format"] == "mar-gym-instance/3"
    assert restored.network.fingerprint == instance.network.fingerprint
    actions = np.random.default_rng(seed).integers(instance.network.cloud_action + 1, size=len(instance.requests))
    assert (restored.queueing.to_matrix(actions) != instance.queueing.to_matrix(actions)).nnz == 0


def test_padded_batch_of_different_networks_matches_separate_batches():
    worlds = [
        make_world("queueing", requests=20),
        make_world("queueing", requests=20, topology="grid:2x3", edge_clouds=3),
        make_world("paper", requests=20, edge_clouds=4),
    ]
    batches = [world.samplers["train"].episodes(1) for world in worlds]
    padding = Padding.from_networks([world.network for world in worlds], [world.dimensions for world in worlds])
    padded = SingleSimulator(batches[0], padding=padding)
    for batch in batches:
        padded.start_episode(padded.build_block(batch), 0)
        separate, count = SingleSimulator(batch), batch.instance.network.edge_clouds
        real_actions = np.r_[(6 * np.arange(count)[:, None] + np.arange(count)).ravel(), 36]
        for action in np.random.default_rng(0).integers(count**2 + 1, size=20):
            actual, expected = padded.get_observation(), separate.get_observation()
            for key in expected.keys() & {"regret", "idle_regret", "own_queueing", "between_utilization"}:
                assert (actual[key][real_actions[: len(expected[key])]] == expected[key]).all()
            assert (np.delete(actual["own_queueing"], real_actions) == actual["own_queueing"][-1]).all()
            for key in "utilization", "link_utilization", "compute_load", "uplink_utilization":
                assert np.trim_zeros(actual[key]).tolist() == np.trim_zeros(expected.get(key, np.zeros(1))).tolist()
            padded.step(real_actions[[action]])
            separate.step(action)
            assert padded.step_results["cost_ms"] == separate.step_results["cost_ms"]


@pytest.mark.parametrize("fields", [{"scenario": "queueing"}, {"scenario": "sessions-queueing", "slots": 2}])
def test_vector_env_and_env_copy_match_single_env(fields):
    env, envs = gymnasium.make(ENV_ID, **fields), gymnasium.make_vec(ENV_ID, 3, **fields)
    check_env(env.unwrapped, skip_render_check=True)
    env.reset(seed=2)
    envs.reset(seed=0)
    for action in np.random.default_rng(0).integers(36, size=50):
        env = copy.deepcopy(env) if action < 3 else env
        (observation, reward, *_, info), (observations, rewards, *_, infos) = env.step(action), envs.step([action] * 3)
        np.testing.assert_equal(observation, {key: values[2] for key, values in observations.items()})
        assert (reward, info["queueing_ms"]) == (rewards[2], infos["queueing_ms"][2])


def test_pettingzoo_rewards_sum_to_total_cost():
    env = mar_gym.SessionsEnv("sessions-queueing", slots=3, reward="cost", split="test")
    env.reset(seed=0)
    actions, total_ms = [], 0
    while env.agents:
        slot_actions = {agent: index % 36 for index, agent in enumerate(env.agents)}
        total_ms -= sum(env.step(slot_actions)[1].values())
        actions += slot_actions.values()
    instance = make_world("sessions-queueing", slots=3).instance()
    assert total_ms == pytest.approx(record_actions(instance, actions).cost_ms.sum())


def test_realised_delay_has_transmission_to_real_end_and_unchanged_queueing(city_scenario_fields):
    instance = make_world("queueing", **city_scenario_fields).instance()
    actions = np.arange(len(instance.requests)) % 9
    record, realised = record_actions(instance, actions), replace(instance, requests=instance.requests.to_realised())
    idle_ms = realised.costs.evaluate_actions(record.final_action)
    assert record.optional_columns["realised_ms"] == pytest.approx(idle_ms + record.optional_columns["queueing_ms"])
    assert record.optional_columns["realised_ms"] != pytest.approx(record.delay_ms)


def test_delay_model_replaces_idle_delay_and_keeps_queueing():
    def compute_doubled_delays(network, requests):
        return [2 * part for part in mar_gym.standard_delays(network, requests)]

    actions = np.arange(60) % 37
    standard = record_actions(make_world("queueing").instance(), actions)
    doubled = record_actions(make_world("queueing", delay_model=compute_doubled_delays).instance(), actions)
    assert doubled.delay_ms == pytest.approx(2 * standard.delay_ms - standard.optional_columns["queueing_ms"])


@pytest.mark.parametrize("make_scenario", [str, mar_gym.load_scenario, make_world])
def test_payload_override_keeps_the_other_sizes(make_scenario):
    network = make_world(make_scenario("queueing"), payload_kb={"frame": 10}).network
    assert network.payload_kb.model_dump() == {"frame": 10, "features": 25, "result": 50}


def test_zero_payload_leaves_only_processors_as_resources():
    env = gymnasium.make(ENV_ID, scenario="queueing", payload_kb={})
    assert "link_utilization" not in env.reset(seed=0)[0]
    assert env.step(0)[4]["queueing_ms"] > 0


def test_service_times_of_large_network_cover_only_patterns_in_use():
    instance = make_world("queueing", topology="grid:30x30").instance()
    assert len(instance.queueing.legs.starts) <= 38 + 14 * len(instance.requests)
    standalone, actions = replace(instance, requests=instance.requests.to_standalone()), np.arange(60) % 37
    assert instance.queueing.compute_busy_ms(actions) == pytest.approx(standalone.queueing.compute_busy_ms(actions))


@pytest.mark.parametrize(
    ("preset", "fields", "message"),
    [
        ("queueing", {"frame_rate_hz": -1}, "frame_rate_hz: should be greater than or equal to 0"),
        ("queueing", {"link_mbps": 0}, "link_mbps: should be greater than"),
        ("queueing", {"payload_kb": {"frames": 1}}, "unknown field 'payload_kb.frames'"),
        ("queueing", {"late_penalty_ms": 5}, "late_penalty_ms must be 0 with frame_rate_hz=30.*final delay"),
        ("queueing", {"frames": [{"pixels": 1}]}, "frames must be empty with frame_rate_hz=30.*frame size"),
        ("queueing", {"unit_ghz_per_core": 1}, "unit_ghz_per_core has no effect with frame_rate_hz"),
        ("paper", {"core_ghz": 1}, "core_ghz has no effect without frame_rate_hz"),
        ("paper", {"link_mbps": 1}, "link_mbps has no effect without payload_kb"),
        ("paper", {"payload_kb": {"frame": 1}}, "payload_kb has no effect because no link has a bandwidth"),
        ("paper", {"topology_columns": {"bandwidth": "x"}}, "topology_columns.* has no effect"),
        ("networks", {"family": {"core_ghz": 2}}, "family.core_ghz has no effect without frame_rate_hz"),
    ],
)
def test_invalid_scenario_is_rejected_with_cause(preset, fields, message):
    with pytest.raises(InputError, match=message):
        make_world(preset, **fields)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"frame_rate_hz": -1}, "frame_rate_hz: should be greater than or equal to 0"),
        ({"links": [[0, 0, 1, 0]]}, r"links\[0\]\[3\]: should be greater than"),
        ({"late_penalty_ms": 5}, "late_penalty_ms must be 0 with frame_rate_hz"),
        ({"frames": [{"pixels": 1}]}, "frames must be empty with frame_rate_hz"),
    ],
)
def test_invalid_instance_file_is_rejected_with_cause(fields, message):
    with pytest.raises(InputError, match=message):
        parse_instance(generate_queueing_document(0) | fields, "test")
