"""Selection and conversion of link bandwidths, shared by the link list and graph readers."""

import functools
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from typing import NamedTuple

import numpy as np

from mar_gym.common.arrays import Array
from mar_gym.common.errors import InputError, format_suggestion
from mar_gym.readers.bandwidth_values import (
    MissingUnitError,
    Separators,
    parse_bandwidth_mbps,
    parse_label_mbps,
)
from mar_gym.readers.columns import MISSING_VALUES, normalize_name
from mar_gym.readers.messages import format_names, format_scenario_hint
from mar_gym.readers.units import parse_bandwidth_unit

# The stems of the recognised names, which may be followed by a unit.
_QUANTITIES = ("bandwidth", "bw", "capacity", "cap", "datarate", "bitrate", "linerate")
_STEMS = {prefix + name for prefix in ("", "link", "edge") for name in _QUANTITIES} | {"speed", "linkrate"}
_STEMS_BEFORE_UNIT = {"", "link"}  # as in "Mbps" and "link_gbps"
_ZOO_STEMS = _RAW_SPEED, _, _LABEL = "linkspeedraw", "linkspeed", "linklabel"  # Topology Zoo's, in order of priority
_MISSING_BANDWIDTHS = {*MISSING_VALUES, "<na>", "#n/a", "-", "–", "—", "?", "unknown", "inf", "infinity"}
_RATE = r"(bps|(b|bits?|bytes?)(/|[ _]?per[ _]?)s)"
_POSSIBLE_NAME_PATTERN = re.compile(rf"(?i)bandw|capacit|throughput|^rate$|(^|[\W_])bw([\W_]|$)|[kmgt]bit|{_RATE}")
_POSSIBLE_VALUE_PATTERN = re.compile(rf"(?im)\d ?[kmgt]?{_RATE}")
_NO_BANDWIDTH_LINE = 'topology_columns = { bandwidth = "" }  # use link_mbps alone'


@dataclass(frozen=True)
class LinkAttributes:
    """The columns of a link list, or the link attributes of a graph, that have no other role.

    Attributes:
        names: The name of each attribute.
        link_count: The number of links, L.
        fetch_texts: Returns the L values of the attribute of a name as text, with "" for a missing value.
        format_link: Returns the description of the link at an index, for error messages.
        graph_attributes: The attributes of the whole graph, which may specify a unit.
        thousands_separator: The thousands separator of the file format.
    """

    names: Sequence[str]
    link_count: int
    fetch_texts: Callable[[str], list[str]]
    format_link: Callable[[int], str]
    graph_attributes: Mapping[object, object] = field(default_factory=dict)
    thousands_separator: str = ","

    def read_texts(self, name: str) -> list[str]:
        """Return the L values of the attribute `name` with normalized spaces, and "" where no value is stated."""
        texts = (" ".join(text.split()) for text in self.fetch_texts(name))
        return ["" if text.lower() in _MISSING_BANDWIDTHS else text for text in texts]


class LinkBandwidths(NamedTuple):
    """The bandwidths that an input states for its L links."""

    mbps: Array  # [L] with inf where the input states none
    sources: Array  # [L] the name of the attribute that states each bandwidth
    inexact_labels: Array  # [L] the label of each link whose bandwidth is a range or a bound, and otherwise ""

    @classmethod
    def create_missing(cls, link_count: int) -> LinkBandwidths:
        """Return the bandwidths of `link_count` links that state none."""
        return cls(np.full(link_count, np.inf), np.full(link_count, "", object), np.full(link_count, "", object))

    def select_links(self, links: Array) -> LinkBandwidths:
        """Return the bandwidths of the links at the indices `links`."""
        return LinkBandwidths(*(values[links] for values in self))

    def format_note(self) -> str:
        """Return a note with the number of links that state a bandwidth, their attributes and their range."""
        is_explicit = np.isfinite(self.mbps)
        if not is_explicit.any():
            return "link bandwidths: no link states one, so link_mbps applies to all"
        source_counts = Counter(self.sources[is_explicit]).most_common()
        sources = ", ".join(f"{link_count:,} from {name!r}" for name, link_count in source_counts)
        bounds = " to ".join(f"{mbps:,.10g}" for mbps in np.unique(np.quantile(self.mbps[is_explicit], [0, 1])))
        remainder = "" if is_explicit.all() else f"; link_mbps applies to the other {(~is_explicit).sum():,}"
        return f"link bandwidths: {sources} ({bounds} Mbit/s){remainder}"

    def format_warnings(self) -> tuple[str, ...]:
        """Return a tuple with a warning about `inexact_labels`, or `()` if there are none."""
        labels = list(filter(None, self.inexact_labels))
        summary = f"topology: link_mbps applies to {len(labels):,} of {len(self.mbps):,} links"
        examples = format_names(sorted(set(labels)), 5)
        return (f"{summary}, whose labels state no exact bandwidth: {examples}",) if labels else ()


