"""Ambiguous input raises an error that suggests scenario lines, and each of those lines resolves the ambiguity."""

import functools
import logging
import re
import tomllib
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import networkx as nx
import openpyxl
import pandas
import pytest
from fixtures import START_S, format_csv, format_sites_csv, generate_trace_rows, write_file

from mar_gym import InputError, describe_scenario, load_scenario, make_world
from mar_gym.readers.topology import read_topology
from mar_gym.readers.trace import read_trace
from mar_gym.readers.trace_times import TimeSettings

pytestmark = pytest.mark.usefixtures("working_directory")

TIMES = [datetime(2021, 3, 1, 8, 58, tzinfo=UTC) + timedelta(minutes=minute) for minute in range(4)]
UNIX_S = [time.timestamp() for time in TIMES]
TIME_OF_DAY_S = [time % 86_400 for time in UNIX_S]


@functools.cache
def load_site_topology():
    """Return the topology built from `format_sites_csv()`. The result is cached across tests."""
    return read_topology(str(write_file("sites.csv", format_sites_csv()))).build_topology(1, 0)


def load_trace(source, **fields):
    """Read the trace `source` with the scenario `fields`."""
    scenario = load_scenario(topology="sites.csv", trace=source, **fields)
    settings = TimeSettings(scenario.time_format, scenario.time_zone)
    return read_trace(scenario.trace, load_site_topology(), scenario.get_columns("trace_columns"), settings)


def write_trace_with_times(times, column="time"):
    """Write a single-user trace.csv whose time column is named `column` and contains `times`, and return its path."""
    return write_file("trace.csv", format_csv(f"user,{column},site", [("a", time, 1) for time in times]))


def read_link_delays_ms(source, **fields):
    """Return the link delays in ms of the topology `source` with the scenario `fields`."""
    return make_world(topology=source, edge_clouds=1, **fields).network.topology.link_ms.tolist()


def get_suggested_fields(function, *arguments):
    """Parse each TOML line suggested in the `InputError` from `function(*arguments)` into a dict of scenario fields."""
    with pytest.raises(InputError) as error:
        function(*arguments)
    return [tomllib.loads(line) for line in re.findall(r"(?m)^  (\w+ = .*)", str(error.value))]


@pytest.mark.parametrize(
    ("column", "units_per_second"),
    [("timestamp_ms", 1000), ("Time (ms)", 1000), ("timeMillis", 1000), ("t [µs]", 10**6), ("time_min", 1 / 60)],
)
def test_trace_reader_infers_time_unit_from_header(column, units_per_second):
    path = write_trace_with_times([round(time * units_per_second) for time in TIME_OF_DAY_S], column)
    assert load_trace(path).time_s.tolist() == TIME_OF_DAY_S


@pytest.mark.parametrize("pattern", ["%Y%m%d%H%M", "%Y%m%d%H%M%S", "%y%m%d%H%M%S"])
def test_digits_matching_one_date_format_are_parsed_as_dates(pattern):
    assert load_trace(write_trace_with_times(time.strftime(pattern) for time in TIMES)).time_s.tolist() == UNIX_S


@pytest.mark.parametrize(
    ("pattern", "expected_s"), [("%H%M%S", TIME_OF_DAY_S), ("%H%M", TIME_OF_DAY_S), ("%y%m%d%H%M", UNIX_S)]
)
def test_digits_matching_several_formats_require_time_format(pattern, expected_s):
    path = write_trace_with_times(int(time.strftime(pattern)) for time in TIMES)
    choices = get_suggested_fields(load_trace, path)
    assert {"time_format": "s"} in choices and {"time_format": pattern} in choices
    assert load_trace(path, time_format=pattern).time_s.tolist() == expected_s


