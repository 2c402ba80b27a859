"""Validation of settings and documents with pydantic, with error messages that name the field."""

import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, get_args

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from mar_gym.common import limits
from mar_gym.common.errors import InputError, format_suggestion
from mar_gym.common.file_io import read_text

# A cost term with one of these names would shadow a built-in table or metric.
_RESERVED_TERM_NAMES = (
    "delays",
    "migration",
    "cost_ms",
    "delay_ms",
    "frame_pixels",
    "processor_utilization",
    "link_utilization",
)
_MAX_REPORTED_ERRORS = 4


def _reject_boolean(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def _validate_term_name(name: str) -> str:
    if not name.isidentifier() or name in _RESERVED_TERM_NAMES:
        raise ValueError(f"a term name should be a Python identifier other than {', '.join(_RESERVED_TERM_NAMES)}")
    return name


NonNegativeInt = Annotated[int, Field(ge=0, le=int(limits.MAX_MAGNITUDE)), BeforeValidator(_reject_boolean)]
PositiveInt = Annotated[int, Field(ge=1, le=int(limits.MAX_MAGNITUDE)), BeforeValidator(_reject_boolean)]
Seed = Annotated[int, Field(ge=0, lt=2**63), BeforeValidator(_reject_boolean)]
NonNegativeFloat = Annotated[float, Field(ge=0, le=limits.MAX_MAGNITUDE), BeforeValidator(_reject_boolean)]
PositiveFloat = Annotated[float, Field(ge=1e-9, le=limits.MAX_MAGNITUDE), BeforeValidator(_reject_boolean)]
UnitInterval = Annotated[float, Field(ge=0, le=1), BeforeValidator(_reject_boolean)]
TermName = Annotated[str, AfterValidator(_validate_term_name)]


class Schema(BaseModel):
    """A frozen pydantic model that rejects unknown fields, NaN and infinity."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)


def validate_model[Model: BaseModel](model: type[Model], data: object, origin: object) -> Model:
    """Return `data` as an instance of `model`. An error message starts with `origin`, such as the file's path."""
    try:
        return model.model_validate(data)
    except ValidationError as error:
        messages = dict.fromkeys(_format_error(model, details) for details in error.errors()[:_MAX_REPORTED_ERRORS])
        raise InputError(f"{origin}: {'; '.join(messages)}") from None


def read_toml(path: Path) -> dict[str, Any]:
    """Parse the TOML file at `path`. Raise `InputError` if it is unreadable, empty or invalid."""
    if not (text := read_text(path)).strip():
        raise InputError(f"{path} is empty")
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        hint = "; a path with backslashes requires 'single quotes'" if "\\" in text else ""
        raise InputError(f"{path} is not valid TOML: {error}{hint}") from None


def _format_error(model: type[BaseModel], details: Mapping[str, Any]) -> str:
    keys = [key for key in details["loc"] if str(key).strip()]
    field = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in keys).lstrip(".")
    if details["type"] == "extra_forbidden":
        for key in keys[:-1]:
            if key in model.model_fields:
                model = next(_iter_nested_models(model.model_fields[key].annotation), model)
        return f"unknown field {field!r}: {format_suggestion(str(keys[-1]), model.model_fields)}"
    message = details["msg"].removeprefix("Value error, ").replace("Input should", "should")
    if isinstance(details["input"], str | int | float):
        message += f" (got {details['input']!r:.60})"
    return f"{field}: {message}" if field else message


def _iter_nested_models(annotation: object) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in get_args(annotation):
        yield from _iter_nested_models(argument)