class BandwidthAttribute(NamedTuple):
    """An attribute that states bandwidths."""

    name: str
    stem: str  # the normalized name without its unit
    unit_mbps: Decimal | None  # the unit that `topology_columns`, the name or the file format specifies
    unit_attribute: str | None  # the name of the attribute that has each link's unit


def find_bandwidth_attributes(
    links: LinkAttributes, explicit_name: str | None, read_bandwidths: bool
) -> list[BandwidthAttribute]:
    """Return the attributes of `links` that state bandwidths, in order of priority.

    `explicit_name` is the scenario field `topology_columns.bandwidth`: a name, a name followed by a unit, or "" for no
    attribute. If it is None, the attributes are detected by their names. If `read_bandwidths` is false, nothing is
    detected or rejected, and the result only prevents the explicit attribute from being mistaken for a delay.
    """
    if explicit_name and (explicit_attribute := _find_explicit_attribute(links, explicit_name)):
        return [explicit_attribute]
    if explicit_name == "" or not read_bandwidths:
        return []
    if explicit_name:
        raise InputError(
            "topology_columns.bandwidth must name a column or attribute of the links, optionally followed by a unit "
            f"such as (Mbit/s), got {explicit_name!r}: {format_suggestion(explicit_name, links.names)}"
        )
    attributes = [_describe_attribute(links, name) for name in links.names]
    common = [a for a in attributes if a.stem in _STEMS or (a.unit_mbps and a.stem in _STEMS_BEFORE_UNIT)]
    zoo = [attribute for stem in _ZOO_STEMS for attribute in attributes if attribute.stem == stem]
    if len(common) > 1:
        _reject_overlapping_attributes(links, common)
    if not (common or zoo):
        _reject_unmapped_attributes(links, attributes)
    return common + zoo


def list_attribute_names(attributes: Sequence[BandwidthAttribute]) -> list[str]:
    """Return the names of `attributes` and of their unit attributes."""
    return [name for attribute in attributes for name in (attribute.name, attribute.unit_attribute) if name]


def read_link_bandwidths(links: LinkAttributes, attributes: Sequence[BandwidthAttribute]) -> LinkBandwidths:
    """Return the bandwidth of each of `links`, from the first of `attributes` that has a value for that link."""
    bandwidths = LinkBandwidths.create_missing(links.link_count)
    for attribute in attributes:
        texts = links.read_texts(attribute.name)
        parse_link = _create_link_parser(links, attribute, texts)
        for link in np.flatnonzero(np.isinf(bandwidths.mbps) & np.array(list(map(bool, texts)), bool)).tolist():
            try:
                mbps = parse_link(link)
            except InputError as error:
                message = f"{links.format_link(link)}: {attribute.name} {texts[link]!r:.60} {error}"
                if isinstance(error, MissingUnitError):
                    if unit_name := attribute.unit_attribute:
                        message += f", as {unit_name} is {links.read_texts(unit_name)[link]!r:.40}"
                    hint = format_scenario_hint(*format_bandwidth_lines(attribute.name), _NO_BANDWIDTH_LINE)
                    message += f". State it in the value or the name, as in bandwidth_gbps, or in the scenario. {hint}"
                raise InputError(message) from None
            if np.isnan(mbps):
                bandwidths.inexact_labels[link] = texts[link]
            else:
                bandwidths.mbps[link], bandwidths.sources[link] = mbps, attribute.name
    return bandwidths


def format_bandwidth_lines(name: str, units: Sequence[str] = ("Mbit/s", "Gbit/s", "bit/s", "MB/s")) -> list[str]:
    """Return the TOML lines that select the attribute `name` as the bandwidth, one for each of `units`."""
    return [f'topology_columns = {{ bandwidth = "{name}{f" ({unit})" if unit else ""}" }}' for unit in units]


