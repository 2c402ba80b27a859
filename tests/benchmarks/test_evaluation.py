"""`evaluate`: its metrics, its scheduling of jobs, and the files that it writes."""

import json
import time
from unittest.mock import Mock

import duckdb
import numba
import numpy as np
import pytest
from fixtures import TINY_OPTIONS, read_csv_rows, write_file
from scipy import stats
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import mar_gym
from mar_gym.agents.evaluation.episode_sets import EpisodeSet
from mar_gym.agents.evaluation.jobs import JobRunner
from mar_gym.agents.evaluation.rollout_jobs import make_optimum_spec
from mar_gym.agents.registry import find_agent, load_checkpoint
from mar_gym.agents.training.validation import Validator
from mar_gym.benchmarks import evaluate
from mar_gym.benchmarks.evaluation.agent_configs import AgentRunConfig
from mar_gym.benchmarks.evaluation.evaluator import EvaluationConfig, run_evaluations
from mar_gym.benchmarks.evaluation.statistics import Estimate, estimate_mean, pool_estimates
from mar_gym.benchmarks.reporting.tables import Table


class FixedLearner:
    def __init__(self, action=0):
        self.action = action

    def train(self, context, run):
        if self.action < 0:
            raise ValueError("training diverged")
        return self

    def place(self, observation, mask):
        return self.action


@pytest.fixture(autouse=True)
def small_validation_set(monkeypatch):
    monkeypatch.setattr("mar_gym.agents.training.validation._VALIDATION_SIZE", 1000)


