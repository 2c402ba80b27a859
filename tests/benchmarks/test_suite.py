"""The frozen suite: its tasks, its scores, submissions and their verification, and the leaderboard."""

import dataclasses
import gzip
import hashlib
import json
from pathlib import Path

import numpy as np
import pytest
import scipy.stats
from fixtures import write_file
from typer.testing import CliRunner

import mar_gym
from mar_gym.agents.checkpoints.checkpoint import Checkpoint
from mar_gym.agents.checkpoints.pretrained import load_general_checkpoint
from mar_gym.benchmarks import evaluate, run_benchmark, verify_submission
from mar_gym.benchmarks.cli import app
from mar_gym.benchmarks.suite import __main__ as maintenance
from mar_gym.benchmarks.suite import submission, verification
from mar_gym.benchmarks.suite.entries import Entry
from mar_gym.benchmarks.suite.leaderboard import format_leaderboard_page
from mar_gym.benchmarks.suite.references import REFERENCES_PATH, Reference, load_references
from mar_gym.benchmarks.suite.scores import compute_interquartile_mean, compute_task_scores, estimate_score
from mar_gym.benchmarks.suite.tasks import load_tasks
from mar_gym.common.errors import InputError
from mar_gym.common.serialization import deserialize_arrays, serialize_arrays
from mar_gym.generators.coverage import TopologyCoverage
from mar_gym.readers.topology import read_topology
from mar_gym.scenarios.loader import serialize_scenario

ROOT = Path(__file__).parents[2]
FORMAT = "mar-gym-submission/1"
POOL = mar_gym.Pool(workers=1)
GREEDY_PATH = submission.SHIPPED_DIRECTORY / "greedy.safetensors.gz"

LEARNER_SOURCE = """
import os
import numpy as np

class Learner:
    def train(self, context, run):
        if os.environ.get("INTERRUPTED_SEED") == str(run.seed):
            raise KeyboardInterrupt
        print("training with seed", run.seed)
        self.weight = 1.0 + 4 * run.seed
        run.report(700, {"loss": 0.0})
        return self

    def start(self, context, seeds):
        def select_actions(observations, masks):
            penalty = self.weight / (1 + observations["free_units"])
            cost = observations["regret"] + (penalty[:, :, None] + penalty[:, None, :]).reshape(masks.shape)
            return np.where(masks, cost, np.inf).argmin(axis=1)
        return select_actions

    def save(self, directory):
        (directory / "weight.txt").write_text(str(self.weight))

    def load(self, directory):
        self.weight = float((directory / "weight.txt").read_text())
"""


@pytest.fixture(scope="module")
def submission_path(tmp_path_factory):
    """Return the path of a submission of `greedy` on the task `paper`."""
    directory = tmp_path_factory.mktemp("submission")
    run_benchmark(["greedy"], directory, tasks=["paper"], pool=POOL)
    return directory / "submission.safetensors"


def write_edited_submission(source, target, edit):
    """Copy the submission `source` to `target` with a valid checksum, after `edit(header, arrays)`."""
    content = source.read_bytes()
    header, arrays = deserialize_arrays(FORMAT, gzip.decompress(content) if source.suffix == ".gz" else content, source)
    arrays = {name: array.copy() for name, array in arrays.items()}
    edit(header, arrays)
    target.write_bytes(serialize_arrays(FORMAT, header, arrays))
    return target


def test_references_are_frozen():
    """Never update this digest: a change to a task or to a bound makes a new suite."""
    assert hashlib.sha256(REFERENCES_PATH.read_text().encode()).hexdigest()[:16] == "6ce48d21abcde08c"


@pytest.mark.parametrize("name", load_tasks())
def test_task_has_frozen_episodes_and_equals_its_preset(name):
    task, reference = load_tasks()[name], load_references()[name]
    assert task.digest == reference.digest
    assert (reference.bound_ms <= reference.greedy_ms + 1e-9).all()
    actual, expected = serialize_scenario(task.world.scenario), serialize_scenario(mar_gym.load_scenario(name))
    assert actual == expected


@pytest.mark.parametrize(
    "fields", [{"units": 15}, {"migration_ms": 2.001}, {"mobility": 0.51}, {"zipf": 0.81}, {"repair_slots": 6}], ids=str
)
def test_changed_task_is_rejected_at_run_time(fields, monkeypatch):
    task = load_tasks()["sessions-failing"]
    changed = dataclasses.replace(task, scenario_fields=task.scenario_fields | fields)
    monkeypatch.setitem(load_tasks(), task.name, changed)
    with pytest.raises(InputError, match="episodes of the task sessions-failing have the digest"):
        run_benchmark(["greedy"], tasks=[task.name])


