"""The fingerprints of folders and of programs that run outside a container."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from slurm_bench.contract.identity import Dependencies, FingerprintedPath
from slurm_bench.node.identity import dependencies, fingerprints, programs
from tests.helpers.support import program


def write(path, text=""):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


@pytest.fixture
def model():
    write("model/config.json", "{}")
    with open("model/weights.safetensors", "wb") as file:
        file.truncate(700 << 30)  # Sparse. A fingerprint that read all of it would never end.
    return Path("model")


def overwrite_keeping_the_time(path):
    before = path.stat()
    with path.open("r+b") as file:
        file.write(b"[]")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize(
    "change",
    [
        lambda model: overwrite_keeping_the_time(model / "config.json"),
        lambda model: overwrite_keeping_the_time(model / "weights.safetensors"),
        lambda model: os.utime(model / "weights.safetensors", (1, 1)),
        lambda model: (model / "config.json").rename(model / "params.json"),
        lambda model: write(model / "inner/more.safetensors"),
    ],
)
def test_a_folders_fingerprint_follows_its_files(model, change):
    before = fingerprints.fingerprint_path(model)
    change(model)
    assert fingerprints.fingerprint_path(model) not in (before, None)


def test_by_products_loops_and_a_coarser_clock_leave_a_fingerprint_alone(model):
    before = fingerprints.fingerprint_path(model)
    for name in ("__pycache__/a.pyc", ".cache/huggingface/x", "server.log", "runs/a/manifest.json", "runs/a/jobs/x"):
        write(model / name)
    (model / "loop").symlink_to(".")
    os.utime(model / "config.json", (1, 1))
    os.utime(model / "weights.safetensors", (1, int((model / "weights.safetensors").stat().st_mtime)))
    assert fingerprints.fingerprint_path(model.rename("elsewhere")) == before


def test_a_folder_with_too_many_files_has_no_fingerprint(model, monkeypatch):
    monkeypatch.setattr(fingerprints, "_MAX_FILES", 1)
    assert fingerprints.fingerprint_path(model) is None


def test_of_the_cluster_files_mounts_only_code_is_fingerprinted(model, tmp_path):
    write("patch/__init__.py")
    mounts = [
        FingerprintedPath(name, str(tmp_path / name), only_if_code=True) for name in ("model", "patch", "missing")
    ]
    reader = dependencies.IdentityReader(tmp_path / "cache", {}, asks_the_hub=False)
    assert list(reader.read(Dependencies("worker-0", [0], {}, mounts))) == ["patch"]


@pytest.fixture
def packages(tmp_path):
    """The site-packages of an environment with an engine, and with kernels that are installed as editable."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", "env"], check=True)
    (site,) = tmp_path.glob("env/lib/python*/site-packages")
    program(tmp_path / "env/bin", "engine", f"#!{tmp_path}/env/bin/python\nfrom engine import main\n")
    program(tmp_path / "env/bin", "launch", 'exec engine "$@" >>/dev/null')
    for name in ("engine/__init__.py", "engine-1.0.dist-info/RECORD", "kernels-2.0.dist-info/RECORD"):
        write(site / name)
    write(site / "kernels-2.0.dist-info/direct_url.json", json.dumps({"dir_info": {"editable": True}}))
    write(site / "kernels.pth", str(tmp_path / "source"))
    write("source/kernels/__init__.py")
    return site


def identify(command):
    here = Path.cwd()
    return programs.identify(command, [], {"PATH": f"{here}/env/bin:/usr/bin:/bin", "PYTHONPATH": f"{here}/extra"})


@pytest.mark.parametrize("command", ["engine serve", "python3 -m engine.server", "env A=1 engine", "launch"])
def test_a_python_engine_is_named_with_its_version_however_it_is_started(packages, command):
    assert identify(command.split()).startswith("engine 1.0 ")


@pytest.mark.parametrize(
    "changed",
    [
        "{site}/engine/__init__.py",
        "{site}/torch-3.0.dist-info/RECORD",
        "source/kernels/_C.so",
        "extra/sitecustomize.py",
    ],
)
def test_a_python_engines_identity_follows_the_code_that_it_can_import(packages, changed):
    before = identify(["engine"])
    write(changed.format(site=packages), "# another")
    assert identify(["engine"]) not in (before, None)


@pytest.mark.parametrize("line", ["cd {here}; exec python3 srv.py", 'R={here}; exec python3 "$R/srv.py"'])
def test_a_wrapper_whose_script_cannot_be_followed_has_no_identity(packages, line):
    write("srv.py")
    program(Path.cwd() / "env/bin", "start", line.format(here=Path.cwd()))
    assert identify(["start"]) is None
    program(Path.cwd() / "env/bin", "start", f"exec python3 {Path.cwd()}/srv.py  # and not other.py")
    assert identify(["start"])


def test_an_engine_that_is_missing_has_no_identity(packages):
    shutil.rmtree(packages.parent.parent.parent / "bin")
    assert identify(["engine"]) is None