def test_time_format_accepts_unit_or_pattern():
    assert load_trace(write_trace_with_times([0, 1, 47]), time_format="30min").time_s.tolist() == [0, 1800, 84_600]
    path = write_trace_with_times(time.strftime("%d/%m/%Y %H:%M") for time in TIMES)
    with pytest.raises(InputError, match=r"day-first or month-first.*time_format"):
        load_trace(path)
    assert load_trace(path, time_format="%d/%m/%Y %H:%M").time_s.tolist() == UNIX_S
    with pytest.raises(InputError, match=r"line 2.*does not match time_format"):
        load_trace(path, time_format="%H%M")
    with pytest.raises(InputError, match="time_format: must be a unit"):
        load_trace(path, time_format="fortnights")


@pytest.mark.parametrize(
    ("days", "first_day_s"),
    [((0, 1), 0), (("2021-03-01", "2021-03-02"), 1_614_556_800), ((20210228, 20210301), 1_614_470_400)],
)
@pytest.mark.parametrize("times", [(60, 180), ("00:01:00", "00:03:00")])
def test_day_column_is_added_to_the_time_of_day(days, first_day_s, times):
    rows = [("a", day, time, 1) for day in days for time in times]
    time_s = load_trace(write_file("trace.csv", format_csv("user,day,time,site", rows))).time_s
    assert (time_s - first_day_s).tolist() == [60, 180, 86_460, 86_580]


def test_day_column_is_not_added_to_cumulative_time():
    consistent = write_file("a.csv", format_csv("user,day,time,site", [("a", 0, 60, 1), ("a", 1, 86_460, 1)]))
    assert load_trace(consistent).time_s.tolist() == [60, 86_460]
    ambiguous = write_file("b.csv", format_csv("user,day,time,site", [("a", 0, 60, 1), ("a", 1, 180, 1)]))
    results = [
        load_trace(ambiguous, **fields).time_s.tolist() for fields in get_suggested_fields(load_trace, ambiguous)
    ]
    assert results == [[60, 86_580], [60, 180]]
    with pytest.raises(InputError, match="split over 'day' and 'month'"):
        load_trace(
            write_file("c.csv", format_csv("user,month,day,time,site", [("a", 1, 31, 60, 1), ("a", 2, 1, 60, 1)]))
        )


@pytest.mark.parametrize("start", [datetime(2021, 10, 30, 23, tzinfo=UTC), datetime(2021, 3, 28, tzinfo=UTC)])
@pytest.mark.parametrize("direction", [1, -1])
def test_daylight_saving_transition_requires_time_zone(start, direction):
    times = [start + timedelta(minutes=5 * step) for step in range(48)]
    local = [f"{time.astimezone(ZoneInfo('Europe/Paris')):%Y-%m-%d %H:%M}" for time in times][::direction]
    expected_s = [time.timestamp() for time in times]
    assert {"time_zone": "Europe/Paris"} in get_suggested_fields(load_trace, write_trace_with_times(local))
    assert load_trace(write_trace_with_times(local), time_zone="Europe/Paris").time_s.tolist() == expected_s
    assert load_trace(write_trace_with_times(f"{time} Europe/Paris" for time in local)).time_s.tolist() == expected_s


def test_ambiguous_local_time_is_dropped_and_nonexistent_time_is_rejected():
    times = [f"2021-10-31 {hour:02}:30" for hour in range(6)]
    trace = load_trace(write_trace_with_times(times), time_zone="Europe/Paris")
    assert len(trace.time_s) == 5 and re.search(r"1 in the repeated hour.*line 4", trace.warnings[0])
    with pytest.raises(InputError, match=r"line 2.*does not exist"):
        load_trace(write_trace_with_times(["2021-03-28 02:30"]), time_zone="Europe/Paris")
    with pytest.raises(InputError, match="time_zone has no effect"):
        load_trace(write_trace_with_times([START_S]), time_zone="Europe/Paris")


def test_row_number_is_rejected_as_user_id():
    rows = [(index, *row) for index, row in enumerate(generate_trace_rows(users=3))]
    path = write_file("trace.csv", format_csv("id,tracker,time,site", rows))
    fields = get_suggested_fields(load_trace, path)[0]
    assert load_trace(path, **fields).user_names == ["u0", "u1", "u2"]


