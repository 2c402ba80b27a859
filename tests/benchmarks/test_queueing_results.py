"""Tests of the metrics, files, TensorBoard logs and studies of scenarios with a payload or a frame rate."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from fixtures import write_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import mar_gym
from mar_gym.agents.evaluation.episode_sets import EpisodeSet
from mar_gym.benchmarks import evaluate, run_study
from mar_gym.benchmarks.demo import list_demo_agents
from mar_gym.benchmarks.evaluation.metrics import UTILIZATION_KEYS
from mar_gym.benchmarks.reporting.score_tables import build_solution_table
from mar_gym.benchmarks.studies import report
from mar_gym.problem.network import Payload

TRANSMISSION_FIELDS = {"payload_kb": {"frame": 100}, "link_mbps": 100}
PROCESSOR_KEYS = {"queueing_ms", "share_overloaded", "mean_processor_utilization", "max_processor_utilization"}
LOAD_KEYS = {"transmission_ms", *PROCESSOR_KEYS, *UTILIZATION_KEYS}


@pytest.mark.parametrize(
    ("fields", "expected_keys"),
    [
        ({}, set()),
        (TRANSMISSION_FIELDS, {"transmission_ms"}),
        ({"frame_rate_hz": 30}, PROCESSOR_KEYS),
        ({"frame_rate_hz": 30, **TRANSMISSION_FIELDS}, LOAD_KEYS),
    ],
)
def test_load_metrics_appear_only_where_defined(fields, expected_keys):
    world = mar_gym.make_world(requests=5, **fields)
    evaluation = evaluate(["cfs"], world, episodes=2, optimum=False)
    assert LOAD_KEYS & evaluation["cfs"].keys() == expected_keys
    assert ("transmission" in str(evaluation)) == ("transmission_ms" in expected_keys)
    assert (
        ("processor max" in str(evaluation))
        == ("load-blind" in list_demo_agents(world))
        == bool(world.network.frame_rate_hz)
    )


def test_outputs_equal_recomputation_from_service_times(tmp_path):
    types = [{"name": "light", "share": 0.7}, {"name": "heavy", "share": 0.3, "compute_mcycles": 60}]
    world = mar_gym.make_world("sessions-queueing", slots=3, requests=30, failure_rate=0.2, request_types=types)
    summary = evaluate(["cfs"], world, episodes=3, optimum=False, out=tmp_path, requests="csv")["cfs"]
    rows, utilization = pd.read_csv(tmp_path / "requests.csv"), np.zeros((3, 3, 6 + world.network.directed_links))
    for (episode, slot), slot_rows in rows.groupby(["episode", "slot"]):
        instance, requests = world.instance(episode), slot_rows.request.to_numpy()
        service_ms = instance.service_times.to_matrix(slot_rows.final_action.to_numpy(), requests).toarray()
        utilization[episode, slot] = load = service_ms.sum(axis=0) * 0.03
        queueing_ms = service_ms @ np.where(load > 0.9, 9 + 100 * (load - 0.9), load / (1 - load))
        idle_ms = instance.select_requests(requests).costs.evaluate_actions(slot_rows.final_action.to_numpy())
        assert slot_rows.delay_ms.tolist() == pytest.approx(idle_ms + queueing_ms)
        assert slot_rows.queueing_ms.tolist() == pytest.approx(queueing_ms)
        assert slot_rows.transmission_ms.tolist() == pytest.approx(service_ms[:, 6:].sum(axis=1))
        assert slot_rows.overloaded.tolist() == (service_ms @ (load > 0.9) > 0).tolist()
    assert 0 < rows.overloaded.mean() < 1 and rows.groupby(["episode", "slot"]).size().nunique() > 1

    events = EventAccumulator(str(tmp_path / "tensorboard" / "cfs")).Reload()
    processors, links = utilization[..., :6], utilization[..., 6:]
    slot_values = processors.mean(axis=2), processors.max(axis=2), links.mean(axis=2), links.max(axis=2)
    for key, values in zip(UTILIZATION_KEYS, slot_values, strict=True):
        assert summary[key] == pytest.approx(values.mean())
        assert [event.value for event in events.Scalars(f"each_slot/{key}")] == pytest.approx(values.mean(axis=0))
    for key in "queueing_ms", "transmission_ms":
        assert summary[key] == pytest.approx(rows.groupby("episode")[key].mean().mean())
        assert events.Scalars(f"comparison/{key}")[-1].value == pytest.approx(summary[key])
    assert summary["p95_delay_ms"] == pytest.approx(rows.delay_ms.quantile(0.95))
    assert summary["share_overloaded"] == pytest.approx(rows.overloaded.mean())
    assert summary["share_overloaded/heavy"] == pytest.approx(rows.overloaded[rows.request_type == "heavy"].mean())
    curve = [event.value for event in events.Scalars("each_slot/share_overloaded")]
    assert curve == pytest.approx(rows.groupby("slot").overloaded.mean().tolist())
    for name, values in ("edge_clouds", processors), ("links", links):
        assert pd.read_csv(tmp_path / f"{name}.csv").mean_utilization.tolist() == pytest.approx(
            values.mean(axis=(0, 1))
        )


def test_instances_that_differ_in_traffic_are_evaluated_separately(tmp_path):
    world = mar_gym.make_world("queueing", requests=10)
    instance, network = world.instance(), world.network
    networks = [
        network,
        replace(network, frame_rate_hz=60),
        replace(network, payload_kb=Payload(frame=100, features=25, result=80)),
        replace(network, topology=replace(network.topology, link_mbps=network.topology.link_mbps / 2)),
        replace(network, frame_rate_hz=0, payload_kb=Payload()),
    ]
    instances = [replace(instance, network=variant) for variant in networks]
    groups = EpisodeSet.from_instances(instances, 0, world).groups
    assert [group.context.demand is not None for group in groups] == [True, False, False, False, False]
    assert len({EpisodeSet.from_instances([item], 0).fingerprint for item in instances}) == 5

    evaluation = evaluate(["cfs"], instances=instances, optimum=False, out=tmp_path, requests="csv")
    episodes = pd.read_csv(tmp_path / "episodes.csv")
    assert episodes.mean_delay_ms.nunique() == 5
    assert episodes.mean_processor_utilization[1] == pytest.approx(2 * episodes.mean_processor_utilization[0])
    assert episodes.transmission_ms[3] == pytest.approx(2 * episodes.transmission_ms[0])
    assert episodes.queueing_ms.isna().tolist() == [False] * 4 + [True]
    assert evaluation["cfs"]["queueing_ms"] == pytest.approx(episodes.queueing_ms.mean())


@pytest.mark.parametrize("fields", [{"frame_rate_hz": 31}, {"link_mbps": 401}, {"payload_kb": {"result": 51}}])
def test_traffic_fields_change_the_cache_key(fields):
    worlds = mar_gym.make_world("queueing"), mar_gym.make_world("queueing", **fields)
    assert len({EpisodeSet.from_world(world, "test", 1, 0).fingerprint for world in worlds}) == 2


def test_bandwidths_of_a_topology_file_change_the_cache_key(tmp_path):
    fingerprints = set()
    for mbps in 100, 200:
        topology = write_file(tmp_path / "links.csv", f"source,target,delay_ms,bandwidth_mbps\na,b,1,{mbps}\n")
        world = mar_gym.make_world(topology=topology, edge_clouds=1, payload_kb={"frame": 100})
        fingerprints.add(EpisodeSet.from_world(world, "test", 1, 0).fingerprint)
    assert len(fingerprints) == 2


def test_unproven_optimum_reports_gap_to_bound_and_utilization():
    world = mar_gym.make_world("queueing")
    evaluation = evaluate(["optim", "greedy"], world, episodes=1)
    optim, greedy = evaluation["optim"], evaluation["greedy"]
    assert "gap to bound" in str(evaluation) and optim["gap_reference"] == "bound"
    assert 0 < optim["gap_ms"] < greedy["gap_ms"] and optim["gap_to_best_plan_ms"] == 0
    assert greedy["mean_delay_ms"] - greedy["gap_ms"] == pytest.approx(evaluation.optimum.bound_ms[0])
    table = build_solution_table(world.instance(), mar_gym.solvers.solve(world.instance()))
    assert (
        max(row[table.header.index("utilization")] for row in table.rows) == f"{optim['max_processor_utilization']:.1%}"
    )


def test_study_of_frame_rate_reports_queueing_where_defined(tmp_path, monkeypatch):
    monkeypatch.setattr(report, "_write_figures", lambda *arguments: {})
    text = (
        'scenarios = ["queueing"]\nagents = ["cfs"]\nepisodes = 2\nset.requests = 4\nsweep.frame_rate_hz = [0, 30, 60]'
    )
    run_study(write_file(tmp_path / "study.toml", text), tmp_path / "out", pool=mar_gym.Pool(1))
    results = pd.read_csv(tmp_path / "out" / "results.csv")
    assert np.isnan(results.queueing_ms[0]) and 0 < results.queueing_ms[1] < results.queueing_ms[2]
    assert results.transmission_ms.notna().all()
    page = (tmp_path / "out" / "report.html").read_text(encoding="utf-8")
    assert "max link utilization (%) by frame rate (Hz)" in page and "<dt>overloaded</dt>" in page
