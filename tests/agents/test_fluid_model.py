from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import mar_gym
from mar_gym.agents import Context, Placer, load_agent
from mar_gym.agents.common.reward_shaping import ShapingTerms
from mar_gym.agents.evaluation.rollout import run_episodes
from mar_gym.agents.heuristics import fluid_demand
from mar_gym.agents.heuristics.baselines import select_min_cost_valid_actions
from mar_gym.agents.heuristics.fluid_model import FluidModel
from mar_gym.agents.heuristics.pricing import draw_stratified_requests
from mar_gym.problem.episodes import Episodes
from mar_gym.problem.queueing import compute_queueing_slope
from mar_gym.simulator.simulator import Simulator

WORLD = mar_gym.make_world("queueing")
STATIC_WORLD = mar_gym.make_world("queueing", mobility=0, cache_mb=20)


def run_agent(agent, world, episode_count, has_demand=True, first_index=0):
    context, episodes = Context.from_world(world), world.samplers["test"].episodes(episode_count, 0, first_index)
    context = context if has_demand else replace(context, demand=None)
    return run_episodes(load_agent(agent), episodes, context, np.arange(episode_count))


@settings(max_examples=5)
@given(st.integers(0, 2**32))
def test_choices_match_softmax_over_service_time_matrix(seed):
    sampler, rng = STATIC_WORLD.samplers["train"], np.random.default_rng(seed)
    demand = fluid_demand.FluidDemand.from_sampler(sampler)
    size, choices = len(demand.source), fluid_demand.Choices.from_demand(demand)
    instance, cache_demand = draw_stratified_requests(sampler, size, fluid_demand._STRATUM_SIZE)
    queue_usage = instance.service_times.to_matrix(np.tile(np.arange(37), size), np.arange(size).repeat(37)).toarray()
    compute, storage = (np.vstack([np.eye(6)[ecs], np.zeros(6)]) for ecs in np.divmod(np.arange(36), 6))
    parts = np.tile(compute + storage, (size, 1, 1)), np.multiply.outer(cache_demand, storage)
    usage = np.concatenate([*parts, queue_usage.reshape(size, 37, -1)], axis=2)
    prices = np.r_[rng.uniform(0, 2, 12), rng.uniform(14, 18, 6), rng.random(usage.shape[2] - 18)]
    costs_ms = instance.costs.to_table() + usage @ prices
    weights = np.maximum(1 - (costs_ms - costs_ms.min(axis=1, keepdims=True)) / demand.temperature_ms / 16, 0) ** 16
    probabilities = weights / weights.sum(axis=1, keepdims=True)
    expected_usage = np.einsum("ra,rak->rk", probabilities, usage)
    deviations = (usage - expected_usage[:, None])[..., :18]
    expected_covariance = np.einsum("ra,rak,ram->km", probabilities, deviations, deviations) / size

    fluid_demand.update_choices(demand, prices, choices)
    covariance = [fluid_demand.compute_usage_covariance(demand, choices, k, m) for k, m in np.ndindex(18, 18)]
    assert choices.mean_usage == pytest.approx(expected_usage.mean(axis=0), abs=1e-4)
    assert covariance == pytest.approx(expected_covariance.ravel(), abs=1e-4)


@pytest.mark.parametrize("fields", [{}, {"units": 19}, {"link_mbps": 150}, {"requests": 120, "units": 60}], ids=str)
def test_initial_solution_satisfies_optimality_conditions(fields):
    world = mar_gym.make_world("queueing", **fields)
    solution, count = FluidModel(Context.from_world(world)).initial_solution, world.samplers["train"].requests_per_slot
    (prices,), (usage,), (final_busy_ms,) = solution[:3]
    assert prices[18:] == pytest.approx(compute_queueing_slope(final_busy_ms[6:], 0.03))
    assert final_busy_ms == pytest.approx((count - 1) * usage[12:], abs=2)  # A congested link is up to 1.3 ms off.
    spare_units = world.network.units - count * usage[:6]
    assert spare_units.min() > -0.5 and (spare_units[prices[:6] > 0] < 0.5).all()
    assert prices[:6].any() == (fields == {"units": 19})


