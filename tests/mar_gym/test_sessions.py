"""Episodes with several slots: the simulator, the session generators and the instance file."""

import itertools
import json
import random

import gymnasium
import numpy as np
import pytest
from fixtures import START_S, format_csv, generate_trace_rows, write_file
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import COST_ANSWERS, CostOracle, generate_cost_document, get_known_instance_path

import mar_gym
from mar_gym import InputError, make_world
from mar_gym.problem.instance_io import parse_instance

ENV_ID = "mar_gym:MarPlacement-v0"
SESSIONS_ENV_ID = "mar_gym:MarSessions-v0"


@pytest.mark.parametrize("name", COST_ANSWERS)
def test_env_action_replay_matches_known_mean_cost(name):
    replay = COST_ANSWERS[name]["replay"]
    env = gymnasium.make(ENV_ID, instance=get_known_instance_path(name), reward="cost")
    for _ in range(2):
        env.reset()
        _, rewards, _, _, infos = zip(*map(env.step, replay["actions"]), strict=True)
        assert [info["final_action"] for info in infos] == replay["placed"]
        assert -np.mean(rewards) == pytest.approx(replay["mean_cost_ms"], abs=1e-6)


def assert_session_observation(observation, oracle, later_actions, migration_ms, valid_costs_ms):
    """Assert that the held units, migration costs and `appeal` in `observation` match the reference model `oracle`.

    `later_actions` are the current actions of the slot's remaining sessions. `migration_ms` and `valid_costs_ms`
    are the expected migration cost and total cost of each action; the total cost is infinite for an invalid action.
    """
    held_ecs = [ec for action in later_actions if action is not None for ec in oracle.decode_action(action)]
    assert observation["held_units"].tolist() == [held_ecs.count(ec) for ec in range(oracle.edge_cloud_count)]
    observed_migration_ms = 10 * np.add.outer(observation["move_compute"], observation["move_storage"]).ravel()
    assert observed_migration_ms == pytest.approx(migration_ms[: oracle.cloud_action])
    if np.isfinite(valid_costs_ms).any():
        expected_appeal = np.maximum(5 - valid_costs_ms + valid_costs_ms.min(), 0)
        assert observation["appeal"] == pytest.approx(expected_appeal, abs=1e-6)


@settings(max_examples=300)
@given(st.integers(0, 10**9))
def test_simulator_matches_reference_model(seed):
    document, rng = generate_cost_document(seed), random.Random(seed)
    oracle, empty_oracle = CostOracle(document), CostOracle(document)
    cloud_action, actions = oracle.cloud_action, range(oracle.cloud_action + 1)
    env = gymnasium.make(ENV_ID, instance=parse_instance(document, "test"), allow_cloud=True, observe_slot=True)
    observation, info = env.reset()
    final_actions, ages = {}, {}  # Both are keyed by slot and session.
    for slot, rows in oracle.group_rows_by_slot():
        oracle.start_slot(slot)
        empty_oracle.start_slot(slot)
        current_actions = [final_actions.get((slot - 1, oracle.requests[row]["session"])) for row in rows]
        for position, (row, current_action) in enumerate(zip(rows, current_actions, strict=True)):
            request = oracle.requests[row]
            assert observation in env.observation_space
            assert observation["requests_left"] == len(rows) - position
            assert observation["free_units"].tolist() == oracle.free_units
            assert info["action_mask"].tolist() == oracle.compute_action_mask(request, allow_cloud=True)
            assert observation["slot"][:, :3].sum(axis=0).tolist() == [len(rows), position, 1]
            assert observation["slot"][: len(rows), 3].tolist() == [action is None for action in current_actions]
            base_costs_ms, delays_ms, frames, _ = np.array([oracle.evaluate_action(row, a) for a in actions]).T
            migration_ms = np.array([oracle.compute_migration_cost(row, current_action, a) for a in actions])
            min_cost_ms = min(base_costs_ms[a] for a in actions if empty_oracle.resolve_action(request, a) == a)
            costs_ms = base_costs_ms + migration_ms
            regrets = [*observation["regret"], *observation.get("cloud_regret", ())]
            assert regrets == pytest.approx((costs_ms[: len(regrets)] - min_cost_ms) / 10, abs=1e-8)
            if document["slots"] > 1:
                ages[slot, request["session"]] = age = ages.get((slot - 1, request["session"]), -1) + 1
                assert (observation["slots_left"], observation["age"]) == (document["slots"] - slot, age)
                assert observation["current"] == (cloud_action + 1 if current_action is None else current_action)
                valid_costs_ms = np.where(info["action_mask"], costs_ms, np.inf)[:cloud_action]
                later_actions = current_actions[position + 1 :]
                assert_session_observation(observation, oracle, later_actions, migration_ms, valid_costs_ms)

            action = rng.choice(actions)
            observation, reward, terminated, _, info = env.step(action)
            final_actions[slot, request["session"]] = final_action = oracle.apply_action(request, action)
            assert (info["final_action"], info.get("frame", 0)) == (final_action, frames[final_action])
            assert terminated == (row == len(oracle.requests) - 1)
            assert info["cost_ms"] == pytest.approx(costs_ms[final_action], abs=1e-8)
            assert info["delay_ms"] == pytest.approx(delays_ms[final_action], abs=1e-8)
            assert reward == pytest.approx((min_cost_ms - costs_ms[final_action]) / 10, abs=1e-8)


