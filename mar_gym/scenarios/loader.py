"""Resolution of a preset, a scenario file and overrides to one `Scenario`."""

import functools
import logging
from collections.abc import Collection, Mapping
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

from mar_gym.common.errors import InputError, format_suggestion
from mar_gym.common.schema import read_toml, validate_model
from mar_gym.scenarios.config import FAMILY_RANGE_TARGETS, SOURCE_FIELDS, Scenario
from mar_gym.scenarios.ineffective_fields import (
    find_inactive_fields,
    find_ineffective_fields,
    find_ineffective_keys,
    find_overridden_fields,
)
from mar_gym.scenarios.overrides import merge_fields, resolve_paths
from mar_gym.scenarios.presets import PRESETS

log = logging.getLogger(__name__)

# A table with all of these fields is a resolved scenario, as written by `scenario show`, `instances` and `dataset`.
_RESOLVED_FIELDS = {"ms_per_km", "network_seed", "backups", "cloud_penalty_ms", "cloud_ghz", "objects"}


class ResolvedScenario(NamedTuple):
    """A validated `scenario`.

    `changed` has the fields that differ from the preset, and `ineffective` maps each without effect to the reason.
    """

    scenario: Scenario  # every ineffective field has its default value
    changed: frozenset[str]  # the fields that the user set to a value that differs from the preset
    ineffective: dict[str, str]  # the reason for each field that the user set and that has no effect


def load_scenario(scenario: str | PathLike[str] | Scenario = "paper", /, **fields: object) -> Scenario:
    """Load and validate the fields of a scenario, without reading its topology or its trace.

    Args:
        scenario: A preset name, the path of a TOML file, or a `Scenario`.
        **fields: Scenario fields that override those of `scenario`.

    Raises:
        InputError: If a field is invalid, or has no effect.
    """
    resolved = resolve_scenario(scenario, fields)
    reject_ineffective_fields(resolved.ineffective)
    return resolved.scenario


def reject_ineffective_fields(reasons: Mapping[str, str]) -> None:
    """Raise an `InputError` for the first of `reasons`, which maps each ineffective field to its reason."""
    if reasons:
        name, reason = next(iter(reasons.items()))
        raise InputError(f"scenario: {name} has no effect {reason}: remove it, or change the conflicting setting")


def filter_reasons_by_field(reasons: Mapping[str, str], fields: Collection[str]) -> dict[str, str]:
    """Return the entries of `reasons` whose key is one of `fields`, or a dotted key inside one of them."""
    return {key: reason for key, reason in reasons.items() if key.partition(".")[0] in fields}


def serialize_scenario(scenario: Scenario) -> dict[str, Any]:
    """Return the effective fields of `scenario` as JSON values."""
    ineffective = find_ineffective_fields(scenario)
    return {name: value for name, value in scenario.to_json().items() if name not in ineffective}


def serialize_parameters(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Return the JSON `fields` of a scenario that differ from the preset `paper`, except `SOURCE_FIELDS`.

    The result does not change when a file is moved, or when a later version adds a field.
    """
    defaults = _load_preset("paper").to_json()
    parameters = {
        name: value for name, value in fields.items() if name not in SOURCE_FIELDS and value != defaults.get(name)
    }
    if "costs" in parameters:
        parameters["costs"] = [[name, term["weight"]] for name, term in parameters["costs"].items()]
    return parameters


def resolve_scenario(scenario: str | PathLike[str] | Scenario, overrides: Mapping[str, object]) -> ResolvedScenario:
    """Load `scenario` with `overrides` like `load_scenario`, but return ineffective fields instead of raising."""
    preset, base_fields = _read_scenario_fields(scenario)
    origin = scenario if base_fields and not isinstance(scenario, Scenario) else "scenario"
    user_fields = merge_fields(base_fields, overrides)
    fields = merge_fields(_select_preset_fields(preset, user_fields), user_fields)
    resolved, defaults = validate_model(Scenario, fields, origin), _load_preset(preset)

    explicit = {name for layer in (base_fields, overrides) if not layer.keys() >= _RESOLVED_FIELDS for name in layer}
    changed = {name for name in user_fields if not _is_default_value(getattr(resolved, name), getattr(defaults, name))}
    inactive, overridden = find_inactive_fields(resolved), find_overridden_fields(resolved)
    reasons = filter_reasons_by_field(inactive, changed) | filter_reasons_by_field(overridden, changed | explicit)
    reasons |= filter_reasons_by_field(find_ineffective_keys(resolved), changed)
    if isinstance(scenario, Scenario):  # an override may disable a feature whose fields `scenario` sets
        reasons = filter_reasons_by_field(reasons, {*overrides, *find_ineffective_fields(scenario)})
    ineffective = filter_reasons_by_field(reasons, explicit)
    for key in reasons.keys() - ineffective.keys():
        log.warning("scenario: %s has no effect %s", key, reasons[key])

    if reset_fields := fields.keys() & {*inactive, *overridden}:
        fields = {name: value for name, value in fields.items() if name not in reset_fields}
        resolved = validate_model(Scenario, fields, origin)
    return ResolvedScenario(resolved, frozenset(changed & explicit), ineffective)


def _read_scenario_fields(scenario: str | PathLike[str] | Scenario) -> tuple[str, dict[str, Any]]:
    """Return the name of the preset that `scenario` is based on, and the fields that `scenario` sets."""
    if isinstance(scenario, Scenario):
        fields = {name: getattr(scenario, name) for name in scenario.model_fields_set}
        if scenario.family:
            fields["family"] = scenario.family.model_dump(exclude_unset=True)
        if scenario.payload_kb:
            fields["payload_kb"] = scenario.payload_kb.model_dump()
        if scenario.costs:
            fields["costs"] = {name: dict(term) for name, term in scenario.costs.items()}
        return "paper", fields
    if not isinstance(scenario, str | PathLike):
        raise InputError(f"scenario must be a preset name, a file path, a Scenario or a World, got {scenario!r:.60}")
    if scenario in PRESETS:
        return str(scenario), {}
    path = Path(scenario)
    if not (path.is_file() or path.suffix == ".toml"):
        hint = format_suggestion(str(scenario), PRESETS)
        raise InputError(f"scenario {str(scenario)!r} is neither a file nor a preset: {hint}")
    fields = resolve_paths(path.parent, read_toml(path))
    preset = str(fields.pop("preset", "paper"))
    if preset not in PRESETS:
        raise InputError(f"{scenario}: preset: unknown preset {preset!r}: {format_suggestion(preset, PRESETS)}")
    return preset, fields


def _select_preset_fields(preset: str, user_fields: Mapping[str, Any]) -> dict[str, Any]:
    """Return the fields of `preset`, except those that a family or a trace in `user_fields` replaces."""
    replaced = set()
    family = user_fields.get("family")
    if family is not None:
        replaced.add("topology")
    if isinstance(family, dict):
        replaced |= {name for key, name in FAMILY_RANGE_TARGETS.items() if family.get(key) is not None}
    if user_fields.get("trace") is not None and "slots" in PRESETS[preset]:
        replaced.add("mobility")  # it describes the preset's synthetic users, and would scale the moves of the trace
    return {name: value for name, value in PRESETS[preset].items() if name not in replaced}


@functools.cache
def _load_preset(preset: str) -> Scenario:
    return Scenario(**PRESETS[preset])


def _is_default_value(value: object, default: object) -> bool:
    """Return whether `value` equals `default`. The type check avoids comparing a data frame or a graph."""
    return isinstance(value, int | float | type(default)) and value == default