def test_digest_ignores_rounding_differences():
    task = load_tasks()["tight-cache"]
    fields = {"compute_mcycles": (16 + 1e-14, 48), "link_ms": 1 + 1e-15}
    changed = dataclasses.replace(task, scenario_fields=task.scenario_fields | fields)
    work, changed_work = (item.batches[0].instance.requests.compute_mcycles for item in (task, changed))
    assert (work != changed_work).any()
    assert changed.digest == task.digest


def test_task_score_is_zero_for_greedy_and_one_at_the_bound():
    reference = Reference("", np.array([10.0, 20.0]), np.array([9.0, 17.0]))
    costs_ms = np.array([[10, 20], [9, 17], [9, 20], [12, 22]])
    assert compute_task_scores(costs_ms, reference) == pytest.approx([0, 1, 0.25, -1])


def test_interquartile_mean_matches_scipy_and_weights_tasks_equally():
    scores = np.random.default_rng(0).normal(size=(8, 3))
    assert compute_interquartile_mean(list(scores)) == pytest.approx(scipy.stats.trim_mean(scores.ravel(), 0.25))
    repeated = compute_interquartile_mean([scores[0, :1].repeat(3), *scores[1:]])
    assert compute_interquartile_mean([scores[0, :1], *scores[1:]]) == pytest.approx(repeated)
    # Of six scores, the second and the fifth count half.
    assert compute_interquartile_mean([np.array([-90, 0, 1, 2, 6, 90])]) == pytest.approx(2)


def test_interval_has_the_width_of_episode_noise_and_grows_with_seed_noise():
    references = [Reference("", np.full(100, 2.0), np.ones(100))]
    cost_ms = np.random.default_rng(0).normal(1.5, 0.2, (1, 100))
    score, (lower, upper) = estimate_score([cost_ms], references)
    assert lower < score < upper
    assert upper - lower == pytest.approx(2 * 1.96 * cost_ms.std() / 10, rel=0.1)
    _, seed_interval = estimate_score([cost_ms + np.array([[-0.2], [0], [0.2]])], references)
    assert np.ptp(seed_interval) > 3 * (upper - lower)


def test_greedy_scores_zero_and_costs_match_evaluate(submission_path):
    task, result = load_tasks()["paper"], verify_submission(submission_path)["greedy"]
    evaluation = evaluate(["greedy"], "paper", episodes=task.episode_count, seed=task.test_seed, pool=POOL)
    assert result["tasks"]["paper"]["scores"] == pytest.approx([0], abs=1e-9)
    assert result["tasks"]["paper"]["mean_cost_ms"] == pytest.approx([evaluation["greedy"]["mean_cost_ms"]])
    assert load_references()["paper"].bound_ms == pytest.approx(evaluation.optimum.bound_ms)
    assert (result["score"], result["errors"]["sessions"]) == (None, "not selected")


def test_learner_trains_with_three_seeds_and_resumes(tmp_path, monkeypatch, capsys):
    agents = {"mine": f"{write_file(tmp_path / 'learner.py', LEARNER_SOURCE)}:Learner"}
    monkeypatch.setenv("INTERRUPTED_SEED", "2")
    with pytest.raises(KeyboardInterrupt):
        run_benchmark(agents, tmp_path / "out", tasks=["paper"], pool=POOL)
    assert capsys.readouterr().out.splitlines() == ["training with seed 0", "training with seed 1"]
    monkeypatch.delenv("INTERRUPTED_SEED")
    results = run_benchmark(agents, tmp_path / "out", tasks=["paper"], pool=POOL)
    assert capsys.readouterr().out.splitlines() == ["training with seed 2"]

    task = verify_submission(tmp_path / "out" / "submission.safetensors")["mine"]["tasks"]["paper"]
    assert [(training["seed"], training["steps"]) for training in task["trainings"]] == [(0, 700), (1, 700), (2, 700)]
    assert all(training["duration_s"] > 0 for training in task["trainings"])
    assert len(set(task["scores"])) == 3
    assert " 700 " in str(results)
    checkpoint = {"saved": tmp_path / "out" / "checkpoints" / "mine" / "paper-1.safetensors"}
    assert run_benchmark(checkpoint, tasks=["paper"])["saved"]["tasks"]["paper"]["scores"] == [
        pytest.approx(task["scores"][1])
    ]


