"""Reading of link bandwidths and their units from graph files, link lists, graphs and data frames."""

import json
import math
import re
import tomllib

import networkx as nx
import numpy as np
import pandas
import pytest
from fixtures import format_csv, format_sites_csv, write_file

from mar_gym import InputError, make_world
from mar_gym.readers.topology import read_topology

INF = math.inf
ZOO_LINKS = [
    {"LinkSpeed": "10", "LinkSpeedUnits": "G", "LinkLabel": "10 Gbps", "LinkSpeedRaw": 1e10},
    {"LinkSpeed": "155", "LinkSpeedUnits": "M"},
    {"LinkLabel": "OC-192c", "LinkType": "OC-192"},
    {"LinkLabel": "Dark Fibre"},
    {"LinkLabel": "155-599Mbps"},
]


def create_path_graph(links, **graph_attributes):
    """Return a path graph with `graph_attributes`, whose link k has the attributes `links[k]`."""
    return nx.Graph([(k, k + 1, attributes) for k, attributes in enumerate(links)], **graph_attributes)


def build_topology(source, columns=(), read_bandwidths=True):
    """Return the `NamedTopology` of `source`, which is a path, a name, a graph or a data frame."""
    source = source if isinstance(source, nx.Graph | pandas.DataFrame) else str(source)
    return read_topology(source, columns, None, read_bandwidths).build_topology(1.0, 0.005)


def read_link_mbps(source, columns=()):
    """Return the link bandwidths of `source` as a list."""
    return build_topology(source, columns).topology.link_mbps.tolist()


def write_graph(path, names, links):
    """Write the routers `names` and the directed `links` (source, target, delay_ms, mbps) to `path`, in this order."""
    if path.suffix == ".csv":
        return write_file(path, format_csv("source,target,delay_ms,mbps", links))
    if path.suffix == ".json":
        records = [dict(zip(("source", "target", "delay_ms", "mbps"), link, strict=True)) for link in links]
        return write_file(path, json.dumps({"nodes": [{"id": name} for name in names], "links": records}))
    if path.suffix == ".gml":
        nodes = "".join(f"node [ id {name} ]\n" for name in names)
        edges = "".join('edge [ source {} target {} delay_ms {} mbps "{}" ]\n'.format(*link) for link in links)
        return write_file(path, f"graph [ directed 1\n{nodes}{edges}]")
    keys = "".join(f'<key id="{key}" for="edge" attr.name="{key}" attr.type="string"/>' for key in ("delay_ms", "mbps"))
    nodes = "".join(f'<node id="{name}"/>' for name in names)
    edge = '<edge source="{}" target="{}" id="0"><data key="delay_ms">{}</data><data key="mbps">{}</data></edge>'
    graph = f'<graph edgedefault="directed">{nodes}{"".join(edge.format(*link) for link in links)}</graph>'
    return write_file(path, f'<graphml xmlns="http://graphml.graphdrawing.org/xmlns">{keys}{graph}</graphml>')


@pytest.mark.parametrize("suffix", [".gml", ".graphml", ".json"])
def test_topology_zoo_attributes_apply_in_order_of_priority(suffix, tmp_path):
    path, graph = tmp_path / f"zoo{suffix}", create_path_graph(ZOO_LINKS)
    if suffix == ".json":
        write_file(path, json.dumps(nx.node_link_data(graph, edges="links")))
    else:
        (nx.write_gml if suffix == ".gml" else nx.write_graphml)(graph, path)
    named = build_topology(path)
    assert named.topology.link_mbps.tolist() == [10_000, 155, 9953.28, INF, INF]
    assert named.notes[-1] == (
        "link bandwidths: 1 from 'LinkSpeedRaw', 1 from 'LinkSpeed', 1 from 'LinkLabel' (155 to 10,000 Mbit/s); "
        "link_mbps applies to the other 2"
    )
    assert named.notes[0] == "link attributes not used: 'LinkType'"
    assert named.warnings == (
        "topology: link_mbps applies to 1 of 5 links, whose labels state no exact bandwidth: '155-599Mbps'",
    )


@pytest.mark.parametrize(
    ("expected_mbps", "names"),
    [
        (2, "bandwidth_mbps|Capacity (Mbit/s)|BW [Mb/s]|Mbps|BANDWIDTH_MBPS|bandwidthmbps|Speed in Mbit/s|link_mbps"),
        (
            2,
            "capacityInMbps|bandwidth_mbit_s|data rate, megabits per second|LinkSpeedMbps|bw_mbits|bw \uff08Mbps\uff09",
        ),
        (2000, "bandwidth_gbps|linkCapacityGbps|Capacity (Gb/s)|capacity_Gb|link_gbit"),
        (16, "bw_MBps|Bandwidth (MB/s)|capacity_mbytes_per_sec"),
        (0.002, "bw_kbps|bandwidth (kb/s)"),
        (2e-6, "capacity_bps|linkbps|LinkSpeedRaw|bandwidth (bit/s)"),
        (16.777216, "bandwidth (MiB/s)"),
    ],
)
def test_name_specifies_unit(expected_mbps, names):
    for name in names.split("|"):
        assert read_link_mbps(create_path_graph([{name: 2}])) == [expected_mbps], name


