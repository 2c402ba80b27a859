"""Conversion of user-defined names to portable file names."""

import re
from collections.abc import Iterable

_MAX_STEM_LENGTH = 80


def make_file_stems(names: Iterable[str]) -> dict[str, str]:
    """Map each of `names` to a file name stem that is valid on every system and unique regardless of case."""
    stems: dict[str, str] = {}
    for name in dict.fromkeys(names):
        stem = re.sub(r"[^\w.=+-]+", "_", name).strip("._")[-_MAX_STEM_LENGTH:] or "unnamed"
        is_duplicate = stem.casefold() in map(str.casefold, stems.values())
        stems[name] = f"{stem}-{len(stems)}" if is_duplicate else stem
    return stems