@pytest.mark.parametrize("format_time", [int, lambda seconds: datetime.fromtimestamp(seconds, UTC).isoformat()])
def test_unmapped_end_column_requires_trace_columns(format_time):
    rows = [("a", format_time(time), format_time(time + 50), 5000, 1) for time in UNIX_S]
    path = write_file("trace.csv", format_csv("user,time,finished_at,altitude,site", rows))
    with_end, without_end = (load_trace(path, **fields) for fields in get_suggested_fields(load_trace, path))
    assert (with_end.end_s - with_end.time_s).tolist() == [50] * 4 and without_end.end_s is None


def test_trace_reader_rejects_unmapped_duration_column():
    with pytest.raises(InputError, match="'Duration' may be the duration"):
        load_trace(write_file("trace.csv", format_csv("user,time,Duration,site", [("a", START_S, 9, 1)])))


def test_point_with_ambiguous_axis_order_is_rejected():
    sites = write_file("sites.csv", "id,lat,lon\na,45.1,45\nb,45,45.1\n")
    with pytest.raises(InputError, match="latitude first or last"):
        make_world(topology=sites, users=write_file("users.csv", "position\nPOINT(45.1 45)\n"))


@pytest.mark.parametrize(
    "source",
    ["id,x,y\na,10,50\nb,10,51\n", nx.Graph(nx.path_graph(2).edges)],
    ids=["site list", "graph"],
)
def test_positions_in_degree_range_require_coordinates(source):
    if isinstance(source, str):
        source = write_file("sites.csv", source)
    else:
        nx.set_node_attributes(source, {0: (10, 50), 1: (10, 51)}, "pos")
    delays_ms = [
        read_link_delays_ms(source, **fields)[0] for fields in get_suggested_fields(read_link_delays_ms, source)
    ]
    assert delays_ms == pytest.approx([1 + 0.005 * km for km in (111.195, 0.001, 1, 0)], abs=1e-6)


@pytest.mark.parametrize(
    ("header", "length_km"),
    [("x_m,y_m", 0.001), ("X (km),Y (km)", 1), ("x_deg,y_deg", 111.195), ("Longitude_WGS84,Latitude_WGS84", 111.195)],
)
def test_topology_reader_infers_coordinate_unit_from_header(header, length_km):
    path = write_file("sites.csv", f"{header}\n10,50\n10,51\n")
    assert read_link_delays_ms(path) == pytest.approx([1 + 0.005 * length_km], abs=1e-6)


def test_user_positions_default_to_site_coordinate_system():
    fields = {"topology": write_file("sites.csv", "id,x,y\na,0,0\nb,0,3\n"), "coordinates": "km"}
    for text in "x,y\n0,2.9\n", "x_m,y_m\n0,2900\n":
        assert make_world(users=write_file("users.csv", text), **fields).source_weights.tolist() == [0, 1]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("graph.txt", "1 2 1000\n2 3 1000\n3 1 1000\n"),
        ("weights.intra", "Ash,+1 Elm,+2 1000\nElm,+2 Oak,+3 1000\n"),
        ("links.csv", "source,target,weight,capacity\na,b,1000,5\n"),
        ("links.csv", "source,target,w\na,b,1000\n"),
        ("graph.gml", "graph [ node [ id 0 ] node [ id 1 ] edge [ source 0 target 1 weight 1000 ] ]"),
    ],
)
def test_ambiguous_link_value_requires_topology_columns(name, text):
    path = write_file(name, text)
    choices = get_suggested_fields(read_link_delays_ms, path)
    assert {read_link_delays_ms(path, **fields)[0] for fields in choices} == {1000, 6, 1}