def test_incompatible_and_failing_agents_have_causes_and_no_total(tmp_path):
    general, source = load_general_checkpoint(), read_topology("sndlib/germany50", {}, None, False)
    metadata = general.metadata | {"topologies": [TopologyCoverage.from_source(source).to_json()]}
    Checkpoint(metadata, general.arrays).save(tmp_path / "leaked.safetensors")
    agents = {"ppo": "ppo", "leaked": tmp_path / "leaked.safetensors", "raising": lambda observation, mask: 1 / 0}
    results = run_benchmark(agents | {"cfs": "cfs"}, tmp_path / "out", tasks=["networks"], pool=POOL)
    verified = verify_submission(tmp_path / "out" / "submission.safetensors")
    causes = {"ppo": "network-specific", "leaked": "trained on sndlib/germany50", "raising": "ZeroDivisionError"}
    for name, cause in causes.items():
        assert cause in verified[name]["errors"]["networks"]
        assert cause in str(results)
        assert verified[name]["score"] is None
    assert list(verified["cfs"]["tasks"]) == ["networks"]
    assert [failure.partition(":")[0] for failure in results.failures] == ["raising on networks"]


def test_planner_is_ranked_as_a_controller_with_one_slot():
    class CloudPlanner:
        def plan(self, instance):
            return np.full(len(instance.requests), instance.network.edge_clouds**2)

    result = run_benchmark({"cloud": CloudPlanner}, tasks=["tight-cache", "sessions"])["cloud"]
    assert {name: task["kind"] for name, task in result["tasks"].items()} == {
        "tight-cache": "controller",
        "sessions": "planner",
    }
    assert result["kind"] == "planner"


@pytest.mark.parametrize(
    ("tasks", "message"), [(["papr"], "did you mean 'paper'"), ("paper", "non-empty list"), ([], "non-empty list")]
)
def test_invalid_tasks_are_rejected(tasks, message):
    with pytest.raises(InputError, match=message):
        run_benchmark(["greedy"], tasks=tasks)


def test_changed_action_fails_verification_with_or_without_a_valid_checksum(submission_path, tmp_path):
    def change_action(header, arrays):
        arrays["0/paper/actions"][0, 30] = (arrays["0/paper/actions"][0, 30] + 7) % 36

    with pytest.raises(InputError, match=r"failed verification: greedy: paper, run 0, (episode 1:|request \d\d:)"):
        verify_submission(write_edited_submission(submission_path, tmp_path / "edited", change_action))
    content = bytearray(submission_path.read_bytes())
    content[-1] ^= 1
    (tmp_path / "corrupt").write_bytes(content)
    with pytest.raises(InputError, match="is corrupt"):
        verify_submission(tmp_path / "corrupt")


@pytest.mark.parametrize(("is_feasible", "message"), [(True, "stored actions_digest"), (False, "is infeasible")])
def test_changed_action_with_equal_cost_fails_verification(is_feasible, message, tmp_path):
    [entry] = run_benchmark(["rands"], tmp_path, tasks=["paper"], pool=POOL).entries
    batch, runs = load_tasks()["paper"].batches[0], entry.runs["paper"]
    submission_path, last_rows = tmp_path / "submission.safetensors", np.cumsum(batch.request_counts) - 1

    def iter_equal_cost_changes():
        """Yield each row and action that leave the cost equal. An infeasible action has the old one as its backup."""
        for action in range(36):
            actions = runs.actions[0].copy()
            actions[last_rows] = action
            record = verification._replay_actions(batch, actions)
            is_equal = np.isclose(record.compute_episode_means(record.cost_ms), runs.cost_ms[0], 1e-13, 0)
            is_changed, is_kept = runs.actions[0, last_rows] != action, record.final_action[last_rows] == action
            yield from ((row, action) for row in last_rows[is_equal & is_changed & (is_kept == is_feasible)])

    def change_action(header, arrays):
        row, action = next(iter_equal_cost_changes())
        arrays["0/paper/actions"][0, row] = action

    with pytest.raises(InputError, match=message):
        verify_submission(write_edited_submission(submission_path, tmp_path / "edited", change_action))


def get_paper_summary(header):
    return header["agents"][0]["tasks"]["paper"]


def replace_actions(function):
    return lambda header, arrays: arrays.update({"0/paper/actions": function(arrays["0/paper/actions"])})


INVALID_EDITS = {
    "stored score is 0.9": lambda header, arrays: header["agents"][0].update(score=0.9),
    "stored kind is 'planner'": lambda header, arrays: header["agents"][0].update(kind="planner"),
    r"stored tasks.paper.scores\[0\]": lambda header, arrays: get_paper_summary(header).update(scores=[1e-6]),
    "stored tasks.paper.mean_cost_ms": lambda header, arrays: get_paper_summary(header).update(mean_cost_ms=[1, 2]),
    "stored tasks.paper.episodes_digest": lambda header, arrays: get_paper_summary(header).update(episodes_digest="0"),
    "must have one run": lambda header, arrays: get_paper_summary(header).update(scores=[0, 0]),
    "must list each of the tasks": lambda header, arrays: header["agents"][0]["errors"].pop("sessions"),
    "is for the suite 'v2'": lambda header, arrays: header.update(suite="v2"),
    "agents: ": lambda header, arrays: header.update(agents=[]),
    "stored cost is nan": lambda header, arrays: arrays["0/paper/cost_ms"].fill(np.nan),
    "0/paper/cost_ms is missing": lambda header, arrays: arrays.pop("0/paper/cost_ms"),
    "must have 12000 actions": replace_actions(lambda actions: actions[:, 1:]),
    r"shape \(1, N\), got uint8": replace_actions(lambda actions: actions[0]),
    "got float64": replace_actions(lambda actions: actions.astype(float)),
    "action 18446744073709551615 is infeasible": replace_actions(lambda actions: np.full(actions.shape, 2**64 - 1)),
}


