"""Reading of mobility traces and user lists, and the episodes that they generate."""

import functools
import gzip
import itertools
import operator
import random
import re
from datetime import UTC, datetime, timedelta, timezone
from zoneinfo import ZoneInfo

import numpy as np
import pandas
import pyarrow
import pytest
from fixtures import SITES, START_S, format_csv, format_sites_csv, generate_trace_rows, write_file

from mar_gym import InputError, make_world
from mar_gym.problem.instance_io import serialize_instance
from mar_gym.readers.topology import read_topology
from mar_gym.readers.trace import read_trace
from mar_gym.readers.trace_times import TimeSettings

pytestmark = pytest.mark.usefixtures("working_directory")

ROWS = generate_trace_rows()
EXPECTED_RECORDS = sorted((user, time, site - 1) for user, time, site in ROWS)


def format_trace_csv(pattern, zone=UTC):
    """Return `ROWS` as CSV text, with times converted to `zone` and formatted with the `strftime` format `pattern`."""
    return format_csv("user,time,site", [(u, datetime.fromtimestamp(t, zone).strftime(pattern), s) for u, t, s in ROWS])


def make_trace_world(city_scenario_fields, text, **fields):
    """Write `text` to the trace file of `city_scenario_fields`, and build its world with `fields` overridden."""
    write_file(city_scenario_fields["trace"], text)
    return make_world(**city_scenario_fields | fields)


@functools.cache
def load_site_topology(text):
    """Return the topology built from the site list CSV `text`. The result is cached across tests."""
    return read_topology(str(write_file("cached_sites.csv", text))).build_topology(1, 0.005)


def load_trace(source, columns=(), sites_text=None):
    """Read the trace `source` with the column mapping `columns` and the site list `sites_text` (default: `SITES`)."""
    return read_trace(source, load_site_topology(sites_text or format_sites_csv()), columns or {}, TimeSettings())


def list_records(trace):
    """Return the (user name, time, router) records of `trace`, in order."""
    names = [trace.user_names[user] for user in trace.user]
    return list(zip(names, trace.time_s.tolist(), trace.site.tolist(), strict=True))


def list_split_fingerprints(world):
    """Return the fingerprint of each split of `world`."""
    return [sampler.fingerprint for sampler in world.samplers.values()]


