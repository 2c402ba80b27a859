"""`SessionsEnv` in both forms, its use by TorchRL and Tianshou, and `from_pettingzoo`."""

import warnings

import numpy as np
import pytest
import torch
from gymnasium.error import ResetNeeded
from pettingzoo.test import parallel_api_test, parallel_seed_test
from pettingzoo.utils import parallel_to_aec
from tensordict.nn import TensorDictModule
from tianshou.algorithm import DQN, algorithm_base
from tianshou.algorithm.modelfree.dqn import DiscreteQLearningPolicy
from tianshou.algorithm.multiagent.marl import MultiAgentOffPolicyAlgorithm
from tianshou.algorithm.optim import AdamOptimizerFactory
from tianshou.data import Collector, VectorReplayBuffer
from tianshou.data.buffer import manager
from tianshou.env import DummyVectorEnv, PettingZooEnv
from tianshou.utils.net.common import Net
from tianshou.utils.torch_utils import policy_within_training_step
from torchrl.envs import PettingZooWrapper, check_env_specs
from torchrl.modules import MaskedCategorical, ProbabilisticActor

import mar_gym
from mar_gym import InputError, SessionsEnv
from mar_gym.agents import from_pettingzoo
from mar_gym.benchmarks import evaluate

pytestmark = pytest.mark.filterwarnings("ignore:PettingZoo in TorchRL is tested using")

SHORT_SESSIONS = {"slots": 5, "requests": 4, "session_slots": 2}


@pytest.fixture(scope="module")
def instance():
    """One short episode with inactive agents. It has fewer agents than its scenario, and the libraries are slow."""
    instance = mar_gym.make_world("sessions", **SHORT_SESSIONS).instance()
    assert len(instance.requests) < instance.slot_count * instance.dimensions.max_slot_requests
    return instance


def list_active_agents(infos):
    return [agent for agent, info in infos.items() if info["is_active"]]


@pytest.mark.parametrize(
    "fields", [{"slots": 8}, {"slots": 12, "requests": 1, "session_slots": 2}, {"scenario": "paper"}]
)
@pytest.mark.parametrize("fixed_agents", [False, True])
def test_sessions_env_passes_pettingzoo_api_tests(fields, fixed_agents):
    fields = fields | {"fixed_agents": fixed_agents}
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        # `possible_agents` is an upper bound, so an episode need not contain all of them.
        warnings.filterwarnings("ignore", "No agents present but not all possible_agents")
        parallel_api_test(SessionsEnv(**fields), num_cycles=50)
        parallel_seed_test(lambda: SessionsEnv(**fields), num_cycles=50)


def test_pettingzoo_policy_has_same_costs_in_env_and_evaluate():
    def select_action(observation):
        return int(np.where(observation["action_mask"], observation["regret"], np.inf).argmin())

    world = mar_gym.make_world("sessions-failing", slots=6, failure_rate=0.2)
    env = SessionsEnv(world, split="test", reward="cost")
    expected_costs_ms, terminated_agents = [], set()
    observations, _ = env.reset(seed=0)
    while agents := env.agents:
        assert terminated_agents.isdisjoint(agents)
        assert all(observations[agent] in env.observation_space(agent) for agent in agents)
        with pytest.raises(InputError, match=r"actions\[.*\] must be in"):
            env.step(dict.fromkeys(agents[:-1], 0))
        actions = {agent: select_action(observations[agent]) for agent in agents}
        observations, rewards, terminations, _, _ = env.step(actions)
        expected_costs_ms += [-rewards[agent] for agent in agents]
        terminated_agents |= {agent for agent, terminated in terminations.items() if terminated}
    [result] = evaluate([from_pettingzoo(select_action)], world, episodes=1, optimum=False).agent_results
    assert result.record.cost_ms.tolist() == expected_costs_ms
    assert result.summary["kind"] == "controller"


