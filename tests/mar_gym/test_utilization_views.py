"""Tests of the utilization that pictures, text renderings and `describe_scenario` show."""

import itertools
import re

import gymnasium
import numpy as np
import pytest
from matplotlib.collections import PolyCollection
from scipy.optimize import linprog

import mar_gym
from mar_gym.benchmarks import evaluate
from mar_gym.benchmarks.replay import iter_scenes
from mar_gym.problem.episodes import Episodes
from mar_gym.rendering.scene import Route, Scene
from mar_gym.rendering.utilization import compute_utilization_colors
from mar_gym.rendering.viewer import plot_scene
from mar_gym.scenarios.expected_utilization import draw_sample_episodes, estimate_utilization
from mar_gym.simulator.simulator import Simulator

# Each request sends 2 ms of frames from r0 to r1 and 0.5 ms of results back, and takes 3 ms on the processor.
TWO_ROUTER_FIELDS = {
    "topology": "grid:1x2",
    "edge_clouds": [1],
    "hot_spots": {"1": 0},
    "mobility": 0,
    "cores": 4,
    "requests": 10,
    "units": 20,
    "compute_mcycles": 20,
    "storage_mcycles": 10,
    "storage_mcycles_per_mb": 0,
    "frame_rate_hz": 20,
    "link_mbps": 400,
    "payload_kb": {"frame": 100, "result": 25},
}


def test_description_states_traffic_and_expected_utilization():
    description = mar_gym.describe_scenario(mar_gym.make_world(**TWO_ROUTER_FIELDS))
    assert "20 frames/s; payload: frame 100 kB, features 0 kB, result 25 kB; bandwidth: 400 Mbit/s" in description
    assert "a maximum of 60% on EC 0; balanced has 60%" in description
    assert "links: nearest has a mean of 25% and a maximum of 40% from '0' to '1'" in description
    assert "utilization" not in mar_gym.describe_scenario("paper")


def test_description_covers_families_and_traces(city_scenario_fields):
    family = mar_gym.make_world(frame_rate_hz=30, family={"networks": 2, "test_networks": 2, "routers": 8})
    assert mar_gym.describe_scenario(family).count("processors: nearest") == 2
    trace = mar_gym.make_world("sessions-queueing", slots=3, **city_scenario_fields)
    assert re.search(r"links: nearest has a mean of [1-9]", mar_gym.describe_scenario(trace))


@pytest.mark.parametrize("seed", range(4))
def test_balanced_utilization_equals_linear_program(seed):
    speeds_ghz = np.random.default_rng(seed).uniform(2, 20, (4, 2))
    edge_clouds = [{"router": ec, "compute_ghz": a, "storage_ghz": b} for ec, (a, b) in enumerate(speeds_ghz.tolist())]
    sampler = mar_gym.make_world(frame_rate_hz=30, edge_clouds=edge_clouds, storage_mcycles=10 * seed).samplers["train"]
    requests = draw_sample_episodes(sampler).instance.requests
    work_ghz = [30 * 0.03 * work.mean() for work in (requests.compute_mcycles, requests.storage_mcycles)]
    # The variables are the compute and the storage utilization of each EC, and then their maximum sum.
    served_ghz = np.c_[np.kron(np.eye(2), np.ones(4)) * speeds_ghz.T.ravel(), [0, 0]]
    solution = linprog(np.eye(9)[-1], np.c_[np.eye(4), np.eye(4), -np.ones(4)], np.zeros(4), served_ghz, work_ghz)
    assert estimate_utilization(sampler).balanced == pytest.approx(solution.fun)


def test_text_rendering_shows_utilization_and_own_delay():
    env = gymnasium.make(
        "mar_gym:MarPlacement-v0", scenario=mar_gym.make_world(**TWO_ROUTER_FIELDS), render_mode="ansi"
    )
    env.reset(seed=0)
    for _ in range(5):
        env.step(0)
    text = re.sub(r"\x1b\[\d+m|[█·]| (?= )", "", env.render()).replace("  ", " ")
    assert all(line in text for line in ("processor of EC 0 30%", "link r0 → r1 20%", "link r1 → r0 5%"))
    assert f"{2 + 3 / 0.7 + 2 / 0.8 + 0.5 / 0.95:.1f} ms" in text
    assert "route: frame r0 → r1; features r1; result r1 → r0" in text


def test_picture_colors_each_link_direction_on_its_right_side():
    simulator = Simulator(Episodes.from_instances([mar_gym.make_world(**TWO_ROUTER_FIELDS).instance()]))
    for _ in range(10):
        simulator.step(np.zeros(1, int))
    colorbar, axes = plot_scene(Scene.from_simulator(simulator, 0)).axes
    [arrows] = (collection for collection in axes.collections if isinstance(collection, PolyCollection))
    assert arrows.get_facecolor() == pytest.approx(compute_utilization_colors(np.array([0.1, 0.4])))
    result, frame = (path.vertices for path in arrows.get_paths())
    assert frame[0, 0] < frame[1, 0] and result[0, 0] > result[1, 0] and frame[:, 1].max() < result[:, 1].min()
    assert axes.texts[0].get_bbox_patch().get_facecolor() == pytest.approx(compute_utilization_colors(0.6))
    assert colorbar.get_ylabel() == "utilization"


def test_drawn_route_has_the_links_that_the_request_loads():
    instance = mar_gym.make_world("queueing", mobility=0).instance()
    network = instance.network
    for r, action in enumerate(range(37)):
        source, ecs = int(instance.requests.source[r]), divmod(action, 6) if action < 36 else None
        paths = Route(source, source, ecs, 0, "").find_paths(network)
        service_ms = instance.service_times.to_matrix(np.array([action]), np.array([r])).toarray()[0]
        expected = set(map(tuple, network.routes.links[service_ms[6:] > 0].tolist()))
        assert {link for path in paths for link in itertools.pairwise(path)} == expected


def test_replay_shows_the_utilization_of_each_slot():
    world = mar_gym.make_world("sessions-queueing", slots=3, requests=10)
    [result] = evaluate(["cfs"], world, episodes=1, optimum=False).agent_results
    instance = world.instance()
    expected = result.record.optional_columns["max_link_utilization"][instance.sessions.find_slot_starts()[:-1]]
    assert [scene.utilization[6:].max() for scene in iter_scenes(instance, result, None)] == pytest.approx(expected)
