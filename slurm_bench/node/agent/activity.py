"""Read from /proc what the servers' processes do, so that the supervisor can tell a slow start from a hang."""

from __future__ import annotations

import contextlib
import os
import re
from pathlib import Path

from slurm_bench.contract.startup import CpuTime, NodeActivity, ProcessActivity, ReadActivity
from slurm_bench.node.agent.locating import Locator
from slurm_bench.node.agent.process_table import ProcessTable, Stat, read_proc, read_stat

_TICKS_PER_S = os.sysconf("SC_CLK_TCK")
_FILE_SYSTEM_WAIT = re.compile(
    r"nfs|rpc_wait|request_wait_answer|ptlrpc_|osc_|cl_sync_io|ldlm_|ll_|cxiWait|ceph_|folio_wait|wait_on_page"
    r"|locks_lock|flock_lock|fcntl_setlk|nlm"
)
"""The kernel functions in which NFS, FUSE, Lustre, GPFS, Ceph, the page cache and file locks wait."""
_GPU_WAIT = re.compile(r"amdgpu|kfd|dma_fence|drm_|^_?nv|uvm_|os_acquire")
"""The kernel functions of the GPU drivers. An uninterruptible wait in these is not one for a disk."""


def read(request: ReadActivity, locator: Locator) -> NodeActivity:
    table = ProcessTable.read()
    servers = {
        name: [_activity(pid, table.stats[pid]) for pid in locator.find(launch, table)]
        for name, launch in request.servers.items()
    }
    disk_kib = sum(map(int, re.findall(r"^pgpgin (\d+)", read_proc("vmstat"), re.MULTILINE)))
    return NodeActivity(servers, _received_bytes(), 1024 * disk_kib)


def _cpu_time(stat: Stat) -> CpuTime:
    return CpuTime(stat.field(14) / _TICKS_PER_S, stat.field(15) / _TICKS_PER_S)


def _activity(pid: int, stat: Stat) -> ProcessActivity:
    # The first two count every read and write call, and the third also what a mapped file brings in.
    io_counts = re.findall(r"^(?:rchar|wchar|read_bytes): (\d+)", read_proc(f"{pid}/io"), re.MULTILINE)
    return ProcessActivity(
        pid=pid,
        name=stat.name,
        cpu=_cpu_time(stat),
        main_thread=_cpu_time(read_stat(f"{pid}/task/{pid}") or stat),
        children_s=(stat.field(16) + stat.field(17)) / _TICKS_PER_S,
        io_bytes=sum(map(int, io_counts)) if io_counts else None,
        minor_faults=stat.field(10),
        major_faults=stat.field(12),
        resident_mib=stat.field(24) * os.sysconf("SC_PAGE_SIZE") / 2**20,
        waits_for_disk=_waits_for_disk(pid),
    )


def is_disk_wait(state: str, function: str) -> bool:
    """Return whether a thread in this state, which sleeps in this function of the kernel, waits for a file system."""
    return not _GPU_WAIT.search(function) if state == "D" else bool(_FILE_SYSTEM_WAIT.match(function))


def _waits_for_disk(pid: int) -> bool:
    with contextlib.suppress(OSError):
        for thread in os.listdir(f"/proc/{pid}/task"):
            folder = f"{pid}/task/{thread}"
            if (stat := read_stat(folder)) and is_disk_wait(stat.state, read_proc(f"{folder}/wchan")):
                return True
    return False


def _received_bytes() -> int:
    rows = (line.partition(":") for line in read_proc("net/dev").splitlines()[2:])
    total = sum(int(counters.split()[0]) for name, _, counters in rows if name.strip() != "lo")
    for counter in Path("/sys/class/infiniband").glob("*/ports/*/counters/port_rcv_data"):
        with contextlib.suppress(OSError, ValueError):
            total += 4 * int(counter.read_text())  # InfiniBand counts words of four bytes.
    return total
