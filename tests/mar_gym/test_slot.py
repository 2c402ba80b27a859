"""The `Slot` that a controller receives: its read-only arrays and its instance file."""

import copy
import dataclasses
import functools
import pickle

import numpy as np
import pytest
from oracle import generate_cost_document
from queueing_oracle import generate_queueing_document
from scipy import sparse

import mar_gym
from mar_gym.problem import costs
from mar_gym.problem.instance_io import parse_instance
from mar_gym.problem.slot import SlotSplitter
from mar_gym.solvers import solve


def build_last_slot(instance):
    """Return the last slot of `instance`, after slots in which every request took the action 0."""
    splitter = SlotSplitter(instance)
    return splitter.build_slot(list(splitter)[-1], np.zeros(len(instance.requests), int))


def iter_arrays(value, path):
    """Yield the path and the value of each array that the public fields and properties of `value` lead to."""
    if isinstance(value, np.ndarray):
        yield path, value
    elif sparse.issparse(value):
        yield from iter_arrays((value.data, value.indices, value.indptr), path)
    elif isinstance(value, tuple | dict):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from iter_arrays(item, f"{path}[{key}]")
    elif dataclasses.is_dataclass(value) and "stationary_mobility" not in path:
        for name in dir(value):
            if not name.startswith("_"):
                yield from iter_arrays(getattr(value, name), f"{path}.{name}")


@pytest.mark.parametrize(
    "transform",
    [
        lambda slot: slot,
        functools.partial(mar_gym.Slot.weighted, migration=0.5),
        mar_gym.Slot.to_stationary,
        copy.deepcopy,
        lambda slot: pickle.loads(pickle.dumps(slot, protocol=4)),
    ],
)
@pytest.mark.parametrize("scenario", ["sessions-mixed", "frames", "sessions-queueing"])
def test_every_array_of_slot_is_read_only(scenario, transform):
    slot = build_last_slot(mar_gym.make_world(scenario, slots=3, failure_rate=0.5).instance())
    assert slot.costs.compute_ms.size  # A copy must not keep a cached value that is writable.
    slot = transform(slot)
    arrays = dict(iter_arrays(slot, "slot")) | dict(iter_arrays(slot.get_cost_table("delays by frame size"), "table"))
    assert {"slot.costs[0]", "slot.requests.source", "slot.service_times[7][2]"} <= arrays.keys()
    assert [path for path, array in arrays.items() if array.flags.writeable] == []


def test_solving_slot_passes_no_read_only_costs_to_kernels(monkeypatch):
    """numba would compile each kernel a second time for them."""
    evaluate_actions, are_writable = costs._evaluate_actions, []

    def record_flags(*arguments):
        are_writable.extend(array.flags.writeable for _, array in iter_arrays(arguments, ""))
        return evaluate_actions(*arguments)

    monkeypatch.setattr(costs, "_evaluate_actions", record_flags)
    slot = build_last_slot(mar_gym.make_world("sessions", slots=2).instance())
    assert slot.costs.compute_ms.size
    slot.migration_ms(solve(slot).actions)
    solve(slot.select_requests(slice(5)))
    assert set(are_writable) == {True}


@pytest.mark.parametrize("generate_document", [generate_cost_document, generate_queueing_document])
def test_saved_slot_has_same_optimum_when_loaded(generate_document, tmp_path):
    for seed in range(12):
        document = generate_document(seed)
        if "costs" in document:  # The name of the stored migration term must differ from it.
            document["costs"] = {"slot_migration": document["costs"]["energy"]}
        slot = build_last_slot(parse_instance(document, "test")).weighted(migration=0.5)
        mar_gym.save_instance(slot, tmp_path / f"{seed}.json")
        loaded = mar_gym.load_instance(tmp_path / f"{seed}.json")
        assert solve(loaded).mean_cost_ms == pytest.approx(solve(slot).mean_cost_ms, abs=1e-6), seed


@pytest.mark.parametrize("convert", [np.asfortranarray, np.float32, lambda array: np.repeat(array, 2, -1)[..., ::2]])
def test_validate_converts_explicit_tables_to_kernel_layout(convert):
    instance = mar_gym.make_world("paper").instance()
    tables = {("delays", "expected"): mar_gym.Delays(*map(convert, instance.delays))}
    converted = dataclasses.replace(instance, explicit_tables=tables)
    assert all(part.flags.c_contiguous and part.dtype == float for part in converted.validate().delays)
    assert solve(converted).mean_delay_ms == pytest.approx(solve(instance).mean_delay_ms, abs=1e-4)
