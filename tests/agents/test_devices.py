"""Training on a torch device. The tests that are marked `requires_cuda` skip without a GPU."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from fixtures import TINY_OPTIONS, TINY_SESSION_OPTIONS

import mar_gym
from mar_gym import InputError
from mar_gym.agents import load_agent, train
from mar_gym.common.seeding import fork_global_rngs

requires_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="requires a CUDA device")

EXAMPLE_LEARNER = f"{Path(__file__).parents[2] / 'examples/own_learner.py'}:MyPPO"
EXAMPLE_OPTIONS = {"updates": 2, "num_envs": 8}
SCENARIO_FIELDS = {"sessions": {"slots": 3}, "networks": {"family": {"edge_clouds": (4, 6), "networks": 2}}}
BUILTIN_TRAININGS = [
    *((name, "paper", options) for name, options in TINY_OPTIONS.items()),
    *((name, "sessions", options) for name, options in TINY_SESSION_OPTIONS.items()),
    ("lstm-masked", "sessions", TINY_OPTIONS["lstm"]),
    ("ppo", "congested", TINY_OPTIONS["ppo"] | {"warm_start": 2}),
    ("lstm-plus", "queueing", TINY_OPTIONS["lstm-plus"] | {"imitation_share": 0}),
    ("ppo", "queueing", TINY_OPTIONS["ppo"]),
    ("lstm-plus", "networks", TINY_OPTIONS["lstm-plus"]),
]
OPTIONS_BY_LEARNER = TINY_OPTIONS | {EXAMPLE_LEARNER: EXAMPLE_OPTIONS}


@pytest.fixture(autouse=True)
def small_validation_set(monkeypatch):
    monkeypatch.setattr("mar_gym.agents.training.validation._VALIDATION_SIZE", 1000)
    monkeypatch.setattr("mar_gym.agents.training.validation._NetworkValidator._reference_ms", 0.0)


class DeviceIgnoringLearner:
    def train(self, context, run):
        return lambda observation, mask: 0


def has_same_weights(path, other_path):
    arrays, other_arrays = load_agent(path).checkpoint.arrays, load_agent(other_path).checkpoint.arrays
    return all(np.array_equal(arrays[name], other_arrays[name]) for name in arrays)


@pytest.mark.parametrize("agent", ["lstm", DeviceIgnoringLearner])
@pytest.mark.parametrize("device", [f"cuda:{torch.cuda.device_count()}", "meta", "gpu"])
def test_unavailable_device_is_rejected_before_training(agent, device):
    with pytest.raises(InputError, match=f"device '{device}' is not available"):
        train(agent, device=device)


@pytest.mark.parametrize("name", ["weighted", "lyapunov", "lookahead"])
def test_tuner_rejects_device(name):
    with pytest.raises(InputError, match=f"{name} runs only on the CPU, so device 'cuda' would have no effect"):
        train(name, "sessions", device="cuda")


def test_learner_that_ignores_device_logs_warning(caplog):
    train(DeviceIgnoringLearner)
    assert not caplog.text
    assert train(DeviceIgnoringLearner, device="cpu:0")(None, None) == 0
    assert "never read run.device, so 'cpu:0' had no effect" in caplog.text


def test_example_learner_reads_device():
    assert train(EXAMPLE_LEARNER, options=EXAMPLE_OPTIONS, device="cpu:0").device == "cpu:0"


def test_fork_global_rngs_seeds_and_restores_cuda_generators(monkeypatch):
    generator = torch.Generator().manual_seed(5)
    monkeypatch.setattr("torch.cuda.is_initialized", lambda: True)
    monkeypatch.setattr("torch.cuda.default_generators", (generator,))
    with fork_global_rngs(7):
        assert generator.initial_seed() == 7
    assert generator.initial_seed() == 5


def test_cpu_training_does_not_seed_cuda(monkeypatch):
    cuda_seeds = []
    monkeypatch.setattr("torch.cuda.manual_seed_all", cuda_seeds.append)
    train("lstm", options=TINY_OPTIONS["lstm"])
    assert cuda_seeds == []


@requires_cuda
@pytest.mark.parametrize(("name", "scenario", "options"), BUILTIN_TRAININGS)
def test_cuda_training_is_reproducible_and_resumes(name, scenario, options, tmp_path):
    world, options = mar_gym.make_world(scenario, **SCENARIO_FIELDS.get(scenario, {})), options | {"epochs": 4}

    def train_on_cuda(file_name, seed=1, report=None):
        torch.rand(3, device="cuda")  # The result must not depend on the state of the caller's generator.
        train(name, world, options=options, seed=seed, device="cuda", out=tmp_path / file_name, report=report)
        return tmp_path / file_name

    def interrupt_training_at_epoch_2(agent, epoch, metrics):
        if epoch == 2:
            raise KeyboardInterrupt

    expected_curve, resumed_curve = [], []
    expected = train_on_cuda("uninterrupted", report=lambda *row: expected_curve.append(row))
    with pytest.raises(KeyboardInterrupt):
        train_on_cuda("resumed", report=interrupt_training_at_epoch_2)
    assert has_same_weights(expected, train_on_cuda("resumed", report=lambda *row: resumed_curve.append(row)))
    assert resumed_curve == expected_curve
    assert not (tmp_path / "previous").exists()  # A restart would have created a backup.
    assert not has_same_weights(expected, train_on_cuda("other", seed=2))


@requires_cuda
def test_example_learner_is_reproducible_on_cuda(tmp_path):
    for file_name in "first", "second":
        torch.rand(3, device="cuda")
        agent = train(EXAMPLE_LEARNER, options=EXAMPLE_OPTIONS, device="cuda", out=tmp_path / file_name)
        assert all(parameter.is_cuda for parameter in agent.network.parameters())
    assert (tmp_path / "first").read_bytes() == (tmp_path / "second").read_bytes()


@requires_cuda
@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("agent", OPTIONS_BY_LEARNER)
def test_training_preserves_global_generators(agent, device):
    torch.manual_seed(5)
    cpu_state, cuda_state = torch.get_rng_state(), torch.cuda.get_rng_state()
    train(agent, options=OPTIONS_BY_LEARNER[agent], device=device)
    assert torch.equal(torch.get_rng_state(), cpu_state)
    assert torch.equal(torch.cuda.get_rng_state(), cuda_state)


@requires_cuda
@pytest.mark.parametrize("agent", OPTIONS_BY_LEARNER)
def test_cuda_checkpoint_evaluates_without_gpu(agent, tmp_path):
    path = str(tmp_path / "agent")
    train(agent, options=OPTIONS_BY_LEARNER[agent], device="cuda", out=path)
    code = f"""
import mar_gym, torch
assert not torch.cuda.is_available()
print(mar_gym.benchmarks.evaluate({{"agent": {path!r}}}, episodes=5)["agent"]["gap_ms"])
"""
    expected_gap_ms = mar_gym.benchmarks.evaluate({"agent": path}, episodes=5)["agent"]["gap_ms"]
    output = subprocess.check_output([sys.executable, "-c", code], env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})
    assert float(output) == expected_gap_ms
