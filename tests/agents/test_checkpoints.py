"""Checkpoints: the best agent and the resuming of a user's learner, relative paths, and the recorded scenario."""

import random
import re
import shutil
from dataclasses import replace
from pathlib import Path

import networkx as nx
import numpy as np
import pytest
from fixtures import TINY_OPTIONS, write_file
from typer.testing import CliRunner

import mar_gym
from mar_gym import InputError
from mar_gym.agents import AgentError, check_agent, load_agent, train
from mar_gym.agents.checkpoints.file_references import find_reference, make_relative_reference
from mar_gym.agents.registry import find_agent, load_checkpoint
from mar_gym.benchmarks import run_study
from mar_gym.benchmarks.cli import app
from mar_gym.common.serialization import serialize_arrays

EXAMPLE_LEARNER = f"{Path(__file__).parents[2] / 'examples/own_learner.py'}:MyPPO"
LEARNER = "learner.py:Learner"
# The agent selects the cloud for `level` of the 30 requests, so its gap increases with `level`.
LEARNER_SOURCE = """
import os
import random

import networkx
import numpy as np

class Policy:
    def __init__(self, level=29):
        self.level = level

    def place(self, observation, mask):
        if observation["requests_left"] <= self.level or not mask.any():
            return len(mask)
        return int(np.where(mask, observation["regret"], np.inf).argmin())

class Learner(Policy):
    def __init__(self, levels=(20, 10, 25, 15), resumes=True, wraps=False, path=""):
        self.level, self.levels, self.resumes, self.wraps, self.path = 29, levels, resumes, wraps, path

    def train(self, context, run):
        start = int((run.resume_directory / "step").read_text()) if run.resume_directory else 0
        for step, self.level in enumerate(self.levels[start:], start + 1):
            if os.environ.get("STOP_STEP") == str(step):
                raise {"interrupt": KeyboardInterrupt, "error": ValueError}[os.environ.get("STOP_KIND", "interrupt")]
            with open("steps", "a") as log:
                log.write(f"{step} ")
            run.report(step, {"validation/gap_ms": run.validate(Policy(self.level) if self.wraps else self)})
            if self.resumes:
                run.save_state(lambda directory: (directory / "step").write_text(str(step)))
        return self

    def save(self, directory):
        (directory / "level").write_text(str(self.level))

    def load(self, directory):
        self.level = int((directory / "level").read_text())

class Tuner(Learner):
    def train(self, context, run):
        self.level = min(self.levels, key=lambda level: run.validate(Policy(level)))
        return self

class CopyReturner(Learner):
    def train(self, context, run):
        best = Learner()
        best.level = 5
        return best

class PolicyReturner(Learner):
    def train(self, context, run):
        return Policy(5)

class OptionReader(Learner):
    def train(self, context, run):
        if not run.resume_directory:
            assert run.options["rate"] == 1
        return super().train(context, run)

class LateSaver(Tuner):
    def __init__(self):
        self.levels = 20, 10

class RandomSaver(Learner):
    def train(self, context, run):
        run.validate(self)
        self.number = random.random()
        return self

    def save(self, directory):
        random.random()
        super().save(directory)
"""
MODEL_SOURCE = """
from mar_gym.problem.delays import standard_delays

def compute_delays(network, requests):
    return standard_delays(network, requests)
"""


@pytest.fixture(autouse=True)
def project_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("mar_gym.agents.training.validation._VALIDATION_SIZE", 1)
    monkeypatch.setattr("mar_gym.agents.training.validation._NetworkValidator._reference_ms", 0.0)
    write_file(tmp_path / "learner.py", LEARNER_SOURCE)


def train_until_step(step, monkeypatch, kind="interrupt", **arguments):
    with monkeypatch.context() as patch:
        patch.setenv("STOP_STEP", str(step))
        patch.setenv("STOP_KIND", kind)
        with pytest.raises(KeyboardInterrupt if kind == "interrupt" else AgentError):
            train(LEARNER, **{"out": "agent"} | arguments)


def train_untuned(scenario, out="agent"):
    train(LEARNER, scenario, out=out, options={"levels": []})


