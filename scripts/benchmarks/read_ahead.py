"""A job's start with and without reading the weights ahead, on a disk and in cgroups (v1) of the benchmark's own."""

from __future__ import annotations

import contextlib
import os
import shutil
import statistics
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from slurm_bench.spec.parsing import yamlio
from tests.helpers import support, weights
from tests.helpers.engines import rig

PAIRS = 7
MIB = 2**20


@dataclass(frozen=True)
class Case:
    title: str
    mib_per_s: int = 100
    starts_for_s: float = 3
    has_libraries: bool = False
    is_warm: bool = False
    memory_mib: int = 16384
    is_real: bool = False


CASES = (
    Case("slow disk"),
    Case("slow disk that also holds the engine's libraries", has_libraries=True),
    Case("fast disk", mib_per_s=2000),
    Case("engine that reads at once", starts_for_s=0),
    Case("warm cache", is_warm=True),
    Case("too little memory", memory_mib=400),
)


def _run(*argv: object) -> str:
    return subprocess.run(list(map(str, argv)), check=True, capture_output=True, text=True).stdout.strip()


@contextlib.contextmanager
def _own_disk() -> Iterator[Path]:
    image, folder = Path("disk.img").resolve(), Path("disk").resolve()
    folder.mkdir()
    _run("mkfs.ext4", "-q", "-O", "^has_journal", image, "1G")
    _run("mount", "-o", "loop,noatime", image, folder)
    try:
        yield folder
    finally:
        _run("umount", "--lazy", folder)


@contextlib.contextmanager
def _own_cgroup(controller: str, setting: str, value: object) -> Iterator[Path]:
    """Yield the file by which a process joins a new cgroup below ours."""
    ours = dict(line.split(":")[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
    folder = Path(f"/sys/fs/cgroup/{controller}{ours[controller]}", f"read-ahead-{os.getpid()}")
    folder.mkdir()
    try:
        (folder / setting).write_text(str(value))
        yield folder / "cgroup.procs"
    finally:
        support.eventually(lambda: not (folder / "cgroup.procs").read_text())
        folder.rmdir()


def _recipe(case: Case, disk: Path) -> str:
    env = {"PATH": f"{Path('bin').resolve()}:/usr/bin:/bin", "STARTS_FOR": case.starts_for_s}
    engine = {"kind": "vllm", "env": env | ({"LIBRARIES": str(disk / "libraries")} if case.has_libraries else {})}
    if case.is_real:
        engine = {**rig.VLLM, "env": {**rig.VLLM["env"], **rig.HUGE_PAGES, "VLLM_CACHE_ROOT": str(Path.cwd() / "vllm")}}
    deployment = {"model": str(disk / "model"), "hardware": "cpu", "engine": engine}
    return str(support.bench(deployment=deployment, load=rig.SHORT).to_yaml())


def _start(case: Case, disk: Path, reads_ahead: bool) -> tuple[float, str]:
    """Return the seconds from the job's first event until its servers answer, and how the reading ahead ended."""
    Path("recipe.yaml").write_text(_recipe(case, disk))
    Path("cluster.yaml").write_text(yamlio.dump({"scheduler": "local", "read_ahead": reads_ahead}))
    weights.evict(disk)
    if case.is_warm:
        for shard in (disk / "model").iterdir():
            shard.read_bytes()
    device, run = disk.stat().st_dev, Path(f"run-{os.urandom(4).hex()}")
    rate = f"{os.major(device)}:{os.minor(device)} {case.mib_per_s * MIB}"
    with (
        _own_cgroup("blkio", "blkio.throttle.read_bps_device", rate) as throttled,
        _own_cgroup("memory", "memory.limit_in_bytes", case.memory_mib * MIB) as limited,
    ):
        submit = [sys.executable, "-m", "slurm_bench", "submit", "recipe.yaml", "--cluster=cluster.yaml", "--wait"]
        _run(
            "sh",
            "-c",
            'echo $$ >"$1"; echo $$ >"$2"; shift 2; exec "$@"',
            "-",
            throttled,
            limited,
            *submit,
            "--out",
            run,
        )
    started, ready = (support.events(run, name)[0]["time"] for name in ("started", "ready"))
    return ready - started, "".join(event["outcome"]["ending"] for event in support.events(run, "weights_read_ahead"))


def _compare(case: Case, disk: Path, pairs: int) -> str:
    ours, plain, endings = [], [], set()
    for pair in range(pairs):
        took = {side: _start(case, disk, side) for side in ((True, False) if pair % 2 else (False, True))}
        ours.append(took[True][0])
        plain.append(took[False][0])
        endings.add(took[True][1])
    ratios = [with_it / without for with_it, without in zip(ours, plain, strict=True)]
    return (
        f"{case.title}: {statistics.median(ours):.2f} s against {statistics.median(plain):.2f} s; ratio "
        f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f}); {', '.join(sorted(endings))}"
    )


def read_ahead() -> Iterator[str]:
    """A start with read-ahead against one without, in alternating pairs: a stand-in engine with 512 MiB of weights."""
    support.program(Path("bin").resolve(), "vllm", weights.loading_engine(support.ROOT))
    with _own_disk() as disk:
        weights.write_checkpoint(disk / "model", 16, 32 * MIB)
        weights.write_checkpoint(disk / "libraries", 1000, MIB // 8)
        for case in CASES:
            yield _compare(case, disk, PAIRS)


def read_ahead_vllm() -> Iterator[str]:
    """The same for real vLLM on the CPU, with SmolLM2's 257 MiB on a disk of 10 MiB/s."""
    with _own_disk() as disk:
        other_formats = shutil.ignore_patterns("onnx", "runs")
        shutil.copytree(
            next(support.ENVS.glob("hf/hub/models--*SmolLM2*/snapshots/*")), disk / "model", ignore=other_formats
        )
        case = Case("real vLLM", mib_per_s=10, is_real=True)
        _start(case, disk, reads_ahead=False)  # The first start also fills vLLM's own caches.
        yield _compare(case, disk, pairs=3)
