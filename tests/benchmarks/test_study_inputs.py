"""A study's cache keys cover all of its inputs, and an invalid definition fails before any job runs."""

import json
from pathlib import Path

import pytest
from fixtures import read_csv_rows, write_file

from mar_gym import InputError, Pool, make_world, write_instances
from mar_gym.agents.common.training_loop import TrainingLoop
from mar_gym.benchmarks import run_study

pytestmark = pytest.mark.usefixtures("working_directory")

AGENTS_SOURCE = """
from pathlib import Path

class Fixed:
    def __init__(self, action): self.action = action
    def place(self, observation, mask): return self.action

class Learner:
    def __init__(self, path): self.path = path
    def train(self, context, run):
        self.action = int(Path(self.path).read_text())
        return self
    def place(self, observation, mask): return self.action
    def save(self, directory): (directory / "action").write_text(str(self.action))
    def load(self, directory): self.action = int((directory / "action").read_text())
"""


@pytest.fixture
def disabled_figure_rendering(monkeypatch):
    """Disable figure rendering, which dominates the run time of a small study."""
    monkeypatch.setattr("mar_gym.benchmarks.studies.report._write_figures", lambda *arguments: {})


def run_study_definition(text, out="out"):
    """Run the TOML study definition `text` in the directory `out`, and return results.csv without timing columns."""
    run_study(write_file("study.toml", text), out, pool=Pool(1))
    rows = read_csv_rows(Path(out, "results.csv"))
    return [{key: value for key, value in row.items() if not key.endswith(("_us", "_s"))} for row in rows]


@pytest.mark.usefixtures("disabled_figure_rendering")
def test_study_passes_agent_args_and_includes_their_files_in_cache_key():
    write_file("agents.py", AGENTS_SOURCE)
    definition = """
        agents = [
            {agent = "agents.py:Learner", args = {path = "action.txt"}},
            {agent = "agents.py:Fixed", args = {action = 14}},
        ]
        episodes = 2
        training_seeds = [0]
        set.requests = 3
    """
    for action in 0, 14:
        write_file("action.txt", str(action))
        learner, fixed = run_study_definition(definition)
        assert (learner["mean_cost_ms"] == fixed["mean_cost_ms"]) == (action == 14)


@pytest.mark.parametrize(("field", "value"), [("moved_to", 0), ("type", "a")])
@pytest.mark.usefixtures("disabled_figure_rendering")
def test_study_cache_key_includes_instance_request_fields(field, value):
    types = [{"name": "a", "share": 0.5}, {"name": "b", "share": 0.5}]
    write_instances(make_world(requests=6, prediction_error=0.3, request_types=types), 2, "instances")
    definition = 'agents = ["cfs"]\ninstances = "instances"'
    before = run_study_definition(definition)
    path = min(Path("instances").glob("*.json"))
    document = json.loads(path.read_text())
    write_file(
        path, json.dumps(document | {"requests": [request | {field: value} for request in document["requests"]]})
    )
    assert before != run_study_definition(definition) == run_study_definition(definition, "fresh")


def test_study_plots_trade_off_only_for_scenarios_with_both_metrics():
    definition = """
        agents = ["cfs"]
        episodes = 2
        set.requests = 2
        metrics = ["gap_ms"]
        trade_offs = [["frame_accuracy", "mean_delay_ms"]]
    """
    with pytest.raises(InputError, match="'frame_accuracy' is not a metric"):
        run_study_definition(definition)
    assert not Path("out").exists()
    run_study_definition(definition + 'scenarios = ["paper", "frames"]')
    assert len(list(Path("out/figures").glob("*against*.svg"))) == 1


@pytest.mark.usefixtures("disabled_figure_rendering")
def test_study_writes_per_network_results_to_networks_csv():
    (row,) = run_study_definition('agents = ["cfs"]\nepisodes = 2\nset.family = {test_networks = 2, routers = 8}')
    assert not [cell for cell in row.values() if cell.startswith("[")]
    costs_ms = [float(network["network_mean_cost_ms"]) for network in read_csv_rows(Path("out/networks.csv"))]
    assert len(costs_ms) == 2 and sum(costs_ms) / 2 == pytest.approx(float(row["mean_cost_ms"]))


def test_study_rejects_controller_tuning_on_single_slot_scenario():
    with pytest.raises(InputError, match="one slot, where it equals myopic"):
        run_study_definition('agents = ["weighted"]\nscenarios = ["sessions"]\ntrain_on = "paper"')


@pytest.mark.usefixtures("disabled_figure_rendering")
def test_study_resumes_interrupted_training(monkeypatch):
    definition = (
        'agents = ["lstm"]\nepisodes = 2\ntraining_seeds = [0]\noptions.lstm = {epochs = 4, episodes = 2, hidden = 8}'
    )
    saved_epochs, finish_epoch = [], TrainingLoop.finish_epoch

    def interrupt_training_after_epoch_2(loop, metrics):
        finish_epoch(loop, metrics)
        saved_epochs.append(len(loop.history))
        if saved_epochs == [1, 2]:
            raise KeyboardInterrupt

    monkeypatch.setattr(TrainingLoop, "finish_epoch", interrupt_training_after_epoch_2)
    monkeypatch.setattr("mar_gym.agents.training.validation._VALIDATION_SIZE", 1000)
    with pytest.raises(KeyboardInterrupt):
        run_study_definition(definition)
    resumed = run_study_definition(definition)
    assert saved_epochs == [1, 2, 3, 4]
    assert resumed == run_study_definition(definition, "uninterrupted")
