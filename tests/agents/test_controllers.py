import gc
import itertools
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import COST_ANSWERS, get_known_instance_path

import mar_gym
from mar_gym import make_world
from mar_gym.agents import AgentError, Context, Placer, check_agent, load_agent, train
from mar_gym.agents.controllers import session_values
from mar_gym.agents.evaluation.rollout import run_episodes
from mar_gym.benchmarks import evaluate
from mar_gym.problem.episodes import Episodes
from mar_gym.solvers import solve

SEEDS = np.array([5], np.uint64)
SMALL_WORLD = make_world("sessions-failing", slots=8, requests=12, units=6, failure_rate=0.1)


@pytest.fixture(scope="module")
def tuned_controllers():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(session_values, "_SAMPLE_SIZE", 5000)
        return {
            name: train(name, SMALL_WORLD, options={"episodes": 2}) for name in ("weighted", "lyapunov", "lookahead")
        }


class HalfMigration:
    def decide(self, slot):
        return solve(slot.weighted(migration=0.5))


def test_evaluate_reproduces_known_mean_costs():
    evaluation = evaluate(
        ["optim", "cfs", "util", "greedy", "never", "always"], instances=get_known_instance_path("sessions").parent
    )
    for result in evaluation.agent_results:
        for file, cost_ms in zip(evaluation.metadata["instances"], result.episode_metrics["mean_cost_ms"], strict=True):
            answers = COST_ANSWERS[file.removesuffix(".json")]
            assert cost_ms == pytest.approx(answers.get(result.name, answers["greedy"]), abs=1e-6), (file, result.name)


@settings(max_examples=4)
@given(st.integers(0, 10**6), st.integers(1, 6))
def test_agent_actions_are_independent_of_later_slots_and_outages(tuned_controllers, checkpoint_paths, seed, slot):
    original = SMALL_WORLD.instance(seed)
    prefix_length, is_later = (original.sessions.slot < slot).sum(), original.sessions.slot >= slot
    pattern = np.where(is_later, np.roll(original.requests.pattern, 3), original.requests.pattern)
    modified = replace(
        original,
        requests=replace(original.requests, pattern=pattern),
        sessions=original.sessions._replace(down=original.sessions.down ^ is_later[:, None]),
    )
    modified = modified.select_requests(np.flatnonzero(~is_later | (original.sessions.session % 3 > 0)))
    context, builtin_names = Context.from_world(SMALL_WORLD), ["always", "never", "util", "price", "myopic"]
    episodes = [Episodes.from_instances([instance], context.dimensions) for instance in (original, modified)]
    for agent in *builtin_names, HalfMigration, *tuned_controllers.values(), *checkpoint_paths.values():
        first, second = (run_episodes(load_agent(agent), episode, context, SEEDS).final_action for episode in episodes)
        assert first[:prefix_length].tolist() == second[:prefix_length].tolist(), agent


def test_slot_object_references_no_future_data(tmp_path):
    class InspectingController:
        def decide(self, slot):
            request_count, stack, visited = len(slot.requests), [slot], set()
            assert (
                slot.requests.moved_to is None
                and slot.sessions is None
                and len(slot.requests.mobility.source) == request_count
            )
            while stack:
                referent = stack.pop()
                if isinstance(referent, np.ndarray):
                    assert (referent if referent.base is None else referent.base).size < 1000
                elif id(referent) not in visited and not callable(referent):
                    visited.add(id(referent))
                    stack += gc.get_referents(referent)
            return np.full(request_count, 36)

    mar_gym.write_instances(make_world("sessions", prediction_error=0.1), 1, tmp_path)
    assert (
        evaluate([InspectingController], instances=tmp_path, optimum=False)["InspectingController"]["share_cloud"] == 1
    )


def test_user_controller_matches_builtin_weighted():
    evaluation = evaluate(
        [HalfMigration, "weighted", "fact"], SMALL_WORLD, episodes=5, options={"weighted": {"weight": 0.5}}
    )
    assert {result.summary["kind"] for result in evaluation.agent_results} == {"controller"}
    assert evaluation["HalfMigration"]["mean_cost_ms"] == pytest.approx(evaluation["weighted"]["mean_cost_ms"])
    assert (
        evaluation["HalfMigration"]["share_backup"] == 0 < evaluation["HalfMigration"]["forced_migrations_per_request"]
    )
    assert evaluation["fact"]["mean_cost_ms"] == pytest.approx(
        sum(evaluation["fact"][key] for key in ("mean_delay_ms", "migration_ms"))
    )


