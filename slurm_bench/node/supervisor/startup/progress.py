"""Decide from samples of the servers' logs, processes and GPUs whether their start hangs. No clock is read here.

A start hangs only if nothing moves in any process on any node, so ranks may wait for as long as one of them works.
Processes that look like working, without a sign that this leads anywhere, are ended only by the start's time limit.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

from slurm_bench.contract.startup import GpuState, NodeActivity, ProcessActivity

SAMPLES_PER_STALL = 5
"""The fewest samples from which a hang is concluded."""
_WORK_WEIGHT = 10
"""A second of possible work makes up for this many idle ones, as a short wait for a disk escapes most samples."""
_BUSY_CORES = 0.05
_SYSTEM_SHARE = 0.05
"""A loop that polls or yields spends more than this share of its CPU time in the kernel, and a computation less."""
_IO_BYTES_PER_S, _SLOW_IO_BYTES_PER_S = 2**20, 16 * 1024
"""Less than the slow rate is what health checks, logging and the reading of /proc come to."""
_MAJOR_FAULTS_PER_S, _MINOR_FAULTS_PER_S = 1, 100
_MEMORY_MIB = 4
_PINNED_PERCENT, _IDLE_PERCENT = 95, 5
_WORKING_POWER_SHARE, _POWER_SWING = 0.6, 0.1
"""A kernel that waits keeps a GPU's utilization at 100%, but its power low and flat."""
_COMPILER = re.compile(
    r"cc1\w*|lto1|as|ld|ld\..*|lld|llc|opt|(amd)?clang.*|hipcc|nvcc|cicc|ptxas|cudafe.*|nvlink|fatbinary|rustc"
)
_TIME = re.compile(r"\d{4}[-/]\d\d[-/]\d\d|\b\d\d-\d\d\b|\b[IWEF]\d{4}\b|\d+:\d\d(:\d\d)?([.,]\d+)?|\b1\d{9}[.\d]*")
_WAITING = re.compile(
    r"wait|retry|retrying|attempt|sleep|still |not (yet|ready|up)|no available|unavailable|refused|fail|timed out"
    r"|elapsed|heartbeat|(GET|POST) /|/health",
    re.IGNORECASE,
)
"""The words of a line whose numbers count time or tries, and not work."""
_LOCK_WAIT = re.compile(r"waiting for baton|waiting (for|to acquire).* lock", re.IGNORECASE)
_LOCK_LINES = 8
"""How many of a log's last lines are searched for a wait on a lock, as other ranks may log after the one that waits."""


class Stillness(IntEnum):
    """What the processes do while they make no progress. The highest value in a sample counts."""

    IDLE = 1
    BUSY_WAIT = 2
    SPINNING = 3
    """They use a CPU without touching new memory, as in an MPI barrier. A computation could look the same."""
    MAY_WORK = 4
    """They compute, or wait for a disk or a lock, and nothing shows whether that leads anywhere."""


_PATIENCE = {Stillness.IDLE: 1, Stillness.BUSY_WAIT: 2, Stillness.SPINNING: 7}
"""The multiple of the stall limit that each state gets. By default, spinning may outlast a JIT build of 30 minutes."""


class Sign(NamedTuple):
    """Something that a sample shows, as a clause such as `decode-0 read or wrote files`."""

    text: str
    stillness: Stillness | None = None
    """None if the sign is progress."""


@dataclass(frozen=True)
class NodeSample:
    activity: NodeActivity
    gpus: Sequence[GpuState] = ()
    """The GPUs of the watched servers, as far as they could be read."""


@dataclass(frozen=True)
class Sample:
    logs: Mapping[str, Sequence[str]]
    """The last log lines of each watched server."""
    nodes: Mapping[str, NodeSample]
    """The nodes of the watched servers, by name."""
    shared_work: bool = False
    """True if a download, a build or an installation is under way in a cache that other jobs share."""

    @property
    def is_complete(self) -> bool:
        return all(all(node.activity.servers.values()) for node in self.nodes.values())