@pytest.mark.parametrize(
    ("expected_mbps", "values"),
    [
        (2500, "2.5G|2,5 Gbit/s|2.5\xa0gbps|2500|2 500|2'500|2,500.0|2.500,0|2.5e3|2,50E+03|2,500,000 kbps|312.5 MB/s"),
        (20_000, "2x10G|2 x 10GE|20GbE|20*GigE"),
        (622.08, "OC-12|oc12c|STM-4|4xSTM1"),
        (44.736, "T3|DS-3"),
        (INF, "|n/a|NaN|-|unknown|inf"),
    ],
)
def test_value_overrides_unit_of_name(expected_mbps, values):
    links = [{"bandwidth_mbps": value} for value in values.split("|")]
    assert read_link_mbps(create_path_graph(links)) == [expected_mbps] * len(links)


def test_label_states_only_an_exact_bandwidth():
    exact = {"Peering, 4Gbps": 4000, "2.5G": 2500, "POS OC-48": 2488.32, "8*GbE": 8000, "Ethernet (100 Mbit/s)": 100}
    assert read_link_mbps(create_path_graph([{"LinkLabel": label} for label in exact])) == list(exact.values())
    inexact, unrelated = (
        ["< 2.5 Gbps", "1-10 Gbps", "OC-3/OC-12", "up to 1G"],
        ["100m", "20 km", "2 Tier", "GEANT", "7"],
    )
    named = build_topology(create_path_graph([{"LinkLabel": label} for label in inexact + unrelated]))
    assert np.isinf(named.topology.link_mbps).all()
    assert "4 of 9 links" in named.warnings[0]


def test_unit_attribute_of_link_overrides_that_of_graph():
    links = [{"capacity": 2, "capacity_unit": "Gbps"}, {"capacity": 2}]
    assert read_link_mbps(create_path_graph(links, capacity_unit="kbps")) == [2000, 0.002]
    frame = pandas.DataFrame({"u": [0, 1, 2], "v": [1, 2, 3], "speed": [3, 4, None], "Unit": ["MB/s", "Gb/s", None]})
    assert read_link_mbps(frame) == [24, 4000, INF]


def test_unit_attribute_does_not_apply_to_name_with_unit():
    graph = create_path_graph([{"bw": 2, "bw_unit": "Gbps", "bw_mbps": 2000}])
    assert read_link_mbps(graph, {"bandwidth": "bw_mbps"}) == read_link_mbps(graph, {"bandwidth": "bw"}) == [2000]


@pytest.mark.parametrize(
    ("values", "expected_mbps"),
    [
        (["10,000", "2,488.32"], 10_000),
        (["10.000", "1.000.000"], 10_000),
        (["2,488", "0,155"], 2.488),
        (["2.488", "5"], 2.488),
        (["2,488", "2.5"], None),
        (["2,488", "2,5", "1,000,000"], None),
    ],
)
def test_other_values_resolve_separator(values, expected_mbps):
    graph = create_path_graph([{"mbps": value} for value in values])
    if expected_mbps:
        assert read_link_mbps(graph)[0] == expected_mbps
    else:
        with pytest.raises(InputError, match="decimal or thousands separator"):
            build_topology(graph)


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"bw_mbps": 0}, "bw_mbps '0' must be > 0"),
        ({"bandwidth": "-1 Gbps"}, "must be > 0"),
        ({"LinkSpeedRaw": 0.0, "LinkLabel": "1 Gbps"}, "LinkSpeedRaw '0.0' must be > 0"),
        ({"bw_gbps": 1e10}, "must be from 1e-09 to 1e+09 Mbit/s, got 1e+13"),
        ({"bw_mbps": "fast"}, "is not a bandwidth"),
        ({"LinkLabel": "0 Gbps"}, "must be > 0"),
        ({"bandwidth": "10 MB"}, "ambiguous unit 'MB'"),
        ({"bandwidth": "10 mb/s"}, "ambiguous unit 'mb/s'"),
        ({"LinkSpeed": 10}, "has no known unit"),
        ({"capacity": 10, "unit": "m"}, "has no known unit, as unit is 'm'"),
        ({"capacity_mbps": 10, "bandwidth_mbps": 4}, "each of 'capacity_mbps', 'bandwidth_mbps'"),
    ],
)
def test_invalid_bandwidth_is_rejected_with_link_name(attributes, message):
    with pytest.raises(InputError, match=f"link '1'–'2': .*{re.escape(message)}"):
        build_topology(create_path_graph([{}, attributes]))


