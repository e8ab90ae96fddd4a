"""The import of an image file, by a stand-in for enroot that records what it was given."""

import json
import os
import platform
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from slurm_bench.common import mounts
from slurm_bench.contract.prefetch import Needs
from slurm_bench.node.prefetch import import_env
from slurm_bench.node.prefetch.cache import Cache
from slurm_bench.stack.runtimes import RUNTIMES
from tests.helpers.support import program

OTHER_MACHINE = "aarch64" if platform.machine() == "x86_64" else "x86_64"
ENROOT = f"""#!{sys.executable} -IS
import json, os, sys
os.makedirs(os.environ["XDG_RUNTIME_DIR"] + "/enroot", exist_ok=True)
if sys.argv[1] == "import":
    json.dump(dict(os.environ, arch=sys.argv[3]), open(sys.argv[5], "w"))
"""


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(program(tmp_path / "bin", "enroot", ENROOT).parent))
    monkeypatch.setattr(import_env, "_ENROOT_CONFIGS", [tmp_path])
    return Cache(tmp_path / "cache", {})


def needs(machine=None, runtime="pyxis"):
    return Needs(images=[RUNTIMES[runtime]().prepare("org/engine:1")], machine=machine)


def imported(cache, tmp_path, machine=None):
    assert [finding.ok for finding in cache.fetch(needs(machine), print, has_store=False)] == [True]
    (file,) = tmp_path.rglob("*.sqsh")
    return json.loads(file.read_text())


def test_enroot_imports_for_the_gpu_nodes_architecture_and_no_other_takes_that_file(cache, tmp_path):
    assert imported(cache, tmp_path, OTHER_MACHINE)["arch"] == OTHER_MACHINE
    assert not cache.find_missing(needs(OTHER_MACHINE), False).missing
    assert cache.find_missing(needs(platform.machine()), False).missing


def test_apptainer_leaves_another_architectures_image_to_the_gpu_job(cache):
    assert [finding.ok for finding in cache.fetch(needs(OTHER_MACHINE, "apptainer"), print, False)] == [None]


def test_dockers_archive_serves_only_the_architecture_that_pulled_it(cache, tmp_path):
    program(tmp_path / "bin", "docker", "echo sha256:1")
    (tmp_path / "bin/sh").symlink_to("/bin/sh")
    assert [finding.ok for finding in cache.fetch(needs(None, "docker"), print, has_store=True)] == [True]
    assert not cache.find_missing(needs(platform.machine(), "docker"), False).missing
    assert cache.find_missing(needs(OTHER_MACHINE, "docker"), False).missing


def test_enroot_gets_a_runtime_folder_that_is_removed_afterwards(cache, tmp_path):
    assert not os.path.exists(imported(cache, tmp_path)["XDG_RUNTIME_DIR"])


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ("#ENROOT_SQUASH_OPTIONS -comp xz\n", "-comp lzo -noD -mem 1G"),
        ("ENROOT_SQUASH_OPTIONS\t-noI -noD  # Quick.\n", "-noI -noD -mem 1G"),
        ('ENROOT_SQUASH_OPTIONS="-mem 8G"\n', "-mem 8G"),
        ("ENROOT_SQUASH_OPTIONS -processors $(nproc)\n", None),
    ],
)
def test_mksquashfs_gets_a_memory_limit_beside_the_sites_options(cache, tmp_path, config, expected):
    (tmp_path / "enroot.conf").write_text(config)
    assert imported(cache, tmp_path).get("ENROOT_SQUASH_OPTIONS") == expected


@pytest.mark.parametrize(
    ("file_system", "free_gb", "is_kept"),
    [("xfs", 150, True), ("xfs", 5, False), ("lustre", 9000, False), ("tmpfs", 900, False)],
)
def test_an_image_is_unpacked_on_a_local_disk_with_room(tmp_path, monkeypatch, file_system, free_gb, is_kept):
    def disk_of(path):
        return (file_system, free_gb) if path == str(tmp_path) else ("ext4", 500)

    monkeypatch.setattr(mounts, "find", lambda path: mounts.Mount("/", "0:1", "/", disk_of(path)[0]))
    monkeypatch.setattr("shutil.disk_usage", lambda path: SimpleNamespace(free=disk_of(path)[1] * 10**9))
    with import_env.prepared("apptainer", {"TMPDIR": str(tmp_path)}) as env:
        assert Path(env["TMPDIR"]).parent == (tmp_path if is_kept else Path("/tmp"))
