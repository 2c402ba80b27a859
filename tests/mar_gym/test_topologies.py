"""Reading of topologies from graph files, link lists, delay matrices and site lists."""

import gzip
import json
import re

import networkx as nx
import numpy as np
import pandas
import pytest
from fixtures import format_sites_csv, write_file

import mar_gym
from mar_gym import InputError, make_world
from mar_gym.readers.geography import compute_distance_km
from mar_gym.readers.topology import list_topohub_names, read_topology
from mar_gym.rendering.scene import Scene
from mar_gym.rendering.viewer import plot_scene

# A repeated label, parallel links with no multigraph flag, a self-loop, no coordinates, and an isolated node.
IRREGULAR_GML = """graph [
  node [ id 0 label "Ash" Latitude 50 Longitude 8 ]
  node [ id 1 label "Ash" Latitude 51 Longitude 8 ]
  node [ id 2 label "$\\oops$ <b>" ]
  node [ id 3 label "Lonely" ]
  node [ id 4 label "Elm" ]
  edge [ source 0 target 1 ]
  edge [ source 1 target 0 delay 7 ]
  edge [ source 1 target 1 ]
  edge [ source 1 target 2 ]
  edge [ source 2 target 4 delay 0.25 ]
  edge [ source 4 target 0 length 400 ]
]"""
TWO_NODE_GML = 'graph [ node [ id 0 label "A" {} ] node [ id 1 label "B" {} ] edge [ source 0 target 1 {} ] ]'
LINKS = "source,target,delay_ms,length_km\nKöln,Bonn,0.5,25.5\nBonn,Mainz,,200\nMainz,Ulm,,\n"

TEXT_VARIANTS = {
    "semicolons and decimal commas": lambda text: text.replace(",", ";").replace(".", ","),
    "tabs": lambda text: text.replace(",", "\t"),
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "bom": lambda text: "\ufeff" + text,
    "uppercase": lambda text: text.partition("\n")[0].upper() + "\n" + text.partition("\n")[2],
    "spaces": lambda text: text.replace(",", " , "),
    "quotes": lambda text: re.sub(r"[^,\n]+", r'"\g<0>"', text),
    "empty rows": lambda text: text.replace("\n", "\n\n,,\n"),
    "caption": lambda text: "Our network, 2024,,\n# exported by hand\n\n" + text,
    "comment that names the columns": lambda text: "# from, to, lat, lon\n" + text,
    "caption that names the columns": lambda text: "From, to, lat, lon\n" + text,
    "commented-out row": lambda text: text + "# " + text.splitlines()[1].replace("1", "2").replace("K", "X"),
    "commented header": lambda text: "# " + text,
    "reversed": lambda text: "\n".join([text.splitlines()[0], *text.splitlines()[:0:-1]]),
    "duplicated": lambda text: text + text,
}


def read_link_delays_ms(path):
    """Return the link delays in ms of the topology at `path`, as a dict keyed by the pair of router names."""
    topology = read_topology(str(path)).build_topology(1.0, 0.005).topology
    return {
        (topology.get_router_name(a), topology.get_router_name(b)): ms
        for (a, b), ms in zip(topology.links, topology.link_ms, strict=True)
    }


@pytest.mark.parametrize("suffix", [".gml", ".graphml", ".json"])
def test_read_topology_normalizes_irregular_graph(suffix, tmp_path, caplog):
    path, graph = tmp_path / f"zoo{suffix}", nx.parse_gml(IRREGULAR_GML.replace("[", "[ multigraph 1", 1), label=None)
    if suffix == ".graphml":
        nx.write_graphml(graph, path)
    else:
        write_file(
            path, IRREGULAR_GML if suffix == ".gml" else json.dumps(nx.node_link_data(graph) | {"multigraph": False})
        )
    markup_name = "$\\oops$ <b>"
    expected = {
        ("Ash#1", "Ash#2"): 1 + 111.195 * 0.005,
        ("Ash#2", markup_name): 1,
        (markup_name, "Elm"): 0.25,
        ("Ash#1", "Elm"): 3,
    }
    assert read_link_delays_ms(path) == pytest.approx(expected, abs=1e-4)
    world = make_world(topology=path, edge_clouds=["Elm", markup_name])
    assert "dropped 1 of 5 nodes" in caplog.text and "Lonely" in caplog.text
    assert re.findall(r"(\d+) from", " ".join(world.notes)) == ["1"] * 4
    mar_gym.save_map(world, tmp_path / "map.svg")  # fails if Matplotlib parses the name as mathtext
    labels = plot_scene(Scene(world.network, np.zeros(2, int), np.zeros(2, int))).axes[0].texts
    assert {markup_name, "EC 1\n0/14"} <= {label.get_text() for label in labels}


