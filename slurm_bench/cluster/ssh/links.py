"""A way to an SSH host: the user's running ControlMaster, or else one connection of our own for this process."""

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

CONNECT_S = 6
SILENCE_S = 20
logging.getLogger("paramiko").addHandler(logging.NullHandler())  # Or it prints tracebacks beside our messages.


class _Multiplexed(socket.socket):
    """Our end of an `ssh` that goes through the master, with what we use of a paramiko channel."""

    process: subprocess.Popen[bytes]

    def get_name(self) -> str:
        return "master"


Stream = paramiko.Channel | _Multiplexed


class Link(ABC):
    @abstractmethod
    def is_alive(self) -> bool: ...

    @abstractmethod
    def run(self, command: str) -> Stream:
        """The command's standard input and output."""

    @abstractmethod
    def errors_of(self, stream: Any) -> bytes:
        """What a command that has ended wrote to its standard error. Raises `EOFError` if it was cut off."""

    @abstractmethod
    def interact(self, command: str, terminal: bool) -> int:
        """Run it with this process's standard streams, and return its exit code."""

    @abstractmethod
    def sftp(self) -> Stream: ...

    @abstractmethod
    def tunnel(self, host: str, port: int) -> Stream: ...

    def close(self) -> None:
        return None


class _Master(Link):
    """The user has authenticated it, so nothing is asked. It is theirs, and is never ended."""

    def __init__(self, path: str) -> None:
        self._path = path
        # Should the master go, ssh would connect by itself. The proxy makes that fail.
        self._ssh = ["ssh", "-F", "/dev/null", "-S", path.replace("%", "%%"), "-o", "ProxyCommand=false", "-T"]

    def answers(self) -> bool:
        return self.is_alive() and shell.run([*self._ssh, "-O", "check", "master"]).code == 0

    def is_alive(self) -> bool:
        return os.path.exists(self._path)

    def _open(self, *arguments: str) -> Stream:
        ours, theirs = socket.socketpair()
        stream = _Multiplexed(fileno=ours.detach())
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

    def errors_of(self, stream: _Multiplexed) -> bytes:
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


class _Own(Link):
    def __init__(self, hop: Hop) -> None:
        known = KnownHosts(hop)
        transport = self._transport = paramiko.Transport(_socket(hop))
        with contextlib.ExitStack() as undo:
            undo.callback(transport.close)
            transport.banner_timeout = transport.handshake_timeout = CONNECT_S
            options = transport.get_security_options()
            options.key_types = known.preferred(options.key_types)
            transport.use_compression()
            transport.start_client(timeout=CONNECT_S + 1)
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

    def errors_of(self, stream: paramiko.Channel) -> bytes:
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


def _socket(hop: Hop) -> Any:
    if hop.jump:
        return link_to(hop.jump).tunnel(hop.host, hop.port)
    if hop.proxy_command:  # It is the user's own shell line, from ~/.ssh/config.
        ours, theirs = socket.socketpair()
        with theirs:
            proxy = subprocess.Popen(hop.proxy_command, shell=True, stdin=theirs.fileno(), stdout=theirs.fileno())
        threading.Thread(target=proxy.wait, daemon=True).start()
        return ours
    connection = socket.create_connection((hop.host, hop.port), CONNECT_S)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connection


_links: dict[Hop, Link] = {}
_connecting = threading.RLock()


def _connect(hop: Hop) -> Link:
    if hop.control_path and (master := _Master(hop.control_path)).answers():
        return master
    try:
        return _Own(hop)
    except (OSError, EOFError, paramiko.SSHException) as error:
        cause = getattr(error, "strerror", None) or str(error) or "the connection closed"
        raise ConnectionLost(
            f"Cannot reach {hop} over SSH: {cause}.\n  Check ssh.host and ssh.port, and your network."
        ) from None


def link_to(hop: Hop) -> Link:
    with _connecting:
        if hop not in _links or not _links[hop].is_alive():
            _links[hop] = _connect(hop)
        return _links[hop]


def drop(hop: Hop | None) -> None:
    """The next use connects anew, through every jump host."""
    while hop:
        with contextlib.suppress(Exception):
            _links.pop(hop).close()
        hop = hop.jump


@atexit.register
def disconnect() -> None:
    for hop in reversed(list(_links)):
        drop(hop)