def _create_link_parser(
    links: LinkAttributes, attribute: BandwidthAttribute, texts: list[str]
) -> Callable[[int], float]:
    """Return a function from a link index to the Mbit/s of its entry in `texts`, the values of `attribute`."""
    if attribute.stem == _LABEL:
        parse_label = functools.cache(parse_label_mbps)
        return lambda link: parse_label(texts[link])
    separators = Separators.infer_from_texts(texts, links.thousands_separator)
    unit_name = attribute.unit_attribute
    units = links.read_texts(unit_name) if unit_name else [""] * len(texts)
    # An attribute that is named only "unit" may belong to a length, where "m" is not the prefix mega.
    allow_prefix = normalize_name(unit_name or "") not in ("unit", "units")
    parse_value = functools.cache(parse_bandwidth_mbps)
    return lambda link: parse_value(
        texts[link], parse_bandwidth_unit(units[link], allow_prefix) or attribute.unit_mbps, separators
    )


def _describe_attribute(links: LinkAttributes, name: str) -> BandwidthAttribute:
    stem, unit_mbps = _split_unit(name)
    if unit_mbps or stem == _RAW_SPEED:  # a unit attribute then belongs to another attribute, such as LinkSpeed
        return BandwidthAttribute(name, stem, unit_mbps or parse_bandwidth_unit("bit/s"), None)
    unit_names = [prefix + word for prefix in (stem, "") for word in ("unit", "units")]
    link_names = {normalize_name(link_name): link_name for link_name in links.names}
    graph_units = {normalize_name(str(key)): str(value) for key, value in links.graph_attributes.items()}
    graph_unit_mbps = next(filter(None, (parse_bandwidth_unit(graph_units.get(key, "")) for key in unit_names)), None)
    unit_attribute = next(filter(None, map(link_names.get, unit_names)), None)
    return BandwidthAttribute(name, stem, graph_unit_mbps, unit_attribute)


def _split_unit(name: str) -> tuple[str, Decimal | None]:
    """Return the normalized stem of `name`, and the unit that follows it as in `bw_gbps` or `Capacity in Mbit/s`."""
    for index in range(max(len(name) - 40, 0), len(name)):
        stem = normalize_name(re.sub(r"((?i:[\W_]in)|(?<=[a-z])In)[\W_]*$", "", name[:index]))
        starts_word = (
            index == 0 or not name[index - 1].isalnum() or (name[index - 1].islower() and name[index].isupper())
        )
        is_known_stem = stem in _STEMS or stem in _STEMS_BEFORE_UNIT or stem in _ZOO_STEMS
        if (starts_word or is_known_stem) and (
            unit_mbps := parse_bandwidth_unit(re.sub(r"^[\W_]+|[\W_]+$", "", name[index:]))
        ):
            return stem, unit_mbps
    return normalize_name(name), None


def _find_explicit_attribute(links: LinkAttributes, explicit_name: str) -> BandwidthAttribute | None:
    names = {normalize_name(name): name for name in links.names} | {name: name for name in links.names}
    if name := names.get(explicit_name) or names.get(normalize_name(explicit_name)):
        return _describe_attribute(links, name)
    stem, unit_mbps = _split_unit(explicit_name)
    return _describe_attribute(links, names[stem])._replace(unit_mbps=unit_mbps) if stem in names else None


def _reject_overlapping_attributes(links: LinkAttributes, attributes: Sequence[BandwidthAttribute]) -> None:
    """Raise `InputError` if one of `links` has a value in more than one of `attributes`."""
    has_value = np.array([list(map(bool, links.read_texts(attribute.name))) for attribute in attributes])
    if len(indices := np.flatnonzero(has_value.sum(axis=0) > 1)):
        names = [attribute.name for attribute, flag in zip(attributes, has_value[:, indices[0]], strict=True) if flag]
        hint = format_scenario_hint(*(line for name in names for line in format_bandwidth_lines(name, [""])))
        raise InputError(
            f"{links.format_link(indices[0])}: each of {format_names(names, 10)} may be the bandwidth. {hint}"
        )


def _reject_unmapped_attributes(links: LinkAttributes, attributes: Sequence[BandwidthAttribute]) -> None:
    """Raise `InputError` if the name or the values of one of `attributes` suggest bandwidths."""
    for attribute in attributes:
        sample = "\n".join(links.read_texts(attribute.name)[:1000]).strip()
        has_units = _POSSIBLE_VALUE_PATTERN.search(sample)
        if has_units or (sample and _POSSIBLE_NAME_PATTERN.search(attribute.name)):
            needs_unit = not (has_units or attribute.unit_mbps or attribute.unit_attribute)
            lines = (
                format_bandwidth_lines(attribute.name) if needs_unit else format_bandwidth_lines(attribute.name, [""])
            )
            raise InputError(
                f"{attribute.name!r} may be the bandwidth. {format_scenario_hint(*lines, _NO_BANDWIDTH_LINE)}"
            )
