"""The file `OUT.resume`, which has the state of an unfinished training whose checkpoint is `OUT`."""

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mar_gym.common import limits
from mar_gym.common.arrays import Array
from mar_gym.common.errors import InputError
from mar_gym.common.file_io import read_bytes
from mar_gym.common.serialization import deserialize_arrays, serialize_arrays

_FORMAT = "mar-gym-training/1"


def get_resume_path(checkpoint_path: Path) -> Path:
    """Return the path of the resume file of `checkpoint_path`."""
    return checkpoint_path.with_name(f"{checkpoint_path.name}.resume")


def serialize_resume_file(header: Mapping[str, object], groups: Mapping[str, Mapping[str, Array]]) -> bytes:
    """Return the content of a resume file with the JSON `header` and the named `groups` of arrays."""
    arrays = {f"{group}/{name}": array for group, members in groups.items() for name, array in members.items()}
    return serialize_arrays(_FORMAT, header, arrays)


def read_resume_file(path: Path) -> tuple[dict[str, Any], dict[str, dict[str, Array]]]:
    """Return the header and the groups of arrays of the resume file `path`. An absent group is empty."""
    try:
        header, arrays = deserialize_arrays(_FORMAT, read_bytes(path, limits.MAX_SERIALIZED_BYTES), path)
    except InputError:
        raise InputError(f"{path} is corrupt, so the training cannot resume: delete it to restart") from None
    groups: dict[str, dict[str, Array]] = defaultdict(dict)
    for key, array in arrays.items():
        group, _, name = key.partition("/")
        groups[group][name] = array
    return header, groups