def test_evaluate_metrics_match_direct_computation():
    world = mar_gym.make_world("congested", requests=(20, 34), deadline_ms=45)
    evaluation = evaluate(["rands", "optim"], world, episodes=25)
    record, optimum = (result.record for result in evaluation.agent_results)
    episode_ends = np.cumsum(record.request_counts)[:-1]
    means_ms, optimal_means_ms = (
        np.array([episode.mean() for episode in np.split(delay_ms, episode_ends)])
        for delay_ms in (record.delay_ms, optimum.delay_ms)
    )
    gaps_ms, actions, optimal_actions = means_ms - optimal_means_ms, record.final_action, optimum.final_action
    is_at_edge = (actions < 36) & (optimal_actions < 36)
    ecs, optimal_ecs = (np.concatenate(divmod(values[is_at_edge], 6)) + 1 for values in (actions, optimal_actions))
    expected = {
        "mean_delay_ms": means_ms.mean(),
        "gap_ms": gaps_ms.mean(),
        "gap_ci95_ms": list(stats.ttest_1samp(gaps_ms, 0).confidence_interval()),
        "p95_delay_ms": np.percentile(record.delay_ms, 95),
        "share_split": ((actions < 36) & (actions // 6 != actions % 6)).mean(),
        "share_backup": (record.outcome == 1).mean(),
        "share_cloud": (actions == 36).mean(),
        "share_over_deadline": (record.delay_ms > 45).mean(),
        "accuracy": (actions == optimal_actions)[is_at_edge].mean(),
        "rmse_ec": np.sqrt(((ecs - optimal_ecs) ** 2).mean()),
        "delta_ec": np.abs(ecs - optimal_ecs).sum() / optimal_ecs.sum(),
        "r2_ec": 1 - ((ecs - optimal_ecs) ** 2).sum() / ((optimal_ecs - optimal_ecs.mean()) ** 2).sum(),
        "delta_class": np.abs(actions - optimal_actions)[is_at_edge].sum() / (optimal_actions[is_at_edge] + 1).sum(),
    }
    for key, value in expected.items():
        assert evaluation["rands"][key] == pytest.approx(value), key
    assert (evaluation["optim"]["gap_ms"], evaluation["optim"]["gap_reference"]) == (0, "optimum")


def test_metric_lower_is_better_flag_ranks_optimum_above_random_agent():
    evaluation = evaluate(["optim", "rands"], episodes=4)
    directions = {metric.key: metric.lower_is_better for metric in evaluation.agent_results[0].metrics}
    for key in "mean_cost_ms", "p95_delay_ms", "gap_ms", "accuracy", "rmse_ec", "delta_class", "r2_ec":
        assert directions[key] is (evaluation["optim"][key] < evaluation["rands"][key]), key


def test_evaluate_uses_lower_bound_as_gap_reference_for_unproven_optimum():
    world = mar_gym.make_world("tight-cache")
    instances = next(EpisodeSet.from_world(world, "test", 2, 0).iter_chunks())
    solutions = [mar_gym.solvers.solve(instance, "search") for instance in instances]
    mean_cost_ms, bound_ms = np.mean([(plan.mean_cost_ms, plan.lower_bound_ms) for plan in solutions], axis=0)
    assert mean_cost_ms > bound_ms + 0.01
    evaluation = evaluate(["optim", "greedy"], world, episodes=2, solver="search")
    for name in "optim", "greedy":
        summary = evaluation[name]
        assert summary["gap_reference"] == "bound"
        assert summary["gap_ms"] == pytest.approx(summary["mean_cost_ms"] - bound_ms)
        assert summary["gap_to_best_plan_ms"] == pytest.approx(summary["mean_cost_ms"] - mean_cost_ms, abs=1e-9)
    assert "gap to bound" in str(evaluation)


def test_evaluate_solves_each_episode_once(monkeypatch):
    solve = Mock(wraps=mar_gym.solvers.solve)
    monkeypatch.setattr("mar_gym.agents.planners.solve", solve)
    evaluate(["optim", "greedy", "cfs"], episodes=7, pool=mar_gym.Pool(1))
    assert solve.call_count == 7


def test_run_evaluations_submits_all_jobs_in_one_batch(monkeypatch):
    task_counts, run_tasks = [], mar_gym.Pool.run_tasks

    def record_task_count(pool, tasks, *arguments):
        task_counts.append(len(tasks))
        return run_tasks(pool, tasks, *arguments)

    monkeypatch.setattr(mar_gym.Pool, "run_tasks", record_task_count)
    agents = [AgentRunConfig("cfs", find_agent("cfs"))]
    worlds = [mar_gym.make_world(requests=request_count) for request_count in (2, 3, 2)]
    configs = [
        EvaluationConfig(EpisodeSet.from_world(world, "test", 2, 0), agents, make_optimum_spec()) for world in worlds
    ]
    results = run_evaluations(configs, JobRunner(mar_gym.Pool(1)))
    assert [len(result.agent_results[0].record.delay_ms) for result in results] == [4, 6, 4]
    assert task_counts == [6]  # Each of the two distinct worlds has an optimum, a rollout and a timing job.


def test_failed_training_does_not_affect_other_agents():
    agents = {"failing": FixedLearner(-1), "learner": FixedLearner(7), "cfs": "cfs"}
    evaluation = evaluate(agents, mar_gym.make_world(requests=2), episodes=1)
    assert list(evaluation.failures) == ["failing"] and "training diverged" in evaluation.failures["failing"]
    assert ["error" in entry for entry in evaluation.summary["agents"]] == [True, False, False]
    assert evaluation.agent_results[0].record.final_action.tolist() == [7, 7]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"agents": "greedy"}, "agents must be a non-empty list or mapping"),
        ({"episodes": 0}, "episodes must be >= 1, got 0"),
        ({"seed": -1}, "seed must be >= 0"),
        ({"requests": 30}, "requests must be 'parquet' or 'csv', got 30"),
        ({"requests": "csv"}, "requires an output directory"),
        ({"instances": []}, "at least one instance"),
        ({"instances": [], "episodes": 3}, "episodes=3 cannot be combined with instances"),
        ({"optimum": False, "solver": "search"}, "no effect without the optimum"),
    ],
)
def test_evaluate_rejects_invalid_argument(arguments, message):
    with pytest.raises(mar_gym.InputError, match=message):
        evaluate(**{"agents": ["greedy"]} | arguments)


def test_evaluate_results_are_independent_of_chunk_size_and_instance_source(
    tmp_path, monkeypatch, city_scenario_fields
):
    world, agents = mar_gym.make_world(**city_scenario_fields | {"requests": (3, 8)}), ["rands", "util", "fact"]
    mar_gym.write_instances(world, 12, tmp_path / "instances")
    expected, stored = evaluate(agents, world, episodes=12), evaluate(agents, instances=tmp_path / "instances")
    monkeypatch.setattr("mar_gym.agents.evaluation.episode_sets._CHUNK_EPISODES", 5)
    for actual in stored, evaluate(agents, world, episodes=12):
        for name in agents:
            for key in "mean_delay_ms", "realised_delay_ms", "gap_ci95_ms":
                assert actual[name][key] == pytest.approx(expected[name][key], abs=1e-9)


