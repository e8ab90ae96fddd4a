"""Write the files that a process is given, so that none of them puts a secret on the shared disk."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Iterable
from pathlib import Path

from slurm_bench.common import files
from slurm_bench.contract import agents, secret_references
from slurm_bench.node.supervisor.nodes.agents import Agents

_IN_MEMORY = "/dev/shm"
"""Every container runtime shows it to the container as it is on the node."""


def _link(path: Path, target: Path) -> None:
    path.unlink(missing_ok=True)
    path.symlink_to(target)


class ProcessFiles:
    """A file with a secret links into each node's memory while the job runs, and holds references afterwards."""

    def __init__(self, on_nodes: Agents) -> None:
        self._agents = on_nodes
        self._linked: dict[Path, str] = {}

    def write(self, path: Path, text: str, nodes: Iterable[int]) -> None:
        if not secret_references.is_in(text):
            return files.write_bytes(path, text.encode())
        memory = _IN_MEMORY if os.path.isdir(_IN_MEMORY) else tempfile.gettempdir()
        target = Path(memory, f"slurm-bench-{os.urandom(8).hex()}", path.name)
        for node in nodes:
            self._agents.call(node, agents.WriteSecretFile(str(target), text))
        files.access(lambda: _link(path, target))
        self._linked[path] = text

    def replace_links(self) -> None:
        for path, text in self._linked.items():
            with contextlib.suppress(OSError):
                files.write_bytes(path, text.encode())
