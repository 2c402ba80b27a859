"""Parsing of the text of one bandwidth, such as "2.5", "10 Gbps", "2x10GE" or "OC-192", to Mbit/s."""

import math
import re
from collections.abc import Iterable
from decimal import Decimal
from typing import NamedTuple

from mar_gym.common import limits
from mar_gym.common.errors import InputError
from mar_gym.readers.units import parse_bandwidth_unit

_MIN_MBPS = 1 / limits.MAX_MAGNITUDE
_NUMBER = r"[-+−]?(?:\d{1,3}(?:[ '\u2019]\d{3})+(?:[.,]\d+)?|\d+(?:[.,]\d*)*|[.,]\d+)(?:[eE][-+]?\d{1,3})?"
_GROUPED_NUMBER_PATTERN = re.compile(r"[-+]?[1-9]\d{0,2}([.,])\d{3}(\1\d{3})*((?!\1)[.,]\d+)?")
_MBPS_PER_LEVEL = {"oc": Decimal("51.84"), "stm": Decimal("155.52")}  # SONET and SDH
_MBPS_BY_STANDARD = {
    name: Decimal(mbps)
    for names, mbps in {
        "t1 ds1": "1.544",
        "e1": "2.048",
        "e3": "34.368",
        "t3 ds3": "44.736",
        "fe fastethernet": "100",
        "ge gbe gige gigabitethernet": "1000",
    }.items()
    for name in names.split()
}
_COUNT = r"(?:(?P<count>\d{1,4}) ?[xX×*] ?)?"
_STANDARD = (
    r"(?i:(?P<hierarchy>oc|stm)[- ]?(?P<level>\d{1,4})c?)"
    r"|(?P<standard>(?:DS|[TE])-?[13]|[FG]E|(?i:gbe|gige|fast ?ethernet|gigabit ?ethernet))"
)
_VALUE_PATTERN = re.compile(rf"{_COUNT}(?:{_STANDARD}|(?P<number>{_NUMBER}) ?(?P<unit>[^\W\d_]\D*)?)")
# In free text, a unit is one word, and a prefix alone must be in uppercase: "100m" is a length.
_LABEL_UNIT = r"(?i:(?:[kmgt]i?|kilo|mega|giga|tera)b(?:it|yte)?(?:p?s|/s[a-z]*)?|g(?:e|be|ige?)|bps)|[KMGT]"
_LABEL_PATTERN = re.compile(rf"(?<![^\W_]){_COUNT}(?:{_STANDARD}|\d[\d.,]* ?(?:{_LABEL_UNIT}))(?![^\W_])")
_INEXACT_LABEL_PATTERN = re.compile(r"(?i)[\d<>≤≥]|\b(up to|than|under|over(?= *$)|below|above|or)\b")


class AmbiguousValueError(InputError):
    """Raised if the number or the unit of a bandwidth has several interpretations."""


class MissingUnitError(AmbiguousValueError):
    """Raised if neither a bandwidth nor its context specifies a unit."""


class Separators(NamedTuple):
    """The interpretation of the separator in a number such as 1,000 or 1.000, which by default is a decimal one."""

    thousands: str = ""  # the characters that separate thousands
    ambiguous: str = ","  # the characters that are rejected

    @classmethod
    def infer_from_texts(cls, texts: Iterable[str], format_separator: str) -> Separators:
        """Infer the separators from those of `texts` that are unambiguous, such as "2,5" and "1,000,000".

        `format_separator` is the thousands separator of the file format. It is ambiguous unless `texts` resolve it.
        """
        text = "\n".join(texts)
        decimal = {*re.findall(r"(?<=\d)[.,](?=\d\d?(?!\d)|\d{4})|(?<=(?<![\d.,])0)[.,]", text)}
        thousands = {*re.findall(r"(?<=\d)[.,](?=\d{3}[.,]\d)", text)}
        is_resolved = format_separator in thousands or decimal == {format_separator}
        ambiguous = (decimal & thousands) | (set() if is_resolved else {format_separator})
        return cls("".join(thousands - decimal), "".join(ambiguous))


def parse_bandwidth_mbps(text: str, default_unit_mbps: Decimal | None, separators: Separators) -> float:
    """Return the bandwidth `text` in Mbit/s. `default_unit_mbps` is the unit of a number that has no unit of its own.

    `separators` determines the value of a number such as 1,000.

    Raises:
        InputError: With a message that completes a sentence whose subject is `text`.
    """
    if not (match := _VALUE_PATTERN.fullmatch(text)):
        raise InputError('is not a bandwidth such as 100 or "2.5 Gbps"')
    if match["level"]:
        mbps = int(match["level"]) * _MBPS_PER_LEVEL[match["hierarchy"].lower()]
    elif match["standard"]:
        mbps = _MBPS_BY_STANDARD[re.sub("[- ]", "", match["standard"].lower())]
    else:
        number = _parse_decimal(match["number"], separators)
        if number <= 0:
            raise InputError("must be > 0: leave the value empty if the bandwidth is unknown")
        unit_mbps = parse_bandwidth_unit(match["unit"], allow_prefix=True) if match["unit"] else default_unit_mbps
        if unit_mbps is None and match["unit"]:
            raise AmbiguousValueError(
                f"has the unknown or ambiguous unit {match['unit']!r:.40}: use one such as Mbit/s or MB/s"
            )
        if unit_mbps is None:
            raise MissingUnitError("has no known unit")
        mbps = number * unit_mbps
    if not _MIN_MBPS <= (total_mbps := float(mbps * int(match["count"] or 1))) <= limits.MAX_MAGNITUDE:
        raise InputError(f"must be from {_MIN_MBPS:g} to {limits.MAX_MAGNITUDE:g} Mbit/s, got {total_mbps:g} Mbit/s")
    return total_mbps


def parse_label_mbps(label: str) -> float:
    """Return the bandwidth in Mbit/s in the free text `label`, such as "Peering, 4Gbps".

    The result is infinite if `label` has no bandwidth, and NaN if it is inexact, as "155-599Mbps" and "< 2.5 Gbps" are.
    """
    if not (match := _LABEL_PATTERN.search(label)):
        return math.inf
    before, after = label[: match.start()], label[match.end() :]
    if _INEXACT_LABEL_PATTERN.search(before) or _INEXACT_LABEL_PATTERN.search(after) or _LABEL_PATTERN.search(after):
        return math.nan
    try:
        return parse_bandwidth_mbps(match[0], None, Separators())
    except AmbiguousValueError:
        return math.nan


def _parse_decimal(text: str, separators: Separators) -> Decimal:
    text = re.sub("[ '\u2019]", "", text).replace("−", "-")
    if match := _GROUPED_NUMBER_PATTERN.fullmatch(text):
        if match[2] or match[3] or match[1] in separators.thousands:
            text = text.replace(match[1], "")
        elif match[1] in separators.ambiguous:
            raise AmbiguousValueError(f"is ambiguous: {match[1]!r} may be a decimal or thousands separator")
    if (text := text.replace(",", ".")).count(".") > 1:
        raise InputError("is not a number")
    return Decimal(text)