def test_realised_delay_uses_the_actual_destination(city_scenario_fields):
    world = mar_gym.make_world(**city_scenario_fields)
    instance, network = world.instance(), world.network
    summary = evaluate({"first": lambda observation, mask: 0}, instances=[instance.select_requests(slice(3))])["first"]
    requests = instance.requests.select_rows(slice(3))
    propagation_ms = network.to_ec_ms[requests.source, 0] + network.to_ec_ms[requests.moved_to, 0]
    processing_ms = (requests.compute_mcycles + requests.storage_mcycles) / network.compute_ghz[0]
    assert summary["realised_delay_ms"] == pytest.approx((propagation_ms + processing_ms).mean())


def test_output_files_and_tensorboard_runs_match_the_summary(tmp_path):
    world = mar_gym.make_world(topology=write_file(tmp_path / "net.csv", "source,target\n=cmd(),b\n"), edge_clouds=2)
    agents, out = {"greedy": "greedy", "lstm": "lstm", "../up": "cfs"}, tmp_path / "out"
    evaluation = evaluate(agents, world, episodes=6, seed=3, out=out, options={"lstm": TINY_OPTIONS["lstm"]})
    summary = json.loads((out / "summary.json").read_text())
    assert (summary["seed"], summary["scenario"]["edge_clouds"]) == (3, 2)
    assert summary["versions"]["mar-gym"] == mar_gym.__version__
    gaps_ms = [float(row["gap_ms"]) for row in read_csv_rows(out / "episodes.csv") if row["agent"] == "lstm"]
    assert np.mean(gaps_ms) == pytest.approx(summary["agents"][1]["gap_ms"])
    assert read_csv_rows(out / "edge_clouds.csv")[0]["router"] == "'=cmd()"
    reloaded = evaluate([out / "checkpoints/lstm.safetensors"], world, episodes=6, seed=3)
    assert reloaded["lstm"]["gap_ms"] == np.mean(gaps_ms)
    for name, run in zip(agents, ["greedy", "lstm", "up"], strict=True):
        events = EventAccumulator(str(out / "tensorboard" / run)).Reload()
        assert events.Scalars("comparison/gap_ms")[-1].value == pytest.approx(evaluation[name]["gap_ms"])
        assert events.Tags()["images"] and events.Tags()["histograms"]
        assert "_hparams_/session_start_info" in events.PluginTagToContent("hparams")
        assert ("validation/gap_ms" in events.Tags()["scalars"]) == (run != "up")

    evaluate(["util"], episodes=2, out=out)
    assert [run.name for run in out.glob("tensorboard/*/*")] == ["util"]
    assert json.loads((out / "previous/1/summary.json").read_text()) == summary


def test_estimate_mean_has_nominal_coverage_for_correlated_samples():
    rng, time_s, covered = np.random.default_rng(0), np.repeat(np.arange(40.0), 10), np.zeros(4)
    for _ in range(300):
        correlated = np.repeat(rng.normal(size=8), 50) + rng.normal(size=400)
        seeded = rng.normal(size=(3, 1)) + rng.normal(size=400)
        estimates = (
            estimate_mean(correlated, time_s),
            estimate_mean(seeded),
            estimate_mean(correlated),
            estimate_mean(seeded[0]),
        )
        covered += [abs(estimate.mean) <= estimate.half_width for estimate in estimates]
    assert covered[:2] / 300 == pytest.approx([0.95, 0.95], abs=0.04)
    assert covered[2:].max() / 300 < 0.5  # These two intervals ignore the correlation.


def test_pool_estimates_uses_t_interval_for_small_samples():
    pooled = pool_estimates([Estimate(1.0, 0), Estimate(2.0, 0), Estimate(3.0, 0)])
    assert pooled == pytest.approx((2, 4.3027 / 3**0.5), abs=1e-3)
    assert estimate_mean(np.array([1.0])).get_interval() is None


def test_tables_escape_special_characters():
    table = Table(["agent", "gap"], [["a_b|<i>&$\x1b", "1 ± 2"]])
    assert r"a\_b\|\<i\>\&\$" in table.to_markdown()
    assert r"a\_b$|$$<$i$>$\&\$" in table.to_latex()
    assert "\x1b" not in table.to_text()


