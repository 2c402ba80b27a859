"""Detection and unit conversion of link delays and lengths, shared by the link list and graph file readers."""

import re
from collections.abc import Sequence

import numpy as np

from mar_gym.common.arrays import Array
from mar_gym.common.errors import InputError
from mar_gym.readers.columns import Aliases, parse_unit
from mar_gym.readers.link_bandwidths import format_bandwidth_lines
from mar_gym.readers.messages import format_scenario_hint
from mar_gym.readers.units import METRES_PER_UNIT, NANOSECONDS_PER_UNIT

METRIC_ALIASES: Aliases = {
    "delay": ("delay_ms", "latency_ms", "delay", "latency", "link_delay", "link_latency", "link_ms"),
    "length": ("length_km", "distance_km", "dist_km", "km", "length", "distance", "dist", "link_length"),
}
_METRIC_PATTERN = re.compile(r"(?i)delay|latency|rtt|length|dist(ance|\b|_)|[\W_](ms|km)\b")
_GENERIC_PATTERN = re.compile(r"(?i)weight|cost|metric|value")
_UNRELATED_PATTERN = re.compile(r"(?i)bandwidth|capacity|speed|rate|bps|^bw|(^|[\W_]|link|edge)id$|index|unnamed")


def get_unit_conversion_factor(name: str, role: str) -> float:
    """Return the factor that converts the unit in the column name `name` to the standard unit of `role`.

    The standard unit is ms for the role "delay", and km for the role "length".
    """
    unit = parse_unit(name, role)
    if role == "delay":
        return NANOSECONDS_PER_UNIT[unit or "ms"] / NANOSECONDS_PER_UNIT["ms"]
    return METRES_PER_UNIT[unit or "km"] / METRES_PER_UNIT["km"]


def is_link_metric_candidate(values: Array) -> bool:
    """Return whether more than half of `values` are finite, and at least one finite value differs from 1."""
    return bool(np.isfinite(values).mean() > 0.5 and (values[np.isfinite(values)] != 1).any())


def reject_unmapped_link_metrics(
    unused_names: Sequence[str], numeric_names: Sequence[str], kind: str, read_bandwidths: bool
) -> None:
    """Raise `InputError` if one of the columns or attributes `unused_names` may contain link delays or lengths.

    `numeric_names` are the `unused_names` that pass `is_link_metric_candidate`. `kind` is "column" or "link attribute".
    If `read_bandwidths` is true, the message also shows how to select the name as the bandwidth.
    """
    numeric_names = [name for name in numeric_names if not _UNRELATED_PATTERN.search(name)]
    candidates = [*filter(_METRIC_PATTERN.search, unused_names), *filter(_GENERIC_PATTERN.search, numeric_names)]
    if candidates or len(numeric_names) == 1:
        name = (candidates or numeric_names)[0]
        hint = format_scenario_hint(
            f'topology_columns = {{ delay = "{name}" }}   # in ms',
            f'topology_columns = {{ length = "{name}" }}  # in km',
            *format_bandwidth_lines(name, ["Mbit/s"] if read_bandwidths else []),
            'topology_columns = { delay = "" }  # neither',
        )
        raise InputError(f"the {kind} {name!r} may be a delay or a length. {hint}")
