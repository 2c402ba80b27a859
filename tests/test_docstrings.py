"""`help()` on any exported name describes every parameter."""

import dataclasses
import inspect
import re

import pytest

import mar_gym
from mar_gym.envs.single import PlacementEnv
from mar_gym.envs.vector import PlacementVectorEnv

PACKAGES = mar_gym, mar_gym.agents, mar_gym.solvers, mar_gym.benchmarks


def list_public_parameter_names(value):
    if inspect.isclass(value) and not (dataclasses.is_dataclass(value) or issubclass(value, tuple)):
        value = vars(value).get("__init__", lambda: None)
    if value.__name__ == "_no_init_or_replace_init":  # a protocol's constructor
        return []
    return [name for name in inspect.signature(value).parameters if name not in ("self", "cls") and name[0] != "_"]


def iter_undocumented_names(value):
    methods = vars(value) if inspect.isclass(value) else {}
    members = [getattr(value, name) for name in methods if not name.startswith("_")]
    for member in value, *(member for member in members if inspect.isfunction(member) or inspect.ismethod(member)):
        if getattr(member, "__override__", False):  # The base class documents it.
            continue
        documents = [base.__doc__ for base in getattr(member, "__mro__", [member]) if "mar_gym" in base.__module__]
        words = re.findall(r"\w+", " ".join(filter(None, [member.__doc__, *documents])))
        yield from (
            f"{member.__qualname__}({name})" for name in list_public_parameter_names(member) if name not in words
        )
        if not words:
            yield member.__qualname__


@pytest.mark.parametrize("package", PACKAGES, ids=lambda package: package.__name__)
def test_exported_names_document_their_parameters(package):
    values = [getattr(package, name) for name in package.__all__] + [PlacementEnv, PlacementVectorEnv]
    documented = [value for value in values if inspect.isclass(value) or inspect.isfunction(value)]
    assert [name for value in documented for name in iter_undocumented_names(value)] == []


def test_iter_undocumented_names_detects_missing_parameter():
    def add_numbers(left, right):
        """Add a number to `left`."""

    assert [name.rpartition(".")[2] for name in iter_undocumented_names(add_numbers)] == ["add_numbers(right)"]
