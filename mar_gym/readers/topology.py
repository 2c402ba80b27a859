"""The reader of the scenario field `topology`, which dispatches on the kind of source."""

import contextlib
import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from importlib import resources
from pathlib import Path

import numpy as np

from mar_gym.common.errors import InputError, format_suggestion
from mar_gym.common.file_io import get_format_suffix, read_text
from mar_gym.common.serialization import compute_digest
from mar_gym.readers.columns import ExplicitColumns
from mar_gym.readers.geography import Coordinates
from mar_gym.readers.messages import SNDLIB_HINT, UNSUPPORTED_FORMAT_HINT
from mar_gym.readers.raw_graph import NamedTopology, RawGraph, build_topology
from mar_gym.readers.synthetic_topologies import build_grid, generate_random_graph
from mar_gym.readers.table_formats import TABLE_SUFFIXES

_GRAPH_SUFFIXES = (".graphml", ".xml", ".gml", ".json")
_LINK_LIST_SUFFIXES = (".intra", ".edges", ".edgelist")
_EXAMPLE_NAMES = ("grid:4x5", "random:40:2000km:7", "sndlib/germany50", "topozoo/Geant2012")


@dataclass(frozen=True)
class TopologySource:
    """A parsed topology, which is independent of the scenario's `link_ms` and `ms_per_km`."""

    name: str
    content: RawGraph | tuple[int, int]  # a tuple is the row count and the column count of a grid
    read_bandwidths: bool = False

    @property
    def content_digest(self) -> str:
        """The digest of `content`, excluding the field `notes` if `content` is a `RawGraph`."""
        if not isinstance(self.content, RawGraph):
            return compute_digest(self.content)
        *fields, bandwidths = vars(replace(self.content, notes=())).values()
        return compute_digest(*fields, bandwidths.mbps) if bandwidths else compute_digest(*fields)

    def build_topology(self, link_ms: float, ms_per_km: float) -> NamedTopology:
        """Build the topology. The delay of a link without an explicit delay is `link_ms + ms_per_km * length_km`."""
        with _prefix_error_messages(self.name):
            if isinstance(self.content, RawGraph):
                named = build_topology(self.content, link_ms, ms_per_km)
            else:
                named = build_grid(*self.content, link_ms)
        if self.read_bandwidths and named.topology.link_mbps is None:
            link_mbps = np.full(len(named.topology.links), np.inf)
            named = replace(named, topology=replace(named.topology, link_mbps=link_mbps))
        is_generated = self.name.startswith("random:") or not isinstance(self.content, RawGraph)
        return named if is_generated else replace(named, used_fields=named.used_fields | {"topology_columns"})


def read_topology(
    source: object, columns: ExplicitColumns = (), coordinates: Coordinates | None = None, read_bandwidths: bool = False
) -> TopologySource:
    """Parse `source`: `grid:4x5`, `random:40:2000km:7`, a topohub name, a file path, a networkx graph or a data frame.

    `columns` and `coordinates` are the scenario fields `topology_columns` and `coordinates`. Link bandwidths are
    ignored unless `read_bandwidths` is true. In that case, the built `Topology.link_mbps` has each link's bandwidth,
    or inf where `source` states none.
    """
    name = source if isinstance(source, str) else type(source).__name__
    with _prefix_error_messages(name):
        if match := re.fullmatch(r"grid:([1-9]\d{0,8})x([1-9]\d{0,8})", name):
            return TopologySource(name, (int(match[1]), int(match[2])), read_bandwidths)
        if match := re.fullmatch(r"random:([1-9]\d{0,8})(?::(\d{1,6})km)?(?::(\d{1,19}))?", name):
            return TopologySource(name, generate_random_graph(*map(int, match.groups(default="0"))), read_bandwidths)
        return TopologySource(
            name, _read_raw_graph(source, columns or {}, coordinates, read_bandwidths), read_bandwidths
        )


@functools.cache
def list_topohub_names() -> tuple[str, ...]:
    """Return the sorted names of the networks in the topohub package, such as `sndlib/germany50`."""
    directory = _get_topohub_directory()
    return tuple(sorted(path.relative_to(directory).with_suffix("").as_posix() for path in directory.rglob("*.json")))


def _get_topohub_directory() -> Path:
    return Path(str(resources.files("topohub") / "data"))


@contextlib.contextmanager
def _prefix_error_messages(name: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"topology: {error}" if name in str(error) else f"topology {name}: {error}") from None


def _read_raw_graph(
    source: object, columns: ExplicitColumns, coordinates: Coordinates | None, read_bandwidths: bool
) -> RawGraph:
    # These modules import networkx, which is slow to load and which a grid does not need.
    from mar_gym.readers.graph_attributes import convert_networkx_graph
    from mar_gym.readers.graph_files import read_graph
    from mar_gym.readers.tabular_topologies import read_tabular_topology

    if hasattr(source, "adjacency"):
        return convert_networkx_graph(source, columns, coordinates, read_bandwidths)
    if not isinstance(source, str):
        return read_tabular_topology(source, columns, coordinates, read_bandwidths)
    path = Path(source).expanduser()
    suffix = get_format_suffix(path)
    if not (suffix or path.is_file()):
        if source not in (known_names := list_topohub_names()):
            hint = format_suggestion(source, [*_EXAMPLE_NAMES, *known_names])
            raise InputError(f"{source!r} is not grid:ROWSxCOLUMNS, random:ROUTERS, a file or a topohub name: {hint}")
        graph = read_graph(_get_topohub_directory() / f"{source}.json")
        # In topohub, pixel coordinates are integers and degrees have decimals.
        is_drawing = all(value % 1 == 0 for _, position in graph.nodes(data="pos") for value in position or ())
        return convert_networkx_graph(
            graph, columns, coordinates or ("drawing" if is_drawing else None), read_bandwidths
        )
    if suffix in _GRAPH_SUFFIXES:
        # The order of a link and its reverse decides which of their bandwidths applies.
        graph = read_graph(path, keep_link_order=read_bandwidths)
        return convert_networkx_graph(graph, columns, coordinates, read_bandwidths)
    if suffix not in (*TABLE_SUFFIXES, *_LINK_LIST_SUFFIXES, ""):
        suffixes = ", ".join(_GRAPH_SUFFIXES + TABLE_SUFFIXES)
        raise InputError(f"{source} has an unsupported file type: use one of {suffixes}. {UNSUPPORTED_FORMAT_HINT}")
    if suffix in (".txt", "") and re.search(r"(?m)^NODES \($", read_text(path)[:10_000].replace("\r", "")):
        raise InputError(f"{source} is in SNDlib's native format, which is not supported. {SNDLIB_HINT}")
    return read_tabular_topology(path, columns, coordinates, read_bandwidths)