@pytest.mark.parametrize("wraps", [False, True])
@pytest.mark.parametrize("levels", [[20, 10, 25, 15], [20, 10]])
def test_train_saves_and_returns_best_validated_agent(levels, wraps):
    gaps_ms = {}

    def record_gap(name, step, metrics):
        gaps_ms[name, step] = metrics["validation/gap_ms"]

    agent = train(LEARNER, out="agent", options={"levels": levels, "wraps": wraps}, report=record_gap, workers=1)
    metadata = load_checkpoint(Path("agent")).metadata
    assert agent.level == load_agent("agent").level == 10
    assert (metadata["epoch"], metadata["validation_gap_ms"]) == (2, gaps_ms[LEARNER, 2])
    assert not Path("agent.resume").exists() and not Path("previous").exists()


def test_train_returns_best_agent_of_class_without_source_file():
    assert train(type(load_agent(LEARNER))).level == 10


@pytest.mark.parametrize("name", ["Tuner", "LateSaver"])
def test_state_that_differs_from_validated_agent_is_not_selected(name, caplog):
    assert train(f"learner.py:{name}", out="agent").level == load_agent("agent").level == 10
    assert caplog.text.count("cannot be saved at run.validate") == (name == "LateSaver")


def test_saving_at_validation_preserves_global_generator():
    assert train("learner.py:RandomSaver", seed=3).number == random.Random(3).random()


@pytest.mark.parametrize("kind", ["interrupt", "error"])
def test_stopped_training_keeps_best_agent_and_resumes(kind, monkeypatch, caplog):
    expected_curve, resumed_curve = [], []
    train(LEARNER, out="expected", report=lambda *row: expected_curve.append(row))
    train_until_step(4, monkeypatch, kind)
    assert "agent has the best agent so far. The same command" in caplog.text and load_agent("agent").level == 10
    train(LEARNER, out="agent", report=lambda *row: resumed_curve.append(row))
    assert Path("steps").read_text() == "1 2 3 4 " * 2
    assert resumed_curve == expected_curve and Path("agent").read_bytes() == Path("expected").read_bytes()
    assert not Path("previous").exists()


@pytest.mark.parametrize(("step", "message"), [(1, "has saved nothing"), (3, "A rerun starts from the beginning")])
def test_interrupt_message_does_not_promise_resuming(step, message, monkeypatch, caplog):
    monkeypatch.setenv("STOP_STEP", str(step))
    result = CliRunner().invoke(app, f"train {LEARNER} --out agent --option resumes=false")
    assert result.exit_code == 130 and message in caplog.text and "resume" not in caplog.text + result.output
    assert Path("agent").exists() == (step > 1)


@pytest.mark.parametrize("change", ["seed", "code"])
def test_changed_training_restarts_and_backs_up_earlier_files(change, monkeypatch, caplog):
    train_until_step(3, monkeypatch)
    if change == "code":
        write_file(Path("learner.py"), LEARNER_SOURCE + "# edited")
    train(LEARNER, out="agent", seed=int(change == "seed"))
    assert Path("steps").read_text() == "1 2 1 2 3 4 " and "starting from the beginning" in caplog.text
    assert {path.name for path in Path("previous").glob("*/*")} == {"agent", "agent.resume"}


def test_study_resumes_learner_and_its_checkpoint_finds_code(tmp_path, monkeypatch):
    study = write_file(tmp_path / "study.toml", f'agents = ["{LEARNER}"]\nepisodes = 2\ntraining_seeds = [0]')
    monkeypatch.setenv("STOP_STEP", "3")
    with pytest.raises(KeyboardInterrupt):
        run_study(study, "out", pool=mar_gym.Pool(1))
    monkeypatch.delenv("STOP_STEP")
    for _ in range(2):  # The second run uses the cache.
        run_study(study, "out", pool=mar_gym.Pool(1))
    assert Path("steps").read_text() == "1 2 3 4 "
    [path] = (tmp_path / "out/checkpoints").iterdir()
    monkeypatch.chdir(tmp_path / "out")
    assert load_agent(path).level == 10 and str(tmp_path).encode() not in path.read_bytes()


