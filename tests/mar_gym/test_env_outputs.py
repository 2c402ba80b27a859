"""The arrays that the environments return: their values in each format, their ownership, and threads."""

import copy
import gc
import itertools
import weakref

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.utils.env_checker import data_equivalence

import mar_gym
from mar_gym.common.array_pool import ArrayPool
from mar_gym.common.caching import cache_by_identity
from mar_gym.common.threads import map_in_threads
from mar_gym.generators.sampler import Sampler

ENV_ID = "mar_gym:MarPlacement-v0"
FAMILY = {"edge_clouds": (2, 7), "networks": 4, "test_networks": 1}
ALL_KEYS = {"observe_slot": True, "observe_graph": True, "observe_moves": True}
SCENARIOS = [
    {"requests": (3, 9)},
    {"scenario": "mixed", "requests": 5},
    {"scenario": "sessions-failing", "slots": 3, "requests": 4, "failure_rate": 0.3},
    {"scenario": "sessions-queueing", "slots": 2, "requests": 4},
    {"family": FAMILY, "slots": 2},
]


def run_vector_env(step_count=60, env_count=5, **options):
    envs, rng = gymnasium.make_vec(ENV_ID, env_count, **options), np.random.default_rng(0)
    transitions = [copy.deepcopy(envs.reset(seed=1))]
    for actions in rng.integers(envs.single_action_space.n, size=(step_count, env_count)):
        transitions.append(copy.deepcopy(envs.step(actions)))
    return tuple(transitions)


def flatten_observation(space, observation):
    parts = []
    for key, subspace in space.items():
        values = np.ravel(observation[key])
        if key in ("source", "destination", "current", "request_type"):
            values = values == np.arange(subspace.n)
        elif not isinstance(subspace, spaces.Box):
            values = values / np.maximum((subspace.nvec if subspace.shape else subspace.n) - 1, 1)
        parts.append(values)
    return np.concatenate(parts, dtype=np.float32)


@pytest.mark.parametrize("options", SCENARIOS)
def test_flat_observation_is_the_encoded_plain_observation(options):
    plain_env, flat_env = (
        gymnasium.make(ENV_ID, observation_format=name, **options, **ALL_KEYS) for name in ("plain", "flat")
    )
    space = plain_env.observation_space
    assert (flat_env.reset(seed=1)[0]["observation"] == flatten_observation(space, plain_env.reset(seed=1)[0])).all()
    plain, flat = (run_vector_env(40, 3, observation_format=name, **options, **ALL_KEYS) for name in ("plain", "flat"))
    for (observations, *_, info), (actual, *_) in zip(plain, flat, strict=True):
        rows = [{key: values[index] for key, values in observations.items()} for index in range(3)]
        assert (actual["observation"] == [flatten_observation(space, row) for row in rows]).all()
        assert (actual["action_mask"] == info["action_mask"]).all()


@pytest.mark.parametrize("options", SCENARIOS)
def test_kernels_overwrite_every_value_of_a_reused_buffer(options):
    expected = run_vector_env(**options, **ALL_KEYS)
    envs, rng = gymnasium.make_vec(ENV_ID, 5, **options, **ALL_KEYS), np.random.default_rng(0)
    envs.reset(seed=1)
    for actions, transition in zip(rng.integers(envs.single_action_space.n, size=(60, 5)), expected[1:], strict=True):
        observations = envs.step(actions)[0]
        assert data_equivalence(observations, transition[0], exact=True)
        for values in observations.values():
            values.fill(77)


@pytest.mark.parametrize("observation_format", ["plain", "flat"])
@pytest.mark.parametrize("autoreset_mode", ["NextStep", "SameStep"])
def test_later_steps_leave_held_views_of_observations_unchanged(observation_format, autoreset_mode):
    envs = gymnasium.make_vec(
        ENV_ID, 3, requests=4, observation_format=observation_format, autoreset_mode=autoreset_mode
    )
    envs.reset(seed=0)
    views, expected = [], []
    for step in range(40):
        observations, *_, info = envs.step(np.zeros(3, int))
        values = list((info["final_obs"][0] if "final_obs" in info else observations).values())
        views.append(np.asarray(values[step % len(values)]).reshape(-1)[:2])
        expected.append(views[-1].copy())
    assert data_equivalence(tuple(views), tuple(expected), exact=True)


def test_array_pool_reuses_only_released_outputs():
    pool, allocations = ArrayPool(), []

    def allocate_output():
        allocations.append(1)
        arrays = [np.zeros(3)]
        return arrays, arrays

    view = pool.acquire_output(allocate_output)[0][1:]
    for _ in range(5):
        assert not np.shares_memory(pool.acquire_output(allocate_output)[0], view)
    assert len(allocations) == 2