@pytest.mark.parametrize(
    ("name", "text", "expected_ms"),
    [
        ("delays.txt", "1 2 9\n2 3 15\n", [9, 15]),
        ("latency_us.csv", "delay_us,a,b\na,0,900\nb,900,0\n", [0.9]),
        ("links.csv", "from,to,Latency [us]\na,b,900\n", [0.9]),
        ("links.csv", "from,to,length_m\na,b,2000\n", [1.01]),
        ("links.csv", "from,to,bandwidth\na,b,2000\n", [1]),
        ("links.csv", "from,to,delay,\na,b,2\n", [2]),
        ("links.csv", "from,to,delay\na,b,2,\n", [2]),
        ("links.csv", "% exported\nfrom,to,delay\n//first\na,b,2\n% second\nb,c,3\n", [2, 3]),
        ("links.txt", "%% KONECT\n% sym\n1 2\n2 3\n", [1, 1]),
        ("matrix.txt", "0.2 4 9 8\n4 0.1 6 5\n9 6 0.3 3\n8 5 3 0\n", [4, 9, 8, 6, 5, 3]),
    ],
)
def test_topology_reader_parses_units_comments_and_trailing_delimiters(name, text, expected_ms):
    assert read_link_delays_ms(write_file(name, text)) == pytest.approx(expected_ms)


def test_trace_reader_accepts_trailing_delimiter_without_header():
    path = write_file("trace.txt", f"a\t{START_S}\t1\t\nb\t{START_S}\t2\t\n")
    assert load_trace(path, trace_columns=["user", "time", "site"]).site.tolist() == [0, 1]


def test_unknown_site_error_names_the_unused_column(city_scenario_fields):
    write_file(city_scenario_fields["topology"], format_sites_csv().replace("site_id", "antenna_id"))
    with pytest.raises(InputError, match=r'topology_columns = \{ site = "antenna_id" \}'):
        make_world(**city_scenario_fields)
    assert make_world(**city_scenario_fields, topology_columns={"site": "antenna_id"}).network.topology.names[0] == "1"


def test_describe_scenario_reports_columns_time_span_and_dropped_rows(city_scenario_fields, caplog):
    rows = [(*row, "blue") for row in generate_trace_rows()] + [("u0", START_S + 1, "", "red")]
    write_file(city_scenario_fields["trace"], format_csv("Taxi,Timestamp,Cell,colour", rows))
    with caplog.at_level(logging.WARNING):
        description = describe_scenario(make_world(**city_scenario_fields))
    assert "'Taxi' is the user, 'Timestamp' is the time, 'Cell' is the site" in description
    assert "'site_id' is the site, 'lat' is the latitude" in description and "not used: 'colour'" in description
    assert "from 2024-03-14T07:07:00 to 2024-03-14T08:06:00" in description
    [warning] = caplog.messages
    assert warning.startswith("trace: dropped 1 of 721 rows") and warning in description


def test_sparse_workbook_is_rejected_before_loading(monkeypatch):
    book = openpyxl.Workbook()
    book.active["A1"], book.active["ZZ20000"] = "id", "note"
    book.save("sites.xlsx")
    monkeypatch.setattr("python_calamine.CalamineWorkbook", None)
    with pytest.raises(InputError, match="extends to cell ZZ20000"):
        make_world(topology="sites.xlsx")


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_trace_reader_concatenates_files_and_reports_file_name_in_errors(suffix, monkeypatch):
    def write_trace(user, sites):
        frame = pandas.DataFrame({"time": [START_S, START_S + 60], "site": sites})
        getattr(frame, f"to_{suffix}")(f"u{user}.{suffix}", index=False)

    for user in range(5):
        write_trace(user, [1, 2])
    load_site_topology()
    tables = []
    monkeypatch.setattr("mar_gym.readers.table.Table.describe_columns", lambda table: tables.append(table) or ())
    assert load_trace(f"u*.{suffix}").user_names == [f"u{user}" for user in range(5)]
    assert [len(table) for table in tables] == [10]
    write_trace(3, [1, 77])
    with pytest.raises(InputError, match=rf"u3.{suffix}, (line 3|row 2): unknown site"):
        load_trace(f"u*.{suffix}")


