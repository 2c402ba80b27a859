"""Cost terms, request types and prediction errors, and the validation of their scenario fields."""

import numpy as np
import pytest

import mar_gym
from mar_gym import InputError, make_world
from mar_gym.benchmarks import evaluate

REQUEST_TYPES = [{"name": "a", "share": 0.5}, {"name": "b", "share": 0.5}]


def compute_energy(network, requests):
    energy = np.outer(requests.compute_mcycles, network.compute_ghz**2)
    return energy, np.zeros((network.edge_clouds, network.edge_clouds)), 0 * energy, requests.compute_mcycles


def draw_requests(world, split, episode_count):
    return world.samplers[split].episodes(episode_count).instance.requests


def test_cost_term_is_weighted_per_frame_size_and_excluded_from_delay():
    world = make_world("frames", costs={"energy": {"model": compute_energy, "weight": 0.5}})
    with_energy, baseline = (evaluate(["optim"], scenario, episodes=20) for scenario in (world, "frames"))
    record, metrics = with_energy.agent_results[0].record, with_energy["optim"]
    work_factors = {200: 0.7, 300: 0.8, 400: 1, 500: 1.3, 600: 1.8}
    mcycles = np.array([32 * work_factors[pixels] for pixels in record.optional_columns["frame_pixels"]])
    ghz = np.r_[world.network.compute_ghz, 1][record.final_action // 6]
    assert metrics["mean_energy"] == pytest.approx(np.mean(mcycles * ghz**2))
    penalties_ms = 20 * metrics["share_over_deadline"] + 100 * (1 - metrics["frame_accuracy"])
    expected_cost_ms = metrics["mean_delay_ms"] + penalties_ms + 0.5 * metrics["mean_energy"]
    assert metrics["mean_cost_ms"] == pytest.approx(expected_cost_ms)
    assert metrics["mean_frame_pixels"] < baseline["optim"]["mean_frame_pixels"]


def test_cost_term_round_trips_through_instance_files(tmp_path):
    def compute_custom_delays(network, requests):
        return mar_gym.standard_delays(network, requests)

    world = make_world("frames", costs={"energy": {"model": compute_energy}}, delay_model=compute_custom_delays)
    mar_gym.write_instances(world, 3, tmp_path)
    expected, actual = evaluate(["fact"], world, episodes=3), evaluate(["fact"], instances=tmp_path)
    for key in "mean_cost_ms", "mean_energy", "frame_accuracy":
        assert actual["fact"][key] == pytest.approx(expected["fact"][key])


def test_request_type_frequencies_match_configured_shares():
    requests = draw_requests(make_world("sessions-mixed"), "train", 300)
    assert np.bincount(requests.request_type) / len(requests) == pytest.approx([0.4, 0.4, 0.2], abs=0.015)
    move_probability = requests.mobility.moves.sum(axis=1)[requests.pattern]
    assert [move_probability[requests.request_type == k].mean() for k in range(3)] == pytest.approx([0.1, 1, 0.3])
    requests = draw_requests(make_world("mixed"), "train", 500)
    pairs, pair_counts = np.unique(np.c_[requests.compute_mcycles, requests.deadline_ms], axis=0, return_counts=True)
    assert pairs.tolist() == [[16, 25], [32, 36], [64, 80]]
    assert pair_counts / len(requests) == pytest.approx([0.5, 0.3, 0.2], abs=0.015)


def test_request_types_change_workload_but_not_trace_mobility(city_scenario_fields):
    typed, untyped = (make_world(preset, **city_scenario_fields).instance(3).requests for preset in ("mixed", "paper"))
    assert typed.moved_to.tolist() == untyped.moved_to.tolist()
    assert len(set(typed.compute_mcycles)) > 1 == len(set(untyped.compute_mcycles))


def test_prediction_error_increases_only_realised_delay():
    accurate, inaccurate = (
        evaluate(["optim"], make_world(prediction_error=error), episodes=300)["optim"] for error in (1e-9, 1)
    )
    assert accurate["mean_delay_ms"] == inaccurate["mean_delay_ms"]
    assert accurate["realised_delay_ms"] == pytest.approx(accurate["mean_delay_ms"], abs=0.03)
    assert inaccurate["realised_delay_ms"] > accurate["realised_delay_ms"] + 0.1
    requests = draw_requests(make_world("sessions", mobility=0, prediction_error=0.3), "test", 30)
    assert (requests.moved_to != requests.source).mean() == pytest.approx(0.3, abs=0.02)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"request_types": REQUEST_TYPES[:1]}, "must sum to 1, got 0.5"),
        ({"request_types": [REQUEST_TYPES[0] | {"deadline": 3}, REQUEST_TYPES[1]]}, "did you mean 'deadline_ms'"),
        ({"request_types": REQUEST_TYPES[:1] * 2}, "same name"),
        ({"costs": {"energy": {"model": compute_energy, "weight": -1}}}, "costs.energy.weight"),
        ({"costs": {"migration": {"model": compute_energy}}}, "other than delays, migration"),
        ({"frames": [{"pixels": 100, "accuracy": 1.2}]}, r"frames\[0\].accuracy"),
        ({"late_penalty_ms": -1}, "late_penalty_ms"),
        ({"accuracy_ms": 10}, "accuracy_ms has no effect without frames"),
        ({"horizon_s": 60}, "horizon_s has no effect without trace"),
        ({"migration_ms": 9}, "migration_ms has no effect without slots"),
        ({"objects": [1, 2, 3, 4], "object_mb": 3}, "object_mb has no effect"),
    ],
)
def test_make_world_error_names_invalid_or_ineffective_field(fields, message):
    with pytest.raises(InputError, match=message):
        make_world(**fields)


@pytest.mark.parametrize(
    "compute_offset",
    [lambda shape: np.random.default_rng(0).random(shape), np.random.random, lambda shape: shape[0] / 1000],
    ids=["seeded noise", "noise", "load"],
)
@pytest.mark.parametrize("field", ["delay_model", "costs"])
def test_make_world_rejects_impure_delay_or_cost_model(field, compute_offset):
    def compute_impure_delays(network, requests):
        delays = mar_gym.standard_delays(network, requests)
        return delays._replace(compute_ms=delays.compute_ms + compute_offset(delays.compute_ms.shape))

    value = compute_impure_delays if field == "delay_model" else {"noise": {"model": compute_impure_delays}}
    with pytest.raises(InputError, match="differs between calls or batches"):
        make_world(**{field: value})
