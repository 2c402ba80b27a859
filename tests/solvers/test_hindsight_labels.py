import numpy as np
import pytest
from oracle import CostOracle, generate_cost_document

import mar_gym
from mar_gym.problem.instance_io import parse_instance
from mar_gym.solvers import HindsightLabels, solve


def test_labels_satisfy_bellman_equation_of_reference_model():
    documents = [document for seed in range(25) if (document := generate_cost_document(seed))["slots"] > 1]
    for document in documents:
        oracle, labels = CostOracle(document), HindsightLabels(parse_instance(document, "test"))
        actions = range(oracle.cloud_action + 1)
        rows_by_key = {(request["slot"], request["session"]): row for row, request in enumerate(oracle.requests)}
        for (slot, rows), price_ms in zip(oracle.group_rows_by_slot(), labels.unit_price_ms, strict=True):
            unit_ms = np.r_[price_ms, 0][[oracle.decode_action(action) for action in actions]].sum(axis=1)
            for row in rows:
                cost_ms = [oracle.evaluate_action(row, action)[0] for action in actions]
                assert labels.priced_cost_ms[row] == pytest.approx(cost_ms + unit_ms)
                expected_ms = 0
                if (next_row := rows_by_key.get((slot + 1, oracle.requests[row]["session"]))) is not None:
                    move_ms = [[oracle.compute_migration_cost(next_row, a, b) for b in actions] for a in actions]
                    expected_ms = (move_ms + labels.priced_cost_ms[next_row] + labels.cost_to_go_ms[next_row]).min(1)
                assert labels.cost_to_go_ms[row] == pytest.approx(expected_ms)


@pytest.mark.parametrize("scenario", ["sessions", "sessions-queueing"])
def test_labelled_slots_add_up_to_near_optimal_plan(scenario):
    instance = mar_gym.make_world(scenario, slots=5, requests=20, failure_rate=0.2).instance()
    labels, total_ms = HindsightLabels(instance), 0.0
    for slot, actions, cost_to_go_ms, _, unit_price_ms, busy_price in labels.iter_slots():
        assert unit_price_ms.shape == (6,)
        assert (busy_price is None) == (scenario == "sessions")
        only_actions_ms = np.full(cost_to_go_ms.shape, np.inf)
        only_actions_ms[:, -1], only_actions_ms[np.arange(len(actions)), actions] = 1e6, 0
        total_ms += solve(slot, extra_costs_ms=only_actions_ms, quick=True).mean_cost_ms * len(actions)
    assert labels.lower_bound_ms - 1e-6 <= total_ms / len(instance.requests) < 1.03 * labels.lower_bound_ms


@pytest.mark.parametrize(
    ("scenario", "step_count", "message"), [("paper", 1, "several slots"), ("sessions", 0, "step_count .* got 0")]
)
def test_invalid_argument_raises_input_error(scenario, step_count, message):
    with pytest.raises(mar_gym.InputError, match=message):
        HindsightLabels(mar_gym.make_world(scenario).instance(), step_count)