@pytest.mark.parametrize(
    ("name", "value", "expected_mbps"),
    [
        ("BW", "4", [4, 4000, 4e-6, 32, INF]),
        ("throughput", "4", [4, 4000, 4e-6, 32, INF]),
        ("CAPACITY (MB/S)", "4", [4, 4000, 4e-6, 32, INF]),
        ("max_gbps", "4", [4000, INF]),
        ("Débit", "4 Gbit/s", [4000, INF]),
    ],
)
def test_each_suggested_line_resolves_ambiguous_column(name, value, expected_mbps, tmp_path):
    path = write_file(tmp_path / "links.csv", f"source,target,delay_ms,{name}\na,b,1,{value}\n")
    with pytest.raises(InputError) as error:
        build_topology(path)
    suggestions = [tomllib.loads(line)["topology_columns"] for line in str(error.value).splitlines()[1:]]
    assert [read_link_mbps(path, columns)[0] for columns in suggestions] == expected_mbps


def test_link_list_errors_name_the_line(tmp_path):
    path = write_file(tmp_path / "links.csv", "source;target;Mbit/s\na;b;2,5\n\nb;c;1.000\n")
    with pytest.raises(InputError, match=r"line 4, link 'b'–'c': Mbit/s '1.000' is ambiguous"):
        build_topology(path)
    with pytest.raises(InputError, match="two columns are named 'mbps'"):
        build_topology(write_file(path, "source,target,mbps,mbps\na,b,1,2\n"))


def test_explicit_column_is_not_mistaken_for_a_delay(tmp_path):
    path, columns = write_file(tmp_path / "links.csv", "source,target,weight\na,b,5\n"), {"bandwidth": "Weight Gbps"}
    assert read_link_mbps(path, columns) == [5000]
    assert build_topology(path, columns, read_bandwidths=False).topology.link_mbps is None
    with pytest.raises(InputError, match=r"topology_columns.bandwidth must name .* got 'wieght'"):
        build_topology(path, {"bandwidth": "wieght"})
    assert read_link_mbps(write_file(path, "a b 5\nb c 6\n"), ["source", "target", "bandwidth_gbps"]) == [5000, 6000]


def test_source_without_bandwidths_uses_link_mbps(tmp_path):
    sites = write_file(tmp_path / "sites.csv", format_sites_csv())
    matrix = write_file(tmp_path / "matrix.csv", "0,4,9\n4,0,6\n9,6,0\n")
    for source in "grid:2x2", "random:5", "topozoo/Abilene", sites, matrix:
        named = build_topology(source, {"bandwidth": ""} if source == matrix else ())
        assert named.topology.link_mbps.tolist() == [INF] * len(named.topology.links)
        assert "link_mbps" in named.used_fields
    with pytest.raises(InputError, match="applies to links"):
        build_topology(sites, {"bandwidth": "site_id"})


def test_scenario_with_payload_reads_bandwidths_and_fills_the_rest():
    graph = create_path_graph(ZOO_LINKS[:4])
    world = make_world(topology=graph, edge_clouds=2, requests=3, payload_kb={"frame": 100}, link_mbps=40)
    assert world.network.topology.link_mbps.tolist() == [10_000, 155, 9953.28, 40]


def test_bandwidths_affect_nothing_unless_read():
    graphs = [create_path_graph([{"bw_mbps": mbps}, {"bw_mbps": 5}]) for mbps in (1, 2, -1)]
    assert len({read_topology(graph).content_digest for graph in [*graphs, nx.path_graph(3)]}) == 1
    assert len({read_topology(graph, read_bandwidths=True).content_digest for graph in graphs[:2]}) == 2
    assert build_topology(graphs[2], read_bandwidths=False).topology.link_mbps is None


@pytest.mark.parametrize("suffix", [".csv", ".json", ".gml", ".graphml"])
@pytest.mark.parametrize("seed", range(3))
def test_each_kept_link_has_its_own_bandwidth(suffix, seed, tmp_path):
    rng = np.random.default_rng(seed)
    pairs = [(0, 1), *((k, k + 1) for k in range(2, 7)), *rng.integers(2, 8, (40, 2)).tolist()]  # 0 and 1 are dropped
    links = [
        (*pairs[k], int(rng.integers(1, 3)), int(k) + 1 if seed == 0 or k % 4 else "") for k in rng.permutation(46)
    ]
    expected_mbps = {}
    for source, target, _, mbps in sorted(links, key=lambda link: link[2]):
        if source != target and source >= 2:
            expected_mbps.setdefault(frozenset(map(str, (source, target))), mbps or INF)
    named = build_topology(write_graph(tmp_path / f"links{suffix}", rng.permutation(8).tolist(), links))
    names = [frozenset(map(named.topology.get_router_name, link)) for link in named.topology.links]
    assert dict(zip(names, named.topology.link_mbps, strict=True)) == expected_mbps
    assert ("link_mbps" in named.used_fields) == (INF in expected_mbps.values())


def test_note_counts_dropped_links_with_another_bandwidth():
    links = [(0, 1, 5), (1, 0, 5), (0, 1, 7), (0, 1, None), (1, 1, 9)]
    named = build_topology(nx.MultiGraph([(source, target, {"mbps": mbps}) for source, target, mbps in links]))
    assert named.notes[-2] == "link bandwidths: 1 from 'mbps' (5 Mbit/s)"
    assert named.notes[-1].startswith("1 dropped parallel links state another bandwidth")