@pytest.mark.parametrize("observation_format", ["plain", "masked", "rllib"])
@pytest.mark.parametrize("scenario", ["sessions-failing", "sessions-queueing"])
def test_fixed_agents_replay_the_sessions_of_the_default_form(scenario, observation_format):
    env, fixed_env = (
        SessionsEnv(scenario, observation_format, fixed_agents=is_fixed, slots=12, requests=5, session_slots=3)
        for is_fixed in (False, True)
    )
    (observations, infos), (fixed_observations, fixed_infos) = env.reset(seed=1), fixed_env.reset(seed=1)
    rng, agent_by_session = np.random.default_rng(0), {}
    while sessions := env.agents:
        assert fixed_env.agents == fixed_env.possible_agents
        assert set(list_active_agents(infos)) == set(sessions)
        new_sessions = [session for session in sessions if session not in agent_by_session]
        assert new_sessions == [session for session, info in infos.items() if info["is_new"]]
        new_agents = [agent for agent, info in fixed_infos.items() if info["is_new"]]
        agent_by_session |= dict(zip(new_sessions, new_agents, strict=True))
        agents = [agent_by_session[session] for session in sessions]
        assert sorted(agents) == sorted(list_active_agents(fixed_infos))
        assert all(observation in env.observation_space("") for observation in fixed_observations.values())
        np.testing.assert_equal([fixed_observations[a] for a in agents], [observations[s] for s in sessions])
        actions = rng.integers(36, size=len(sessions))
        observations, rewards, _, _, infos = env.step(dict(zip(sessions, actions, strict=True)))
        fixed_actions = dict.fromkeys(fixed_env.agents) | dict(zip(agents, actions, strict=True))
        fixed_observations, fixed_rewards, terminations, _, fixed_infos = fixed_env.step(fixed_actions)
        expected_rewards = {agent_by_session[session]: rewards[session] for session in sessions}
        assert fixed_rewards == dict.fromkeys(fixed_env.possible_agents, 0) | expected_rewards
        assert set(terminations.values()) == {not env.agents}
    assert not fixed_env.agents
    assert len(set(agent_by_session.values())) < len(agent_by_session)  # Agents were reused.


@pytest.mark.parametrize("fixed_agents", [False, True])
@pytest.mark.parametrize("scenario", ["sessions", "sessions-queueing"])
def test_state_concatenates_flat_observations_without_side_effects(scenario, fixed_agents):
    env, flat_env = (
        SessionsEnv(scenario, name, fixed_agents=fixed_agents, **SHORT_SESSIONS) for name in ("masked", "flat")
    )
    with pytest.raises(ResetNeeded):
        env.state()
    env.reset(seed=0)
    observations, _ = flat_env.reset(seed=0)
    while agents := env.agents:
        expected = np.concatenate([observations[agent]["observation"] for agent in agents])
        state = env.state()
        assert state in env.state_space
        np.testing.assert_equal(state, np.pad(expected, (0, len(state) - len(expected))))
        actions = {agent: 5 * index % 36 for index, agent in enumerate(agents)}
        observations, *expected_results = flat_env.step(actions)
        assert list(env.step(actions)[1:]) == expected_results
    assert not env.state().any()


@pytest.mark.parametrize("wrap_env", [PettingZooWrapper, lambda env: PettingZooEnv(parallel_to_aec(env))])
def test_library_wrappers_are_refused_only_if_agents_change(wrap_env):
    with pytest.raises(InputError, match="pass fixed_agents=True"):
        wrap_env(SessionsEnv("sessions", "flat", **SHORT_SESSIONS))
    assert len(wrap_env(SessionsEnv("paper", "flat", requests=3)).agents) == 3


def test_torchrl_collects_whole_episode_and_trains_on_active_agents(instance):
    torch.manual_seed(0)
    sessions_env = SessionsEnv(instance=instance, observation_format="flat", fixed_agents=True)
    env = PettingZooWrapper(sessions_env, return_state=True)
    check_env_specs(env)
    network = torch.nn.Linear(sessions_env.observation_space("agent_0")["observation"].shape[0], 36)
    actor = ProbabilisticActor(
        TensorDictModule(network, [("agent", "observation", "observation")], [("agent", "logits")]),
        in_keys={"logits": ("agent", "logits"), "mask": ("agent", "action_mask")},
        out_keys=[("agent", "action")],
        distribution_class=MaskedCategorical,
        default_interaction_type="random",
    )
    with torch.no_grad():
        episode = env.rollout(100, actor)
    is_active, rewards = episode["agent", "info", "is_active"].bool(), episode["next", "agent", "reward"][..., 0]
    assert is_active.sum() == len(instance.requests)
    assert episode["next", "done"].flatten().tolist() == [False] * (len(episode) - 1) + [True]
    assert rewards[is_active].any() and not rewards[~is_active].any()
    assert episode["state"].any(dim=1).all()

    def compute_objective():
        return (actor.get_dist(episode).log_prob(episode["agent", "action"]) * rewards).sum()

    (initial_objective := compute_objective()).backward()
    torch.optim.SGD(network.parameters(), 1e-3, maximize=True).step()
    assert compute_objective() > initial_objective


