"""Each reported metric equals a direct recomputation from the rows of `--requests`."""

import math
import random
from pathlib import Path
from statistics import fmean

import numpy as np
import pandas as pd
import pytest
from fixtures import format_csv, format_sites_csv, generate_trace_rows, write_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from mar_gym import make_world
from mar_gym.benchmarks import evaluate

pytestmark = pytest.mark.usefixtures("working_directory")

FRAMES = [
    {"pixels": 200, "work": 0.4, "upload_ms": 1, "accuracy": 0.6},
    {"pixels": 400, "work": 1, "upload_ms": 3, "accuracy": 0.8},
]
TYPES = [{"name": "common", "share": 0.85}, {"name": "rare", "share": 0.15, "compute_mcycles": 50, "deadline_ms": 45}]
# For each per-request metric: its column, and whether episodes (rather than requests) have equal weight.
MEAN_METRICS = {
    "mean_cost_ms": ("cost_ms", True),
    "mean_delay_ms": ("delay_ms", True),
    "realised_delay_ms": ("realised_ms", True),
    "migration_ms": ("migration_ms", True),
    "outage_ms": ("outage_ms", True),
    "frame_accuracy": ("frame_accuracy", True),
    "gap_ms": ("gap_ms", True),
    "gap_to_best_plan_ms": ("gap_ms", True),
    "migrations_per_request": ("migrations", False),
    "forced_migrations_per_request": ("forced", False),
    "mean_frame_pixels": ("frame_pixels", False),
    "share_frame_200": ("is_200", False),
    "share_frame_400": ("is_400", False),
    "share_split": ("is_split", False),
    "share_backup": ("is_backup", False),
    "share_cloud": ("is_cloud", False),
    "share_over_deadline": ("late", False),
}


def draw_scenario_fields(seed):
    """Return scenario fields with a random combination of optional features, determined by `seed`.

    In a family, request types and frames are each enabled in only two of the three variants.
    """
    rng, features = random.Random(seed), []
    if rng.random() < 0.6:
        features.append({"slots": 3} | ({"failure_rate": 0.3} if rng.random() < 0.6 else {}))
    if rng.random() < 0.6:
        features.append({"request_types": TYPES})
    if rng.random() < 0.6:
        features.append({"frames": FRAMES, "accuracy_ms": rng.choice([60, 90]), "late_penalty_ms": 5})
    fields = {"edge_clouds": 3, "units": 3, "requests": [2, 6], "deadline_ms": 35}
    if seed % 3 == 0:
        variants = [{"requests": 2}, {"requests": [3, 7]}, {}]
        for feature in features:
            for target in [fields] if "slots" in feature else rng.sample(variants, 2):
                target |= feature
        return fields | {"family": {"networks": 3, "test_networks": 3, "routers": 8, "variants": variants}}
    if seed % 3 == 1:
        fields["topology"] = write_file("sites.csv", format_sites_csv())
        fields["trace"] = write_file("trace.csv", format_csv("user,time,site", generate_trace_rows()))
    return fields | {name: value for feature in features for name, value in feature.items()}


def read_agent_request_rows(agent, episode_counts):
    """Return the rows of `agent` in requests.csv, with network index, optimal action and `MEAN_METRICS` columns.

    `episode_counts` contains the number of episodes of each network.
    """
    all_rows = pd.read_csv("out/requests.csv")
    rows, optimum = (all_rows[all_rows.agent == name].reset_index(drop=True) for name in (agent, "optim"))
    rows["network"] = np.repeat(range(len(episode_counts)), episode_counts)[rows.episode]
    rows["gap_ms"] = rows.cost_ms - optimum.cost_ms
    rows["is_cloud"], rows["is_backup"] = rows.outcome == "cloud", rows.outcome == "backup"
    rows["is_split"] = ~rows.is_cloud & (rows.compute_ec != rows.storage_ec)
    for pixels in (200, 400) if "frame_pixels" in rows else ():
        rows[f"is_{pixels}"] = (rows.frame_pixels == pixels).astype(float).where(rows.frame_pixels.notna())
    return rows.join(optimum[["final_action", "compute_ec", "storage_ec"]].add_prefix("optimum_"))


def compute_network_metric(key, rows):
    """Return the metric `key` of one network's `rows`, or None where it is undefined."""
    name, _, type_name = key.partition("/")
    if name == "p95_delay_ms":
        return rows.delay_ms.quantile(0.95)
    if name in MEAN_METRICS:
        column, is_by_episode = MEAN_METRICS[name]
        if column not in rows:
            return None
        weights = 1 / rows.groupby("episode").episode.transform("size") if is_by_episode else np.ones(len(rows))
        is_selected = rows[column].notna() & (rows.request_type == type_name if type_name else True)
        return np.average(rows[column][is_selected], weights=weights[is_selected]) if is_selected.any() else None
    rows = rows.dropna(subset=["compute_ec", "optimum_compute_ec"])
    statistic, _, subject = name.partition("_")
    columns = ["compute_ec", "storage_ec"] if subject == "ec" else ["final_action"]
    actual, optimal = (rows[[prefix + column for column in columns]].to_numpy().ravel() for prefix in ("", "optimum_"))
    if rows.empty or (statistic == "r2" and not optimal.var()):
        return None
    match statistic:
        case "accuracy":
            return np.mean(actual == optimal)
        case "rmse":
            return math.dist(actual, optimal) / math.sqrt(len(actual))
        case "delta":
            return abs(actual - optimal).sum() / (optimal + 1).sum()
        case "r2":
            return 1 - np.mean((actual - optimal) ** 2) / optimal.var()
    raise AssertionError(f"no recomputation for the metric {key}")


@pytest.mark.parametrize("seed", range(12))
def test_metrics_equal_a_recomputation_from_the_request_rows(seed):
    agents = ["optim", "rands"]
    evaluation = evaluate(
        agents, make_world(**draw_scenario_fields(seed)), episodes=7, seed=seed, out="out", requests="csv"
    )
    summary = evaluation["rands"]
    assert summary["gap_reference"] == "optimum"
    rows = read_agent_request_rows(
        "rands", [network["episodes"] for network in summary.get("networks", [{"episodes": 7}])]
    )
    for metric in evaluation.agent_results[0].metrics:
        if metric.averaging != "decisions":
            values = [compute_network_metric(metric.key, network_rows) for _, network_rows in rows.groupby("network")]
            defined = [value for value in values if value is not None]
            assert summary[metric.key] == (pytest.approx(fmean(defined), abs=1e-9) if defined else None), metric.key

    run_directory = next(path.parent for path in Path("out").rglob("events.*") if "rands" in path.parent.name)
    events = EventAccumulator(str(run_directory)).Reload()
    for tag in (tag for tag in events.Tags()["scalars"] if tag.startswith("comparison/")):
        assert events.Scalars(tag)[-1].value == pytest.approx(summary[tag.removeprefix("comparison/")], 1e-6), tag
    assert "comparison/mean_delay_ms" in events.Tags()["scalars"]


def test_per_type_metrics_equal_overall_metrics_with_single_request_type():
    family = {"networks": 2, "test_networks": 2, "routers": 8, "variants": [{"requests": [2, 9]}, {"requests": 90}]}
    world = make_world(family=family, request_types=[{"name": "only", "share": 1}])
    summary = evaluate(["cfs"], world, episodes=5, optimum=False)["cfs"]
    for key in "mean_cost_ms", "mean_delay_ms", "share_over_deadline":
        assert summary[f"{key}/only"] == pytest.approx(summary[key])
