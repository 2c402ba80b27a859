"""Parsing of GraphML, GML and JSON files to networkx graphs."""

import itertools
import re
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import ParseError

import networkx as nx

from mar_gym.common.errors import InputError
from mar_gym.common.file_io import get_format_suffix, read_json, read_text
from mar_gym.readers.messages import SNDLIB_HINT, UNSUPPORTED_FORMAT_HINT

# Matches a string, or a number such as 5e-05, which networkx would read as 5.
_GML_TOKEN_PATTERN = re.compile(r'"[^"]*"|(?<![\w.])([-+]?\d+)([eE][-+]?\d+)\b')
_YAFS_KEYS = {"s": "source", "d": "target", "PR": "delay_ms"}  # PR is the propagation delay


def read_graph(path: Path, keep_link_order: bool = False) -> nx.MultiGraph:
    """Read the graph at `path`: GraphML, GML, or JSON in the node-link, YAFS or EdgeSimPy format.

    If `keep_link_order` is true, the links between two nodes are in the order of the file, whatever their direction.
    """
    file_format = {".gml": "gml", ".json": "json"}.get(get_format_suffix(path), "graphml")
    try:
        if file_format == "json":
            return _parse_json_graph(read_json(path))
        text = read_text(path).strip()
        if file_format == "gml":
            return nx.parse_gml(_normalize_gml(_remove_gml_directions(text) if keep_link_order else text), label=None)
        if "<graphml" not in text:
            raise InputError(f"the file is not a valid graphml graph: it has no graphml element. {SNDLIB_HINT}")
        return nx.parse_graphml(_remove_graphml_directions(text) if keep_link_order else text, force_multigraph=True)
    except InputError:
        raise
    except (nx.NetworkXError, ParseError, AttributeError, IndexError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"the file is not a valid {file_format} graph: {type(error).__name__}: {error}") from None


def _remove_gml_directions(text: str) -> str:
    """Make the GML `text` undirected, and remove the link keys, which a link may share with its reverse."""
    return re.sub(r'(?m)(^\s*#.*|"[^"]*")|\b(?:directed|key)\s+\d+\b', r"\1", text)


def _remove_graphml_directions(text: str) -> str:
    """Make the GraphML `text` undirected, and renumber the link ids, which a link may share with its reverse."""
    link_ids = itertools.count()

    def rewrite_tag(tag: re.Match[str]) -> str:
        attributes = re.sub(r"""\s(edgedefault|directed|id)\s*=\s*("[^"]*"|'[^']*')""", "", tag[2])
        return f'{tag[1]} id="{next(link_ids)}"{attributes}'

    return re.sub(r"(<(?:\w+:)?(?:graph|edge))(\s[^>]*)", rewrite_tag, text)


def _normalize_gml(text: str) -> str:
    """Rewrite the GML `text` so that networkx correctly parses multiline strings, exponents and parallel links."""
    text = re.sub(r"(?m)^\s*(#.*|(multigraph|key)\s+\d+\s*)$", "", text)
    text = _GML_TOKEN_PATTERN.sub(_normalize_gml_token, text)
    return re.sub(r"\bgraph\s*\[", "graph [ multigraph 1 ", text, count=1)


def _normalize_gml_token(token: re.Match[str]) -> str:
    return f"{token[1]}.0{token[2]}" if token[1] else re.sub(r"\s*\n\s*", " ", token[0])


def _parse_json_graph(document: Any) -> nx.MultiGraph:
    match document:
        case {"entity": nodes, "link": records}:  # YAFS
            links = [{_YAFS_KEYS.get(key, key): value for key, value in record.items()} for record in records]
        case {"NetworkSwitch": switches, "NetworkLink": records}:  # EdgeSimPy, whose coordinates are grid indices
            nodes = [{"id": switch["attributes"]["id"]} for switch in switches]
            links = list(map(_parse_edgesimpy_link, records))
        case {"nodes": nodes, "edges": links} | {"nodes": nodes, "links": links}:
            pass
        case _:
            raise InputError(
                'a JSON graph must have the keys "nodes" and either "edges" or "links", or the format of YAFS or '
                f"EdgeSimPy. {UNSUPPORTED_FORMAT_HINT}"
            )
    graph = nx.MultiGraph()
    graph.graph.update(document.get("graph", {}))
    graph.add_nodes_from((str(node.get("id", index)), node) for index, node in enumerate(nodes))
    for link in links:
        endpoints = str(link["source"]), str(link["target"])
        if unknown_nodes := [node for node in endpoints if node not in graph]:
            raise InputError(f"the link endpoint {unknown_nodes[0]!r} is not among the node ids")
        graph.add_edges_from([(*endpoints, link)])
    return graph


def _parse_edgesimpy_link(record: Any) -> dict[str, object]:
    source, target = record["relationships"]["nodes"]
    return {**record["attributes"], "source": source["id"], "target": target["id"]}