def test_decision_time_excludes_kernel_compilation():
    elapsed_s = []

    class CompilingPlanner:
        def plan(self, instance):
            started = time.perf_counter()
            plan = numba.njit(lambda size: np.zeros(size, np.int64))(len(instance.requests))
            elapsed_s.append(time.perf_counter() - started)
            return plan

    [result] = evaluate([CompilingPlanner()], episodes=1, optimum=False).agent_results
    assert 0 < result.record.decision_s @ result.record.request_counts < elapsed_s[0] / 2


def test_lstm_masked_without_lstm_saves_its_checkpoint_and_curves(tmp_path):
    first = evaluate(["lstm-masked"], episodes=4, out=tmp_path, options={"lstm-masked": TINY_OPTIONS["lstm"]})
    baselines = {f"{name} (baseline)" for name in ("cfs", "util", "greedy", "price")}
    assert {run.name for run in (tmp_path / "tensorboard").iterdir()} == {"lstm-masked", *baselines}
    [logged] = EventAccumulator(str(tmp_path / "tensorboard/lstm-masked")).Reload().Scalars("validation/gap_ms")
    path = tmp_path / "checkpoints/lstm-masked.safetensors"
    checkpoint = load_checkpoint(path)
    expected_gap_ms = Validator(mar_gym.make_world(), None)(mar_gym.agents.load_agent(path))
    assert [logged.value, checkpoint.metadata["validation_gap_ms"]] == pytest.approx([expected_gap_ms] * 2)
    assert checkpoint.to_variant("lstm").metadata["validation_gap_ms"] > expected_gap_ms + 1
    for _ in range(2):  # An evaluation into the same directory must leave the checkpoint in place.
        repeated = evaluate([path], episodes=4, out=tmp_path)
        assert repeated["lstm-masked"]["gap_ms"] == first["lstm-masked"]["gap_ms"]


@pytest.mark.parametrize("row_format", ["csv", "parquet"])
def test_request_rows_contain_the_agent_type_and_source(row_format, tmp_path):
    world = mar_gym.make_world(
        "sessions-mixed", slots=3, units=8, frames=mar_gym.PRESETS["frames"]["frames"], accuracy_ms=100
    )
    evaluate({"=custom": "rands", "myopic": "myopic"}, world, episodes=4, out=tmp_path, requests=row_format)
    rows = duckdb.sql(f"SELECT * FROM '{tmp_path / f'requests.{row_format}'}'")
    assert {name for (name,) in rows["agent"].fetchall()} == {
        "'=custom" if row_format == "csv" else "=custom",
        "myopic",
    }
    assert {name for (name,) in rows["request_type"].fetchall()} == {
        entry.name for entry in world.scenario.request_types
    }
    sources = rows.filter("agent = 'myopic' AND episode = 0")["source"].fetchall()
    assert [source for (source,) in sources] == world.instance().requests.source.tolist()
    assert set(rows.filter("outcome = 'cloud'")["compute_ec"].fetchall()) == {(None,)}
    tags = EventAccumulator(str(tmp_path / "tensorboard/myopic")).Reload().Tags()["scalars"]
    assert {"cost_ms", "load", "migrations_per_request"} <= {tag.partition("/")[2] for tag in tags if "slot" in tag}


def test_build_table_omits_columns_unused_by_scenario():
    headers = {
        preset: set(evaluate(["greedy"], preset, episodes=1, optimum=False).build_table().header)
        for preset in ("paper", "frames", "sessions", "sessions-failing")
    }
    assert headers["frames"] - headers["paper"] == {"cost", "delay", "accuracy", "pixels"}
    assert headers["sessions"] - headers["paper"] == {"cost", "delay", "migration", "moves"}
    assert headers["sessions-failing"] - headers["sessions"] == {"forced", "outage"}


def test_evaluate_accepts_paths_in_a_list_of_instances(tmp_path):
    paths = mar_gym.write_instances("paper", 3, tmp_path)
    items = [paths[0], str(paths[1]), mar_gym.load_instance(paths[2])]
    actual, expected = (evaluate(["cfs"], instances=source, optimum=False)["cfs"] for source in (items, tmp_path))
    assert actual["mean_delay_ms"] == expected["mean_delay_ms"]
    with pytest.raises(mar_gym.InputError, match=r"instances\[1\] must be an Instance or the path .*, got 7"):
        evaluate(["cfs"], instances=[paths[0], 7])