def test_read_topology_decodes_utf8_utf16_and_cp1252(tmp_path):
    expected = {("Bonn", "Köln"): 0.5, ("Bonn", "Mainz"): 2, ("Mainz", "Ulm"): 1}
    for encoding in "utf-8", "utf-16", "cp1252":
        assert read_link_delays_ms(write_file(tmp_path / "links.csv", LINKS, encoding)) == expected


@pytest.mark.parametrize("text", [LINKS, format_sites_csv()], ids=["links", "sites"])
def test_read_topology_is_invariant_to_csv_formatting(text, tmp_path):
    expected = read_link_delays_ms(write_file(tmp_path / "plain.csv", text))
    for name, transform in TEXT_VARIANTS.items():
        assert read_link_delays_ms(write_file(tmp_path / "variant.csv", transform(text))) == expected, name


def test_read_topology_accepts_float_like_and_hash_prefixed_router_names(tmp_path):
    assert set(read_link_delays_ms(write_file(tmp_path / "a.csv", "u,v\n1,2.0\n2,3.0\n"))) == {("1", "2"), ("2", "3.0")}
    assert set(read_link_delays_ms(write_file(tmp_path / "b.csv", "from,to\n#1,#2\n#2,#3\n"))) == {
        ("#1", "#2"),
        ("#2", "#3"),
    }


def test_world_notes_list_unused_columns(tmp_path):
    world = make_world(topology=write_file(tmp_path / "a.csv", "Site Name,lat,lon,units\nAsh,50,8,40\nElm,51,8,40\n"))
    assert world.network.topology.names == ("Ash", "Elm") and "columns not used: 'units'" in world.notes


def test_make_world_rejects_ambiguous_router_index(tmp_path):
    path = write_file(tmp_path / "a.csv", "from,to\n1,2\n2,3\n")
    with pytest.raises(InputError, match="1 is one router's name and another's index"):
        make_world(topology=path, edge_clouds=[1])
    assert make_world(topology=path, edge_clouds=["1"]).network.ec_router.tolist() == [0]
    assert make_world(topology=path, edge_clouds=2).network.edge_clouds == 2
    assert make_world(edge_clouds=np.array([1, 2])).network.ec_router.tolist() == [1, 2]


def test_graphml_default_attribute_is_applied(tmp_path):
    graph = nx.Graph([("a", "b", {"delay": 2.0}), ("b", "c")], edge_default={"delay": 7.0})
    nx.write_graphml(graph, tmp_path / "a.graphml")
    assert read_link_delays_ms(tmp_path / "a.graphml") == {("a", "b"): 2, ("b", "c"): 7}


def test_read_topology_merges_colocated_sites_and_links_neighbours(tmp_path):
    text = "lon,lat,cell\n0,0,7\n0,0,3\n0.1,0,4\n0.05,0.01,5\n0.05,-0.01,6\n"
    assert set(read_link_delays_ms(write_file(tmp_path / "sites.csv", text))) == {
        tuple(pair) for pair in ("35", "36", "45", "46", "56")
    }
    assert read_topology(str(tmp_path / "sites.csv")).build_topology(1, 0).router_indices["7"] == 0


