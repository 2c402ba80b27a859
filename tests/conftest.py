import os

import pytest
from fixtures import TINY_OPTIONS, format_csv, format_sites_csv, generate_trace_rows, write_file
from hypothesis import settings

import mar_gym

# The test processes already use every core, and torch's spinning threads would slow them severalfold.
os.environ["OMP_NUM_THREADS"] = "1"
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture
def working_directory(tmp_path, monkeypatch):
    """Change the working directory to the empty directory `tmp_path`."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def city_scenario_fields(tmp_path):
    """Write a site list and a mobility trace to `tmp_path`, and return scenario fields that reference them."""
    return {
        "topology": write_file(tmp_path / "sites.csv", format_sites_csv()),
        "trace": write_file(tmp_path / "trace.csv", format_csv("user,time,site", generate_trace_rows())),
        "requests": 8,
        "edge_clouds": 3,
        "units": 6,
    }


@pytest.fixture(scope="session")
def checkpoint_paths(tmp_path_factory):
    """Train each learner with `TINY_OPTIONS` on the `paper` preset, and return the checkpoint paths by learner name."""
    directory = tmp_path_factory.mktemp("checkpoints")
    for name, options in TINY_OPTIONS.items():
        mar_gym.agents.train(name, options=options, out=directory / f"{name}.safetensors")
    return {name: str(directory / f"{name}.safetensors") for name in TINY_OPTIONS}
