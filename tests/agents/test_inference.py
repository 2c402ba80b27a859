"""The kernels that replace torch in decisions and in the rollouts of `ppo`, compared with torch."""

import numpy as np
import pytest
import torch

import mar_gym
from mar_gym.agents import train
from mar_gym.agents.common.features import INVALID_ACTION_REGRET
from mar_gym.agents.common.inference import PackedPriceNetwork, predict_corrections
from mar_gym.agents.common.networks import PriceNetwork, export_weights
from mar_gym.agents.ppo.algorithm import PricePpo, sample_actions
from mar_gym.solvers.prices import add_prices

FEATURE_COUNT = 9


def create_random_network(hidden_size, layer_count, embedding_count, **options):
    model, generator = (
        PriceNetwork(FEATURE_COUNT, hidden_size, layer_count, embedding_count, **options),
        torch.Generator(),
    )
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=hidden_size**-0.5, generator=generator)
    return model, PackedPriceNetwork.from_arrays(export_weights(model))


@pytest.mark.parametrize("ec_count", [1, 6, 13])
@pytest.mark.parametrize(("hidden_size", "layer_count"), [(3, 1), (21, 3), (48, 2)])
@pytest.mark.parametrize("has_options", [False, True])
def test_kernel_matches_torch_at_every_batch_size(ec_count, hidden_size, layer_count, has_options):
    options = {"is_recurrent": has_options, "has_migration": has_options}
    model, network = create_random_network(hidden_size, layer_count, ec_count * has_options, **options)
    rng = np.random.default_rng(0)
    features = rng.standard_normal((3, 5, ec_count, FEATURE_COUNT), np.float32)
    neighbor_weights = rng.random((ec_count, ec_count), np.float32) / ec_count
    expected = model(torch.from_numpy(features.swapaxes(0, 1)), torch.from_numpy(neighbor_weights))[0].detach().numpy()
    state, single_state = network.create_state(5), network.create_state(1)
    for step, step_features in enumerate(features):
        actual = predict_corrections(network, step_features, neighbor_weights, state)
        assert actual == pytest.approx(expected[:, step], abs=1e-4)
        assert (predict_corrections(network, step_features[4:], neighbor_weights, single_state) == actual[4:]).all()


def test_recurrent_kernel_rejects_state_of_another_batch_size():
    _, network = create_random_network(4, 1, 0, is_recurrent=True)
    features, neighbor_weights = np.zeros((3, 2, FEATURE_COUNT), np.float32), np.eye(2, dtype=np.float32)
    with pytest.raises(ValueError, match="one row per episode"):
        predict_corrections(network, features, neighbor_weights, network.create_state(2))


def test_sampled_actions_follow_softmax_of_valid_actions():
    rng, sample_count = np.random.default_rng(0), 2000
    regrets, corrections = rng.random((1, 10), np.float32), rng.random((1, 3, 3), np.float32)
    regrets[0, [0, 5]] = INVALID_ACTION_REGRET
    expected = torch.from_numpy(add_prices(regrets, *corrections.transpose(2, 0, 1))[0] / -0.5).softmax(0).numpy()
    inputs = regrets.repeat(sample_count, axis=0), corrections.repeat(sample_count, axis=0)
    actions, _, _ = sample_actions(*inputs, 0.5, np.arange(sample_count) / sample_count)
    assert np.bincount(actions, minlength=10) / sample_count == pytest.approx(expected, abs=1e-3)
    assert not np.isin(actions, [0, 5]).any()


@pytest.mark.parametrize("preset", ["paper", "sessions", "sessions-queueing"])
def test_ppo_rollout_matches_torch_policy(preset, monkeypatch):
    """The probability ratio of PPO must be 1 before an update, and the stored values must be those of the critic."""
    monkeypatch.setattr("mar_gym.agents.training.validation.Validator.__call__", lambda *arguments: 0.0)
    train_on_rollout, errors = PricePpo.train, []

    def record_errors_and_train(ppo):
        batch = next(ppo.rollout_buffer.get())
        values, log_probabilities, _ = ppo.policy.evaluate_actions(batch.observations, batch.actions.long().flatten())
        differences = torch.cat([values[:, 0] - batch.old_values, log_probabilities - batch.old_log_prob])
        errors.append(differences.abs().max().item())
        train_on_rollout(ppo)

    monkeypatch.setattr(PricePpo, "train", record_errors_and_train)
    world = mar_gym.make_world(
        preset, requests=8, edge_clouds=3, units=5, **({} if preset == "paper" else {"slots": 3})
    )
    train("ppo", world, options={"epochs": 1, "rollouts": 2, "rollout_size": 400, "minibatches": 2})
    assert len(errors) == 2
    assert max(errors) < 1e-3