@pytest.mark.parametrize("site_count", [1, 2, 5])
def test_read_topology_builds_path_graph_from_collinear_sites(site_count, tmp_path):
    text = "id,lat,lon\n" + "".join(f"{k},{50 + k / 100},{8 + k / 100}\n" for k in range(site_count))
    assert set(read_link_delays_ms(write_file(tmp_path / "line.csv", text))) == {
        (str(k), str(k + 1)) for k in range(site_count - 1)
    }
    assert len(make_world(topology=tmp_path / "line.csv").instance().requests) == 30


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "Title\n\nid,lat,lon\n1,50,8\n\n2,95,8\n", "line 6: the latitude '95'"),
        ("a.csv", 'id,note,lat,lon\n1,"two\nlines",50,8\n2,x,5o,8\n', "line 4: the latitude '5o'"),
        ("a.csv", "id,lat,lon\n1,50,8\n2,50,5,8,1\n3,51,8\n", "line 3: invalid row"),
        ("a.csv", "id,lat,lon\n1,50\n2,50,8\n3,51,8\n", "line 2: invalid row"),
        ("a.csv", "id,lat,lat,lon\n1,50,51,8\n", "two columns are named 'lat'"),
        ("a.csv", "source,target,delay\na,b,-1\n", "line 2: the delay '-1'"),
        ("a.csv", 'source,target,km\na,b,"1,250"\n', "line 2.*ambiguous"),
        ("a.csv", "source;target;km\na;b;1.250\nb;c;2,5\n", "line 2.*ambiguous"),
        ("a.csv", "1,2,3\n", "no header"),
        ("a.csv", "from,to,RTT [us]\na,b,900\n", "RTT.*a delay or a length"),
        ("a.csv", "1,50.5,8.5\n1,51.5,8.5\n", "no header.*data frame"),
        ("a.csv", "near,far\nT,U\nU,V\nV,T\n", "line 3.*header or a row"),
        ("a.csv", "id,lat,lon\n1,50,8\n#2,51,8\n", "line 3.*comment or a row"),
        ("a.csv", "source,target\n", "no rows"),
        ("a.gml", "graph [ node [", "not a valid gml"),
        ("a.gml", IRREGULAR_GML.replace("delay 7", "delay -7"), "link 'Ash'.*delay -7"),
        ("a.graphml", "<html>", "not a valid graphml"),
        ("a.json", '{"nodes": [{"id": 1}], "links": [{"source": 1, "target": 2}]}', "not among the node ids"),
        ("a.xlsx", "", "not a valid workbook"),
        ("a.brite", "Topology: ( 2 Nodes, 1 Edges )", "unsupported file type.*networkx graph"),
        ("a.txt", "NODES (\n A ( 8 48 )\n)\n# <source> <target>\n", "SNDlib's native format.*sndlib/germany50"),
        ("a.xml", "<network></network>", "no graphml element.*networkx graph"),
        ("a.csv", ",a,b\nb,0,1\na,1,0\n", "column names.*differ from its row names"),
        (
            "a.gml",
            TWO_NODE_GML.format("Latitude 0 Longitude 0", "Latitude 0 Longitude 90", "delay 0.05"),
            "faster than light",
        ),
        (
            "a.gml",
            TWO_NODE_GML.format("Latitude 0 Longitude 0", "Latitude 0 Longitude 9", "length 9"),
            "0.00899 times the distances",
        ),
        ("a.gml", TWO_NODE_GML.format("Latitude 99 Longitude 0", "Latitude 0 Longitude 9", ""), "Latitude 99"),
        ("a.gml", TWO_NODE_GML.format("", "", "rtt_ms 9"), "'rtt_ms' may be a delay or a length"),
        ("a.gml", TWO_NODE_GML.format("xcoord 1", "xcoord 2", ""), "'xcoord' may be a position"),
    ],
)
def test_invalid_topology_error_contains_file_name_and_cause(name, text, message, tmp_path):
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        make_world(topology=write_file(tmp_path / name, text))


def test_make_world_rejects_topology_file_exceeding_size_limit(tmp_path):
    with (tmp_path / "huge.csv").open("wb") as file:
        file.truncate(600_000_000)
    with pytest.raises(InputError, match=r"huge.csv.*must be <= 500,000,000"):
        make_world(topology=tmp_path / "huge.csv")


def test_read_topology_ignores_layout_positions_for_link_lengths():
    for name in "sndlib/atlanta", "sndlib/india35":
        assert set(read_link_delays_ms(name).values()) == {1}
    assert set(make_world(topology=nx.random_geometric_graph(20, 0.5, seed=1)).network.topology.link_ms) == {1}
    assert read_link_delays_ms("sndlib/germany50")["Aachen", "Koeln"] == pytest.approx(1 + 61.63 * 0.005)


