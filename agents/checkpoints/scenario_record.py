"""The scenario of a training, as a checkpoint records it."""

import glob
import logging
from os import PathLike
from pathlib import Path
from typing import Any

from mar_gym.agents.checkpoints.checkpoint import Checkpoint
from mar_gym.agents.checkpoints.file_references import map_tagged_paths, tag_path
from mar_gym.common.errors import InputError
from mar_gym.scenarios.loader import serialize_scenario
from mar_gym.scenarios.overrides import is_file_reference, map_source_fields
from mar_gym.scenarios.world import World, resolve_world

log = logging.getLogger(__name__)


def record_scenario(world: World) -> dict[str, Any]:
    """Return the JSON record of `world`.

    It has the scenario's `fields` with tagged paths, the `input_digest` of its files, and the names of the
    `object_fields`, whose values are graphs, data frames or functions that cannot be recorded.
    """
    object_fields, directory = set(), world.working_directory

    def collect_object_field(name: str, value: object) -> None:
        if not isinstance(value, str | PathLike | None):
            object_fields.add(name)

    def tag_file_reference(name: str, value: object) -> object:
        if isinstance(value, str):
            path = str(directory / Path(value).expanduser())
            if is_file_reference(directory, name, value) or any(glob.iglob(path)):  # noqa: PTH207
                return tag_path(path)
        return value

    map_source_fields(world.scenario.model_dump(), collect_object_field)
    fields = serialize_scenario(world.scenario)
    if not object_fields:
        fields = map_source_fields(fields, tag_file_reference)
    else:
        fields = map_source_fields(fields, lambda name, value: Path(str(value)).name)
    # JSON object keys are strings and are sorted, but routers may be indices, and the order of cost terms matters.
    fields["hot_spots"] = [list(item) for item in world.scenario.hot_spots.items()]
    fields["costs"] = [list(item) for item in fields.get("costs", {}).items()]
    return {"fields": fields, "object_fields": sorted(object_fields), "input_digest": _get_input_digest(world)}


def load_recorded_world(checkpoint: Checkpoint) -> World | None:
    """Build the world on which `checkpoint` was trained, or return None if it records no scenario.

    Raises:
        InputError: If a file of the scenario is missing, or a field was a Python object.
    """
    if not (record := checkpoint.metadata.get("scenario")):
        return None
    if names := record["object_fields"]:
        raise InputError(
            f"{checkpoint.origin} was trained with a Python object as {' and '.join(names)}, which a checkpoint cannot "
            "record: pass the scenario"
        )
    fields = map_tagged_paths(record["fields"], lambda path: checkpoint.require_file(path, "pass the scenario"))
    world, _ = resolve_world("paper", fields | {name: dict(fields[name]) for name in ("hot_spots", "costs")})
    if _get_input_digest(world) != record["input_digest"]:
        log.warning(
            "the scenario's files have changed since %s was trained; using the current files", checkpoint.origin
        )
    return world


def _get_input_digest(world: World) -> str:
    provenance = world.list_samplers("validation")[0].provenance
    assert provenance is not None
    return provenance.input_digest
