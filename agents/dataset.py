"""An agent's rollouts on the training split as a Minari data set, for offline RL."""

import itertools
import logging
import re
from collections.abc import Iterator
from os import PathLike
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec

from mar_gym.agents.evaluation.episode_sets import EpisodeSet
from mar_gym.agents.evaluation.jobs import JobRunner
from mar_gym.agents.evaluation.rollout_jobs import RolloutJobs
from mar_gym.agents.registry import find_agent
from mar_gym.agents.training.train import TrainingConfig, train_agent
from mar_gym.common.arrays import Array
from mar_gym.common.atomic_output import require_free_space, write_output_directory
from mar_gym.common.errors import InputError, require_extra
from mar_gym.common.parallel import Pool, make_progress_bar, resolve_pool
from mar_gym.envs.formats import ObservationFormatter
from mar_gym.envs.options import EnvOptions
from mar_gym.problem.episodes import Episodes
from mar_gym.scenarios.config import Scenario
from mar_gym.scenarios.loader import serialize_scenario
from mar_gym.scenarios.overrides import resolve_paths
from mar_gym.scenarios.world import ScenarioLike, make_world
from mar_gym.simulator.rollout import run_rollout
from mar_gym.simulator.simulator import Simulator
from mar_gym.solvers.estimates import estimate_episode_count

with require_extra("minari", "dataset"):
    from minari import MinariDataset
    from minari import __version__ as minari_version
    from minari.data_collector import EpisodeBuffer
    from minari.dataset.minari_dataset import DATASET_ID_RE
    from minari.dataset.minari_storage import MinariStorage
    from minari.storage.datasets_root_dir import get_dataset_path

log = logging.getLogger(__name__)

_EPISODES_PER_WRITE = 50


def write_dataset(
    agent: object,
    scenario: ScenarioLike = "paper",
    episodes: int | None = None,
    *,
    dataset_id: str | None = None,
    out: str | PathLike[str] | None = None,
    seed: int = 0,
    observation_format: str = "flat",
    workers: int | None = None,
    pool: Pool | None = None,
) -> MinariDataset:
    """Run an agent on training episodes, and write them as a Minari data set.

    The data set's environment has `allow_cloud=True`, and its actions are those after the feasibility check.
    It refers to the files of the scenario by their absolute paths.

    Args:
        agent: A registered name, `file.py:name`, a checkpoint's path or an agent object. A learner is trained first.
        scenario: A preset name, a scenario file, a `Scenario` or a `World`, with one network.
        episodes: The number of episodes. The default is 2,000, or fewer where solving is slow.
        dataset_id: The Minari ID of the data set. The default is `mar-gym/AGENT-v0`.
        out: The root directory of the data sets. The default is Minari's root directory.
        seed: The seed of the episodes, the agent and its training.
        observation_format: The format of the stored observations.
        workers: The number of worker processes. By default, one per core once the work is long enough.
        pool: A `Pool`, to run on a Ray cluster.
    """
    pool = resolve_pool(pool, workers)
    if dataset_id is not None:
        _check_dataset_id(dataset_id)
    world = make_world(scenario)
    sampler = world.samplers["train"]
    spec = find_agent(agent).select_implementation(sampler.dimensions)
    options = EnvOptions.from_arguments(sampler, allow_cloud=True, observation_format=observation_format)
    dataset_id = dataset_id or f"mar-gym/{re.sub(r'[^A-Za-z0-9]+', '-', spec.name)}-v0"
    directory = Path(out or get_dataset_path(), dataset_id).absolute()  # Minari joins a relative path incorrectly.
    with write_output_directory(directory) as staging_directory:
        if (directory / "data").exists():
            raise InputError(f"{directory} already exists: choose another --id or --out")
        if spec.kind == "learner":
            spec = train_agent(spec, world, TrainingConfig(seed, pool=pool))
        episode_count = episodes or estimate_episode_count(sampler, 30, 10, 2000)
        episode_set = EpisodeSet.from_world(world, "train", episode_count, seed)
        actions = RolloutJobs.from_spec(spec, episode_set).run_rollouts(JobRunner(pool), "Running").final_action
        env_spec = _make_env_spec(world.scenario, observation_format)
        spaces = options.formatter.space, options.make_action_space()
        storage = MinariStorage.new(staging_directory / "data", *spaces, env_spec, "hdf5")
        metadata = {"dataset_id": dataset_id, "minari_version": minari_version, "algorithm_name": spec.name}
        storage.update_metadata(metadata | {"description": f"Training episodes of seed {seed}, from mar-gym."})
        all_buffers = _iter_episode_buffers(episode_set, actions, options.formatter)
        with make_progress_bar("Writing episodes", len(episode_set)) as progress_bar:
            for buffers in itertools.batched(all_buffers, _EPISODES_PER_WRITE, strict=False):
                # HDF5 ends the process with a segmentation fault after a failed write.
                require_free_space(
                    staging_directory / "data" / "main_data.hdf5", sum(map(_estimate_max_stored_bytes, buffers))
                )
                storage.update_episodes(buffers)
                progress_bar.update(len(buffers))
    return MinariDataset(directory / "data")


