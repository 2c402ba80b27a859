"""Each episode is solved once, however many agents, trainings and runs need its optimum."""

import pytest
from fixtures import write_file

import mar_gym
from mar_gym import Pool
from mar_gym.agents import planners
from mar_gym.agents.training import validation
from mar_gym.benchmarks import evaluate, run_study

LEARNER_SOURCE = """
class Learner:
    def train(self, context, run):
        run.report(1, {"validation/gap_ms": run.validate(self)})
        return self

    def place(self, observation, mask):
        return 0
"""
STUDY_HEADER = "episodes = 3\nset.requests = 2\n"
SOLVED_COUNT, VALIDATION_COUNT = 2, 4


@pytest.fixture
def solver_calls(tmp_path, monkeypatch):
    """Return a list that gets the name of each call of `solve` and of the validation's `relax_slot`."""
    calls = []

    def record_calls(function):
        return lambda *arguments, **options: calls.append(function.__name__) or function(*arguments, **options)

    monkeypatch.setattr(planners, "solve", record_calls(planners.solve))
    monkeypatch.setattr(validation, "relax_slot", record_calls(validation.relax_slot))
    monkeypatch.setattr(validation, "_VALIDATION_SIZE", 1)
    monkeypatch.setattr(validation, "estimate_episode_count", lambda *arguments: SOLVED_COUNT)
    monkeypatch.setattr("mar_gym.benchmarks.studies.report.write_report", lambda *arguments: None)
    monkeypatch.chdir(tmp_path)
    write_file(tmp_path / "learner.py", LEARNER_SOURCE)
    return calls


def run_study_text(tmp_path, text):
    """Run the study of `STUDY_HEADER` and `text` in `tmp_path`, and return the agent results of its first point."""
    results = run_study(write_file(tmp_path / "study.toml", STUDY_HEADER + text), tmp_path / "out", pool=Pool(1))
    assert not results.failures
    return results.panels[0].point_results[0].agent_results


def test_study_with_optim_solves_each_episode_once(tmp_path, solver_calls):
    optim, _ = run_study_text(tmp_path, 'agents = ["optim", "cfs"]')
    assert solver_calls == ["solve"] * 3
    assert optim.summary["gap_ms"] == pytest.approx(0, abs=1e-6)
    assert len(optim.record.decision_s) == 3 and (optim.record.decision_s > 0).all()


@pytest.mark.parametrize("solver", ["exact", "search"])
def test_evaluate_with_optim_solves_each_episode_once(solver_calls, solver):
    evaluate(["optim"], mar_gym.make_world(requests=2), episodes=3, solver=solver, pool=Pool(1))
    assert solver_calls == ["solve"] * 3


def test_study_solves_validation_episodes_once_and_keeps_them(tmp_path, solver_calls):
    results = run_study_text(tmp_path, 'agents = ["learner.py:Learner"]\ntraining_seeds = [0, 1]')
    assert sorted(solver_calls) == ["relax_slot"] * VALIDATION_COUNT + ["solve"] * (SOLVED_COUNT + 3)
    solver_calls.clear()
    results += run_study_text(tmp_path, 'agents = ["learner.py:Learner"]\ntraining_seeds = [2]')
    assert solver_calls == []
    expected_gap_ms = validation.Validator(mar_gym.make_world(requests=2), Pool(1))(lambda observation, mask: 0)
    assert [result.training.curve for result in results] == [[(1, {"validation/gap_ms": expected_gap_ms})]] * 3


def test_evaluate_solves_validation_episodes_once_for_all_learners(tmp_path, solver_calls):
    write_file(tmp_path / "other.py", LEARNER_SOURCE + "# This comment changes the job key.\n")
    agents, world = ["learner.py:Learner", "other.py:Learner"], mar_gym.make_world(requests=2)
    assert not evaluate(agents, world, episodes=1, optimum=False, pool=Pool(1)).failures
    assert sorted(solver_calls) == ["relax_slot"] * VALIDATION_COUNT + ["solve"] * SOLVED_COUNT


def test_tuners_do_not_solve_validation_optimum(solver_calls):
    world, options = mar_gym.make_world("sessions", slots=2, requests=2), {"weighted": {"weight": 1}}
    agents = {"weighted": "weighted", "copy": "weighted"}
    assert not evaluate(agents, world, episodes=1, optimum=False, options=options, pool=Pool(1)).failures
    assert solver_calls == []