TRACE_VARIANTS = {
    "iso": format_trace_csv("%Y-%m-%dT%H:%M:%SZ"),
    "offset": format_trace_csv("%Y-%m-%d %H:%M:%S+02:00", timezone(timedelta(hours=2))),
    "dotted": format_trace_csv("%d.%m.%Y %H:%M").replace(",", ";"),
    "month first": format_trace_csv("%m/%d/%Y %I:%M:%S %p"),
    "separate date": format_trace_csv("%Y-%m-%d,%H:%M:%S").replace("user,", "user,date,", 1),
    "iso without seconds": format_trace_csv("%Y-%m-%dT%H:%MZ"),
    "iso basic": format_trace_csv("%Y%m%dT%H%M%SZ"),
    "iso basic offset": format_trace_csv("%Y-%m-%dT%H:%M:%S+0100", timezone(timedelta(hours=1))),
    "iso basic, west": format_trace_csv("%Y%m%dT%H%M-0330", timezone(timedelta(hours=-3.5))),
    "named zone": format_trace_csv("%Y-%m-%d %H:%M:%S America/New_York", ZoneInfo("America/New_York")),
    "zones by row": format_csv(
        "user,time,site",
        [
            (
                u,
                datetime.fromtimestamp(t, ZoneInfo(["Asia/Tokyo", "Europe/Paris", "UTC"][t // 60 % 3])).strftime(
                    "%d.%m.%Y %H:%M %Z"
                ),
                s,
            )
            for u, t, s in ROWS
        ],
    ),
    "points, no header": "".join(f"{u};{t};POINT({SITES[s - 1][1]} {SITES[s - 1][2]})\n" for u, t, s in ROWS),
    "points, longitude first": format_csv(
        "id,t,wkt", [(u, t, f"POINT ({SITES[s - 1][2]} {SITES[s - 1][1]})") for u, t, s in ROWS]
    ),
    "compact": format_trace_csv("%Y%m%d%H%M%S"),
    "milliseconds": format_csv("Taxi ID,Timestamp,Cell", [(u, t * 1000, f"{s}.0") for u, t, s in ROWS]),
    "shuffled and repeated": format_csv("user,time,site", random.Random(1).sample(ROWS * 2, 2 * len(ROWS))),
    "positions": format_csv("uid,ts,lng,lat", [(u, t, SITES[s - 1][2] + 1e-4, SITES[s - 1][1]) for u, t, s in ROWS]),
    "caption": "\ufeffTaxis\r\n\r\n" + format_csv("user,time,site", ROWS).replace("\n", "\r\n"),
}


@pytest.mark.parametrize("variant", TRACE_VARIANTS)
def test_read_trace_is_invariant_to_text_formatting(variant):
    assert list_records(load_trace(write_file("trace.csv", TRACE_VARIANTS[variant]))) == EXPECTED_RECORDS


@pytest.mark.parametrize("date", ["%Y-%m-%d", "%Y/%m/%d", "%m/%d/%Y", "%d.%m.%Y"])
@pytest.mark.parametrize("clock", ["%I:%M:%S %p", "%I:%M%p", "%I:%M:%S.%f %p UTC"])
def test_read_trace_parses_12_hour_times(date, clock):
    times = [datetime(2024, 1, 31, hour, 30, tzinfo=UTC) for hour in range(24)]
    rows = [("a", time.strftime(f"{date} {clock}"), 1) for time in times]
    trace = load_trace(write_file("trace.csv", format_csv("user,time,site", rows)))
    assert list_records(trace) == [("a", time.timestamp(), 0) for time in times]


def test_read_trace_applies_column_mapping():
    path = write_file("trace.csv", format_csv("who,when,where", ROWS))
    assert list_records(load_trace(path, {"user": "who", "time": "when", "site": "where"})) == EXPECTED_RECORDS


def test_headerless_trace_directory_matches_single_file_trace(city_scenario_fields, tmp_path):
    for user in {row[0] for row in ROWS}:
        lines = [f"{SITES[s - 1][1]} {SITES[s - 1][2]} 0 {t}\r\n" for u, t, s in ROWS if u == user]
        write_file(tmp_path / "cabs" / f"{user}.txt", "".join(lines))
    fields = {"trace": tmp_path / "cabs", "trace_columns": ["lat", "lon", "occupied", "time"]}
    assert list_split_fingerprints(make_world(**city_scenario_fields | fields)) == list_split_fingerprints(
        make_world(**city_scenario_fields)
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (format_csv("user,time,site", [*ROWS[:3], ("u0", 5, 77), *ROWS[3:]]), "line 5: unknown site '77'"),
        (format_csv("user,time,site", [*ROWS[:3], ("u0", "noon", 1)]), "line 5: the time 'noon'"),
        (
            format_csv("user,time,site", [("a", 5, 1), ("b", 5, 1), ("a", 5, 2)]),
            "exceeds 25%: 1 with the same user and time.*line 4",
        ),
        ("user,time,site\na,2024-06-01 10:00 BST,1\n", "line 2.*ambiguous or unknown zone"),
        ("user,time,site\na,2024-06-01 10:00 JST,1\na,2024-06-01 10:01,1\n", "line 3.*has no time zone"),
        ("user,time,lat,lon\na,1,48.85,east\n", "line 2: the longitude 'east'"),
        ("user,time,x,y\na,1,500,2000\n", "in metres, but the topology has latitudes"),
        ("user,time,polyline\na,1,[[2]]\n", "line 2: the polyline"),
        ("user,time,site\na,03/04/2024 10:00,1\n", "line 2.*day-first or month-first"),
        ("user,time,site\na,2024-01-31 17:00:00 PM,1\n", "line 2.*17:00:00 PM"),
        ("user,time,site\na,2024-01-31 05:00:00 PM,1\na,2024-01-31 06:00:00,1\n", "line 3"),
        ("user,time,site\na,2024-01-31 05:00:00 午後,1\n", "line 2"),
        ("user,time,site\na,10:00:00,1\n", "line 2.*no date"),
        ("user,time,lat,lon\na,1,2.33,48.85\n", "far from every site.*line 2.*same region"),
        ("who,when,where\na,1,1\n", "trace_columns"),
    ],
)
def test_read_trace_error_contains_cause(text, message):
    with pytest.raises(InputError, match=message):
        load_trace(write_file("trace.csv", text))


@pytest.mark.parametrize(("size", "message"), [({"users": 5}, "at most 5 users"), ({"minutes": 4}, "horizon_s")])
def test_trace_with_too_few_users_or_times_is_rejected(size, message, city_scenario_fields):
    with pytest.raises(InputError, match=message):
        make_trace_world(city_scenario_fields, format_csv("user,time,site", generate_trace_rows(**size)))


def test_trace_episode_contains_users_active_at_its_timestamp(city_scenario_fields):
    site = {(user, time): site - 1 for user, time, site in ROWS}
    for instance in make_world(**city_scenario_fields | {"requests": 12}).samplers["test"].episodes(10):
        expected = [(site[f"u{k}", instance.time_s], site[f"u{k}", instance.time_s + 300]) for k in range(12)]
        assert sorted(zip(instance.requests.source, instance.requests.moved_to, strict=True)) == sorted(expected)


def test_trace_records_in_test_interval_affect_only_test_split(city_scenario_fields):
    before = make_world(**city_scenario_fields)
    times = [sampler.demand.users.slot_time_s for sampler in before.samplers.values()]
    assert times[0].max() < times[1].min() and times[1].max() + 300 < times[2].min()
    after = make_trace_world(
        city_scenario_fields,
        format_csv("user,time,site", [(u, t, 1 if t >= times[2].min() else s) for u, t, s in ROWS]),
    )
    episodes = (
        [list(map(serialize_instance, sampler.episodes(30))) for sampler in world.samplers.values()]
        for world in (before, after)
    )
    assert list(map(operator.eq, *episodes, strict=True)) == [True, True, False]


def test_trace_mobility_model_uses_previous_site_and_allows_non_adjacent_moves(city_scenario_fields):
    route = [1, 5, 9, 5]  # at site 5, the next site depends only on the previous site
    rows = [(user, START_S + 60 * t, route[(user + t) % 4]) for user in range(12) for t in range(60)]
    world = make_trace_world(city_scenario_fields, format_csv("user,time,site", rows), horizon_s=60)
    requests = world.samplers["test"].episodes(20).instance.requests
    assert (requests.destination == requests.moved_to).all()


def test_trace_mobility_model_ignores_moves_across_gaps_above_max_gap(city_scenario_fields):
    """Each user is stationary between gaps in the records, and is at another site after each gap."""
    rows = [(u, START_S + 60 * t, 1 + (u + t // 20) % 9) for u in range(12) for t in range(200) if t % 20 < 12]
    for max_gap_s, has_moves in (300, False), (600, True):
        world = make_trace_world(
            city_scenario_fields, format_csv("user,time,site", rows), max_gap_s=max_gap_s, horizon_s=600
        )
        assert bool(world.samplers["train"].demand.users.mobility.moves.nnz) == has_moves


def test_read_trace_is_invariant_to_file_format_and_file_count(city_scenario_fields, tmp_path):
    frame = pandas.read_csv(city_scenario_fields["trace"])
    datetime_frame = frame.assign(time=pandas.to_datetime(frame.time, unit="s"))
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress(city_scenario_fields["trace"].read_bytes()))
    datetime_frame.to_parquet(tmp_path / "a.parquet")
    datetime_frame.to_excel(tmp_path / "a.xlsx", index=False)
    for k in range(2):
        frame[k::2].to_csv(tmp_path / f"day{k}.csv", index=False)
    for name in "a.csv.gz", "a.parquet", "a.xlsx", "day*.csv":
        assert list_records(load_trace(tmp_path / name)) == EXPECTED_RECORDS, name
    expected = list_split_fingerprints(make_world(**city_scenario_fields))
    for source in [tmp_path / "day0.csv", tmp_path / "day1.csv"], datetime_frame, pyarrow.table(frame):
        assert list_split_fingerprints(make_world(**city_scenario_fields | {"trace": source})) == expected, source


def test_read_trace_drops_and_reports_invalid_rows():
    valid = [("a", 60 * k, *SITES[k][1:]) for k in range(9)] * 2
    invalid = [("a", 1, 0, 0), ("a", 2, "", ""), ("a", 3, 39.9, 116.4), ("a", 4, 99, 255), ("a", 60, *SITES[5][1:])]
    path = write_file("trace.csv", format_csv("user,time,lat,lon", valid + invalid))
    trace = load_trace(path, sites_text=format_sites_csv() + "outlier,39.9,116.4\n")
    assert list_records(trace) == [("a", 60 * k, k) for k in range(9)]
    assert re.findall(r"(\d) (with no|far|with the same).*?line (\d+)", trace.warnings[0]) == [
        ("2", "with no", "20"),
        ("2", "far", "22"),
        ("1", "with the same", "24"),
    ]


def test_read_trace_parses_planar_positions_from_csv_sumo_and_text(tmp_path):
    sites_text = "id,x,y\nA,0,0\nB,0,2000\nC,2000,1000\n"
    rows = [(0, 0, 0), (1, 5, 1990), (2, 1900, 900)]
    steps = "".join(f'<timestep time="{t}.00">\n<vehicle id="7" x="{x}" y="{y}"/></timestep>' for t, x, y in rows)
    write_file("a.csv", format_csv("time,vehicle_id,x,y", [(t, 7, x, y) for t, x, y in rows]))
    write_file("a.xml", f"<fcd-export>\n{steps}</fcd-export>")
    write_file("users/7.txt", "".join(f"  {t:.4e}   {x:.4e}  {y:.4e}\n" for t, x, y in rows))
    for name, columns in ("a.csv", {}), ("a.xml", {}), ("users", ["time", "x", "y"]):
        assert list_records(load_trace(tmp_path / name, columns, sites_text)) == [("7", k, k) for k in range(3)], name


def test_read_trace_expands_porto_polyline_to_one_record_per_point():
    points = [[lon, lat] for _, lat, lon in SITES[:4]]
    trace = load_trace(write_file("a.csv", f'TRIP_ID,TAXI_ID,TIMESTAMP,POLYLINE\n1,7,660,"{points}"\n2,7,900,[]\n'))
    assert list_records(trace) == [("7", 660 + 15 * k, k) for k in range(4)] and "line 3" in trace.warnings[0]


def test_read_trace_maps_geolife_subdirectories_to_users(tmp_path):
    for user, day in itertools.product(("000", "001"), (1, 2)):
        track = "".join(f"{lat},{lon},0,9,1.5,1970-01-0{day},00:00:0{k - 1}\r\n" for k, lat, lon in SITES[:4])
        write_file(f"Data/{user}/Trajectory/{day}.plt", "preamble\r\n" * 6 + track)
    write_file("Data/000/labels.txt", "no track")
    trace = load_trace(tmp_path / "Data")
    assert np.bincount(trace.user).tolist() == [8, 8] and trace.time_s[4] == 86_400


def test_trace_sessions_extend_to_end_time_and_merge_across_short_gaps(city_scenario_fields):
    def format_minute_timestamp(minute):
        return f"2020-03-02 {8 + minute // 60:02}:{minute % 60:02}:00"

    spans = [(0, 40, 1), (43, 90, 5), (60, 70, 9), (100, 200, 2)]  # a short gap, an overlap, and a long gap
    rows = [
        (202003, 2, format_minute_timestamp(start), format_minute_timestamp(end), *SITES[site - 1][1:], "u")
        for start, end, site in spans
    ]
    write_file(
        city_scenario_fields["trace"], format_csv("month,date,start time,end time,latitude,longitude,user id", rows)
    )
    parts = [
        sampler.demand.users
        for sampler in make_world(**city_scenario_fields | {"requests": 1, "slots": 2}).samplers.values()
    ]
    sites = np.concatenate([part.mobility.source[part.pattern] for part in parts]) + 1
    assert sites.tolist() == [1] * 43 + [5] * 17 + [9] * 31 + [2] * 101
    assert np.concatenate([part.session for part in parts]).tolist() == [0] * 91 + [1] * 101
    assert len(make_world(**city_scenario_fields | {"requests": 1}).samplers["train"].demand.users.slot_time_s) > 90


def test_user_list_determines_source_distribution(city_scenario_fields, tmp_path):
    users = write_file(tmp_path / "users.csv", format_csv("Latitude,Longitude", [SITES[k][1:] for k in (2, 2, 2, 7)]))
    sources = (
        make_world(topology=city_scenario_fields["topology"], users=users)
        .samplers["test"]
        .episodes(200)
        .instance.requests.source
    )
    assert np.bincount(sources)[[2, 7]] / len(sources) == pytest.approx([0.75, 0.25], abs=0.02)