@pytest.mark.parametrize("message", INVALID_EDITS)
def test_invalid_submission_is_rejected_with_its_cause(message, submission_path, tmp_path):
    with pytest.raises(InputError, match=message):
        verify_submission(write_edited_submission(submission_path, tmp_path / "edited", INVALID_EDITS[message]))


def test_changed_interval_fails_verification(tmp_path):
    def widen_interval(header, arrays):
        header["agents"][0]["score_interval"][1] += 0.001

    with pytest.raises(InputError, match=r"stored score_interval\[1\]"):
        verify_submission(write_edited_submission(GREEDY_PATH, tmp_path / "edited", widen_interval))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "cannot read"),
        (b"", "not a mar-gym-submission/1 file"),
        (b'{"format": "mar-gym-benchmark/1"}', "not a mar-gym-submission/1 file"),
        (serialize_arrays("mar-gym-labels/1", {}, {}), "has the format mar-gym-labels/1"),
    ],
    ids=["missing", "empty", "json", "labels"],
)
def test_other_files_are_rejected(content, message, tmp_path):
    if content is not None:
        (tmp_path / "file").write_bytes(content)
    with pytest.raises(InputError, match=message):
        verify_submission(tmp_path / "file")


@pytest.mark.usefixtures("working_directory")
def test_commands_list_task_score_among_the_shipped_ones():
    arguments = ["benchmark", "cfs", "--task", "paper", "--workers", "1", "--json"]
    run_benchmark_result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert json.loads(run_benchmark_result.stdout) == json.loads(Path("runs/benchmark/benchmark.json").read_text())
    output = CliRunner().invoke(app, ["verify", "runs/benchmark/submission.safetensors"]).stdout
    rows = [line.split() for line in output.splitlines()]
    assert ["cfs", "*", "-1.297"] in rows and ["greedy", "0.000"] in rows
    assert "myopic" not in output and "sessions" not in output
    assert output.endswith("Verified: runs/benchmark/submission.safetensors\n")


@pytest.mark.parametrize("path", submission.list_shipped_paths(), ids=lambda path: path.name)
def test_shipped_submission_passes_verification(path):
    [entry] = verify_submission(path).entries
    assert "not selected" not in entry.summary.errors.values()
    assert all(score <= 1 + 1e-9 for task in entry.summary.tasks.values() for score in task.scores)


def test_leaderboard_page_matches_shipped_submissions():
    expected = format_leaderboard_page(submission.load_shipped_summaries())
    assert (ROOT / "docs" / "leaderboard.md").read_text("utf-8") == expected


def test_publish_verifies_merges_by_agent_and_keeps_names_as_text(submission_path, tmp_path, monkeypatch):
    monkeypatch.setattr(submission, "SHIPPED_DIRECTORY", tmp_path / "shipped")
    [entry], page, path = submission.load_submission(submission_path), tmp_path / "page.md", tmp_path / "named"

    def publish_agent(name):
        errors = dict.fromkeys(entry.summary.errors, "<img src=x>\n# cause")
        path.write_bytes(submission.serialize_submission([Entry.from_runs(name, entry.runs, errors, {})]))
        maintenance.publish_submissions([path], page)

    for name in "a b", "../[x](y) | <b>\n*z*\x1b", "a b":
        publish_agent(name)
    assert len(submission.list_shipped_paths()) == 2
    assert r"| ../\[x\](y) \| \<b\> \*z\* " in page.read_text("utf-8")
    assert r"| \<img src=x\> # cause " in page.read_text("utf-8")
    with pytest.raises(InputError, match="would replace another agent"):
        publish_agent("a/b")
    edited = write_edited_submission(submission_path, path, INVALID_EDITS["stored score is 0.9"])
    with pytest.raises(InputError, match="failed verification"):
        maintenance.publish_submissions([edited], page)
    assert len(submission.list_shipped_paths()) == 2


def test_freeze_refuses_to_replace_the_references():
    with pytest.raises(InputError, match="already frozen"):
        maintenance.freeze_references()
