"""The units that a column or attribute name may specify, and their conversion factors."""

import functools
import re
from decimal import Decimal

NANOSECONDS_PER_UNIT = {"ns": 1, "us": 10**3, "ms": 10**6, "s": 10**9, "min": 60 * 10**9, "h": 3600 * 10**9}
METRES_PER_UNIT = {"metres": 1, "km": 1000}
DAY_S = 86_400


def _map_spellings_to_units(**spellings: str) -> dict[str, str]:
    """Map each unit, and each of its space-separated `spellings`, to that unit."""
    return {spelling: unit for unit, text in spellings.items() for spelling in (unit, *text.split())}


_TIME_UNITS = _map_spellings_to_units(
    ns="nanos nanoseconds",
    us="μs usec micros microseconds",
    ms="msec millis milliseconds",
    s="sec secs seconds",
    min="mins minutes",
    h="hours",
)
_LENGTH_UNITS = _map_spellings_to_units(metres="m meters", km="kilometres kilometers")
_ANGLE_UNITS = _map_spellings_to_units(degrees="deg dd wgs84")

# For each role, the suffixes that a name may have, and the unit that each suffix specifies.
UNITS_BY_ROLE = {
    **dict.fromkeys(("time", "end"), _TIME_UNITS | {"utc": "utc"}),
    **dict.fromkeys(("latitude", "longitude"), _ANGLE_UNITS),
    **dict.fromkeys(("x", "y"), _LENGTH_UNITS | _ANGLE_UNITS),
    "delay": _TIME_UNITS,
    "length": _LENGTH_UNITS,
}

_BANDWIDTH_UNIT_PATTERN = re.compile(
    r"(?i)(?:(?P<prefix>[kmgt]|kilo|mega|giga|tera)(?P<binary>i)?[ _]?)?(?P<quantity>bits?|bytes?|b)"
    r"(?P<rate>ps|[ _]?(?:/|per)?[ _]?s(?:ec|econd)?)?"
)
_BANDWIDTH_PREFIX_PATTERN = re.compile(r"(?i)[kmgt]|g(e|be|ig|ige)")  # as in 2.5G, and in Ethernet's 10GE


@functools.lru_cache(maxsize=4096)
def parse_bandwidth_unit(text: str, allow_prefix: bool = False) -> Decimal | None:
    """Return the Mbit/s of the unit `text`, such as "Gbps" or "MB/s", or None if it is unknown or ambiguous.

    If `allow_prefix` is true, a prefix alone, such as "G", denotes a multiple of bit/s.
    """
    if allow_prefix and _BANDWIDTH_PREFIX_PATTERN.fullmatch(text):
        text = f"{text[0]}bit"
    if not (match := _BANDWIDTH_UNIT_PATTERN.fullmatch(text)):
        return None
    prefix = match["prefix"] or ""
    if not (bit_count := _count_bits(prefix, match["quantity"], match["rate"] or "")):
        return None
    exponent = "kmgt".find(prefix[0].lower()) + 1 if prefix else 0
    return Decimal(bit_count * (1024 if match["binary"] else 1000) ** exponent) / 10**6


def _count_bits(prefix: str, quantity: str, rate: str) -> int | None:
    """Return 1 if the unit `prefix + quantity + rate` counts bits, 8 if it counts bytes, and None if it is ambiguous.

    The case of a single "b" is significant only if the rest of the unit shows that case is preserved. Thus "mb/s",
    "MB/S" and "MB" are ambiguous. By convention, "mbps" and "MBPS" count bits.
    """
    if len(quantity) > 1:
        return 1 if quantity.lower().startswith("bit") else 8
    if quantity == "B" and rate.islower():
        return 8
    preserves_case = prefix.isupper() or (prefix in ("", "k") and "/" in rate)
    return 1 if rate.lower() == "ps" or (quantity == "b" and preserves_case) else None
