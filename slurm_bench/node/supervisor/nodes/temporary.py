"""The job's own temporary folder, which keeps its processes from other users' lock files and sockets in /tmp."""

from __future__ import annotations

import os

from slurm_bench.common.faults import Fault
from slurm_bench.contract.agents import MakeTemporary
from slurm_bench.contract.processes import Process
from slurm_bench.node.supervisor.nodes.agents import Agents

_LONGEST_PATH = 36
"""The path of a Unix socket has at most 107 bytes, and engines add about 70 to that of the temporary folder."""


def make(agents: Agents) -> str:
    """Make it on every node at the same path, which a step across nodes needs. The agents remove it."""
    name = f"sb-{os.urandom(4).hex()}"
    parents = dict.fromkeys([os.environ.get("TMPDIR", "").rstrip("/"), "/tmp", "/var/tmp", "/dev/shm"])
    paths = [f"{parent}/{name}" for parent in parents if os.path.isabs(parent)]
    for path in paths:
        if len(os.fsencode(path)) <= _LONGEST_PATH and all(
            agents.results(agents.ask_all(MakeTemporary(path)).values())
        ):
            agents.temporary = path
            return path
    hint = "Set TMPDIR in the cluster file's `setup` to a short path that is writable on every node."
    raise Fault("disk_full", f"No temporary folder could be made on all nodes. Tried: {', '.join(paths)}.", hint=hint)


def variables(process: Process, folder: str | None) -> dict[str, str]:
    """For a process outside a container. A container's are in its plan, as they must not reach its runtime."""
    if not folder or process.image or "TMPDIR" in process.env:
        return {}
    return dict.fromkeys(("TMPDIR", "TMP", "TEMP"), folder)