def test_controllers_are_optimal_with_one_slot():
    evaluation = evaluate(["myopic", "lookahead", "fact"], episodes=5)
    assert [evaluation[name]["gap_ms"] for name in ("myopic", "lookahead")] == [0, 0]
    assert evaluation["fact"]["kind"] == "planner"


def test_controllers_pass_check_agent(tuned_controllers):
    for agent in HalfMigration, "myopic", *tuned_controllers.values():
        assert check_agent(agent, SMALL_WORLD) is None
    with pytest.raises(AgentError, match=r"a plan must contain \d+ integers"):
        check_agent(type("Short", (), {"decide": lambda self, slot: [0]}))


def test_session_agents_have_expected_gap_order(monkeypatch):
    monkeypatch.setattr(session_values, "_SAMPLE_SIZE", 50_000)
    names = ["lookahead", "weighted", "myopic", "greedy", "never", "always"]
    options = {name: {"episodes": 2} for name in (*names[:2], "lyapunov")}
    evaluation = evaluate([*names, "lyapunov"], "sessions", episodes=6, options=options, pool=mar_gym.Pool(1))
    assert sorted(names, key=lambda name: evaluation[name]["gap_ms"]) == names
    assert evaluation["lyapunov"]["gap_ms"] < evaluation["myopic"]["gap_ms"]


def test_lyapunov_meets_migration_budget():
    migration_ms = [
        30
        * evaluate(
            ["lyapunov"], "sessions", episodes=3, optimum=False, options={"lyapunov": {"budget_ms": budget_ms, "v": 20}}
        )["lyapunov"]["migration_ms"]
        for budget_ms in (20, 40)
    ]
    assert migration_ms == pytest.approx([20, 40], rel=0.15)


def test_agent_with_observe_slot_is_classified_as_controller():
    def select_from_slot(observation, mask):
        return int(observation["slot"][:, 0].sum()) % 36

    select_from_slot.observe_slot = True
    assert evaluate([select_from_slot], SMALL_WORLD, episodes=2)["select_from_slot"]["kind"] == "controller"


def test_placer_decisions_match_rollout(tuned_controllers, tmp_path):
    tuned_controllers["lookahead"].save(tmp_path / "agent")
    instance, placer = SMALL_WORLD.instance(2), Placer(tmp_path / "agent", SMALL_WORLD)
    expected = run_episodes(
        tuned_controllers["lookahead"], Episodes.from_instances([instance]), Context.from_world(SMALL_WORLD), SEEDS
    )
    requests, sessions, starts = instance.requests, instance.sessions, instance.sessions.find_slot_starts()
    for rows in itertools.starmap(range, itertools.pairwise(starts)):
        active = {}
        for r in rows:
            moves = requests.mobility.moves[[requests.pattern[r]]]
            active[f"user {sessions.session[r]}"] = {
                "source": requests.source[r],
                "moves": dict(zip(moves.indices, moves.data, strict=True)),
                "compute_mcycles": 32,
                "storage_mcycles": requests.storage_mcycles[r],
                "objects": set(requests.objects[r]) - {-1},
            }
        plan = placer.decide(active, np.flatnonzero(sessions.down[rows[0]]), sessions.slots_left[rows[0]])
        assert [placement.cost_ms for placement in plan.placements.values()] == pytest.approx(expected.cost_ms[rows])
        assert len(plan.migrations) == expected.optional_columns["migrations"][rows].sum()
        assert all(
            getattr(plan.placements[move.session], f"{move.function}_ec") == move.to_ec for move in plan.migrations
        )


@pytest.mark.parametrize("down", [[False, True], np.array([False, True]), [None], 2])
def test_placer_decide_rejects_invalid_down_argument(down):
    with pytest.raises(mar_gym.InputError, match="down"):
        mar_gym.agents.Placer("myopic", "sessions").decide({}, down=down)
