import re
import shutil

import pytest
from fixtures import TINY_OPTIONS, read_csv_rows, write_file
from typer.testing import CliRunner

import mar_gym
from mar_gym import InputError, Pool
from mar_gym.agents import train
from mar_gym.benchmarks import evaluate, run_study
from mar_gym.benchmarks.cli import app
from mar_gym.benchmarks.studies.definition import load_study

LEARNER_SOURCE = """
import os

class Learner:
    def __init__(self, shift=0, fails=False):
        self.action, self.fails = int(shift), fails

    def train(self, context, run):
        with open(os.environ["TRAININGS"], "a") as log:
            log.write(f"{context.make_vec(2).reset()[0]['requests_left'][0]} ")
        self.action += run.seed + run.options.get("extra", 0)
        run.report(4096, {"validation/gap_ms": run.validate(self)})
        return self

    def place(self, observation, mask):
        return self.action

    def save(self, directory):
        (directory / "nested").mkdir()
        (directory / "nested/action.txt").write_text(str(self.action // (not self.fails)))

    def load(self, directory):
        self.action = int((directory / "nested/action.txt").read_text())
"""


@pytest.fixture(autouse=True)
def learner_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TRAININGS", str(write_file(tmp_path / "trainings", "")))
    monkeypatch.setattr("mar_gym.agents.training.validation._VALIDATION_SIZE", 1)
    write_file(tmp_path / "learner.py", LEARNER_SOURCE)


def run_study_definition(tmp_path, text):
    """Run the TOML study definition `text` in `tmp_path`, and return `(actions, study_results)`.

    `actions` contains, for each sweep point, an (agent name, first action) pair for each agent and training seed.
    """
    outcome = run_study(write_file(tmp_path / "s.toml", text), tmp_path / "out", pool=Pool(1))
    points = [point for panel in outcome.panels for point in panel.point_results]
    return [
        [(agent_result.name, agent_result.record.final_action[0]) for agent_result in point.agent_results]
        for point in points
    ], outcome


def get_first_action(agent):
    return evaluate([agent], episodes=1, optimum=False).agent_results[0].record.final_action[0]


def test_user_checkpoint_loads_after_source_change_or_move(tmp_path, caplog):
    assert (
        CliRunner().invoke(app, "train learner.py:Learner --seed 5 --out agent", catch_exceptions=False).exit_code == 0
    )
    assert get_first_action("agent") == 5 and "has changed" not in caplog.text
    write_file(tmp_path / "learner.py", LEARNER_SOURCE.replace("return self.action", "return self.action + 1"))
    assert get_first_action("agent") == 6 and "learner.py:Learner has changed" in caplog.text
    (tmp_path / "moved").mkdir()
    shutil.move("agent", "moved"), shutil.move("learner.py", "moved")
    assert get_first_action("moved/agent") == 6
    (tmp_path / "moved/learner.py").unlink()
    with pytest.raises(InputError, match="requires the source file"):
        get_first_action("moved/agent")


def test_study_sweeps_arguments_caches_trainings_and_saves_checkpoints(tmp_path):
    text = """
agents = [{ name = "Custom", agent = "learner.py:Learner", args = { shift = 1 } }]
episodes = 2
train_on = "crowded"
training_seeds = [0, 1]
sweep.args.Custom.shift = [10, 20]
sweep.units = [12, 14]
"""
    for _ in range(2):
        actions, _ = run_study_definition(tmp_path, text)
        assert sorted(actions) == [[("Custom", 10), ("Custom", 11)]] * 2 + [[("Custom", 20), ("Custom", 21)]] * 2
        assert (tmp_path / "trainings").read_text() == "40 " * 4
    assert {get_first_action(path) for path in (tmp_path / "out/checkpoints").iterdir()} == {10, 11, 20, 21}
    assert [row["agent"] for row in read_csv_rows(tmp_path / "out/results.csv")] == ["Custom"] * 4


