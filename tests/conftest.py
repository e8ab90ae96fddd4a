import os
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import settings

from tests.helpers.support import ROOT

settings.register_profile("seeded", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("seeded")

TOOLS = (
    "sandbox",
    "engines",
    "containers",
    "mpi",
    "wheels",
    "model",
    "aiperf",
    "dynamo",
    "chromium",
    "git",
    "python39",
    "sphinx",
)
"""What a `needs` marker may name. scripts/test sets up each that a chosen test names."""


def pytest_addoption(parser):
    parser.addoption("--write-needs", help="write the number of chosen files, and what their tests need, to this file")


def needs_of(item):
    named = {tool for marker in item.iter_markers("needs") for tool in marker.args}
    assert named <= set(TOOLS), f"{item.nodeid} needs {named - set(TOOLS)}, which scripts/test does not know"
    return named | ({item.path.parent.name} & {"sandbox", "engines"})


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        if not (needs_of(item) or item.get_closest_marker("slow")):
            item.add_marker("quick")
    if hasattr(config, "workerinput"):
        put_long_files_first(items)


def put_long_files_first(items):
    """Each process takes a whole file at a time, so a long file that started last would keep the others waiting."""
    slow = Counter(item.path for item in items if not item.get_closest_marker("quick"))
    items.sort(key=lambda item: (item.path.parent.name not in ("sandbox", "manual"), -slow[item.path], item.path))


def pytest_collection_finish(session):
    if path := session.config.getoption("--write-needs"):
        needs = {tool for item in session.items for tool in needs_of(item)}
        extras = [] if all(item.get_closest_marker("quick") for item in session.items) else ["extras"]
        Path(path).write_text(" ".join([str(len({item.path for item in session.items})), *needs, *extras]) + "\n")


@pytest.fixture(autouse=True)
def own_home(tmp_path, monkeypatch):
    """No test reads or writes the user's own runs, clusters or SSH settings, or asks the real Hugging Face."""
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    for name in ("HF_HOME", "HF_HUB_CACHE", "SLURM_BENCH_CLUSTER"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    for name in [name for name in os.environ if name.startswith("XDG_") or name in ("SSH_AUTH_SOCK", "COLUMNS")]:
        monkeypatch.delenv(name)
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)  # Or every command compiles the package anew.
    (tmp_path / "home").mkdir()
    monkeypatch.chdir(tmp_path)
