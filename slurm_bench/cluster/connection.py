"""Give the rest of the package one interface to a cluster, whether its commands run on this machine or over SSH."""

from __future__ import annotations

import logging
import os
import shlex
import socket
import subprocess
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from slurm_bench.cluster import transfer
from slurm_bench.cluster.refusals import error_for
from slurm_bench.common import workdir
from slurm_bench.contract.environment import CLUSTER_VARIABLE
from slurm_bench.contract.login import ListFiles, Refusal
from slurm_bench.contract.wire import Request
from slurm_bench.errors import ClusterError, NoRsync
from slurm_bench.node.login import operations
from slurm_bench.plan.sbatch_options import named_cluster
from slurm_bench.spec.cluster import ClusterSpec

if TYPE_CHECKING:
    from slurm_bench.cluster.ssh.remote import Remote

T = TypeVar("T")
log = logging.getLogger("slurm_bench")


class Connection:
    """The way to one cluster's login node. Get one with `connect`."""

    def __init__(self, cluster: ClusterSpec) -> None:
        self._can_rsync = True
        self._remote: Remote | None = None
        self._overrides = {CLUSTER_VARIABLE: name} if (name := named_cluster(cluster.options)) else {}
        if cluster.ssh:
            from slurm_bench.cluster.ssh import remote  # paramiko takes a fifth of a second to import.

            self._remote = remote.Remote(cluster.ssh, cluster.python, self._overrides)

    def call(self, request: Request[T]) -> T:
        """Run one request of `contract/login/` on the login node. Return its response, or raise `ClusterError`."""
        if self._remote:
            return self._remote.call(request)
        # Routers and engines that are installed beside us are found even if our environment is not activated.
        env = {**os.environ, "PATH": f"{os.environ.get('PATH', os.defpath)}:{Path(sys.executable).parent}"}
        try:
            response: T = operations.OPERATIONS[type(request)](request, env | self._overrides)
        except Refusal as refusal:
            raise error_for(refusal.cause, str(refusal)) from None
        except OSError as error:
            raise ClusterError(str(error)) from None
        return response

    def is_here(self, folder: str, path: Path) -> bool:
        """Return whether `folder` on the cluster and `path` on this machine are the same folder."""
        return self._remote is None and workdir.resolve(folder, dict(os.environ)).resolve() == path.resolve()

    def fetch(self, folder: str, wanted: transfer.FetchOptions) -> None:
        """Copy a run's files from `folder` on the cluster: directly, with rsync, or over SFTP if rsync is missing."""
        if self._remote is None:
            listing = self.call(ListFiles(folder))
            return transfer.copy_files(listing.files, lambda name: Path(listing.path, name).open("rb"), wanted)
        if self._can_rsync:
            try:
                return transfer.rsync(self._remote, folder, wanted)
            except NoRsync as reason:
                log.warning("Fetching over SFTP, as %s.", reason)
                self._can_rsync = False
        transfer.sftp(self._remote, folder, wanted)

    def interact(self, argv: list[str], terminal: bool) -> int:
        """Run a command on the login node with this process's standard streams, and return its exit code."""
        if self._remote:
            with self._remote.connected() as link:
                return link.interact(shlex.join(argv), terminal)
        return subprocess.call(argv)

    def open(self, host: str, port: int) -> Any:
        """Connect to a port on a node, and return the socket. Over SSH it is a tunnel with a socket's methods."""
        return self._remote.tunnel(host, port) if self._remote else socket.create_connection((host, port))


_connections: dict[Any, Connection] = {}


def connect(cluster: ClusterSpec) -> Connection:
    """Return this process's connection to a cluster. SSH connects only when the connection is first used."""
    key = (cluster.scheduler, cluster.ssh, cluster.python, named_cluster(cluster.options), Path.home())
    if key not in _connections:
        _connections[key] = Connection(cluster)
    return _connections[key]
