import numpy as np
import pytest
from fixtures import TINY_SESSION_OPTIONS

import mar_gym
from mar_gym import InputError
from mar_gym.agents import Context, Placer, check_agent, load_agent, train
from mar_gym.agents.evaluation.rollout import run_episodes
from mar_gym.agents.ppo.env import PricedEnv
from mar_gym.agents.registry import find_agent
from mar_gym.agents.session_lstm import policy, trainer
from mar_gym.agents.session_lstm.features import NormalizationConstants
from mar_gym.benchmarks import evaluate
from mar_gym.problem.episodes import Episodes

WORLD = mar_gym.make_world("sessions-failing", slots=12, failure_rate=0.1)
QUEUEING_WORLD = mar_gym.make_world("sessions-queueing", slots=6, failure_rate=0.1)


@pytest.fixture(scope="module", autouse=True)
def small_validation_set():
    """Skip solving the validation episodes. Their optimum is a constant offset, which model selection ignores."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("mar_gym.agents.training.validation._VALIDATION_SIZE", 1)
        patch.setattr("mar_gym.agents.training.validation._NetworkValidator._reference_ms", 0.0)
        yield


@pytest.fixture(scope="module")
def lstm_plus_controller(small_validation_set):
    return train("lstm-plus", WORLD, options={"epochs": 2, "imitation_share": 0.5, "rounds": 4})


def compute_mean_cost_ms(agent, world, episode_count):
    episodes, context = world.samplers["test"].episodes(episode_count), Context.from_world(world)
    record = run_episodes(load_agent(agent), episodes, context, np.arange(episode_count))
    return record.compute_episode_means(record.cost_ms).mean()


def test_lstm_plus_training_increases_gain_over_myopic(lstm_plus_controller):
    """The measured mean cost reduction relative to `myopic` is 0.22 ms, and 0.12 ms without training."""
    untrained = train("lstm-plus", WORLD, options=TINY_SESSION_OPTIONS["lstm-plus"] | {"learning_rate": 1e-9})
    myopic_ms, untrained_ms, trained_ms = (
        compute_mean_cost_ms(agent, WORLD, 40) for agent in ("myopic", untrained, lstm_plus_controller)
    )
    assert myopic_ms - trained_ms > 1.3 * (myopic_ms - untrained_ms) > 0


def test_lstm_plus_checkpoint_loads_as_same_controller(lstm_plus_controller, tmp_path):
    lstm_plus_controller.save(tmp_path / "agent")
    assert find_agent(tmp_path / "agent").kind == "controller"
    assert compute_mean_cost_ms(tmp_path / "agent", WORLD, 3) == compute_mean_cost_ms(lstm_plus_controller, WORLD, 3)


@pytest.fixture(scope="module")
def queueing_controller(small_validation_set):
    return train("lstm-plus", QUEUEING_WORLD, options=TINY_SESSION_OPTIONS["lstm-plus"] | {"learning_rate": 0.1})


@pytest.mark.parametrize(
    ("world", "fixture_name"), [(WORLD, "lstm_plus_controller"), (QUEUEING_WORLD, "queueing_controller")]
)
def test_stepwise_predictions_match_training_predictions(world, fixture_name, request, monkeypatch):
    """Training passes whole sessions to the LSTM, so equality verifies causality and hidden state propagation."""
    controller = request.getfixturevalue(fixture_name)
    instance, context, stepwise, batched = world.instance(), Context.from_world(world), [], []
    solve, solve_slot_sequence = policy.solve, trainer.solve_slot_sequence

    def record_stepwise_prediction(slot, extra_costs_ms, **options):
        stepwise.append(extra_costs_ms)
        return solve(slot, extra_costs_ms=extra_costs_ms, **options)

    def record_batched_prediction(problem, get_cost_to_go, *arguments):
        batched.append(get_cost_to_go(slice(None)))
        return solve_slot_sequence(problem, get_cost_to_go, *arguments)

    monkeypatch.setattr(policy, "solve", record_stepwise_prediction)
    monkeypatch.setattr(trainer, "solve_slot_sequence", record_batched_prediction)
    run_episodes(controller, Episodes.from_instances([instance]), context, np.zeros(1, np.uint64))
    constants = NormalizationConstants.from_context(context)
    trainer._create_training_example(controller.model, constants, instance, is_imitation=False, caution=1)
    assert np.concatenate(stepwise) == pytest.approx(batched[0], abs=1e-3)
    assert np.ptp(stepwise[0]) > 1
    assert not stepwise[-1].any()


def test_placer_migrates_session_from_failed_edge_cloud(lstm_plus_controller):
    placer, workload = Placer(lstm_plus_controller, WORLD), {"compute_mcycles": 32, "storage_mcycles": 4}
    first_plan = placer.decide({"a": {"source": 3, **workload}})
    placer.decide({"a": {"source": 3, **workload}, "b": {"source": 9, **workload}})
    plan = placer.decide({"a": {"source": 3, **workload}}, down=[first_plan.placements["a"].compute_ec])
    assert [move.session for move in plan.migrations if move.function == "compute"] == ["a"]


def test_ppo_trained_on_sessions_outperforms_price_agent():
    """The measured mean cost reduction relative to `price` is 0.50 ms, and -0.06 ms without training."""
    fields = {"mobility": 0.3, "link_ms": 2, "requests": 12, "edge_clouds": 4, "units": 10}
    world = mar_gym.make_world("sessions", slots=20, migration_ms=6, **fields)
    agent = train("ppo", world, options={"epochs": 3, "rollout_size": 60_000, "learning_rate": 0.005})
    assert find_agent(agent).kind == "online"
    gain_ms = compute_mean_cost_ms("price", world, 30) - compute_mean_cost_ms(agent, world, 30)
    assert gain_ms > 0.1
    assert "trained on sessions" in evaluate([agent], mar_gym.make_world(**fields), episodes=1).failures["ppo"]


def test_priced_env_shaped_return_equals_true_return_plus_constant():
    shaped_ms, true_ms = [], []
    for seed in range(3):
        env, rng, shaped_return = PricedEnv(1, WORLD.samplers["train"]), np.random.default_rng(seed), 0.0
        env.seed(7)
        env.reset()
        for _ in range(len(WORLD.instance(0, 7, "train").requests)):
            action = rng.choice(np.flatnonzero(env.env_method("action_masks")[0]))
            shaped_return += env.step(np.array([action]))[1][0]
        shaped_ms.append(shaped_return * env.extractor.scale_ms)
        true_ms.append(env.total_reward * mar_gym.DELAY_UNIT_MS)
    assert np.ptp(true_ms) > 10
    assert np.ptp(np.subtract(shaped_ms, true_ms)) < 0.01


@pytest.mark.parametrize("name", TINY_SESSION_OPTIONS)
def test_session_learner_passes_check_agent_and_resumes(name, tmp_path):
    world, options = mar_gym.make_world("sessions", slots=4), TINY_SESSION_OPTIONS[name] | {"epochs": 3}
    check_agent(name, world, **options)

    def interrupt_training_at_epoch_2(agent, epoch, metrics):
        if epoch == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(name, world, options=options, out=tmp_path / "agent", report=interrupt_training_at_epoch_2)
    resumed_curve, expected_curve = [], []
    train(name, world, options=options, out=tmp_path / "agent", report=lambda *row: resumed_curve.append(row))
    expected = train(name, world, options=options, report=lambda *row: expected_curve.append(row))
    assert resumed_curve == expected_curve
    assert load_agent(tmp_path / "agent").checkpoint.fingerprint == expected.checkpoint.fingerprint
    with pytest.raises(InputError, match="warm_start"):
        train(name, world, options={"warm_start": True})
