"""A cluster as the rest of the package uses it, whether its commands run here or over SSH."""

from __future__ import annotations

import logging
import os
import socket
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from slurm_bench.cluster import local, transfer
from slurm_bench.errors import ClusterError, ConnectionLost
from slurm_bench.node import login
from slurm_bench.node.scheduler import Refusal
from slurm_bench.spec.cluster import ClusterSpec

if TYPE_CHECKING:
    from slurm_bench.cluster.ssh import Remote

log = logging.getLogger("slurm_bench")


class Connection:
    def __init__(self, cluster: ClusterSpec) -> None:
        self._operations = {**login.OPERATIONS, **(local.OPERATIONS if cluster.scheduler == "local" else {})}
        self._rsync = True
        self._remote: Remote | None = None
        if cluster.ssh:
            from slurm_bench.cluster import ssh  # paramiko takes a fifth of a second to import.

            self._remote = ssh.Remote(cluster.ssh, cluster.python)

    def call(self, operation: str, **arguments: Any) -> Any:
        """Run one of `node/login.py`'s operations."""
        if self._remote:
            return self._remote.call(operation, **arguments)
        # Routers and engines that are installed beside us are found even if our environment is not activated.
        env = {**os.environ, "PATH": f"{os.environ.get('PATH', os.defpath)}:{Path(sys.executable).parent}"}
        try:
            return self._operations[operation](env, **arguments)
        except (Refusal, OSError) as error:
            raise (ConnectionLost if getattr(error, "passing", False) else ClusterError)(str(error)) from None

    def fetch(
        self, folder: str, into: Path, large: bool = False, progress: transfer.Progress = lambda name: None
    ) -> None:
        if self._remote is None:
            if (source := login.resolve(folder, dict(os.environ))).resolve() != into.resolve():
                names = self.call("listing", folder=folder)["files"]
                transfer.copy_files(names, lambda name: (source / name).open("rb"), into, large, progress)
            return
        if self._rsync:
            try:
                return transfer.rsync(self._remote, folder, into, large, progress)
            except transfer.NoRsync as reason:
                log.warning("Fetching over SFTP, as %s.", reason)
                self._rsync = False
        transfer.sftp(self._remote, folder, into, large, progress)

    def open(self, host: str, port: int) -> Any:
        """A socket, or its like, to a port on a node."""
        return self._remote.tunnel(host, port) if self._remote else socket.create_connection((host, port))


_connections: dict[Any, Connection] = {}


def connect(cluster: ClusterSpec) -> Connection:
    key = (cluster.scheduler, cluster.ssh, cluster.python, Path.home())
    if key not in _connections:
        _connections[key] = Connection(cluster)
    return _connections[key]
