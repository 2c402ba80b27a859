"""Execute the tutorial notebook in a Jupyter kernel, with less training and fewer episodes."""

import re
from pathlib import Path

import nbformat
from bs4 import BeautifulSoup
from jupyter_client import AsyncKernelManager
from jupyter_client.kernelspec import KernelSpecManager
from nbclient import NotebookClient

NOTEBOOK_PATH = Path(__file__).parents[1] / "examples/tutorial.ipynb"


def test_tutorial_is_stored_without_outputs():
    notebook = nbformat.read(NOTEBOOK_PATH, as_version=4)
    nbformat.validate(notebook)
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in notebook.cells)


def test_tutorial_trains_and_ranks_agent(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # The kernel's Unix sockets get relative paths, which stay below the length limit.
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    notebook = nbformat.read(NOTEBOOK_PATH, as_version=4)
    [parameters] = [cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", ())]
    parameters.source += "\ntraining_steps, episode_count = 1, 2"
    # Without kernel directories, the kernel uses this interpreter, whichever kernels the user has installed.
    kernel_specs = KernelSpecManager(kernel_dirs=[])
    manager = AsyncKernelManager(transport="ipc", ip="kernel", kernel_spec_manager=kernel_specs)
    NotebookClient(notebook, manager, timeout=1200).execute(cleanup_kc=True)

    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    printed_text = "".join(output.get("text", "") for output in outputs)
    assert "Trained for 1,920 steps" in printed_text
    assert re.search(r"my-ppo has rank [1-8] of 8, with a gap of \d+\.\d\d ms", printed_text)
    displays = [output.data for output in outputs if "data" in output]
    assert any("image/png" in display for display in displays)
    evaluation_html, _ = (display["text/html"] for display in displays if "text/html" in display)
    rows = BeautifulSoup(evaluation_html, "html.parser").table.tbody("tr")
    assert [row.td.text for row in rows[:3]] == ["my-ppo", "my-function", "optim"]