def test_study_aggregates_pretrained_seeds_and_sweeps_options(tmp_path):
    for seed in 3, 4:
        train("learner.py:Learner", seed=seed, out=f"seed{seed}.safetensors")
        train("lstm", seed=seed, options=TINY_OPTIONS["lstm"], out=f"lstm{seed}.safetensors")
    write_file(tmp_path / "plain.py", "def place(observation, mask, action=0):\n    return action")
    mar_gym.write_instances("paper", 2, tmp_path / "stored")
    text = """
instances = "stored"
training_seeds = [3, 4]
sweep.options."learner.py:Learner".extra = [10]
agents = [
    { name = "Pretrained", checkpoint = "seed{seed}.safetensors" },
    { name = "Argument", agent = "plain.py:place", args = { action = "{seed}" } },
    "learner.py:Learner",
    { name = "Masked", agent = "lstm-masked", checkpoint = "lstm{seed}.safetensors" },
]
"""
    [actions], _ = run_study_definition(tmp_path, text)
    assert [action for _, action in actions[:6]] == [3, 4, 3, 4, 13, 14]
    rows = read_csv_rows(tmp_path / "out/results.csv")
    assert [row["agent"] for row in rows] == ["Pretrained", "Argument", "learner.py:Learner", "Masked"]
    assert float(rows[3]["share_backup"]) == 0


def test_study_reports_save_error_and_evaluates_other_agents(tmp_path):
    failing_agent_entry = '{ name = "Bad", agent = "learner.py:Learner", args = { fails = true } }'
    text = f'agents = [{failing_agent_entry}, "learner.py:Learner"]\nepisodes = 2\ntraining_seeds = [2]'
    actions, outcome = run_study_definition(tmp_path, text)
    assert actions == [[("learner.py:Learner", 2)]]
    assert "Bad on paper: saving learner.py:Learner: ZeroDivisionError" in outcome.failures[0]


@pytest.mark.parametrize(
    ("entry", "extra_text", "message"),
    [
        ('{ agent = "learner.py:Learner", args = { shfit = 1 } }', "", "no argument 'shfit': did you mean 'shift'"),
        ('{ checkpoint = "seed{seed}.safetensors" }', "", "cannot read .*seed0.safetensors"),
        ('{ agent = "price", args = { a = 1 } }', "", "price takes no args"),
        ('{ name = "Unspecified" }', "", "the key agent or checkpoint"),
        ('"cfs"', "sweep.args.width = [1]", "sweep.args.AGENT.NAME"),
        ('"lstm"', "train_on = { edge_clouds = 4 }", "lstm is trained for another network"),
    ],
)
def test_study_rejects_invalid_agent_entry_before_training(entry, extra_text, message, tmp_path):
    with pytest.raises(InputError, match=message):
        run_study_definition(
            tmp_path, f'agents = [{{ name = "Good", agent = "learner.py:Learner" }}, {entry}]\n{extra_text}'
        )
    assert (tmp_path / "trainings").read_text() == ""


def test_train_passes_option_to_constructor_and_reports_unused_option(caplog):
    class Fixed:
        def __init__(self, action=0):
            self.action = action

        def train(self, context, run):
            return lambda observation, mask: self.action

    assert train(Fixed, options={"action": 7})(None, None) == 7
    assert train(Fixed, options={"actoin": 7})(None, None) == 0
    assert "'actoin' had no effect: did you mean 'action'" in caplog.text


def test_study_cache_key_includes_demand_of_stored_instances(tmp_path):
    mar_gym.write_instances(mar_gym.make_world(), 3, tmp_path / "instances")
    write_file(tmp_path / "far.toml", "hot_spots = {19 = 50}")
    study = write_file(
        tmp_path / "s.toml", 'agents = ["price"]\ninstances = "instances"\nscenarios = ["paper", "far.toml"]'
    )
    panels = run_study(study, tmp_path / "out", pool=mar_gym.Pool(1)).panels
    expected = [
        evaluate(["price"], scenario, instances=tmp_path / "instances", pool=Pool(1))["price"]["gap_ms"]
        for scenario in ("paper", tmp_path / "far.toml")
    ]
    assert [panel.agents["price"][0].summary["gap_ms"] for panel in panels] == expected and expected[0] != expected[1]


def test_train_on_overrides_fields_of_experiment_scenario(tmp_path):
    text = 'agents = ["lstm"]\nscenarios = ["congested"]\nset.edge_clouds = 4\ntrain_on = {requests = 20}'
    study = load_study(write_file(tmp_path / "s.toml", text))
    [point] = study.list_points()
    assert study.get_training_scenario(point, point.experiment.train_on) == (
        "congested",
        {"edge_clouds": 4, "requests": 20},
    )


def test_report_lists_agents_whose_intervals_overlap_best_agent(tmp_path):
    study = write_file(tmp_path / "s.toml", 'agents = ["cfs", "util", "rands"]\nepisodes = 20')
    assert re.search(
        "No significant difference from: (cfs|util)\\.",
        run_study(study, tmp_path / "out", pool=Pool(1)).report.read_text("utf-8"),
    )
