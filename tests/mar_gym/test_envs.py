"""The single and vector Gymnasium environments."""

import copy
import os
import pickle
import subprocess
import sys
import warnings

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env, data_equivalence
from oracle import get_known_instance_path

import mar_gym
from mar_gym import InputError
from mar_gym.benchmarks.performance.timing import measure_peak_memory_mb
from mar_gym.common.jit_cache import get_cache_directory
from mar_gym.envs.vector import estimate_peak_bytes

ENV_ID = "mar_gym:MarPlacement-v0"


def run_python_subprocess(code, **environment):
    """Run `code` in a Python subprocess with the extra environment variables `environment`, and return its stdout."""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, env=os.environ | environment)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"allow_cloud": True, "scenario": "tight-cache", "requests": (5, 9)},
        {"scenario": "sessions-mixed"},
        {"scenario": "frames"},
    ],
)
def test_gymnasium_and_sb3_checkers_pass_without_warnings(options):
    from stable_baselines3.common.env_checker import check_env as check_sb3_env

    with warnings.catch_warnings():
        warnings.simplefilter("error")
        check_env(gymnasium.make(ENV_ID, **options).unwrapped)
        check_sb3_env(gymnasium.make(ENV_ID, **options))


@pytest.mark.parametrize(
    "options",
    [
        {"units": 5},
        {"requests": (2, 9), "reward": "delay"},
        {"instance": get_known_instance_path("uneven")},
        {"instance": get_known_instance_path("sessions-gaps")},
        {"scenario": "frames", "requests": (2, 9), "reward": "cost"},
        {"scenario": "sessions-failing", "slots": 5, "requests": 3, "observe_slot": True},
        {"requests": (3, 9), "max_episode_steps": 6, "observe_moves": True},
    ],
)
def test_vector_env_equals_single_envs(options):
    vector_env = gymnasium.make_vec(ENV_ID, 5, **options)
    sync_env = gymnasium.make_vec(ENV_ID, 5, vectorization_mode="sync", **options)
    assert vector_env.observation_space == sync_env.observation_space
    vector_env.action_space.seed(0)
    (actual, actual_info), (expected, expected_info) = vector_env.reset(seed=7), sync_env.reset(seed=7)
    assert data_equivalence(actual, expected, exact=True) and actual_info.keys() == expected_info.keys()
    for _ in range(150):
        actions = vector_env.action_space.sample()
        (*actual, actual_info), (*expected, expected_info) = vector_env.step(actions), sync_env.step(actions)
        assert data_equivalence(actual, expected, exact=True)
        assert actual_info.keys() == expected_info.keys()
        assert all((actual_info[key] == values).all() for key, values in expected_info.items() if key[0] != "_")
        assert (actual_info["_cost_ms"] == (actual_info["final_action"] >= 0)).all()


@pytest.mark.parametrize("action", [-1, 36, 2**70, 1.5, None, "3", [1, 2]])
def test_env_step_rejects_malformed_action_without_state_change(action):
    env, reference_env = gymnasium.make(ENV_ID).unwrapped, gymnasium.make(ENV_ID).unwrapped
    env.reset(seed=1)
    reference_env.reset(seed=1)
    with pytest.raises(InputError, match="0 to 35"):
        env.step(action)
    assert data_equivalence(env.step(3), reference_env.step(3), exact=True)


@pytest.mark.parametrize("actions", [[0, 36], [0], [0.0, 1.0]])
def test_vector_env_step_rejects_malformed_actions_without_state_change(actions):
    envs = gymnasium.make_vec(ENV_ID, 2)
    envs.reset(seed=0)
    with pytest.raises(InputError, match="action"):
        envs.step(actions)
    assert envs.step([0, 0])[0]["requests_left"].tolist() == [29, 29]


def test_step_after_termination_raises_reset_needed():
    env = gymnasium.make(ENV_ID, requests=1)
    env.reset()
    assert env.step(0)[2]
    with pytest.raises(gymnasium.error.ResetNeeded, match="reset"):
        env.step(0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"requets": 3}, "did you mean 'requests'"),
        ({"reward": "regrett"}, "did you mean 'regret'"),
        ({"instance": get_known_instance_path("paper"), "units": 3}, "omit units"),
        ({"instance": get_known_instance_path("paper"), "split": "test"}, "omit split"),
        ({"scenario": mar_gym.make_world().samplers["train"], "units": 3}, "omit units"),
    ],
)
def test_env_rejects_invalid_options(options, message):
    with pytest.raises(InputError, match=message):
        gymnasium.make(ENV_ID, **options)