def line_content(line: str) -> str:
    """Return a log line without the parts that change when a program only repeats itself."""
    line = _TIME.sub("", line.strip())
    return re.sub(r"\w*\d[\w.]*", "", line) if _WAITING.search(line) else line


class Limits(NamedTuple):
    stall_s: float
    """How long the processes may be idle."""
    quiet_s: float
    """How long the start may go on after its last progress, whatever the processes do."""
    longest_s: float
    """How long the whole start may take."""


_IDLE = Sign("all processes are idle", Stillness.IDLE)


class StartProgress:
    """What is known of one start, from the samples so far."""

    def __init__(self, limits: Limits, began: float) -> None:
        self.limits = limits
        self.began = self.moved_at = began
        self.last_progress = "the servers were launched"
        self.state = _IDLE
        """What the processes did in the last sample without progress."""
        self.busy: set[tuple[str, int]] = set()
        """The node and the id of each process that used a CPU in the last sample."""
        self._still_s = 0.0
        self._previous: tuple[float, Sample] | None = None
        self._lines: set[int] = set()
        self._peak_mib: dict[tuple[str, int], float] = {}

    @property
    def hangs(self) -> bool:
        return self._still_s >= self.limits.stall_s

    @property
    def deadline(self) -> float:
        """The time at which the start ends although it does not hang, unless it makes further progress."""
        return min(self.moved_at + self.limits.quiet_s, self.began + self.limits.longest_s)

    def observe(self, now: float, sample: Sample) -> None:
        previous, self._previous = self._previous, (now, sample)
        then, before = previous or (now, sample)
        self.busy = set()
        signs = list(self._log_signs(sample))
        if sample.logs.keys() != before.logs.keys():
            signs.append(Sign("a server became ready"))
        for name, node in sample.nodes.items():
            if now > then and name in before.nodes:
                signs += self._node_signs(name, before.nodes[name], node, now - then)
        if progress := next((sign for sign in signs if not sign.stillness), None):
            self.moved_at, self.last_progress, self._still_s = now, progress.text, 0
        elif before.is_complete and sample.is_complete:
            self.state = max([_IDLE, *signs], key=lambda sign: sign.stillness or 0)
            self._count(min(now - then, self.limits.stall_s / SAMPLES_PER_STALL))
        else:
            self.state, self._still_s = Sign("some processes cannot be seen", Stillness.MAY_WORK), 0

    def _count(self, seconds: float) -> None:
        if self.state.stillness in _PATIENCE:
            self._still_s += seconds / _PATIENCE[self.state.stillness]
        else:
            self._still_s = max(self._still_s - _WORK_WEIGHT * seconds, 0)

    def _log_signs(self, sample: Sample) -> Iterator[Sign]:
        for name, lines in sample.logs.items():
            contents = {hash((name, line_content(line))) for line in lines}
            if contents - self._lines:
                yield Sign(f"{name} logged something new")
            self._lines |= contents
            if any(map(_LOCK_WAIT.search, lines[-_LOCK_LINES:])):
                yield Sign(f"{name} waits for a lock", Stillness.MAY_WORK)
        if sample.shared_work:
            yield Sign("a shared cache is being written to", Stillness.MAY_WORK)

    def _node_signs(self, name: str, before: NodeSample, node: NodeSample, seconds: float) -> Iterator[Sign]:
        earlier = {process.pid: process for processes in before.activity.servers.values() for process in processes}
        busy, computing = [], []
        for server, processes in node.activity.servers.items():
            for process in processes:
                old = earlier.get(process.pid) or ProcessActivity(process.pid, process.name)
                yield from _process_signs(server, old, process, seconds)
                peak_mib = self._peak_mib.setdefault((name, process.pid), process.resident_mib)
                if process.resident_mib >= peak_mib + _MEMORY_MIB:
                    self._peak_mib[name, process.pid] = process.resident_mib
                    yield Sign(f"{server} took more memory")
                if process.cpu.total_s - old.cpu.total_s >= _BUSY_CORES * seconds:
                    busy.append(process.pid)
                    if _computes(old, process, seconds):
                        computing.append(_computation_sign(server, old, process))
        self.busy |= {(name, pid) for pid in busy}
        yield from _gpu_signs(name, before.gpus, node.gpus)
        # A rank that waits for a collective spins on one core, and keeps its GPU at full utilization.
        pinned = [gpu for gpu in node.gpus if (gpu.use_percent or 0) >= _PINNED_PERCENT]
        all_wait = len(computing) == len(pinned) or len(computing) < len(pinned) == len(node.gpus)
        if not all_wait:
            yield from computing
        # The whole node's counters stand in for those of a process that hides its own, or that receives without `read`.
        hides_reads = any(process.io_bytes is None for process in earlier.values())
        received = node.activity.received_bytes - before.activity.received_bytes
        if hides_reads:
            received += node.activity.disk_bytes - before.activity.disk_bytes
        if (busy or hides_reads) and received >= _IO_BYTES_PER_S * seconds:
            yield Sign(f"{name} receives data from its network or disks", Stillness.MAY_WORK)
        if busy or pinned:
            yield Sign("processes busy-wait", Stillness.BUSY_WAIT)