def test_example_learner_resumes_with_same_result():
    arguments = {"options": {"updates": 12, "num_envs": 4, "num_steps": 4, "width": 4}}
    curves = [], []

    def interrupt_at_last_step(name, step, metrics):
        if step == 12 * 4 * 4:
            raise KeyboardInterrupt

    train(EXAMPLE_LEARNER, out="expected", report=lambda *row: curves[0].append(row), **arguments)
    with pytest.raises(KeyboardInterrupt):
        train(EXAMPLE_LEARNER, out="resumed", report=interrupt_at_last_step, **arguments)
    assert Path("resumed.resume").exists()
    train(EXAMPLE_LEARNER, out="resumed", report=lambda *row: curves[1].append(row), **arguments)
    assert curves[0] == curves[1] and Path("resumed").read_bytes() == Path("expected").read_bytes()
    assert not Path("previous").exists()


def test_unused_option_raises_error_after_checkpoint_is_written():
    with pytest.raises(AgentError, match=r"'levles' had no effect.*saved in agent"):
        train(LEARNER, out="agent", options={"levles": [1]})
    assert load_agent("agent").level == 10


def test_moved_project_uses_its_own_files(city_scenario_fields, tmp_path, monkeypatch, caplog):
    original, moved = tmp_path / "original", tmp_path / "moved"
    (original / "data").mkdir(parents=True)
    for name in "sites.csv", "trace.csv", "learner.py":
        shutil.move(name, original / ("data" if name == "trace.csv" else ""))
    model = f"{write_file(original / 'model.py', MODEL_SOURCE)}:compute_delays"
    paths = {"topology": original / "sites.csv", "trace": original / "data/*.csv", "delay_model": model}
    world, options = mar_gym.make_world(**city_scenario_fields | paths), {"levels": [], "path": str(original / "data")}
    train(f"{original}/{LEARNER}", world, out=original / "runs/user", options=options)
    train("lstm-plus", world, out=original / "runs/builtin", options=TINY_OPTIONS["lstm-plus"])
    shutil.copytree(original, moved)
    shutil.rmtree(original / "data")
    for name in "user", "builtin":
        assert b"original" not in (moved / "runs" / name).read_bytes()
        loaded_world = find_agent(f"moved/runs/{name}").load_training_world()
        assert loaded_world.compute_fingerprint("test") == world.compute_fingerprint("test")
    assert set(re.findall(r"executes (\S+)", caplog.text)) == {str(moved / "learner.py"), str(moved / "model.py")}
    assert load_agent("moved/runs/user").path == str(moved / "data") and "changed" not in caplog.text

    load_agent("moved/runs/builtin").save("resaved")
    trace_lines = (moved / "data/trace.csv").read_text().splitlines()
    write_file(moved / "data/trace.csv", "\n".join(trace_lines[:-20]))
    assert find_agent("resaved").load_training_world().scenario.topology == str(moved / "sites.csv")
    assert "files have changed since resaved was trained" in caplog.text
    (moved / "sites.csv").unlink()
    with pytest.raises(InputError, match=r"requires the file \.\./sites\.csv.*pass the scenario"):
        check_agent("moved/runs/builtin")


def test_code_beside_checkpoint_takes_precedence_over_stored_path(tmp_path):
    train_untuned("paper", "runs/agent")
    assert load_agent("runs/agent").level == 29
    write_file(
        tmp_path / "runs/learner.py", LEARNER_SOURCE.replace("read_text())\n\nclass", "read_text()) + 1\n\nclass")
    )
    assert load_agent("runs/agent").level == 30


def test_reference_across_root_is_relative_to_working_directory_or_a_name(tmp_path):
    (tmp_path / "code").mkdir()
    reference, directory = f"{write_file(tmp_path / 'code/a.py', '')}:name", Path("/scratch/runs")
    assert make_relative_reference(reference, directory) == "code/a.py:name"
    assert find_reference("code/a.py:name", directory) == reference
    assert make_relative_reference("/mnt/user/day/*.csv", directory) == "day/*.csv"


def test_released_user_checkpoint_with_absolute_source_loads(tmp_path):
    metadata = {"agent": LEARNER, "source": f"/home/user/{LEARNER}", "code": "", "arguments": {}, "seed": 0}
    Path("agent").write_bytes(serialize_arrays("mar-gym-checkpoint/2", metadata, {"level": np.frombuffer(b"7", "u1")}))
    assert load_agent("agent").level == 7 and find_agent("agent").load_training_world() is None