def test_vector_env_rejects_num_envs_above_limit():
    with pytest.raises(InputError, match="bytes of memory must be <="):
        gymnasium.make_vec(ENV_ID, 10**9)


def test_env_draws_episodes_from_train_split():
    world, env = mar_gym.make_world(), gymnasium.make(ENV_ID)
    for index in range(3):
        sources = [env.reset(seed=None if index else 4)[0]["source"], *(env.step(0)[0]["source"] for _ in range(29))]
        assert sources == world.instance(index, 4, "train").requests.source.tolist()
        assert sources != world.instance(index, 4, "test").requests.source.tolist()


def test_text_rendering_shows_load_and_route():
    env = gymnasium.make(ENV_ID, render_mode="ansi")
    env.reset(seed=0)
    env.step(8)
    assert "compute on EC 1 → storage on EC 2" in env.render()
    assert env.render().count("1/14 units") == 2


def test_image_rendering_shows_route():
    def count_route_pixels(image):
        map_area = image[: int(0.88 * len(image))]  # This excludes the legend.
        return (map_area == (0x00, 0x9E, 0x73)).all(axis=2).sum()  # The colour of the path from compute to storage.

    env = gymnasium.make(ENV_ID, render_mode="rgb_array")
    env.reset(seed=0)
    image = env.render()
    assert (image.dtype, image.shape[2], count_route_pixels(image)) == (np.uint8, 3, 0)
    env.step(8)
    assert count_route_pixels(env.render()) > 100


def test_cli_module_does_not_import_torch_cvxpy_numba_or_scipy():
    code = "import sys, mar_gym.benchmarks.cli; print({'torch', 'cvxpy', 'numba', 'scipy'} & set(sys.modules))"
    assert run_python_subprocess(code) == "set()\n"


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda env: pickle.loads(pickle.dumps(env))], ids=["copy", "pickle"])
@pytest.mark.parametrize("is_vector", [False, True])
@pytest.mark.parametrize("options", [{"requests": (2, 5)}, {"scenario": "sessions", "slots": 3, "requests": 2}])
def test_env_copy_is_equal_and_independent_at_any_step(clone, is_vector, options):
    def collect_transitions(env, actions):
        transitions = []
        for action in actions:
            transitions.append(env.step(np.full(3, action) if is_vector else action))
            if not is_vector and transitions[-1][2]:
                transitions.append(env.reset())
        return transitions

    env = gymnasium.make_vec(ENV_ID, 3, **options) if is_vector else gymnasium.make(ENV_ID, **options)
    env.reset(seed=0)
    for step_count in range(1, 13):
        env_copy, actions = clone(env), range(step_count)
        collect_transitions(clone(env), [5] * 9)  # Stepping another copy must affect neither of the two.
        assert data_equivalence(collect_transitions(env_copy, actions), collect_transitions(env, actions), exact=True)


def test_action_space_samples_under_boolean_mask():
    env = gymnasium.make(ENV_ID, units=2, requests=3)
    env.reset(seed=0)
    mask = env.step(0)[4]["action_mask"]
    assert mask.dtype == bool and not mask.all()
    assert all(mask[env.action_space.sample(mask)] for _ in range(50))
    for mode in "vector_entry_point", "sync":
        envs = gymnasium.make_vec(ENV_ID, 4, mode, units=2)
        envs.reset(seed=0)
        masks = envs.step(np.arange(4))[4]["action_mask"]
        assert masks.dtype == bool and not masks.all(axis=1).any()
        for container in [tuple, np.array] * 20:
            assert masks[range(4), envs.action_space.sample(container(masks))].all()


