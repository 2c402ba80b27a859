from importlib import resources

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import mar_gym
from mar_gym.agents import Context, load_agent
from mar_gym.agents.checkpoints.pretrained import load_general_checkpoint
from mar_gym.agents.evaluation.rollout import run_episodes
from mar_gym.agents.heuristics.pricing import draw_demand_sample
from mar_gym.benchmarks import evaluate
from mar_gym.solvers.bounds.packed_costs import compute_packed_demand


def compute_mean_cost_ms(agent, world, episode_count=30):
    episodes, context = world.samplers["test"].episodes(episode_count), Context.from_world(world)
    return run_episodes(load_agent(agent), episodes, context, np.arange(episode_count)).cost_ms.mean()


def test_general_checkpoint_is_under_1_mb_and_trained_on_synthetic_networks():
    assert len((resources.files("mar_gym.agents.checkpoints") / "general.safetensors").read_bytes()) < 1_000_000
    metadata = load_general_checkpoint().metadata
    assert metadata["topologies"] == []
    assert not metadata["settings"]["warm_start"]


def test_general_agent_outperforms_price_agent_on_real_networks():
    """The measured gaps are 0.52 ms for `price`, 0.45 ms for `general` and 0.58 ms for uncorrected `general`."""
    world = mar_gym.make_world(family={"test_topologies": ["topozoo/B*"], "edge_clouds": [4, 12], "load": [0.5, 0.95]})
    evaluation = evaluate(["general", "price"], world, optimum=False, pool=mar_gym.Pool(1))
    assert evaluation["general"]["mean_delay_ms"] < evaluation["price"]["mean_delay_ms"] - 0.03


@pytest.mark.parametrize(
    ("fields", "max_excess_ms"),
    [
        ({"edge_clouds": 1, "units": 40}, -0.05),
        ({"topology": "grid:1x1", "edge_clouds": 3, "units": 22}, 0.05),
        ({"units": 0}, 0),
        ({"units": 1}, 0.05),
        ({"units": 5}, 0.05),
        ({"units": 10**9}, 0.3),
        ({"requests": 1}, 0.06),
        ({"edge_clouds": 2, "units": 35}, 0.17),
        ({"cache_mb": 0}, 0),
        ({"cloud_penalty_ms": 0}, 0),
        ({"cloud_penalty_ms": 15}, 0.05),
        ({"cloud_penalty_ms": 1e6, "units": 10}, 0.05),
        ({"link_ms": 0, "cores": 4, "compute_mcycles": 0, "storage_mcycles": 0, "objects_per_request": 0}, 0),
        ({"link_ms": 100}, -0.5),
        ({"edge_clouds": [{"router": 0, "units": 0}, {"router": 3, "units": 60}, {"router": 9, "units": 3}]}, 0.3),
    ],
    ids=str,
)
@pytest.mark.filterwarnings("error")
def test_general_agent_excess_cost_is_bounded_out_of_distribution(fields, max_excess_ms):
    """`max_excess_ms` is the measured mean cost of `general` minus that of `price`, plus a margin.

    It is largest in scenarios where `price` is nearly optimal.
    """
    world = mar_gym.make_world(**fields)
    assert compute_mean_cost_ms("general", world) - compute_mean_cost_ms("price", world) <= max_excess_ms + 1e-9


@pytest.mark.parametrize("units", [9, 8, 5])
def test_general_agent_matches_price_agent_under_overload(units):
    """The measured cost of `general` minus `price` is -0.04 to 0.02 ms (0.09 to 0.18 ms without corrections)."""
    world = mar_gym.make_world(units=units)
    assert compute_mean_cost_ms("general", world, 300) - compute_mean_cost_ms("price", world, 300) < 0.05


def test_general_agent_is_invariant_to_time_scale():
    scaled = {"link_ms": 8, "cloud_penalty_ms": 400, "unit_ghz_per_core": 2.5 / 14 / 8, "cloud_ghz": 2.5 / 8}
    default_ms, scaled_ms = (compute_mean_cost_ms("general", mar_gym.make_world(**fields)) for fields in ({}, scaled))
    assert scaled_ms == pytest.approx(8 * default_ms, rel=1e-4)


def test_general_agent_runs_without_demand_and_sets_without_demand_flag():
    evaluation = evaluate(["general", "greedy"], instances=list(mar_gym.make_world().samplers["test"].episodes(30)))
    assert evaluation["general"]["without_demand"]
    assert evaluation["general"]["gap_ms"] < evaluation["greedy"]["gap_ms"] / 3


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.sampled_from(["paper", "tight-cache", "frames"]), st.integers(0, 2**32))
def test_compute_packed_demand_matches_cost_table_argmin(preset, seed):
    sample, rng = draw_demand_sample(mar_gym.make_world(preset).samplers["train"], 64), np.random.default_rng(seed)
    unit_ms, block_ms = prices_ms = rng.choice([0, 3, 30, 1e12], (2, 6), p=[0.3, 0.5, 0.1, 0.1]) * rng.random((2, 6))
    action_prices_ms = unit_ms[:, None] + unit_ms + block_ms * sample.cache_demand[:, None, None]
    actions = (sample.costs.to_table() + np.pad(action_prices_ms.reshape(64, 36), [(0, 0), (0, 1)])).argmin(axis=1)
    compute, storage = np.divmod(actions[actions < 36], 6)
    demand = np.empty((2, 6))
    compute_packed_demand(sample.packed, prices_ms, demand)
    assert demand[0].tolist() == np.bincount(np.r_[compute, storage], minlength=6).tolist()
    assert demand[1] == pytest.approx(np.bincount(storage, sample.cache_demand[actions < 36], 6))