def test_priced_regrets_equal_observed_regrets_for_last_request():
    model, simulator = FluidModel(Context.from_world(WORLD)), Simulator(WORLD.samplers["test"].episodes(3))
    differences_ms = []
    while simulator.requests_left.any():
        observations = simulator.get_observations()
        regrets_ms = model.compute_regrets(observations)
        observed = np.hstack([observations["regret"], observations["cloud_regret"]])
        differences_ms.append(np.abs(regrets_ms - observed * mar_gym.DELAY_UNIT_MS).max())
        simulator.step(select_min_cost_valid_actions(regrets_ms, simulator.mask))
    assert differences_ms[-1] < 1e-6 and min(differences_ms[:-1]) > 0.1


def test_shaped_regrets_remove_variance_and_keep_mean():
    model, simulator = FluidModel(Context.from_world(WORLD)), Simulator(WORLD.samplers["test"].episodes(100))
    terms, regrets_ms = [], []
    while simulator.requests_left.any():
        observations = simulator.get_observations()
        actions = select_min_cost_valid_actions(model.compute_regrets(observations), simulator.mask)
        terms.append(ShapingTerms.from_model(model, observations))
        simulator.step(actions)
        regrets_ms.append(simulator.step_results["regret"] * mar_gym.DELAY_UNIT_MS)
    next_costs_ms = [step_terms.cost_to_go_ms for step_terms in terms[1:]] + [0]
    shaped_ms = np.array(list(map(ShapingTerms.shape_regrets, terms, regrets_ms, next_costs_ms, strict=True)))
    offsets_ms = np.array([step_terms.request_offset_ms for step_terms in terms])
    assert (shaped_ms + offsets_ms).sum(axis=0) + terms[0].cost_to_go_ms == pytest.approx(np.sum(regrets_ms, axis=0))
    assert shaped_ms.sum(axis=0).std() < np.sum(regrets_ms, axis=0).std() / 3
    assert 0.5 < shaped_ms.mean() < 3


@pytest.mark.parametrize(
    ("fields", "min_gain_ms"),
    [
        ({}, 1.3),
        ({"units": 19}, 0.4),
        ({"cache_mb": 12}, 1),
        ({"link_mbps": 120}, 2),
        ({"link_mbps": None}, 1),
        ({"requests": 120, "units": 60}, 15),
        ({"edge_clouds": 1}, 5),
        ({"slots": 2, "failure_rate": 0.2, "mobility": 0.5, "migration_ms": 2}, 1),
        ({"units": 0}, 0),
        ({"requests": 1}, 0),
    ],
    ids=str,
)
@pytest.mark.filterwarnings("error")
def test_price_and_general_outperform_greedy_with_queueing(fields, min_gain_ms):
    world = mar_gym.make_world("queueing", **fields)
    max_cost_ms = run_agent("greedy", world, 8).cost_ms.mean() - min_gain_ms + 1e-9
    for agent, has_demand in ("price", True), ("price", False), ("general", True):
        assert run_agent(agent, world, 8, has_demand).cost_ms.mean() <= max_cost_ms, (agent, has_demand)


@pytest.mark.parametrize("has_demand", [True, False])
def test_price_actions_with_queueing_are_independent_of_batch(has_demand):
    world = mar_gym.make_world("sessions-queueing", slots=2)
    batch_actions = run_agent("price", world, 3, has_demand).final_action
    single_actions = [run_agent("price", world, 1, has_demand, index).final_action for index in range(3)]
    assert batch_actions.tolist() == np.concatenate(single_actions).tolist()


def test_placer_with_price_matches_rollout_with_queueing():
    instance, placer = WORLD.instance(), Placer("price", WORLD)
    requests, episodes = instance.requests, Episodes.from_instances([instance])
    expected = run_episodes(load_agent("price"), episodes, Context.from_world(WORLD), np.arange(1))
    for r, action in enumerate(expected.final_action):
        moves = requests.mobility.moves[[requests.pattern[r]]]
        placement = placer.place(
            requests.source[r],
            dict(zip(moves.indices, moves.data, strict=True)),
            compute_mcycles=requests.compute_mcycles[r],
            storage_mcycles=requests.storage_mcycles[r],
            objects=set(requests.objects[r]) - {-1},
        )
        assert (placement.compute_ec, placement.storage_ec) == (divmod(action, 6) if action < 36 else (None, None))