def _check_dataset_id(dataset_id: object) -> None:
    """Raise `InputError` unless Minari can load and list a data set with the ID `dataset_id`."""
    # Minari's pattern also accepts an ID without a version or with an empty namespace, which it then fails to load.
    patterns = DATASET_ID_RE, r"([\w-]+/)*[\w-]+-v\d+"
    if not (isinstance(dataset_id, str) and all(re.fullmatch(pattern, dataset_id) for pattern in patterns)):
        raise InputError(
            "dataset_id must have the form mar-gym/name-v0, with an optional namespace of at least 2 characters, "
            f"got {dataset_id!r}"
        )
    if "data" in dataset_id.split("/"):
        raise InputError(f"dataset_id must not have the namespace 'data', which Minari reserves, got {dataset_id!r}")


def _make_env_spec(scenario: Scenario, observation_format: str) -> EnvSpec | None:
    """Return a spec that recreates the environment in any directory, or None if `scenario` has in-memory objects."""
    sources = {name: getattr(scenario, name) for name in ("topology", "trace", "users")}
    sources |= {name: getattr(scenario, name) for name in ("delay_model", "migration_model")}
    sources |= {f"costs.{name}.model": term.model for name, term in scenario.costs.items()}
    if names := [name for name, source in sources.items() if not isinstance(source, str | Path | list | None)]:
        log.warning("recover_environment() will not work: %s must be a name or a file to be stored", ", ".join(names))
        return None
    fields = resolve_paths(Path.cwd(), serialize_scenario(scenario))
    return gymnasium.make("MarPlacement-v0", allow_cloud=True, observation_format=observation_format, **fields).spec


def _estimate_max_stored_bytes(buffer: EpisodeBuffer) -> int:
    """Return an upper bound on the size of `buffer` in HDF5, which pads each array to whole chunks and indexes them."""
    arrays = [*buffer.observations.values(), buffer.actions, buffer.rewards, buffer.terminations, buffer.truncations]
    return sum(2 * array.nbytes + 8192 for array in arrays)


def _iter_episode_buffers(
    episode_set: EpisodeSet, all_actions: Array, formatter: ObservationFormatter
) -> Iterator[EpisodeBuffer]:
    episode_ids = itertools.count()
    for episodes in episode_set.iter_chunks():
        actions = np.zeros((len(episodes), episodes.request_counts.max()), np.int64)
        actions[episodes.compute_request_indices()], all_actions = np.split(
            all_actions, [episodes.request_counts.sum()]
        )
        observations, rewards = _replay_actions(episodes, actions, formatter)
        for b, step_count in enumerate(episodes.request_counts):
            yield EpisodeBuffer(
                id=next(episode_ids),
                observations={name: values[b, : step_count + 1] for name, values in observations.items()},
                actions=actions[b, :step_count],
                rewards=rewards[b, :step_count],
                terminations=np.arange(step_count) == step_count - 1,
                truncations=np.zeros(step_count, bool),
            )


def _replay_actions(
    episodes: Episodes, actions: Array, formatter: ObservationFormatter
) -> tuple[dict[str, Array], Array]:
    """Return the [B, steps + 1] observations and the [B, steps] rewards of the [B, steps] `actions`."""
    simulator = Simulator(episodes, cloud_in_mask=True)
    history = [formatter.read_observations(simulator)]

    def iter_actions() -> Iterator[Array]:
        for step_actions in actions.T:
            yield step_actions
            history.append(formatter.read_observations(simulator))

    rewards = 0.0 - run_rollout(simulator, iter_actions())["regret"].T
    return {name: np.stack([observations[name] for observations in history], axis=1) for name in history[0]}, rewards
