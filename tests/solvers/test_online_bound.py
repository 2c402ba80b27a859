"""The online bound: the true next-slot model, the zero mean of the penalties, and the bound against exact optima."""

import functools
import itertools
from dataclasses import replace

import numpy as np
import pytest

import mar_gym
from mar_gym.generators.next_slot import NextSlotModel, compute_pattern_transitions
from mar_gym.generators.rng import SPLITS, derive_episode_keys
from mar_gym.problem.action_encoding import decode_action
from mar_gym.problem.requests import NONE
from mar_gym.problem.sessions import Sessions
from mar_gym.solvers.multi_slot.hindsight import compute_slot_prices
from mar_gym.solvers.online_bound import episode_bounds, penalties
from mar_gym.solvers.online_bound.episode_bounds import EpisodeBound
from mar_gym.solvers.problem import Plan

ALL_DYNAMICS = {
    "topology": "grid:2x3",
    "edge_clouds": 2,
    "units": 4,
    "requests": (2, 5),
    "slots": 8,
    "prediction_error": 0.3,
    "failure_rate": 0.2,
    "repair_slots": 2,
    "surge_rate": 0.3,
    "surge_slots": 2,
    "surge_arrivals": 2,
    "daily_profile": (1, 2, 0.2, 1),
    "request_types": [
        {"name": "slow", "share": 0.5, "mobility": 0.2, "session_slots": 4, "compute_mcycles": (10, 20)},
        {"name": "fast", "share": 0.5, "mobility": 0.9, "session_slots": 1.5, "compute_mcycles": (30, 60)},
    ],
}
MAX_Z_SCORE = 4.5


@pytest.fixture(autouse=True)
def reduce_pricing_steps(monkeypatch):
    monkeypatch.setattr(episode_bounds, "compute_slot_prices", functools.partial(compute_slot_prices, step_count=20))


def make_sampler(**fields):
    return mar_gym.make_world("sessions", **fields).samplers["test"]


def iter_models(sampler, episode_count):
    keys = derive_episode_keys(SPLITS.index("test"), np.zeros(episode_count, np.uint64), np.arange(episode_count))
    for key, instance in zip(keys, sampler.episodes(episode_count), strict=True):
        yield NextSlotModel(sampler.demand, key, instance.requests, instance.sessions)


def compute_max_z_score(differences):
    """Return the maximum absolute z-score of the column sums of `differences`, whose terms must have the mean 0."""
    differences = np.array(differences, float)
    return (np.abs(differences.sum(axis=0)) / np.sqrt(np.maximum((differences**2).sum(axis=0), 1e-12))).max()


def describe_transition(model, slot, samples):
    """Return statistics of the one sample in `samples`, each also multiplied by statistics of the previous `slot`."""
    rows, requests, is_new = model.get_slot_rows(slot), samples.requests, samples.previous == NONE
    current = model.requests.select_rows(rows)
    previous, continued = current.select_rows(samples.previous[~is_new]), requests.select_rows(~is_new)
    assert (previous.compute_mcycles == continued.compute_mcycles).all()
    assert (previous.objects == continued.objects).all()
    down = samples.down[0] if len(requests) else np.zeros(2)  # An empty slot stores no outages.
    statistics = [
        *np.bincount(requests.source[is_new], minlength=6),
        *np.bincount(requests.request_type + 2 * is_new, minlength=4),
        *down,
        is_new.sum(),
        requests.compute_mcycles[is_new].sum(),
        (continued.source == previous.source).sum(),
        (continued.source == previous.destination).sum(),
    ]
    arrivals = np.bincount(current.source[model.sessions.age[rows] == 0], minlength=6)
    conditions = [1, slot % 2, slot in (3, 4), model.get_slot_rows(0).stop > 3, *model.sessions.down[rows.start]]
    return np.outer(statistics, [*conditions, *arrivals]).ravel()


def test_sampled_next_slot_has_the_distribution_of_the_generator():
    differences = [
        describe_transition(model, slot, model.get_actual_slot(slot + 1))
        - describe_transition(model, slot, model.draw_next_slots(slot, 1))
        for model in iter_models(make_sampler(**ALL_DYNAMICS | {"surge_slots": 3, "surge_arrivals": 6}), 250)
        for slot in np.setdiff1d(model.sessions.slot, 7).tolist()
    ]
    assert compute_max_z_score(differences) < MAX_Z_SCORE


