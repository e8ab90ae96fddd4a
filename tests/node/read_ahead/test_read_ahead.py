"""Which files a node reads ahead, how much memory it may use, and how it makes way for the engine."""

import json
import mmap
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from slurm_bench.common import shell
from slurm_bench.contract.memory.facts import ModelSource
from slurm_bench.contract.prefetch import Weights
from slurm_bench.contract.read_ahead import NodeWeights, Outcome, ReadAhead
from slurm_bench.node.agent import read_ahead
from slurm_bench.node.read_ahead import host_memory, weight_files
from slurm_bench.node.read_ahead.other_readers import DiskUsers, OtherReaders
from slurm_bench.node.read_ahead.turns import Turns
from tests.helpers.support import ROOT, eventually
from tests.helpers.weights import evict, write_checkpoint

GIB = 2**30
A, B = Path("a"), Path("b")


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(str(text))
    return root


@pytest.mark.parametrize(
    ("names", "indexed", "read"),
    [
        (["m-10.safetensors", "m-9.safetensors", "config.json"], None, ["m-9.safetensors", "m-10.safetensors"]),
        (["m.safetensors", "pytorch_model.bin", "original/m.safetensors", "m.gguf"], None, ["m.safetensors"]),
        (["m-1.safetensors", "old.safetensors"], ["m-1.safetensors", "../other"], ["m-1.safetensors"]),
        (["pytorch_model.bin", "training_args.bin"], None, ["pytorch_model.bin"]),
        (["consolidated.safetensors"], None, ["consolidated.safetensors"]),
        (["consolidated.safetensors", "model.safetensors"], None, []),
    ],
)
def test_only_the_copy_of_the_weights_that_the_engine_takes_is_read(tmp_path, names, indexed, read):
    write(tmp_path, dict.fromkeys(names, ""))
    if indexed:
        write(tmp_path, {"model.safetensors.index.json": json.dumps({"weight_map": dict(enumerate(indexed))})})
    assert [path.name for path in weight_files.in_folder(tmp_path)] == read


def test_a_repository_is_read_from_its_snapshot_and_a_file_that_two_models_share_only_once(tmp_path):
    commit = "a" * 40
    repository = write(
        tmp_path / "models--org--model", {"refs/main": commit, "blobs/1": "", f"snapshots/{commit}/x": ""}
    )
    (repository / "snapshots" / commit / "model.safetensors").symlink_to("../../blobs/1")
    cached, absent = (Weights(name, "main", {"HF_HUB_CACHE": str(tmp_path)}, True) for name in ("org/model", "org/no"))
    models = [ModelSource(repository=cached), ModelSource(str(repository / "snapshots" / commit))]
    models += [ModelSource(repository=absent), ModelSource("s3://bucket/model"), ModelSource("/only/in/the/image")]
    assert weight_files.of_models(models, tmp_path) == [repository / "blobs/1"]


NODE = {"proc/meminfo": f"MemFree: 1 kB\nMemAvailable: {100 * 2**20} kB\n", "proc/self/cgroup": "0::/job/step\n"}
V2, V1, NUMA = "sys/fs/cgroup/job/", "sys/fs/cgroup/memory/job/", "sys/devices/system/node/"


@pytest.mark.parametrize(
    ("files", "gib"),
    [
        ({}, 100),
        (
            {
                V2 + "memory.max": 40 * GIB,
                V2 + "memory.high": "max",
                V2 + "memory.current": 30 * GIB,
                V2 + "memory.stat": f"anon 1\ninactive_file {20 * GIB}\nactive_file {5 * GIB}\n",
            },
            35,
        ),
        (
            {
                "proc/self/cgroup": "5:cpuset:/other\n4:memory:/job/step\n0::/\n",
                V1 + "memory.limit_in_bytes": 16 * GIB,
                V1 + "memory.usage_in_bytes": 3 * GIB,
                V1 + "memory.stat": f"inactive_file 7\ntotal_inactive_file {GIB}\n",
            },
            14,
        ),
        (
            {
                NUMA + "node0/cpulist": "0-71\n",
                NUMA + "node2/cpulist": "\n",
                NUMA + "node2/meminfo": f"Node 2 MemFree:  {60 * 2**20} kB\n",
            },
            40,
        ),
    ],
    ids=["no limit", "cgroup v2", "cgroup v1", "GPU memory as a NUMA node"],
)
def test_the_memory_at_hand_is_the_least_that_the_node_and_the_jobs_cgroups_leave(tmp_path, files, gib):
    assert host_memory.available_bytes(write(tmp_path, NODE | files)) == gib * GIB