def test_tianshou_collects_whole_episode_and_trains_shared_dqn(instance, monkeypatch):
    for module in algorithm_base, manager:  # Tianshou does not cache its numba kernels, which take 20 s to compile.
        for name, kernel in list(vars(module).items()):
            if hasattr(kernel, "py_func"):
                monkeypatch.setattr(module, name, kernel.py_func)
    torch.manual_seed(0)
    sessions_env = SessionsEnv(instance=instance, observation_format="flat", fixed_agents=True)
    env = PettingZooEnv(parallel_to_aec(sessions_env))
    agent_count = len(env.agents)
    network = Net(state_shape=env.observation_space["observation"].shape, action_shape=36)
    policy = DiscreteQLearningPolicy(model=network, action_space=env.action_space)
    dqn = DQN(policy=policy, optim=AdamOptimizerFactory(lr=1e-3), gamma=1.0, n_step_return_horizon=agent_count)
    algorithm = MultiAgentOffPolicyAlgorithm(algorithms=[dqn] * agent_count, env=env)
    collector = Collector(algorithm, DummyVectorEnv([lambda: env]), buffer := VectorReplayBuffer(1000, 1))
    statistics = collector.collect(n_episode=1, reset_before_collect=True)
    steps, indices = buffer.sample(0)
    is_active = steps.obs.obs.any(axis=1)
    assert is_active.sum() == len(instance.requests)
    assert statistics.n_collected_steps == instance.slot_count * agent_count

    def compute_squared_error():
        """Return the error of the Q-values in the last slot, whose targets are the agents' rewards."""
        last_slot = steps[-agent_count:]
        q_values = policy(last_slot).logits.detach().numpy()[np.arange(agent_count), last_slot.act]
        return np.square(q_values - last_slot.rew[-1])[is_active[-agent_count:]].sum()

    targets = algorithm._preprocess_batch(steps, buffer, indices)
    assert [targets[agent].returns[-1].item() for agent in env.agents] == pytest.approx(steps.rew[-1])
    initial_error = compute_squared_error()
    with policy_within_training_step(algorithm.policy):
        algorithm.update(buffer, 0)
    assert compute_squared_error() < initial_error


@pytest.mark.parametrize(
    "arguments",
    [
        {"observation_format": "flat", "observe_moves": True, "observe_graph": True},
        {"observation_format": "flat", "observe_moves": True, "allow_cloud": True},
        {"observation_format": "masked", "observe_slot": True, "allow_cloud": True},
    ],
)
def test_policy_of_fixed_agents_gets_the_same_observations_in_evaluate(arguments):
    world = mar_gym.make_world("sessions-failing", failure_rate=0.6, **SHORT_SESSIONS)
    env, recorded = SessionsEnv(world, fixed_agents=True, split="test", **arguments), []

    def select_action(observation):
        recorded.append(repr({name: np.asarray(values).tolist() for name, values in sorted(observation.items())}))
        return int(np.flatnonzero(observation["action_mask"])[-1])

    observations, infos = env.reset(seed=0)
    while env.agents:
        actions = {agent: select_action(observations[agent]) for agent in list_active_agents(infos)}
        observations, *_, infos = env.step(actions)
    expected, recorded[:] = sorted(recorded), []
    assert not evaluate([from_pettingzoo(select_action, env=env)], world, episodes=1, optimum=False).failures
    assert sorted(recorded[: len(expected)]) == expected  # The later ones are from the run without outages.


def test_from_pettingzoo_reads_policy_attributes_and_validates_env():
    def select_action(observation):
        return 0

    select_action.observe_moves, select_action.observation_format = True, "flat"
    agent = from_pettingzoo(select_action)
    assert (agent.observation_format, agent.observe_moves, agent.observe_slot) == ("flat", True, False)
    with pytest.raises(InputError, match="env must be a SessionsEnv, got 'sessions'"):
        from_pettingzoo(select_action, env="sessions")
    with pytest.raises(InputError, match="must be 'masked', as in env, got 'flat'"):
        from_pettingzoo(select_action, "flat", env=SessionsEnv())
