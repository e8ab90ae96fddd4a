"""In a real Jupyter kernel."""

import json

import nbformat
import pytest
from nbclient import NotebookClient

import slurm_bench as sb
from tests.helpers.support import ROOT, SMALL

pytestmark = pytest.mark.slow


def outputs(notebook):
    NotebookClient(notebook, timeout=180).execute()
    return [output for cell in notebook.cells for output in cell.get("outputs", ())]


@pytest.mark.parametrize(
    ("name", "said"), [("sweep", ["decode-1", "report.html"]), ("rerun-and-compare", ["out_of_memory", "Crossover"])]
)
def test_a_notebook_runs_as_it_is(name, said):
    shown = json.dumps(outputs(nbformat.read(ROOT / "docs" / f"{name}.ipynb", as_version=4)))
    assert all(text in shown for text in (*said, "SIMULATED", "application/vnd.plotly.v1+json"))
    assert [run.status().state for run in sb.runs()] == ["succeeded"]


def test_wait_updates_in_place_and_an_interrupt_leaves_the_job_to_the_next_kernel():
    first = f"""
import os, signal, threading, slurm_bench as sb
run = sb.Cluster.load("local").submit(sb.Benchmark.parse({SMALL!r}), set={{"load.duration": 600, "load.requests": None}}, rehearse=True)
threading.Timer(2, os.kill, [os.getpid(), signal.SIGINT]).start()
try:
    run.wait()
except KeyboardInterrupt:
    pass"""  # noqa: E501
    second = "import slurm_bench as sb\nrun = sb.runs()[0]\nprint(run.status().done, run.cancel().state)"
    shown, after = (
        outputs(nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(code)])) for code in (first, second)
    )
    assert [output.output_type for output in shown] == ["display_data", "stream"] and "The jobs go on" in shown[1].text
    assert after[0].text == "False cancelled\n"


def test_wait_shows_its_status_once_whether_or_not_it_ends_the_cell():
    start = (
        f"import slurm_bench as sb\nrun = sb.Cluster.load('local').submit(sb.Benchmark.parse({SMALL!r}), rehearse=True)"
    )
    notebook = nbformat.v4.new_notebook(
        cells=list(map(nbformat.v4.new_code_cell, (start, "run.wait()", "run.wait();")))
    )
    outputs(notebook)
    shown = [[one for one in cell.outputs if "succeeded" in str(one.get("data"))] for cell in notebook.cells[1:]]
    assert list(map(len, shown)) == [1, 1]
