"""Message fragments that several readers use in errors and notes."""

from collections.abc import Sequence

UNSUPPORTED_FORMAT_HINT = "For any other format, pass a networkx graph, a data frame or an Arrow table from Python."
SNDLIB_HINT = f"Select an SNDlib network by its name, such as sndlib/germany50. {UNSUPPORTED_FORMAT_HINT}"


def format_scenario_hint(*lines: str) -> str:
    """Return an error message suffix that tells the user to add one of the TOML `lines` to the scenario file."""
    quantity = "this line" if len(lines) == 1 else "one of these lines"
    return "\n  ".join([f"Add {quantity} to the scenario:", *lines])


def format_link_name(start: str, end: str) -> str:
    """Return the name of the link between the routers named `start` and `end`."""
    return f"link {start!r}–{end!r}"


def format_names(names: Sequence[str], max_count: int) -> str:
    """Return the first `max_count` of `names`, quoted, with an ellipsis if there are more."""
    text = ", ".join(map(repr, names[:max_count]))
    return f"{text}, …" if len(names) > max_count else text


def format_unused_name_notes(names: Sequence[str], kind: str) -> list[str]:
    """Return a list with one note about the unused `names`, or `[]` if `names` is empty.

    `kind` is the plural noun for the names, such as "columns".
    """
    return [f"{kind} not used: {format_names(names, 20)}"] if names else []