def test_ineffective_reset_options_and_attributes_are_rejected():
    for env in gymnasium.make(ENV_ID), gymnasium.make_vec(ENV_ID, 2):
        with pytest.raises(InputError, match="unsupported option 'requests'"):
            env.reset(options={"requests": 5})
    sb3_env = mar_gym.agents.SB3VecEnv(2)
    with pytest.raises(InputError, match=r"(unsupported option|not supported: pass) 'units'"):
        sb3_env.set_attr("units", 3)
    sb3_env.set_options({"units": 3})
    with pytest.raises(InputError, match=r"(unsupported option|not supported: pass) 'units'"):
        sb3_env.reset()


def test_vector_env_reset_with_none_seed_continues_episode_sequence():
    vector_env, sync_env = (gymnasium.make_vec(ENV_ID, 2, mode) for mode in ("vector_entry_point", "sync"))
    vector_env.reset(seed=5)
    sync_env.reset(seed=5)
    assert data_equivalence(vector_env.reset(seed=[1, None])[0], sync_env.reset(seed=[1, None])[0], exact=True)


@pytest.mark.parametrize(
    "options",
    [{"requests": 1}, {"objects_per_request": 90}, {"edge_clouds": 40, "requests": (2, 5)}, {"scenario": "frames"}],
)
def test_memory_estimate_bounds_peak_memory_of_vector_env(options):
    def run_vector_env(env_count):
        envs = gymnasium.make_vec(ENV_ID, env_count, **options)
        transition = envs.reset(seed=0)  # Like a training loop, hold one transition while the next one is computed.
        for _ in range(33):
            transition = envs.step(np.zeros(env_count, int))
        return envs, transition

    estimated_bytes = 1000 * estimate_peak_bytes(run_vector_env(2)[0].options)
    assert estimated_bytes / 3 < measure_peak_memory_mb(lambda: run_vector_env(1000)) * 1e6 < estimated_bytes


def test_evaluate_metrics_are_unchanged_with_jit_disabled():
    fields = {"slots": 2, "requests": 3, "late_penalty_ms": 5}
    code = (
        f"import mar_gym; world = mar_gym.make_world('sessions', **{fields}); "
        "metrics = mar_gym.benchmarks.evaluate(['greedy'], world, episodes=1)['greedy']; "
        "print(metrics['mean_cost_ms'], metrics['gap_ms'])"
    )
    expected = mar_gym.benchmarks.evaluate(["greedy"], mar_gym.make_world("sessions", **fields), episodes=1)["greedy"]
    actual = list(map(float, run_python_subprocess(code, NUMBA_DISABLE_JIT="1").split()))
    assert actual == pytest.approx([expected["mean_cost_ms"], expected["gap_ms"]], abs=1e-6)


def test_any_source_change_invalidates_kernel_cache(tmp_path):
    kernel_path, other_path, directories = tmp_path / "kernel.py", tmp_path / "other.py", []
    for kernel_source, other_source in ("@kernel 1", "a"), ("@kernel 1", "b"), ("@kernel 2", "b"), ("@kernel 1", "a"):
        kernel_path.write_text(kernel_source)
        other_path.write_text(other_source)
        directories.append(get_cache_directory([kernel_path, other_path]))
    assert len(set(directories)) == 3 and directories[0] == directories[3]


def test_partial_first_reset_starts_distinct_episodes_in_all_sub_environments():
    envs = gymnasium.make_vec("mar_gym:MarPlacement-v0", 8, compute_mcycles=[10, 40])
    observations, _ = envs.reset(options={"reset_mask": np.arange(8) == 0})
    assert len(np.unique(observations["compute_delay"], axis=0)) == 8


@pytest.mark.skipif(not hasattr(os, "fork"), reason="requires fork")
def test_threaded_env_continues_in_a_forked_process():
    # It runs in a new process, because any fork crashes in a process that has used Ray.
    code = f"""
import multiprocessing, gymnasium
envs, context = gymnasium.make_vec({ENV_ID!r}, 8, num_threads=2), multiprocessing.get_context("fork")
envs.reset(seed=0)
queue = context.Queue()
context.Process(target=lambda: queue.put(envs.step([1] * 8)[1]), daemon=True).start()
print((queue.get(timeout=60) == envs.step([1] * 8)[1]).all())
"""
    assert run_python_subprocess(code).strip() == "True"