def test_reading_goes_on_while_the_engine_loads_what_is_already_cached():
    turns = Turns({B})
    turns.note(0, A, is_open=True)
    assert turns.may_read(0) and not turns.engine_has_caught_up(100)


def test_reading_pauses_for_a_look_at_an_unread_file_and_then_goes_on():
    turns = Turns({A, B})
    turns.note(0, B, is_open=True)
    assert not turns.may_read(1)
    turns.note(1, B, is_open=False)
    assert (turns.may_read(1.1), turns.may_read(2), turns.engine_has_caught_up(100)) == (False, True, False)


def test_reading_ends_once_the_engine_loads_an_unread_file():
    turns = Turns({B})
    turns.note(0, B, is_open=True)
    turns.note(1, B, is_open=True)
    assert (turns.engine_has_caught_up(1), turns.engine_has_caught_up(2)) == (False, True)


def test_a_mapped_file_counts_as_open_until_it_is_unmapped(tmp_path):
    (shard,) = write_checkpoint(tmp_path / "model", 1, 4096).iterdir()
    others = OtherReaders([shard])
    with shard.open("rb") as file:
        mapped = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
    assert others.events() == [(shard, True)]
    mapped.close()
    assert others.events() == [(shard, False)]


def request_for(folder, reserved_gib=0):
    return ReadAhead(NodeWeights(0, [ModelSource(str(folder))], reserved_gib), str(folder))


@pytest.fixture(autouse=True)
def program_from_the_checkout(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setattr(shell, "own_program", lambda *argv: [sys.executable, "-m", "slurm_bench.node.main", *argv])
    monkeypatch.setattr(read_ahead, "_LOWEST_PRIORITY", 0)  # Other tests keep all cores busy.


def outcome_of(folder, reserved_gib=0):
    outcome = read_ahead.WeightReader().run(request_for(folder, reserved_gib))
    return outcome.ending, outcome.read_bytes, outcome.total_bytes


@pytest.fixture
def model(tmp_path):
    folder = write_checkpoint(tmp_path / "model", 6, 2**20 + 1)
    if outcome_of(folder)[0] == "uncached_file_system":
        pytest.skip("needs a temporary folder on a disk")
    return folder


def test_every_byte_is_read_unless_the_memory_is_needed(model):
    size = 6 * (2**20 + 1)
    assert outcome_of(model) == ("finished", size, size)
    assert outcome_of(model, reserved_gib=10**6) == ("too_little_memory", 0, size)
    assert outcome_of(model / "missing") == ("no_weights", 0, 0)


def test_a_process_that_reads_from_the_weights_disk_is_noticed(model):
    shard, library, *_ = model.iterdir()
    evict(model)
    users = DiskUsers([shard])
    code = "import sys; file = open(sys.argv[1], 'rb'); file.read(); print(flush=True); sys.stdin.read()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-S", "-c", code, library], **pipes) as importer:
        importer.stdout.readline()
        assert users.have_read()


@pytest.mark.slow
def test_not_a_byte_is_read_beside_an_engine_that_was_first(model):
    with next(model.iterdir()).open("rb"):
        assert outcome_of(model)[:2] == ("engine_reading", 0)


def test_a_reader_that_hangs_on_its_disk_is_stopped(model):
    os.mkfifo(model / "model.safetensors.index.json")
    reader = read_ahead.WeightReader()
    with ThreadPoolExecutor() as threads:
        outcome = threads.submit(reader.run, request_for(model))
        eventually(lambda: reader.stop() or outcome.done())
    assert outcome.result() == Outcome("stopped")
