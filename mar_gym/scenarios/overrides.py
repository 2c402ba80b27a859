"""Merging of configuration tables, for presets, scenario files, `--set` options and study sweeps."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

_PATH_FIELDS = "trace", "users", "delay_model", "migration_model", "model"
_TOPOLOGY_FIELDS = "topology", "topologies", "test_topologies"


def merge_tables(base: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return `base` updated with `overrides`. Nested dictionaries are merged, and other values are replaced."""
    merged = dict(base)
    for key, value in overrides.items():
        is_nested = isinstance(base.get(key), dict) and isinstance(value, dict)
        merged[key] = merge_tables(base[key], value) if is_nested else value
    return merged


def expand_dotted_keys(assignments: Mapping[str, object]) -> dict[str, Any]:
    """Convert `assignments` such as `{"costs.energy.weight": 2}` to nested scenario fields."""
    fields: dict[str, Any] = {}
    for dotted_key, value in assignments.items():
        # Only `costs` has two levels. The key in `hot_spots` is a router name, which may contain dots.
        name, *keys = dotted_key.split(".", 2 if dotted_key.startswith("costs.") else 1)
        for key in reversed(keys):
            value = {key: value}
        fields = merge_tables(fields, {name: value})
    return fields


def merge_fields(base: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return the scenario fields `base` updated with `overrides`.

    `family`, and a non-empty `costs` or `payload_kb`, are merged key by key. All other fields are replaced. An override
    also takes precedence over the family variants in `base`.
    """
    inherited = {}
    if isinstance(family := base.get("family"), dict):
        inherited["family"] = family
        if isinstance(variants := family.get("variants"), list | tuple):
            inherited["family"] = family | {
                "variants": [_drop_overridden_fields(variant, overrides) for variant in variants]
            }
    inherited |= {name: base[name] for name in ("costs", "payload_kb") if name in base and overrides.get(name)}
    return {**base, **merge_tables(inherited, overrides)}


def _drop_overridden_fields(variant: object, overrides: object) -> object:
    """Return a family `variant` without the fields and family ranges that `overrides` sets."""
    if not (isinstance(variant, dict) and isinstance(overrides, Mapping)):
        return variant
    remaining = {name: value for name, value in variant.items() if name not in overrides}
    if "family" in variant:
        remaining["family"] = _drop_overridden_fields(variant["family"], overrides.get("family"))
    return remaining


def resolve_paths(directory: Path, fields: Mapping[str, Any]) -> dict[str, Any]:
    """Return the scenario `fields` with their relative paths resolved against `directory`."""

    def resolve_path(name: str, value: object) -> object:
        if isinstance(value, str) and is_file_reference(directory, name, value):
            return str(directory / Path(value).expanduser())
        return value

    return map_source_fields(fields, resolve_path)


def is_file_reference(directory: Path, name: str, value: str) -> bool:
    """Return whether `value` of the source field `name` is a path relative to `directory`, not a topology's name."""
    return name in _PATH_FIELDS or bool(Path(value).suffix) or (directory / value).is_file()


def map_source_fields(fields: Mapping[str, Any], convert: Callable[[str, object], object]) -> dict[str, Any]:
    """Return the scenario `fields` with `convert(name, value)` in place of each topology, table, trace and model."""
    return {name: _map_source_field(name, value, convert) for name, value in fields.items()}


def _map_source_field(name: str, value: object, convert: Callable[[str, object], object]) -> object:
    match name, value:
        case "costs", dict():
            return {
                key: map_source_fields(term, convert) if isinstance(term, dict) else term for key, term in value.items()
            }
        case "family" | "variants", dict():
            return map_source_fields(value, convert)
        case "variants" | "trace" | "topologies" | "test_topologies", list() | tuple():
            return [_map_source_field(name, item, convert) for item in value]
    return convert(name, value) if name in (*_PATH_FIELDS, *_TOPOLOGY_FIELDS) else value
