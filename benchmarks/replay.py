"""The public function `save_replay`, which renders the rollouts of several agents on one episode as a GIF."""

import io
import itertools
from collections.abc import Iterator, Sequence
from os import PathLike
from pathlib import Path

import numpy as np
from PIL import Image

from mar_gym.benchmarks.api import evaluate
from mar_gym.benchmarks.evaluation.agent_configs import AgentsLike
from mar_gym.benchmarks.evaluation.results import AgentResult
from mar_gym.common.arrays import Array
from mar_gym.common.atomic_output import require_writable_file_path, write_output_file
from mar_gym.common.errors import InputError
from mar_gym.common.parallel import Pool
from mar_gym.problem.action_encoding import decode_action
from mar_gym.problem.instance import Instance
from mar_gym.rendering.scene import Scene, SlotUsers, format_slot_index
from mar_gym.rendering.viewer import render_rgb_array
from mar_gym.scenarios.world import ScenarioLike, make_world
from mar_gym.simulator.types import CLOUD

_MAX_GRID_COLUMNS = 3
_FRAME_DURATION_MS = 600


def save_replay(
    agents: AgentsLike,
    file: str | PathLike[str],
    scenario: ScenarioLike = "sessions",
    *,
    seed: int = 0,
    pictures: int = 100,
    workers: int | None = None,
    pool: Pool | None = None,
) -> None:
    """Write a GIF that shows agents side by side on one test episode.

    The animation has one frame for each slot, or one for each request if the scenario has a single slot.

    Args:
        agents: The agents to show, in any form that `evaluate` accepts.
        file: The output path, with the suffix `.gif`.
        scenario: A preset name, a scenario file or a `World`.
        seed: The seed whose first test episode is shown.
        pictures: The maximum number of frames.
        workers: The number of worker processes. By default, one per core once the work is long enough.
        pool: A `Pool`, to run on a Ray cluster.

    Raises:
        InputError: If `file` is not a writable `.gif` path, or if an agent fails.
    """
    path = Path(file)
    if path.suffix.lower() != ".gif":
        raise InputError(f"the replay file must have the suffix .gif, got {path}")
    require_writable_file_path(path)
    world = make_world(scenario)
    evaluation = evaluate(agents, world, episodes=1, seed=seed, optimum=False, workers=workers, pool=pool)
    if evaluation.failures:
        raise InputError("\n".join(f"{name} failed: {error}" for name, error in evaluation.failures.items()))
    instance = world.instance(seed=seed)
    scenes_by_agent = [iter_scenes(instance, result, world.source_weights) for result in evaluation.agent_results]
    first_frame, *other_frames = map(_render_scene_grid, itertools.islice(zip(*scenes_by_agent, strict=True), pictures))
    buffer = io.BytesIO()
    first_frame.save(buffer, "gif", save_all=True, append_images=other_frames, duration=_FRAME_DURATION_MS, loop=0)
    write_output_file(path, buffer.getvalue())


def iter_scenes(instance: Instance, result: AgentResult, source_weights: Array | None) -> Iterator[Scene]:
    """Yield the scene of `result` after each slot of `instance`, or after each request if it has a single slot.

    `source_weights` contains the demand at each router, which sets the size of its marker.
    """
    network, sessions, times, record = instance.network, instance.sessions, instance.queueing, result.record
    # This [N, 2] array contains the compute EC and the storage EC of each request, with -1 for the cloud.
    locations = np.where(record.outcome == CLOUD, -1, decode_action(record.final_action, network.edge_clouds)).T
    boundaries = np.arange(len(locations) + 1) if sessions is None else sessions.find_slot_starts()
    for start, end in itertools.pairwise(boundaries):
        if sessions is None:
            rows = user_ids = np.arange(end)
            migrations = np.zeros((0, 2), int)
            progress = f"{end} of {len(locations)} requests"
        else:
            rows, user_ids = np.arange(start, end), sessions.session[start:end]
            network = instance.network.disable_edge_clouds(sessions.down[start])
            continuing_rows = rows[sessions.age[rows] > 0]
            origins, targets = locations[sessions.find_previous_rows()[continuing_rows]], locations[continuing_rows]
            migrations = np.stack([origins, targets], axis=-1)[origins != targets]
            progress = format_slot_index(sessions.slot[start], instance.slot_count)
        utilization, cost_name = None, "cost"
        if times is not None:
            utilization = times.select_rows(rows).compute_utilization(record.final_action[rows])
            cost_name = "final cost"  # It includes the load of requests that a single-slot scene does not show yet.
        title = f"{result.name[:40]}\n{progress}, mean {cost_name} so far {record.cost_ms[:end].mean():.1f} ms"
        used_units = np.bincount(locations[rows][locations[rows] >= 0], minlength=network.edge_clouds)
        users = SlotUsers(user_ids, instance.requests.source[rows], locations[rows, 0], migrations)
        yield Scene(
            network, used_units, np.zeros_like(network.cache_kb), None, title, source_weights, users, utilization
        )


def _render_scene_grid(scenes: Sequence[Scene]) -> Image.Image:
    tiles = [render_rgb_array(scene, dpi=80) for scene in scenes]
    column_count = min(len(tiles), _MAX_GRID_COLUMNS)
    tiles += [np.full_like(tiles[0], 255)] * (-len(tiles) % column_count)
    grid = np.vstack([np.hstack(row) for row in itertools.batched(tiles, column_count, strict=True)])
    return Image.fromarray(grid).quantize(128, Image.Quantize.FASTOCTREE, dither=Image.Dither.NONE)
