"""Keep one link to each SSH host: the user's running ControlMaster, or else a paramiko connection of this process."""

from __future__ import annotations

import atexit
import contextlib
import logging
import os
import socket
import subprocess
import threading
from abc import ABC, abstractmethod
from typing import Any

import paramiko

from slurm_bench.cluster.ssh import auth
from slurm_bench.cluster.ssh.config import Hop
from slurm_bench.cluster.ssh.known_hosts import KnownHosts
from slurm_bench.cluster.ssh.terminal import interact
from slurm_bench.common import shell
from slurm_bench.errors import ConnectionLost

_CONNECT_S = 6
"""The timeout for the TCP connection and for each step of the SSH handshake."""
SILENCE_S = 20
"""The timeout for a host that sends nothing on a connection that is open."""
logging.getLogger("paramiko").addHandler(logging.NullHandler())  # Or it prints tracebacks beside our messages.


class _MasterStream(socket.socket):
    """A socket to an `ssh` process that goes through the ControlMaster. It can take the place of a paramiko channel."""

    process: subprocess.Popen[bytes]

    def get_name(self) -> str:
        return "master"


Stream = paramiko.Channel | _MasterStream


class Link(ABC):
    """An authenticated connection to one SSH host, on which many commands and tunnels can be opened."""

    @abstractmethod
    def is_alive(self) -> bool: ...

    @abstractmethod
    def run(self, command: str) -> Stream:
        """Start a command, and return the stream of its standard input and output."""

    @abstractmethod
    def read_stderr(self, stream: Any) -> bytes:
        """Return the standard error of a command that has ended. Raise `EOFError` if its connection was lost."""

    @abstractmethod
    def interact(self, command: str, terminal: bool) -> int:
        """Run a command with this process's standard streams, and return its exit code."""

    @abstractmethod
    def sftp(self) -> Stream: ...

    @abstractmethod
    def tunnel(self, host: str, port: int) -> Stream: ...

    def close(self) -> None:  # noqa: B027
        """Close the connection, if it belongs to this process."""


class _MasterLink(Link):
    """A link through the user's ControlMaster, which is already authenticated and which we never close."""

    def __init__(self, path: str) -> None:
        self._path = path
        # If the master ended, ssh would open a connection by itself. ProxyCommand=false makes that fail.
        self._ssh = ["ssh", "-F", "/dev/null", "-S", path.replace("%", "%%"), "-o", "ProxyCommand=false", "-T"]

    def is_responding(self) -> bool:
        return self.is_alive() and shell.run([*self._ssh, "-O", "check", "master"]).code == 0

    def is_alive(self) -> bool:
        return os.path.exists(self._path)

    def _open(self, *arguments: str) -> Stream:
        ours, theirs = socket.socketpair()
        stream = _MasterStream(fileno=ours.detach())
        with theirs:
            stream.process = subprocess.Popen(
                [*self._ssh, *arguments],
                stdin=theirs.fileno(),
                stdout=theirs.fileno(),
                stderr=subprocess.PIPE,
                start_new_session=True,
            )
        threading.Thread(target=stream.process.wait, daemon=True).start()
        return stream

    def run(self, command: str) -> Stream:
        return self._open("master", command)

    def read_stderr(self, stream: _MasterStream) -> bytes:
        with contextlib.suppress(subprocess.TimeoutExpired):
            errors = stream.process.communicate(timeout=5)[1]
            if stream.process.returncode != 255:
                return errors
        raise EOFError("it closed before the answer")

    def interact(self, command: str, terminal: bool) -> int:
        return subprocess.call([*self._ssh, "-q", "-t" if terminal else "-T", "master", command])

    def sftp(self) -> Stream:
        return self._open("-s", "master", "sftp")

    def tunnel(self, host: str, port: int) -> Stream:
        return self._open("-W", f"[{host}]:{port}", "master")


class _ParamikoLink(Link):
    """A link through a paramiko connection. Creating it connects, checks the host key and authenticates."""

    def __init__(self, hop: Hop) -> None:
        known = KnownHosts(hop)
        transport = self._transport = paramiko.Transport(_open_socket(hop))
        with contextlib.ExitStack() as undo:
            undo.callback(transport.close)
            transport.banner_timeout = transport.handshake_timeout = _CONNECT_S
            options = transport.get_security_options()
            options.key_types = known.preferred_key_types(options.key_types)
            transport.use_compression()
            transport.start_client(timeout=_CONNECT_S + 1)
            known.check(transport.get_remote_server_key())
            auth.authenticate(transport, hop)
            transport.set_keepalive(15)
            undo.pop_all()

    def is_alive(self) -> bool:
        return self._transport.is_active()

    def run(self, command: str) -> Stream:
        channel = self._transport.open_session(timeout=SILENCE_S)
        channel.exec_command(command)
        return channel

    def read_stderr(self, stream: paramiko.Channel) -> bytes:
        stream.status_event.wait(5)
        if stream.exit_status == -1:
            raise EOFError("it closed before the answer")
        return stream.recv_stderr(65536)

    def interact(self, command: str, terminal: bool) -> int:
        return interact(self._transport.open_session(timeout=SILENCE_S), command, terminal)

    def sftp(self) -> Stream:
        channel = self._transport.open_session(timeout=SILENCE_S)
        channel.invoke_subsystem("sftp")
        return channel

    def tunnel(self, host: str, port: int) -> Stream:
        return self._transport.open_channel("direct-tcpip", (host, port), ("127.0.0.1", 0), timeout=SILENCE_S)

    def close(self) -> None:
        self._transport.close()


def _open_socket(hop: Hop) -> Any:
    """Open the byte stream that carries SSH to a host: through its jump host, its ProxyCommand, or TCP."""
    if hop.jump:
        return link_to(hop.jump).tunnel(hop.host, hop.port)
    if hop.proxy_command:  # It is the user's own shell line, from ~/.ssh/config.
        ours, theirs = socket.socketpair()
        with theirs:
            proxy = subprocess.Popen(hop.proxy_command, shell=True, stdin=theirs.fileno(), stdout=theirs.fileno())
        threading.Thread(target=proxy.wait, daemon=True).start()
        return ours
    connection = socket.create_connection((hop.host, hop.port), _CONNECT_S)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connection


_links: dict[Hop, Link] = {}
_connecting = threading.RLock()


def _connect(hop: Hop) -> Link:
    if hop.control_path and (master := _MasterLink(hop.control_path)).is_responding():
        return master
    try:
        return _ParamikoLink(hop)
    except (OSError, EOFError, paramiko.SSHException) as error:
        cause = getattr(error, "strerror", None) or str(error) or "the connection closed"
        raise ConnectionLost(
            f"Cannot reach {hop} over SSH: {cause}.\n  Check ssh.host and ssh.port, and your network."
        ) from None


def link_to(hop: Hop) -> Link:
    """Return the live link to a host, connecting if there is none. Raise `ConnectionLost` if it is unreachable."""
    with _connecting:
        if hop not in _links or not _links[hop].is_alive():
            _links[hop] = _connect(hop)
        return _links[hop]


def drop(hop: Hop | None) -> None:
    """Close the links to a host and its jump hosts, so that the next use connects anew."""
    while hop:
        with contextlib.suppress(Exception):
            _links.pop(hop).close()
        hop = hop.jump


@atexit.register
def disconnect() -> None:
    for hop in reversed(list(_links)):
        drop(hop)
