"""Files that earlier releases wrote. Never regenerate them: add a file for each new format version."""

import json
import shutil
from pathlib import Path

import pytest
from fixtures import TINY_OPTIONS

import mar_gym
from mar_gym.benchmarks import evaluate

STORED = Path(__file__).with_name("stored")
ACTIONS = json.loads((STORED / "actions.json").read_text())


@pytest.mark.parametrize("name", ACTIONS)
def test_stored_checkpoint_reproduces_stored_actions(name):
    evaluation = evaluate([STORED / name], instances=STORED / "instance-1.json")
    assert evaluation.agent_results[0].record.final_action.tolist() == ACTIONS[name]


@pytest.mark.parametrize("name", ACTIONS)
def test_stored_checkpoint_reproduces_stored_actions_after_resaving(name, tmp_path):
    mar_gym.agents.load_agent(STORED / name).save(tmp_path / "agent")
    evaluation = evaluate([tmp_path / "agent"], instances=STORED / "instance-1.json", optimum=False)
    assert evaluation.agent_results[0].record.final_action.tolist() == ACTIONS[name]


def test_stored_labels_match_their_scenario():
    labels = mar_gym.agents.load_labels(STORED / "labels-1.safetensors")
    world = mar_gym.make_world(**labels.metadata["scenario"])
    relabelled = mar_gym.agents.label(world, 3, workers=1)
    assert relabelled.mean_delay_ms == pytest.approx(labels.mean_delay_ms)
    assert repr(relabelled) == f"<Labels episodes=3, requests={labels.counts.sum()}, solver='exact'>"
    assert mar_gym.agents.train("lstm", world, labels=labels, options={"epochs": 1, "hidden": 8}).metadata["epoch"] == 1


def test_labels_from_avx512_cpu_match_only_their_scenario():
    labels = mar_gym.agents.load_labels(STORED / "labels-1-avx512.safetensors")
    assert mar_gym.agents.train("lstm", labels=labels, options={"epochs": 1, "hidden": 8}).metadata["epoch"] == 1
    with pytest.raises(mar_gym.InputError, match=r"another scenario \(zipf=0.8\)"):
        mar_gym.agents.train("lstm", mar_gym.make_world(zipf=1), labels=labels)


def test_train_resumes_from_stored_resume_file(tmp_path, caplog):
    shutil.copy(STORED / "training-1.resume", tmp_path / "lstm.resume")
    world = mar_gym.make_world(zipf=0, requests=4)
    with caplog.at_level("INFO", "mar_gym"):
        mar_gym.agents.train("lstm", world, options=TINY_OPTIONS["lstm"] | {"epochs": 4}, out=tmp_path / "lstm")
    assert "resuming after epoch 3" in caplog.text


def test_stored_checkpoint_is_rejected_on_its_training_trace(city_scenario_fields):
    checkpoint = STORED / "checkpoint-2-trace.safetensors"
    assert evaluate(
        [checkpoint], mar_gym.make_world(**city_scenario_fields, slots=3), episodes=2, optimum=False
    ).agent_results
    with pytest.raises(mar_gym.InputError, match="trained on the trace"):
        evaluate(
            [checkpoint],
            mar_gym.make_world(**city_scenario_fields, slots=3, train_share=0.4),
            episodes=2,
            optimum=False,
        )
