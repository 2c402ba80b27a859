"""Custom migration costs, and the published result that `examples/service_migration.py` reproduces with them."""

import runpy
from pathlib import Path

import numpy as np
import pytest
from fixtures import write_file
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import CostOracle, generate_cost_document
from scipy.sparse import csgraph

import mar_gym
from mar_gym import InputError, make_world
from mar_gym.benchmarks import evaluate
from mar_gym.problem.instance_io import parse_instance
from mar_gym.solvers import solve

EXAMPLE = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "service_migration.py"))


class MatrixOracle(CostOracle):
    def compute_migration_cost(self, row, current_action, action):
        if current_action is None:
            return 0
        migration = self.document["migration"]
        objects_ms = migration["ms_per_mb"] * self.sum_object_kb(self.requests[row]["objects"]) / 1000
        moves = zip(self.decode_action(current_action), self.decode_action(action), (0, objects_ms), strict=True)
        return sum(migration["matrix_ms"][a][b] + data_ms for a, b, data_ms in moves if a != b)


@settings(max_examples=40)
@given(st.integers(0, 10**9))
def test_solver_finds_brute_force_optimum_with_random_metric(seed):
    document = generate_cost_document(seed, max_slots=3, max_requests=2)
    lengths_ms = np.random.default_rng(seed).uniform(0.1, 9, (len(document["edge_clouds"]) + 1,) * 2)
    matrix_ms = csgraph.shortest_path(lengths_ms, directed=False).tolist()
    document["migration"] = {"matrix_ms": matrix_ms, "ms_per_mb": document["migration"]["ms_per_mb"]}
    solution, expected_ms = solve(parse_instance(document, "test")), MatrixOracle(document).compute_min_mean_cost()
    assert (solution.mean_cost_ms, solution.lower_bound_ms) == pytest.approx((expected_ms, expected_ms), abs=1e-6)


def test_model_from_scenario_file_is_stored_in_instance_file(tmp_path):
    source = "def get_costs(network):\n    return {} + network.between_locations_ms\n"
    write_file(tmp_path / "model.py", source.format(7))
    path = write_file(tmp_path / "s.toml", 'preset = "sessions"\nslots = 3\nmigration_model = "model.py:get_costs"')
    world = make_world(path)
    mar_gym.save_instance(world.instance(), tmp_path / "instance.json")
    actual_ms = mar_gym.load_instance(tmp_path / "instance.json").migration_costs.move_ms
    assert (actual_ms == make_world("sessions", migration_ms=7).instance().migration_costs.move_ms).all()
    write_file(tmp_path / "model.py", source.format(8))
    assert make_world(path).compute_fingerprint("test") != world.compute_fingerprint("test")


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda network: network.between_ms, r"shape \(7, 7\), with the cloud last, got \(6, 6\)"),
        (lambda network: -network.between_locations_ms, r"must be in \[0, "),
        (lambda network: np.full((7, 7), np.nan), "got nan"),
        (lambda network: 1 + np.tri(7), "symmetric matrix, but moving from location 0 to 1 costs 1 ms"),
        (lambda network: network.between_locations_ms**2, "triangle inequality.* through location"),
        (lambda network: "text", "expected a matrix of numbers"),
        (lambda network: 1 / 0, "migration_model raised ZeroDivisionError"),
    ],
)
def test_invalid_model_is_rejected_with_cause(model, message):
    with pytest.raises(InputError, match=message):
        make_world("sessions", migration_model=model)


@pytest.mark.parametrize("setting", EXAMPLE["SETTINGS"], ids=str)
def test_lookahead_matches_published_migration_distance_and_cost(setting):
    world, lookahead = EXAMPLE["make_ring_world"](setting, slots=600), EXAMPLE["train_lookahead"](setting)
    assert EXAMPLE["find_migration_distance"](lookahead, world) == setting.migration_distance
    evaluation = evaluate([lookahead], world, episodes=1, optimum=False, pool=mar_gym.Pool(1))
    # One episode has a standard error of about 2%.
    assert evaluation["lookahead"]["mean_cost_ms"] == pytest.approx(setting.optimal_cost, rel=0.06)