@pytest.mark.parametrize("topology", ["grid:2x3", "grid:1x3", "grid:1x1"])
def test_pattern_transitions_match_the_generator(topology):
    sampler = make_sampler(**ALL_DYNAMICS | {"topology": topology, "edge_clouds": 1, "requests": 20_000})
    transitions = compute_pattern_transitions(sampler.demand.users).toarray()
    instance = sampler.episodes(1)[0]
    pattern, previous = instance.requests.pattern, instance.sessions.find_previous_rows()
    counts = np.zeros_like(transitions)
    np.add.at(counts, (pattern[previous[previous != NONE]], pattern[previous != NONE]), 1)
    expected = np.bincount(pattern[instance.sessions.slots_left > 1])[:, None] * transitions
    assert (np.abs(counts - expected) <= MAX_Z_SCORE * np.sqrt(expected)).all()


def test_predicted_request_count_is_unbiased_without_surges():
    fields = {name: value for name, value in ALL_DYNAMICS.items() if "surge" not in name}
    errors = [
        [model.predict_request_count(slot) - len(model.requests) for slot in (0, 3, 7)]
        for model in iter_models(make_sampler(**fields), 1000)
    ]
    assert compute_max_z_score(errors) < MAX_Z_SCORE


def test_penalties_have_zero_mean_for_online_actions_but_not_in_hindsight(monkeypatch):
    monkeypatch.setattr(penalties, "_SAMPLE_COUNT", 1)
    sampler = make_sampler(**ALL_DYNAMICS)
    tables = episode_bounds.ValueTables.from_sampler(sampler)
    online_ms, hindsight_ms = [], []
    for instance, model in zip(sampler.episodes(80), iter_models(sampler, 80), strict=True):
        penalty_ms = penalties.PenaltyModel(instance, model, tables).compute_penalties()
        rows, farthest = np.arange(len(penalty_ms)), instance.costs.to_table()[:, :-1].argmax(axis=1)
        online_ms.append([*penalty_ms.mean(axis=0), penalty_ms[rows, farthest].mean()])
        hindsight_ms.append([penalty_ms.min(axis=1).mean()])
        assert not penalty_ms[instance.sessions.slots_left == 1].any()
    assert compute_max_z_score(online_ms) < 3.5
    assert compute_max_z_score(hindsight_ms) > MAX_Z_SCORE


def enumerate_histories(transitions, history, slot_count):
    """Yield the probability and the patterns by slot and user of each continuation of `history`. NONE is an end."""
    if len(history) == slot_count:
        yield 1.0, history
        return
    outcomes = [
        [(NONE, 1.0)] if pattern == NONE else [*enumerate(transitions[pattern]), (NONE, 1 - transitions[pattern].sum())]
        for pattern in history[-1]
    ]
    for outcome in itertools.product(*outcomes):
        patterns, probabilities = zip(*outcome, strict=True)
        if (probability := np.prod(probabilities)) > 1e-12:
            for later, complete in enumerate_histories(transitions, (*history, patterns), slot_count):
                yield probability * later, complete


