"""Tests of TensorBoard logs, figures, maps and replays."""

import contextlib
import itertools
import json
import socket
import subprocess
import sys
import time
import urllib.request

import numpy as np
import pandas as pd
import pytest
from fixtures import write_file
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import mar_gym
from mar_gym.benchmarks import evaluate, run_study, save_replay
from mar_gym.benchmarks.replay import iter_scenes
from mar_gym.benchmarks.reporting.agent_styles import make_agent_styles
from mar_gym.benchmarks.reporting.event_writer import EventWriter
from mar_gym.benchmarks.reporting.figures import compute_axis_limits, render_figure
from mar_gym.benchmarks.studies.plots import iter_result_figures
from mar_gym.rendering.scene import Scene
from mar_gym.rendering.viewer import plot_scene


def fetch_json(url):
    """Return the JSON document at the local `url`, bypassing any proxy."""
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=10) as response:
        return json.load(response)


def wait_for_tensorboard_runs(server, plugin_url, expected_runs):
    """Poll `plugin_url` until the TensorBoard `server` lists exactly `expected_runs`, and return their scalar tags."""
    tags, deadline = {}, time.monotonic() + 60
    while set(tags) != expected_runs or not all("summary/mean_delay_ms" in run_tags for run_tags in tags.values()):
        assert time.monotonic() < deadline and server.poll() is None, tags
        time.sleep(0.1)
        with contextlib.suppress(OSError):  # The server is still starting.
            tags = fetch_json(f"{plugin_url}/scalars/tags")
    return tags


@pytest.mark.parametrize("load_fast", ["auto", "false"])
def test_running_tensorboard_shows_only_latest_results(load_fast, tmp_path):
    evaluate(["greedy", "cfs"], episodes=6, out=tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = f"--host 127.0.0.1 --port {port} --reload_interval 1 --load_fast {load_fast}".split()
    command = [sys.executable, "-m", "tensorboard.main", "--logdir", tmp_path / "tensorboard", *options]
    plugin_url = f"http://127.0.0.1:{port}/data/plugin"
    with subprocess.Popen(command) as server:
        try:
            tags = wait_for_tensorboard_runs(server, plugin_url, {"greedy", "cfs"})
            assert "episodes averaged" in tags["cfs"]["comparison/gap_ms"]["description"]
            experiment = fetch_json(f"{plugin_url}/hparams/experiment?request=%7B%7D")
            assert {hparam["name"] for hparam in experiment["hparamInfos"]} == {"agent", "kind", "gap_to"}
            assert "summary/gap_ms" in {metric["name"]["tag"] for metric in experiment["metricInfos"]}

            evaluation = evaluate(["greedy"], "congested", episodes=3, optimum=False, out=tmp_path)
            assert (
                "comparison/gap_ms"
                not in wait_for_tensorboard_runs(server, plugin_url, {"take-2/greedy"})["take-2/greedy"]
            )
            curve = fetch_json(f"{plugin_url}/scalars/scalars?run=take-2/greedy&tag=comparison/mean_delay_ms")
            assert [step for _, step, _ in curve] == [1, 2, 3]
            assert curve[-1][2] == pytest.approx(evaluation["greedy"]["mean_delay_ms"])
        finally:
            server.kill()


def test_add_histogram_writes_expected_bucket_counts(tmp_path):
    with EventWriter(tmp_path, tmp_path / "absent") as writer:
        writer.add_histogram("run", "delay", np.array([1.0, 1.5, 2.5, 5]), step=3)
    [event] = EventAccumulator(str(tmp_path / "run")).Reload().Histograms("delay")
    assert event.step == 3
    assert (event.histogram_value.bucket_limit, event.histogram_value.bucket) == ([1, 3, 5], [0, 3, 1])


def test_sweep_results_and_figure_use_swept_values_and_omit_failed_points(tmp_path):
    source = "def place(observation, mask, context):\n    assert context.network.cloud_penalty_ms != 1\n    return 0"
    write_file(tmp_path / "custom.py", source)
    agents = f'agents = [{{name = "{"long " * 30}", agent = "custom.py:place"}}, "greedy"]'
    study = write_file(tmp_path / "study.toml", f"{agents}\nepisodes = 3\nsweep.cloud_penalty_ms = [0.5, 1, 4, 2]")
    results = run_study(study, tmp_path / "out", workers=1)
    assert len(repr(results) + repr(results.panels)) < 600
    actual, expected = results.to_pandas(), pd.read_csv(tmp_path / "out/results.csv")
    assert list(actual) == list(expected)
    pd.testing.assert_frame_equal(actual[["agent", "gap_ms"]], expected[["agent", "gap_ms"]])
    [panel] = results.panels
    figure = dict(iter_result_figures(panel, make_agent_styles(panel.agent_kinds)))["gap"]
    render_figure(figure, "svg")
    [axes] = figure.axes
    custom_line, greedy_line = axes.lines
    assert custom_line.get_xdata().tolist() == [0.5, 1, 2, 4]
    assert np.isnan(custom_line.get_ydata()).tolist() == [False, True, False, False]
    assert greedy_line.get_color() == make_agent_styles({"greedy": "online"})["greedy"]["color"]
    assert axes.get_xlabel() == "cloud penalty (ms)" and figure.get_figwidth() == 3.5
    assert axes.get_position().width > 0.75


def test_compute_axis_limits_clips_wide_confidence_interval():
    assert compute_axis_limits(np.array([1.0, 2, 3]), np.array([0.1, 40, 0.1])) == pytest.approx((0.8, 3.2))


def test_edge_cloud_labels_do_not_overlap_and_stay_inside_axes():
    network = mar_gym.make_world(topology="grid:30x30", edge_clouds=[0, 1, 2, 58, 59, 899]).network
    [axes] = plot_scene(Scene(network, 0 * network.units, 0 * network.units)).axes
    boxes = [text.get_window_extent() for text in axes.texts]
    assert len(boxes) == 6
    assert not any(first.overlaps(second) for first, second in itertools.combinations(boxes, 2))
    assert all(axes.bbox.contains(*corner) for box in boxes for corner in box.corners())


@pytest.mark.parametrize("fields", [{"slots": 1}, {"slots": 8, "failure_rate": 0.2}], ids=["single-slot", "multi-slot"])
def test_replay_matches_evaluation_record(fields, tmp_path):
    world = mar_gym.make_world("sessions-failing", requests=8, **fields)
    [result] = evaluate(["always"], world, episodes=1, seed=2, optimum=False).agent_results
    scenes = list(iter_scenes(world.instance(seed=2), result, None))
    assert len(scenes) == 8 and all((scene.used_units <= scene.network.units).all() for scene in scenes)
    if fields["slots"] > 1:
        migration_count = sum(len(scene.users.migrations) for scene in scenes)
        assert migration_count == result.record.optional_columns["migrations"].sum() > 0
        assert any(not scene.network.units.all() for scene in scenes)
    else:
        assert [scene.used_units.sum() for scene in scenes] == [2, 4, 6, 8, 10, 12, 14, 16]
    save_replay(["always", "never"], tmp_path / "replay.gif", world, pictures=3)
    with Image.open(tmp_path / "replay.gif") as animation:
        assert (animation.n_frames, animation.size) == (3, (800, 320))
