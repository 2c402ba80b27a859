"""Evaluation on local worker processes and on a Ray cluster."""

import os
import shutil
import socket

import pytest
from fixtures import TINY_OPTIONS, write_file

import mar_gym
from mar_gym import Pool
from mar_gym.agents.registry import find_agent
from mar_gym.benchmarks import evaluate
from mar_gym.common.parallel import translate_ray_error

# This agent reads a data file, imports a module, and kills the first worker that it runs on.
CRASHING_AGENT_SOURCE = """
import os
from pathlib import Path

import helper

DATA_FILES = ["data/action.txt"]
ACTION = int((Path(__file__).parent / "data/action.txt").read_text())

def place(observation, mask, rng):
    if os.getpid() != {driver} and not Path({marker!r}).exists():
        Path({marker!r}).touch()
        os.kill(os.getpid(), 9)
    return (ACTION + helper.SHIFT + rng.integers(2)) % len(mask)
"""


@pytest.fixture
def ray_address(monkeypatch):
    # Ray stays on loopback only with this setting, and without its dashboard, which probes for cloud providers.
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setattr("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False)
    monkeypatch.setattr("ray._private.node.Node.start_api_server", lambda *arguments, **options: None)
    import ray
    from ray.cluster_utils import Cluster

    cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 2, "node_ip_address": "127.0.0.1"})
    yield cluster.address
    ray.shutdown()
    cluster.shutdown()


@pytest.mark.parametrize("backend", ["local", "ray"])
def test_pool_runs_without_input_files_and_recovers_from_worker_crash(
    backend, request, city_scenario_fields, tmp_path, monkeypatch
):
    monkeypatch.setattr("mar_gym.agents.evaluation.episode_sets._CHUNK_EPISODES", 5)
    pool = Pool(2) if backend == "local" else Pool(ray=request.getfixturevalue("ray_address"))
    directory, crash_marker = tmp_path / "agent", tmp_path / "crashed"
    write_file(directory / "data/action.txt", "4")
    write_file(directory / "helper.py", "SHIFT = 1")
    write_file(directory / "agent.py", CRASHING_AGENT_SOURCE.format(driver=os.getpid(), marker=str(crash_marker)))
    world = mar_gym.make_world(**city_scenario_fields)
    # The crash comes before the training, so that the restarted workers do not import torch a second time.
    agent_lists = [find_agent(f"{directory}/agent.py:place"), "rands"], ["lstm"]
    options = {}, {"lstm": TINY_OPTIONS["lstm"]}

    def compute_gaps_ms(pool):
        evaluations = [
            evaluate(agents, world, episodes=8, options=agent_options, pool=pool)
            for agents, agent_options in zip(agent_lists, options, strict=True)
        ]
        results = [result for evaluation in evaluations for result in evaluation.agent_results]
        return [result.episode_metrics["gap_ms"].tolist() for result in results]

    expected = compute_gaps_ms(Pool(1))
    assert len(expected) == 3
    shutil.rmtree(directory)
    city_scenario_fields["trace"].unlink()
    city_scenario_fields["topology"].unlink()
    assert compute_gaps_ms(pool) == expected
    assert crash_marker.exists()
    assert mar_gym.agents.label(world, 8, pool=pool).fingerprint == mar_gym.agents.label(world, 8).fingerprint


def test_evaluate_rejects_unreachable_ray_address():
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        with pytest.raises(mar_gym.InputError, match="cannot connect to Ray"):
            evaluate(["greedy"], episodes=2, pool=Pool(ray=f"127.0.0.1:{bound_socket.getsockname()[1]}"))


def test_pool_rejects_ray_address_that_starts_a_cluster(monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "local")
    for address in "local", "auto":
        with pytest.raises(mar_gym.InputError, match="would start a cluster"):
            Pool(ray=address)


def test_translate_ray_error_converts_only_cluster_errors():
    from ray import exceptions

    assert "ran out of memory" in str(translate_ray_error(exceptions.OutOfMemoryError("killed")))
    assert "node failed" in str(translate_ray_error(exceptions.NodeDiedError("gone")))
    assert translate_ray_error(task_error := exceptions.RayError("task failed")) is task_error
