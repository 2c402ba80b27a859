"""An agent is never tested on its training data, even if that data is modified or converted."""

import random

import numpy as np
import pytest
from fixtures import SITES, format_csv, format_sites_csv, generate_trace_rows, write_file

from mar_gym import InputError, make_world, write_instances
from mar_gym.agents import train
from mar_gym.benchmarks import evaluate

pytestmark = pytest.mark.usefixtures("working_directory")

DAY_S = 86_400
CITY_FIELDS = {"topology": "sites.csv", "edge_clouds": ["1", "5", "9"], "requests": 4, "slots": 2}
LEARNER_SOURCE = """
class Learner:
    def train(self, context, run): return self
    def place(self, observation, mask): return 0
    def save(self, directory): (directory / "state").write_text("")
    def load(self, directory): pass
"""


def write_trace(path, rows):
    return write_file(path, format_csv("user,time,site", rows))


def generate_day_rows(day):
    return [(user, time_s + day * DAY_S, site) for user, time_s, site in generate_trace_rows()]


def evaluate_checkpoint(world=None, **options):
    return evaluate(["agent.safetensors"], world, optimum=False, **options)


@pytest.fixture
def trace_checkpoint_file():
    """Write a three-day trace, and a checkpoint trained on days 0 and 1 and the start of day 2."""
    write_file("sites.csv", format_sites_csv())
    for day in range(3):
        write_trace(f"day{day}.csv", generate_day_rows(day))
    train("weighted", make_world(trace="day*.csv", **CITY_FIELDS), options={"weight": 1}, out="agent.safetensors")


@pytest.mark.parametrize(
    ("rows", "fields"),
    [
        (generate_day_rows(1), {}),
        (generate_day_rows(0)[1:], {}),
        (generate_day_rows(0), {"slot_s": 120}),
        ([row for row in generate_day_rows(1) if row[0] > "u3"], {}),
    ],
    ids=["one file", "one row removed", "another slot_s", "some users"],
)
def test_evaluate_rejects_subset_of_training_trace(trace_checkpoint_file, rows, fields):
    with pytest.raises(InputError, match="was trained on the trace"):
        evaluate_checkpoint(make_world(trace=write_trace("test.csv", rows), **CITY_FIELDS, **fields), episodes=3)


def test_evaluate_rejects_training_trace_in_different_time_zone():
    write_file("sites.csv", format_sites_csv())
    for day in range(3):
        rows = [(user, np.datetime64(time_s, "s"), site) for user, time_s, site in generate_day_rows(day)]
        write_trace(f"day{day}.csv", rows)
    world = make_world(trace="day*.csv", time_zone="Asia/Shanghai", **CITY_FIELDS)
    train("weighted", world, options={"weight": 1}, out="agent.safetensors")
    assert not evaluate_checkpoint(world, episodes=1).failures
    with pytest.raises(InputError, match="was trained on the trace"):
        evaluate_checkpoint(make_world(trace="day1.csv", **CITY_FIELDS), episodes=1)


def test_evaluate_rejects_instances_from_training_trace(trace_checkpoint_file):
    write_instances(make_world(trace="day0.csv", **CITY_FIELDS), 2, "instances")
    with pytest.raises(InputError, match="was trained on the trace"):
        evaluate_checkpoint(instances="instances")


def test_evaluate_accepts_traces_disjoint_from_training_data(trace_checkpoint_file):
    rng = random.Random(1)
    other_users = [(f"other-{user}", time_s, site % len(SITES) + 1) for user, time_s, site in generate_day_rows(1)]
    rerun = [(user, time_s + 5 * rng.random(), rng.randint(1, len(SITES))) for user, time_s, _ in generate_day_rows(1)]
    test_rows = generate_day_rows(5), other_users, rerun
    traces = [write_trace(f"test{index}.csv", rows) for index, rows in enumerate(test_rows)]
    for trace in "day*.csv", *traces:
        assert not evaluate_checkpoint(make_world(trace=trace, **CITY_FIELDS), episodes=3).failures


@pytest.mark.parametrize(
    ("trained", "tested", "fields"),
    [
        ("sndlib/polska", "sndlib/polska", {"link_ms": 3}),
        ("sndlib/polska", "sndlib/polska", {"ms_per_km": 0.02}),
        ("sndlib/polska", "sndlib/polska", {"frame_rate_hz": 30, "payload_kb": {"frame": 100}, "link_mbps": 400}),
        ("topozoo/Geant2010", "topozoo/Geant2012", {}),
    ],
)
def test_evaluate_rejects_family_containing_training_topology_version(trained, tested, fields):
    write_file("learner.py", LEARNER_SOURCE)
    train("learner.py:Learner", make_world(topology=trained, **fields), out="agent.safetensors")
    with pytest.raises(InputError, match="or a version of it"):
        evaluate_checkpoint(make_world(family={"test_topologies": [tested]}), episodes=1)
    assert not evaluate_checkpoint(make_world(family={"test_topologies": ["sndlib/abilene"]}), episodes=1).failures