def test_sessions_scenario_with_one_slot_equals_single_slot_scenario():
    env, reference_env = gymnasium.make(ENV_ID, scenario="sessions", slots=1), gymnasium.make(ENV_ID, mobility=0.5)
    np.testing.assert_equal(env.reset(seed=3), reference_env.reset(seed=3))
    for action in range(30):
        np.testing.assert_equal(env.step(action), reference_env.step(action))
    first_observation = gymnasium.make(SESSIONS_ENV_ID).reset(seed=3)[0]
    np.testing.assert_equal(first_observation["regret"], reference_env.reset(seed=3)[0]["regret"])


def test_generated_sessions_have_configured_statistics():
    world = make_world("sessions-failing", failure_rate=0.05)
    episodes = world.samplers["train"].episodes(300)
    instances, sessions, requests = list(episodes), episodes.instance.sessions, episodes.instance.requests
    assert np.bincount(sessions.slot) / 300 == pytest.approx([30] * 40, abs=1.3)
    assert (sessions.age[sessions.slot > 0] == 0).mean() == pytest.approx(1 / 15, abs=0.003)
    assert not sessions.down[sessions.slot == 0].any()
    assert sessions.down[sessions.slot > 20].mean() == pytest.approx(0.05 / (0.05 + 0.2), abs=0.02)
    for instance in instances:
        assert (np.diff(instance.sessions.session)[np.diff(instance.sessions.slot) == 0] > 0).all()

    rows = np.flatnonzero(sessions.age > 0)
    previous_rows = np.concatenate([instance.sessions.find_previous_rows() for instance in instances])
    previous_rows = (previous_rows + episodes.starts.repeat(episodes.request_counts))[rows]
    for column in requests.objects, requests.storage_mcycles, sessions.session:
        assert (column[rows] == column[previous_rows]).all()
    headings = requests.mobility.moves.argmax(axis=1)[requests.pattern]
    source, previous_source = requests.source[rows], requests.source[previous_rows]
    heading, previous_heading = headings[rows], headings[previous_rows]
    has_moved = source != previous_source
    assert has_moved.mean() == pytest.approx(0.5, abs=0.01)
    assert (source == previous_heading)[has_moved].mean() == pytest.approx(0.8, abs=0.01)
    assert (heading == previous_heading)[~has_moved].all() and (heading != previous_source)[has_moved].all()
    assert world.network.topology.graph[previous_source[has_moved], source[has_moved]].all()


def test_env_skips_empty_slots_and_decrements_slots_left():
    world = make_world(slots=30, requests=1, session_slots=2)
    env, instance = gymnasium.make(ENV_ID, scenario=world), world.instance(0, 0, "train")
    slots_left = [env.reset(seed=0)[0]["slots_left"]]
    slots_left += [env.step(0)[0]["slots_left"] for _ in range(len(instance.requests) - 1)]
    assert slots_left == (30 - instance.sessions.slot).tolist()
    assert min(np.diff(slots_left)) < -1


def test_text_rendering_shows_slot_and_migration():
    env = gymnasium.make(SESSIONS_ENV_ID, render_mode="ansi")
    observation = env.reset(seed=0)[0]
    while observation["age"] == 0:
        observation = env.step(0)[0]
    env.step(35)
    assert "slot 1 (0 to 39)" in env.render() and "to migrate" in env.render()