def solve_by_backward_induction(first_slot, histories):
    """Return the minimum expected mean cost of the two sessions in `first_slot`, over the weighted `histories`."""
    ec_count, (move_ms, objects_ms) = first_slot.network.edge_clouds, first_slot.migration_costs
    joint_actions = np.array(list(itertools.product(range(ec_count**2 + 1), repeat=2)))
    compute, storage = decode_action(joint_actions, ec_count)  # [joint actions, users]
    is_moved = storage[:, None] != storage
    migration_ms = move_ms[compute[:, None], compute] + move_ms[storage[:, None], storage] + is_moved * objects_ms
    units = (compute[..., None] == np.arange(ec_count)) * 1 + (storage[..., None] == np.arange(ec_count))

    @functools.cache
    def compute_slot_costs(patterns):
        is_active = np.array(patterns) != NONE
        instance = replace(first_slot, requests=replace(first_slot.requests, pattern=np.maximum(patterns, 0)))
        cost_ms = instance.costs.to_table()[[0, 1], joint_actions] @ is_active
        is_feasible = (units[:, is_active].sum(axis=1) <= first_slot.network.units).all(axis=1)
        return cost_ms, np.where(is_feasible, 0, np.inf), migration_ms @ is_active

    def compute_values(members, slot):
        """Return the total weighted cost from `slot` on of the `members`, by the previous joint action."""
        total_ms = np.zeros(len(joint_actions))
        for patterns in {history[slot] for _, history in members} if slot < len(members[0][1]) else ():
            branch = [(weight, history) for weight, history in members if history[slot] == patterns]
            cost_ms, infeasible_ms, moves_ms = compute_slot_costs(patterns)
            step_ms = sum(weight for weight, _ in branch) * (cost_ms + (slot > 0) * moves_ms)
            total_ms += (step_ms + infeasible_ms + compute_values(branch, slot + 1)).min(axis=1)
        return total_ms

    weighted = [(probability / (np.array(history) != NONE).sum(), history) for probability, history in histories]
    return compute_values(weighted, 0)[0]


def compute_exact_expectations(units, patterns):
    """Return the expected bound, the online optimum, and the expected mean penalty of each constant action.

    The scenario has three slots and no arrivals, so its episodes can be enumerated. Two sessions start with `patterns`.
    """
    fields = {"topology": "grid:1x3", "edge_clouds": 2, "cores": 6, "requests": 2, "slots": 3, "session_slots": 3}
    sampler = make_sampler(**fields, units=units, link_ms=4, migration_ms=0)
    users = sampler.demand.users
    users = replace(users, arrivals=users.arrivals._replace(arrival_rate=0.0))
    sampler = replace(sampler, demand=replace(sampler.demand, users=users))
    episode = sampler.episodes(1)[0]
    first_slot = replace(episode, requests=episode.requests.select_rows(slice(2)), sessions=None)
    histories = list(enumerate_histories(compute_pattern_transitions(users).toarray(), (patterns,), 3))
    assert sum(probability for probability, _ in histories) == pytest.approx(1)

    bound_ms = penalty_ms = 0
    for key, (probability, history) in enumerate(histories):
        slot, user = np.nonzero(np.array(history) != NONE)
        requests = replace(first_slot.requests.select_rows(user), pattern=np.array(history)[slot, user])
        sessions = Sessions.from_episode(slot, user, 3, np.zeros((len(slot), 2), bool))
        bound = EpisodeBound.from_instance(sampler, replace(episode, requests=requests, sessions=sessions), key)
        bound_ms += probability * bound.bound_ms
        penalty_ms += probability * bound.penalty_ms.mean(axis=0)
    return bound_ms, solve_by_backward_induction(first_slot, histories), penalty_ms


@pytest.mark.parametrize(("units", "patterns", "max_gap_ms"), [(2, (1, 2), 0.02), (3, (0, 2), 0.1)])
def test_expected_bound_is_at_most_the_online_optimum(monkeypatch, units, patterns, max_gap_ms):
    monkeypatch.setattr(penalties, "_SAMPLE_COUNT", 6)
    bound_ms, optimum_ms, _ = compute_exact_expectations(units, patterns)
    assert -1e-9 < optimum_ms - bound_ms < max_gap_ms


def test_expectations_are_exact_without_sampling_and_with_a_bad_reference(monkeypatch):
    # A reference controller's own cost limits the bound, so an optimal one could hide a biased penalty.
    monkeypatch.setattr(penalties, "run_exact_solver", lambda problem, _: Plan(np.full(len(problem.objects), 4), 0, 0))
    monkeypatch.setattr(penalties, "_CORRECTION_WEIGHT", 0)
    monkeypatch.setattr(penalties, "_SAMPLE_COUNT", 1)
    bound_ms, optimum_ms, penalty_ms = compute_exact_expectations(4, (1, 3))
    assert -1e-9 < optimum_ms - bound_ms < 0.02
    assert penalty_ms == pytest.approx(0, abs=1e-9)
