"""Find the operating system's processes of a server, under any container runtime.

A Slurm step's tasks descend from slurmstepd and a container's processes from its daemon, and not from the agent. The
tasks are found by a variable that they inherit, and a container's processes by its id.
"""

from __future__ import annotations

import os
import re
from collections.abc import Mapping

from slurm_bench.common import shell
from slurm_bench.contract.processes import Teardown
from slurm_bench.contract.startup import MARK_VARIABLE, Launch
from slurm_bench.node.agent.children import Child
from slurm_bench.node.agent.process_table import ProcessTable, read_environment, read_proc

_REMOTE_LAUNCHERS = {"docker", "podman", "nerdctl", "kubectl", "srun", "ssh", "sudo", "systemd-run"}
"""The programs by which a custom command may start processes that the agent cannot find."""
_CONTAINER_MONITORS = ("conmon", "containerd-shim")
"""The parents of a container's first process. Each has the container's id on its command line."""


class Locator:
    def __init__(self, children: Mapping[int, Child]) -> None:
        self._children = children
        self._container_ids: dict[int, str] = {}

    def find(self, launch: Launch, table: ProcessTable) -> list[int]:
        """Return a server's processes on this node, or an empty list if some of them may be out of sight."""
        child = self._children.get(launch.child)  # A step has its srun on only one of its nodes.
        launched = table.trees([child.popen.pid] if child else [])
        if launch.is_step:
            pids = _step_processes(_marked(launch.mark, table, launched), table)
        elif child and child.order.teardown:
            pids = _container_processes(self._container_id(launch.child, child.order.teardown), table)
        else:
            pids = launched | _daemons(launch.mark, table)
        return [] if any(table.stats[pid].name in _REMOTE_LAUNCHERS for pid in pids) else sorted(pids)

    def _container_id(self, child: int, teardown: Teardown) -> str | None:
        if child not in self._container_ids:
            listed = shell.run(teardown.list_remaining, 20).out  # Other lines may follow the id.
            if found := re.search(r"^[0-9a-f]{12,}$", listed, re.MULTILINE):
                self._container_ids[child] = found[0]
        return self._container_ids.get(child)


def _daemons(mark: str, table: ProcessTable) -> set[int]:
    """Return the orphans that the agent's guard has adopted and their descendants, but for another server's."""
    adopted = [pid for pid, stat in table.stats.items() if stat.parent == os.getppid() and pid != os.getpid()]
    return table.trees(pid for pid in adopted if read_environment(pid).get(MARK_VARIABLE, mark) == mark)


def _marked(mark: str, table: ProcessTable, excluded: set[int]) -> list[int]:
    """Return the processes that have inherited a launcher's mark. One machine may be several of Slurm's nodes."""
    wanted = (mark, os.environ.get("SLURMD_NODENAME"))
    environments = ((pid, read_environment(pid)) for pid in table.stats.keys() - excluded)
    return [pid for pid, env in environments if (env.get(MARK_VARIABLE), env.get("SLURMD_NODENAME")) == wanted]


def _step_processes(marked: list[int], table: ProcessTable) -> set[int]:
    """Return all processes of the step that the marked ones belong to, as some may have overwritten the mark."""
    ancestors = {ancestor for pid in marked for ancestor in table.ancestors(pid)} - set(table.ancestors(os.getpid()))
    return table.trees(marked) | table.below(pid for pid in ancestors if table.stats[pid].name == "slurmstepd")


def _container_processes(container_id: str | None, table: ProcessTable) -> set[int]:
    """Return a container's processes. A rootless container may have no cgroup, and its monitor then shows them."""
    if not container_id:
        return set()
    monitors = {pid for pid, stat in table.stats.items() if stat.name in _CONTAINER_MONITORS}
    own_monitors = [pid for pid in monitors if container_id in read_proc(f"{pid}/cmdline")]
    return table.below(own_monitors) or {pid for pid in table.stats if container_id in read_proc(f"{pid}/cgroup")}
