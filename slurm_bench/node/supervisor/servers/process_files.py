"""Provide the files that a process is given, and the job's private temporary folder.

No secret is written to the shared disk. The private folder keeps processes away from other users' lock files and
sockets in /tmp.
"""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Iterable
from pathlib import Path

from slurm_bench.common import files, mounts
from slurm_bench.common.faults import Fault
from slurm_bench.contract import agents, secret_references
from slurm_bench.contract.processes import Image, Process
from slurm_bench.node.supervisor.nodes.agents import Agents

_MAX_TEMPORARY_PATH = 36
"""The path of a Unix socket has at most 107 bytes, and engines add about 70 to the temporary folder's path."""
_IN_MEMORY = "/dev/shm"
"""The folder for files with secrets. Every container runtime shares its own /dev/shm with the container."""


def _is_private_mount(path: str) -> bool:
    """Return whether the job sees another folder at `path` than the node's daemons do, as under job_container/tmpfs."""
    ours, theirs = mounts.find(path), mounts.find(path, process="1")
    return bool(ours and (ours != theirs if theirs else ours.root != "/"))  # With hidepid, process 1 is hidden.


def _link(path: Path, target: Path) -> None:
    path.unlink(missing_ok=True)
    path.symlink_to(target)


class ProcessFiles:
    def __init__(self, node_agents: Agents, images: Iterable[Image] = ()) -> None:
        self._agents = node_agents
        self._uses_docker = any("docker" in image.store for image in images)
        self._linked: dict[Path, str] = {}
        """The text, with references in place of the secrets, of each file that is currently a link."""
        self._temporary_folder: str | None = None

    def _is_hidden_from_containers(self, path: str) -> bool:
        """Return whether containers cannot mount `path`, because Docker's daemon runs outside the job."""
        return self._uses_docker and _is_private_mount(path)

    def make_temporary_folder(self) -> str:
        """Make the temporary folder and return its path. The agents remove it as they exit.

        The path is the same on every node, which a step that spans nodes needs.
        """
        name = f"sb-{os.urandom(4).hex()}"
        parents = dict.fromkeys([os.environ.get("TMPDIR", "").rstrip("/"), "/tmp", "/var/tmp", "/dev/shm"])
        paths = [f"{parent}/{name}" for parent in parents if os.path.isabs(parent)]
        for path in sorted(paths, key=self._is_hidden_from_containers):
            is_short = len(os.fsencode(path)) <= _MAX_TEMPORARY_PATH
            if is_short and all(self._agents.results(self._agents.ask_all(agents.MakeTemporaryFolder(path)).values())):
                self._temporary_folder = path
                return path
        headline = f"No temporary folder could be made on all nodes. Tried: {', '.join(paths)}."
        hint = "Set TMPDIR in the cluster file's `setup` to a short path that is writable on every node."
        raise Fault("disk_full", headline, hint=hint)

    def temporary_variables(self, process: Process) -> dict[str, str]:
        """Return the variables that point a process outside a container to the temporary folder.

        A container gets these variables from its plan instead, because they must not reach the container runtime.
        """
        if not self._temporary_folder or process.image or "TMPDIR" in process.env:
            return {}
        return dict.fromkeys(("TMPDIR", "TMP", "TEMP"), self._temporary_folder)

    def write(self, path: Path, text: str, nodes: Iterable[int]) -> None:
        """Write a process's file. If it refers to a secret, `path` becomes a link to a private file on each node."""
        if not secret_references.has_reference(text):
            return files.write_bytes(path, text.encode())
        has_memory = os.path.isdir(_IN_MEMORY) and not self._is_hidden_from_containers(_IN_MEMORY)
        parent = _IN_MEMORY if has_memory else self._temporary_folder or tempfile.gettempdir()
        target = Path(parent, f"slurm-bench-{os.urandom(8).hex()}", path.name)
        for node in nodes:
            self._agents.call(node, agents.WriteSecretFile(str(target), text))
        files.access(lambda: _link(path, target))
        self._linked[path] = text

    def replace_links(self) -> None:
        """Replace each link by a file that has references in place of the secrets, as the job ends."""
        for path, text in self._linked.items():
            with contextlib.suppress(OSError):
                files.write_bytes(path, text.encode())