def test_make_world_loads_all_sndlib_and_topozoo_topologies():
    names = [name for name in list_topohub_names() if name.startswith(("sndlib", "topozoo"))]
    assert len(names) > 200
    for name in names:
        assert np.isfinite(make_world(topology=name).instance().delays.compute_ms).all()


ROAD_POSITIONS = 'x "10.0" y "50.0"', 'x "10.0" y "50.009"'


@pytest.mark.parametrize(
    ("name", "text", "expected_ms"),
    [
        ("a.gml", TWO_NODE_GML.format("", "", "delay 5e-05"), [5e-5]),
        ("a.gml", TWO_NODE_GML.format('note "5e-05\n\n]"', "", "delay 2E+1"), [20]),
        ("a.gml", TWO_NODE_GML.format(*ROAD_POSITIONS, "length 1200"), [1.006]),
        ("a.gml", TWO_NODE_GML.format(*ROAD_POSITIONS, "length 1.2"), [1.006]),
        ("a.gml", TWO_NODE_GML.format(*ROAD_POSITIONS, "").replace("[", '[ crs "epsg:4326"', 1), [1.005]),
        (
            "a.gml",
            TWO_NODE_GML.format("x 500000 y 5500000", "x 500000 y 5501000", "length 1200").replace(
                "[", '[ crs "utm"', 1
            ),
            [1.006],
        ),
        ("a.gml", TWO_NODE_GML.format("lon 210 lat 340", "lon 400 lat 95", ""), [1]),
        ("a.gml", TWO_NODE_GML.format('pos "10,10"', 'pos "40,50"', "length 50"), [1.25]),
        ("latencies.intra", "Ash,+1 Elm,+2 4\nElm,+2 Oak,+3 9\n", [4, 9]),
        ("a.csv", "1,2\n2,3\n", [1, 1]),
        ("links", "source,target,delay_ms\na,b,4\n", [4]),
        ("a.txt", "0\t4\t9\n4\t0\t6\n9\t6\t0\n", [4, 9, 6]),
        ("a.csv", ",a,b,c\na,0,4,11\nb,5,0,6\nc,,6,0\n", [4, 6]),
        ("a.csv", "id,x,y\nA,0,0\nB,0,2000\n", [1.01]),
        ("a.json", json.dumps({"entity": [{"id": 0}, {"id": 1}], "link": [{"s": 0, "d": 1, "PR": 4, "BW": 1}]}), [4]),
        (
            "a.json",
            json.dumps(
                {
                    "NetworkSwitch": [{"attributes": {"id": k, "coordinates": [k, 2]}} for k in (1, 2)],
                    "NetworkLink": [
                        {"attributes": {"id": 1, "delay": 4}, "relationships": {"nodes": [{"id": 1}, {"id": 2}]}}
                    ],
                }
            ),
            [4],
        ),
    ],
)
def test_read_topology_returns_expected_delays_for_each_file_format(name, text, expected_ms, tmp_path):
    actual = read_link_delays_ms(write_file(tmp_path / name, text))
    assert list(actual.values()) == pytest.approx(expected_ms, rel=1e-5)
    (tmp_path / f"{name}.gz").write_bytes(gzip.compress(text.encode()))
    assert read_link_delays_ms(tmp_path / f"{name}.gz") == actual


def test_read_topology_preserves_gabriel_link_lengths():
    assert min(read_link_delays_ms("gabriel/25/0").values()) > 1.05


@pytest.mark.parametrize("names", [("A→1", "B→2", "C°"), ("Ã", "Â", "é"), ("北", "南", "東")])
def test_read_topology_preserves_utf8_router_names(names, tmp_path):
    path = write_file(tmp_path / "a.csv", "source,target\n{0},{1}\n{1},{2}\n".format(*names))
    assert set(read_topology(str(path)).build_topology(1, 0).topology.names) == set(names)