@pytest.mark.parametrize(
    "fields",
    [
        {"topology": "sndlib/abilene", "hot_spots": {3: 5.0}},
        {"costs": {name: {"model": "model.py:compute_delays", "weight": 0.1} for name in ("b", "a")}},
        {"family": {"topologies": "ring*", "edge_clouds": (2, 3), "networks": 2}},
    ],
)
def test_recorded_scenario_has_same_episodes(fields, tmp_path, monkeypatch, caplog):
    write_file(tmp_path / "model.py", MODEL_SOURCE)
    for size in 4, 5, 6:
        nx.write_gml(nx.cycle_graph(size), f"ring{size}.gml")
    world = mar_gym.make_world(**fields)
    train_untuned(world)
    monkeypatch.chdir(tmp_path.parent)
    loaded_world = find_agent(tmp_path / "agent").load_training_world()
    assert loaded_world.compute_fingerprint("test") == world.compute_fingerprint("test")
    assert "changed" not in caplog.text and "no effect" not in caplog.text


def test_scenario_with_python_object_must_be_passed():
    world = mar_gym.make_world(topology=nx.cycle_graph(8))
    train_untuned(world)
    with pytest.raises(InputError, match=r"Python object as topology.*pass the scenario"):
        check_agent("agent")
    check_agent("agent", world)


def test_load_error_names_changed_library_versions():
    train_untuned("paper")
    checkpoint = load_checkpoint(Path("agent"))
    versions = checkpoint.metadata["versions"]
    assert versions["mar-gym"] == mar_gym.__version__ and versions["networkx"] == nx.__version__
    replace(checkpoint, arrays={}, metadata=checkpoint.metadata | {"versions": versions | {"networkx": "1"}}).save(
        "old"
    )
    with pytest.raises(AgentError, match=rf"FileNotFoundError.*trained with networkx 1 \(now {nx.__version__}\)$"):
        load_agent("old")


def test_check_agent_uses_scenario_of_tuner_checkpoint():
    world = mar_gym.make_world("sessions", slots=2, requests=3, edge_clouds=3)
    train("weighted", world, options={"weight": 1}, out="agent")
    check_agent("agent")
    with pytest.raises(AgentError, match="another network"):
        check_agent(train("lstm", mar_gym.make_world(edge_clouds=3), options=TINY_OPTIONS["lstm"]), "paper")


@pytest.mark.parametrize("keys", [["appeal"], ["deadline"], ["utilization"], ["age", "request_type", "move_cloud"]])
def test_check_agent_selects_scenario_with_required_keys(keys):
    check_agent(lambda observation, mask: 0 * len([observation[key] for key in keys]))


@pytest.mark.parametrize("key", ["apeal", "ec_delay"])
def test_check_agent_names_key_that_no_scenario_has(key):
    with pytest.raises(AgentError, match=repr(key)):
        check_agent(lambda observation, mask: observation[key])


def test_train_rejects_invalid_worker_count():
    with pytest.raises(InputError, match="workers must be >= 1, got 0"):
        train(LEARNER, workers=0)


def test_checkpoint_holds_the_copy_that_train_returns():
    train("learner.py:CopyReturner", out="agent")
    assert load_agent("agent").level == 5


def test_returned_agent_that_save_omits_is_an_error():
    with pytest.raises(AgentError, match="worse than the one that train"):
        train("learner.py:PolicyReturner", out="agent")
    assert train("learner.py:PolicyReturner").level == 5
    evaluation = mar_gym.benchmarks.evaluate({"a": "learner.py:PolicyReturner"}, episodes=1, optimum=False, workers=1)
    assert "worse than the one that train" in evaluation.failures["a"]


def test_resumed_training_need_not_save_or_read_its_options_again(monkeypatch, caplog):
    monkeypatch.setenv("STOP_STEP", "2")
    for _ in range(2):
        caplog.clear()
        with pytest.raises(KeyboardInterrupt):
            train("learner.py:OptionReader", out="agent", options={"rate": 1})
        assert "resumes from" in caplog.text
    monkeypatch.delenv("STOP_STEP")
    assert train("learner.py:OptionReader", out="agent", options={"rate": 1}).level == 10
