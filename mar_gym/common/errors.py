"""The exception for invalid user input, and helper functions for its messages."""

import contextlib
import difflib
from collections.abc import Iterable, Iterator

_MAX_LISTED_CHOICES = 40


class InputError(ValueError):
    """Invalid user input. The message names the cause, and the command line prints it without a traceback."""


def format_suggestion(name: str, choices: Iterable[str]) -> str:
    """Return a hint for the unknown `name`: the closest match among `choices`, or else a list of them."""
    choices = list(choices)
    if matches := difflib.get_close_matches(name, choices, 1) or difflib.get_close_matches(name.lower(), choices, 1):
        return f"did you mean {matches[0]!r}?"
    ellipsis = ", …" if len(choices) > _MAX_LISTED_CHOICES else ""
    return f"choose from {', '.join(choices[:_MAX_LISTED_CHOICES])}{ellipsis}"


@contextlib.contextmanager
def require_extra(extra: str, feature: str) -> Iterator[None]:
    """Convert `ModuleNotFoundError` in the `with` block to an `InputError` stating that `feature` needs `extra`."""
    try:
        yield
    except ModuleNotFoundError as error:
        hint = f'in a clone of mar-gym, run pip install ".[{extra}]"'
        raise InputError(f"{feature} requires {error.name}: {hint}") from None