def _computes(old: ProcessActivity, new: ProcessActivity, seconds: float) -> bool:
    """Return whether a busy process does more than to poll. Its main thread may compute beside a thread that polls."""
    for before, after in ((old.cpu, new.cpu), (old.main_thread, new.main_thread)):
        used_s = after.total_s - before.total_s
        if used_s >= _BUSY_CORES * seconds and after.system_s - before.system_s < _SYSTEM_SHARE * used_s:
            return True
    return False


def _computation_sign(server: str, old: ProcessActivity, new: ProcessActivity) -> Sign:
    if new.minor_faults > old.minor_faults:
        return Sign(f"{server} computes", Stillness.MAY_WORK)
    return Sign(f"{server} spins on a CPU without a page fault", Stillness.SPINNING)


def _process_signs(server: str, old: ProcessActivity, new: ProcessActivity, seconds: float) -> Iterator[Sign]:
    if _COMPILER.fullmatch(new.name) and new.cpu.total_s > old.cpu.total_s:
        yield Sign(f"{server} ran the compiler {new.name}")
    if new.children_s - old.children_s >= _BUSY_CORES * seconds:
        yield Sign(f"{server} runs other programs", Stillness.MAY_WORK)
    io_rate = ((new.io_bytes or 0) - (old.io_bytes or 0)) / seconds
    if io_rate >= _IO_BYTES_PER_S or new.major_faults - old.major_faults >= _MAJOR_FAULTS_PER_S * seconds:
        yield Sign(f"{server} read or wrote files")
    if new.waits_for_disk or io_rate >= _SLOW_IO_BYTES_PER_S:
        yield Sign(f"{server} waits for a file system", Stillness.MAY_WORK)
    is_resized = abs(new.resident_mib - old.resident_mib) >= _MEMORY_MIB
    if is_resized or new.minor_faults - old.minor_faults >= _MINOR_FAULTS_PER_S * seconds:
        yield Sign(f"{server} allocates and frees memory", Stillness.MAY_WORK)


def _gpu_signs(node: str, before: Sequence[GpuState], gpus: Sequence[GpuState]) -> Iterator[Sign]:
    earlier = {gpu.number: gpu for gpu in before}
    for gpu in gpus:
        old = earlier.get(gpu.number, gpu)
        if abs((gpu.used_mib or 0) - (old.used_mib or 0)) >= _MEMORY_MIB:
            yield Sign(f"the memory of GPU {gpu.number} on {node} changed")
        use, power_w = gpu.use_percent or 0, gpu.power_w or 0
        draws_power = gpu.power_limit_w and power_w >= _WORKING_POWER_SHARE * gpu.power_limit_w
        swings = abs(power_w - (old.power_w or 0)) > _POWER_SWING * power_w
        if use > _IDLE_PERCENT and (use < _PINNED_PERCENT or draws_power or swings):
            yield Sign(f"GPU {gpu.number} on {node} runs kernels", Stillness.MAY_WORK)