def test_invalid_row_error_names_file_and_line():
    for user in range(3):
        write_file(f"u{user}.csv", f"time,site\n{START_S},1\n" + (f"{START_S},1,2,3\n" if user == 1 else ""))
    with pytest.raises(InputError, match=r"u1.csv, line 3: invalid row"):
        load_trace("u*.csv")


@pytest.mark.parametrize("spelling", ["ZÜRICH", "Zürich.", "Zu\u0308rich", "\uff3aürich"])
def test_topology_reader_rejects_near_duplicate_router_names(spelling):
    with pytest.raises(InputError, match="ambiguous router names"):
        make_world(topology=write_file("links.csv", f"source,target\nZürich,Lyon\nLyon,Nice\nNice,{spelling}\n"))


@pytest.mark.parametrize("column", ["d", "day_id", "Day No", "weekday", "dayIndex", "start_date"])
def test_unmapped_day_column_requires_trace_columns(column):
    path = write_file("trace.csv", format_csv(f"user,{column},time,site", [("a", 0, 60, 1), ("a", 1, 70, 1)]))
    results = [load_trace(path, **fields).time_s.tolist() for fields in get_suggested_fields(load_trace, path)]
    assert results == [[60, 86_470], [60, 70]]


@pytest.mark.parametrize("days", [(6, 0), (210_228, 210_301), ("Mon", "Tue")])
def test_invalid_day_column_can_be_ignored(days):
    path = write_file(
        "trace.csv", format_csv("user,day,time,site", [("a", days[0], 500_099, 1), ("a", days[1], 600_099, 1)])
    )
    with pytest.raises(InputError, match='day = ""'):
        load_trace(path)
    assert load_trace(path, trace_columns={"day": ""}).time_s.tolist() == [500_099, 600_099]


def test_time_format_includes_separate_date_column():
    path = write_file("trace.csv", format_csv("user,date,time,site", [("a", "01/03/2021", "08:58:00", 1)]))
    assert load_trace(path, time_format="%d/%m/%Y %H:%M:%S").time_s.tolist() == UNIX_S[:1]


def test_time_of_day_digits_with_fraction_require_time_format():
    path = write_trace_with_times(["85800.25", "85900", "090000.5"])
    assert {"time_format": "%H%M%S.%f"} in get_suggested_fields(load_trace, path)
    assert (load_trace(path, time_format="%H%M%S.%f").time_s - TIME_OF_DAY_S[:3]).tolist() == [0.25, 0, 0.5]


def test_end_column_with_missing_values_is_detected():
    rows = [("a", UNIX_S[0] + 600 * k, "" if k % 3 else UNIX_S[0] + 600 * k + 500, 1) for k in range(9)]
    with pytest.raises(InputError, match="'logout' may be the end"):
        load_trace(write_file("trace.csv", format_csv("user,time,logout,site", rows)))


@pytest.mark.parametrize(
    ("name", "text"),
    [("latency_us_2021.txt", "1 2 900\n2 3 1500\n"), ("distances_km.csv", "0,900\n900,0\n")],
)
def test_topology_reader_rejects_non_default_unit_in_file_name(name, text):
    with pytest.raises(InputError, match=r"delay_us"):
        read_link_delays_ms(write_file(name, text))


def test_planar_user_positions_require_coordinates_field():
    graph = nx.Graph([(0, 1, {"delay": 50})])
    nx.set_node_attributes(graph, {0: {"x": 10, "y": 10}, 1: {"x": 70, "y": 60}})
    fields = {"topology": graph, "edge_clouds": 1, "users": write_file("users.csv", "x_m,y_m\n69,61\n")}
    assert {"coordinates": "metres"} in get_suggested_fields(lambda: make_world(**fields))
    assert make_world(**fields, coordinates="metres").instance().requests.source.mean() > 0.5