@pytest.mark.parametrize("has_detector", [True, False])
def test_decoding_is_independent_of_installed_detectors(has_detector, tmp_path, monkeypatch):
    if not has_detector:
        monkeypatch.setattr("bs4.dammit.chardet_module", None)
    assert set(read_link_delays_ms(write_file(tmp_path / "a.csv", "source,target\nKöln,Œuvre€\n", "cp1252"))) == {
        ("Köln", "Œuvre€")
    }
    with pytest.raises(InputError, match="save it as UTF-8"):
        read_link_delays_ms(write_file(tmp_path / "b.csv", "source,target\n東京、一,大阪、二\n", "shift_jis"))


@pytest.mark.parametrize("seed", range(30))
def test_path_delay_is_bounded_below_by_distance(seed):
    rng, graph = np.random.default_rng(seed), nx.connected_watts_strogatz_graph(14, 4, 0.5, seed=seed)
    for node in rng.choice(14, rng.integers(2, 12), replace=False):
        graph.nodes[node].update(Longitude=rng.uniform(-180, 180), Latitude=rng.uniform(-70, 70))
    topology = read_topology(graph).build_topology(1, 0.005).topology
    min_delay_ms = 0.005 * compute_distance_km(topology.positions[:, None], topology.positions)
    assert not (topology.compute_delays_from(np.arange(14)) < min_delay_ms).any()


def test_read_topology_reports_outlier_sites_and_preserves_shortest_paths(tmp_path):
    text = "id,lat,lon\n" + "".join(f"{k},{31 + k // 20 / 100},{121 + k % 20 / 100 + k / 1e5}\n" for k in range(400))
    without_outliers = read_topology(str(write_file(tmp_path / "a.csv", text))).build_topology(1, 0.005)
    with_outliers = read_topology(
        str(write_file(tmp_path / "b.csv", text + "x,32,121.1\ny,32.01,121.1\nz,31.1,123\n"))
    ).build_topology(1, 0.005)
    np.testing.assert_allclose(
        with_outliers.topology.compute_delays_from(np.arange(400))[:, :400],
        without_outliers.topology.compute_delays_from(np.arange(400)),
    )
    assert (
        "outlier sites, far from all others (3): 'x', 'y', 'z'" in with_outliers.notes
        and with_outliers.topology.routers == 403
    )


def test_world_notes_list_unused_link_attributes():
    world = make_world(topology=nx.Graph([("a", "b", {"delay": 2, "PR": 3})]), edge_clouds=1)
    assert "link attributes not used: 'PR'" in world.notes


def test_topology_from_data_frame_xlsx_and_parquet_matches_csv(tmp_path, monkeypatch):
    (tmp_path / "run=3").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "run=3"))
    for text in LINKS, format_sites_csv():
        frame = pandas.read_csv(path := write_file(tmp_path / "a.csv", text))
        frame.to_excel(tmp_path / "a.xlsx", index=False, startrow=2), frame.to_parquet(tmp_path / "a.parquet")
        sources = path, frame, tmp_path / "a.xlsx", tmp_path / "a.parquet"
        assert len({make_world(topology=source, edge_clouds=1).network.fingerprint for source in sources}) == 1


def test_make_world_rejects_gzip_file_exceeding_uncompressed_size_limit(tmp_path):
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress(b"0" * 10_000_000) * 51)
    with pytest.raises(InputError, match=r"a.csv.gz.*the limit of 500,000,000"):
        make_world(topology=tmp_path / "a.csv.gz")


@pytest.mark.parametrize("text", ['"0"\t"4"\t"9"\n"4"\t"0"\t"6"\n"9"\t"6"\t"0"\n', "0;4;9;\n4;0;6;\n9;6;0;\n"])
def test_read_topology_accepts_quotes_and_trailing_delimiters_in_matrix(text, tmp_path):
    assert sorted(read_link_delays_ms(write_file(tmp_path / "m.txt", text)).values()) == [4, 6, 9]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("n/a 4 9\n4 0 6\n9 6 0\n", "row 1, column 1 has 'n/a'"),  # must not be read as three links
        ("site,x,y\na,0,0\nb,900,0\nc,0,800\nTotal,900,800\n", "line 5: the last row is a total"),
        ("site,x,y\na,0,0\nb,inf,0\nc,0,800\n", "line 3: the x 'inf' is not a number"),
    ],
)
def test_make_world_rejects_malformed_topology_table(text, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        make_world(topology=write_file(tmp_path / "m.txt", text), edge_clouds=1)