def test_trace_sessions_follow_recorded_paths(city_scenario_fields):
    rows = [
        (user, time_s, site)
        for user, time_s, site in generate_trace_rows(minutes=200)
        if user != "u0" or (time_s - START_S) // 60 % 20 < 10  # This user is absent for 10 of every 20 minutes.
    ]
    routers = {(user, time_s): site - 1 for user, time_s, site in rows}
    write_file(city_scenario_fields["trace"], format_csv("user,time,site", rows))
    world = make_world("sessions", **city_scenario_fields | {"slots": 12, "requests": 11})
    assert world.scenario.mobility == 1
    split_times_s = [[instance.time_s for instance in sampler.episodes(200)] for sampler in world.samplers.values()]
    assert all(max(earlier) + 11 * 60 < min(later) for earlier, later in itertools.pairwise(split_times_s))
    for instance in world.samplers["test"].episodes(20):
        times_s = instance.time_s + 60 * instance.sessions.slot
        for session in set(instance.sessions.session):
            is_in_session = instance.sessions.session == session
            path = instance.requests.source[is_in_session].tolist()
            assert path in [[routers.get((f"u{k}", time_s)) for time_s in times_s[is_in_session]] for k in range(12)]
            assert instance.requests.moved_to[is_in_session][:-1].tolist() == path[1:]
    is_in_first_slot = make_world(world, requests=4).samplers["test"].episodes(1000).instance.sessions.slot == 0
    assert is_in_first_slot.sum() / 1000 == pytest.approx(4, abs=0.2)


def test_session_source_ignores_trace_records_after_slot_start(city_scenario_fields):
    # All users but the first are recorded 50 s after the start of each slot.
    rows = [(user, START_S + 60 * t + (50 if user else 0), 1 + t % 9) for user in range(12) for t in range(200)]
    write_file(city_scenario_fields["trace"], format_csv("user,time,site", rows))
    instance = make_world(**city_scenario_fields | {"slots": 5, "requests": 12}).instance()
    minute = int(instance.time_s - START_S) // 60
    assert instance.requests.source[:12].tolist() == [minute % 9] + [(minute - 1) % 9] * 11


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"slots": 30}, "validation split has 9 slots.*decrease slots"),
        ({"slots": 5, "requests": 13}, "at most 12 sessions are active.*decrease requests"),
        ({"slots": 5, "horizon_s": 200}, "horizon_s has no effect with slots"),
        ({"slots": 10**6}, "slots: should be less"),
        ({"slots": 50_000, "requests": 100}, "slots × requests must be <="),
    ],
)
def test_invalid_slot_settings_are_rejected(fields, message, city_scenario_fields):
    with pytest.raises(InputError, match=message):
        make_world(**city_scenario_fields | fields)


@pytest.mark.parametrize(
    ("corrupt_document", "message"),
    [
        (lambda d: d["requests"].reverse(), r"slot must be >= \d, got \d: list the requests in arrival order"),
        (lambda d: d["requests"][1].update(session=0), r"requests\[1\].session: 0 has two requests in slot 0"),
        (lambda d: d["requests"][3].pop("session"), r"requests\[3\].session is required with more than one slot"),
        (lambda d: d.update(outages=[[1, 6]]), r"outages\[0\]: there is no edge cloud 6"),
        (lambda d: d.update(slots=2), r"slots must be > \d+, because a request is in slot"),
    ],
)
def test_invalid_sessions_file_is_rejected(corrupt_document, message, tmp_path):
    document = json.loads(get_known_instance_path("sessions").read_text())
    corrupt_document(document)
    with pytest.raises(InputError, match=message):
        mar_gym.load_instance(write_file(tmp_path / "bad.json", json.dumps(document)))


@pytest.mark.parametrize("source", ["sessions-mixed", "sessions-failing", "frames", "mixed", *range(4, 25)])
def test_instance_with_costs_and_sessions_round_trips_through_file(source, tmp_path):
    if isinstance(source, str):
        instance = make_world(source).instance()
    else:
        instance = parse_instance(generate_cost_document(seed=source), "test")
    mar_gym.save_instance(instance, tmp_path / "instance.json")
    loaded = mar_gym.load_instance(tmp_path / "instance.json")
    np.testing.assert_equal(loaded.costs.to_table(), instance.costs.to_table())
    np.testing.assert_equal(loaded.sessions, instance.sessions)
    np.testing.assert_equal(loaded.requests.request_type, instance.requests.request_type)
    if instance.sessions is not None:
        np.testing.assert_equal(loaded.migration_costs, instance.migration_costs)