@pytest.mark.parametrize("options", SCENARIOS)
@pytest.mark.parametrize("arguments", [ALL_KEYS, {"observation_format": "flat", "autoreset_mode": "SameStep"}])
def test_thread_count_does_not_change_results(options, arguments):
    expected = run_vector_env(20, 32, **options, **arguments)
    actual = run_vector_env(20, 32, num_threads=3, **options, **arguments)
    for transitions in expected, actual:
        for *_, info in transitions:
            info["final_obs"] = tuple(row or {} for row in info.get("final_obs", ()))
    assert data_equivalence(actual, expected, exact=True)


@pytest.mark.parametrize("num_threads", [0, 1.5, None])
def test_vector_env_rejects_invalid_thread_count(num_threads):
    with pytest.raises(mar_gym.InputError, match=f"num_threads must be an integer >= 1, got {num_threads}"):
        gymnasium.make_vec(ENV_ID, 2, num_threads=num_threads)


def test_map_in_threads_keeps_order_and_raises_errors():
    assert map_in_threads(abs, [-1, -2, -3]) == [1, 2, 3]
    with pytest.raises(ZeroDivisionError):
        map_in_threads(lambda divisor: 1 / divisor, [1, 0])


def test_identity_cache_releases_the_results_of_deleted_arguments():
    class Key:
        pass

    get_result, first, second = cache_by_identity(lambda *_: Key()), Key(), Key()
    result = weakref.ref(get_result(first, second))
    assert get_result(first, second) is result() is not get_result(second, first)
    del second
    gc.collect()
    assert result() is None


def test_vector_env_of_a_family_plays_the_episodes_of_single_envs_over_many_draws():
    options = {"family": FAMILY | {"units": (2, 4)}}
    transitions = run_vector_env(600, 2, **options)
    env = gymnasium.make(ENV_ID, **options)
    observation, terminated = env.reset(seed=2)[0], False
    for (observations, *_), actions in zip(
        transitions, np.random.default_rng(0).integers(env.action_space.n, size=(600, 2)), strict=False
    ):
        assert (observations["regret"][1] == observation["regret"]).all()
        observation, _, terminated, *_ = (env.reset()[0], 0, False) if terminated else env.step(actions[1])


def test_returned_arrays_do_not_keep_a_callers_flags():
    envs = gymnasium.make_vec(ENV_ID, 2)
    envs.reset(seed=0)[0]["regret"].flags.writeable = False
    assert all(envs.step([0, 0])[0]["regret"].flags.writeable for _ in range(4))


@pytest.mark.parametrize("is_vector", [False, True])
def test_interrupted_reset_requires_another_reset(is_vector, monkeypatch):
    env = (
        gymnasium.make_vec(ENV_ID, 3, family=FAMILY) if is_vector else gymnasium.make(ENV_ID, family=FAMILY)
    ).unwrapped
    action, call_counter, draw_episodes = [0] * 3 if is_vector else 0, itertools.count(), Sampler.draw_episodes

    def draw_or_interrupt(*arguments):
        if next(call_counter) % 5 == 4:
            raise KeyboardInterrupt
        return draw_episodes(*arguments)

    monkeypatch.setattr(Sampler, "draw_episodes", draw_or_interrupt)
    interrupt_count = 0
    for _ in range(40):
        try:
            env.reset()
        except KeyboardInterrupt:
            interrupt_count += 1
            with pytest.raises(gymnasium.error.ResetNeeded):
                env.step(action)
        else:
            assert np.all(env.step(action)[4]["delay_ms"] > 0)
    assert 0 < interrupt_count < 40


@pytest.mark.parametrize("options", [{"scenario": "sessions", "slots": 2}, {"family": FAMILY}])
def test_moves_are_the_move_probabilities_of_the_request(options):
    env = gymnasium.make(ENV_ID, observe_moves=True, split="test", **options)
    observation = env.reset(seed=0)[0]
    [(episodes, _)] = env.unwrapped.options.draw_episodes(np.zeros(1, np.uint64), np.zeros(1, np.int64))
    requests = episodes[0].requests
    for expected in requests.mobility.moves[requests.pattern].toarray():
        assert observation["moves"][: len(expected)].tolist() == expected.tolist()
        assert observation["moves"].sum() == pytest.approx(expected.sum()) and expected.sum() > 0
        observation = env.step(0)[0]
    assert not observation["moves"].any()
    assert "moves" not in gymnasium.make(ENV_ID, **options).observation_space.spaces


def test_same_step_autoreset_restarts_truncated_episodes():
    options = {"autoreset_mode": "SameStep", "max_episode_steps": 4}
    transitions = run_vector_env(12, 2, **options)[1:]
    assert [truncated.all() for _, _, _, truncated, _ in transitions] == [False, False, False, True] * 3
    observations, _, terminated, _, info = transitions[3]
    assert not terminated.any() and (observations["requests_left"] == 30).all()
    assert info["final_obs"][1]["requests_left"] == 26


def test_torchrl_creates_the_env_from_its_id():
    from torchrl.envs import GymEnv

    assert GymEnv(ENV_ID, requests=4).rollout(10).shape == (4,)
