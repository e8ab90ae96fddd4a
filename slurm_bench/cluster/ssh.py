"""One SSH connection per host and process, shared by commands, rsync and tunnels."""

from __future__ import annotations

import atexit
import contextlib
import json
import logging
import socket
import subprocess
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any, TypeVar

import paramiko

from slurm_bench.cluster import code, ssh_auth, ssh_config
from slurm_bench.cluster.refusals import error_for
from slurm_bench.cluster.ssh_config import Hop
from slurm_bench.contract import wire
from slurm_bench.contract.login import ANSWER_MARK, Reply
from slurm_bench.contract.wire import Request
from slurm_bench.errors import ClusterError, ConnectionLost
from slurm_bench.plan.sbatch import shell_path
from slurm_bench.spec.cluster import SSH

T = TypeVar("T")
CONNECT_S = 6
SILENCE_S = 20
# Only single quotes, which every login shell reads alike. All else arrives on standard input.
_START = "-I -c 'import sys,json;r=json.loads(sys.stdin.readline());exec(r[\"boot\"])'"
_transports: dict[Hop, paramiko.Transport] = {}
_connecting = threading.RLock()
logging.getLogger("paramiko").addHandler(logging.NullHandler())  # Or it prints tracebacks beside our messages.


def _socket(hop: Hop) -> Any:
    if hop.jump:
        return _transport(hop.jump).open_channel(
            "direct-tcpip", (hop.host, hop.port), ("127.0.0.1", 0), timeout=CONNECT_S
        )
    if hop.proxy_command:  # It is the user's own shell line, from ~/.ssh/config.
        ours, theirs = socket.socketpair()
        with theirs:
            proxy = subprocess.Popen(hop.proxy_command, shell=True, stdin=theirs.fileno(), stdout=theirs.fileno())
        threading.Thread(target=proxy.wait, daemon=True).start()
        return ours
    connection = socket.create_connection((hop.host, hop.port), CONNECT_S)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connection


def _transport(hop: Hop) -> paramiko.Transport:
    with _connecting, contextlib.ExitStack() as undo:
        if hop in _transports and _transports[hop].is_active():
            return _transports[hop]
        try:
            transport = paramiko.Transport(_socket(hop))
            undo.callback(transport.close)
            transport.banner_timeout = transport.handshake_timeout = CONNECT_S
            # Ask first for a type of key that we can recognize.
            known, options = {entry[0] for entry in ssh_config.known_keys(hop)}, transport.get_security_options()
            options.key_types = sorted(
                options.key_types, key=lambda kind: ("ssh-rsa" if "rsa" in kind else kind) not in known
            )
            transport.use_compression()
            transport.start_client(timeout=CONNECT_S + 1)
            ssh_config.check_host_key(hop, transport.get_remote_server_key())
            ssh_auth.authenticate(transport, hop)
        except (OSError, EOFError, paramiko.SSHException) as error:
            cause = getattr(error, "strerror", None) or str(error) or "the connection closed"
            raise ConnectionLost(
                f"Cannot reach {hop} over SSH: {cause}.\n  Check ssh.host and ssh.port, and your network."
            ) from None
        transport.set_keepalive(15)
        _transports[hop] = transport
        undo.pop_all()
        return transport


@atexit.register
def disconnect() -> None:
    for hop in reversed(list(_transports)):
        with contextlib.suppress(Exception):
            _transports.pop(hop).close()


def _read_reply(channel: paramiko.Channel) -> tuple[bytes, bytes, bytes]:
    """What came before the reply's line, that line, and what followed it. A program that ended first gave no line."""
    heard = bytearray()
    while (at := heard.find(ANSWER_MARK)) < 0 or (end := heard.find(b"\n", at + 1)) < 0:
        if not (data := channel.recv(1 << 20)):
            channel.status_event.wait(5)
            if channel.exit_status == -1:
                raise EOFError("it closed before the answer")
            return bytes(heard), b"", b""
        heard += data
    return bytes(heard[:at]), bytes(heard[at + len(ANSWER_MARK) : end]), bytes(heard[end + 1 :])


def _undisturbed(work: Callable[[], T]) -> T:
    """Do it where no Ctrl-C strikes. One that falls within a packet spoils the connection for all that follows."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future.result()


class Remote:
    """A login node."""

    def __init__(self, ssh: SSH, python: str | None) -> None:
        self.hop = ssh_config.resolve(ssh)
        self._pythons = list(dict.fromkeys(filter(None, (python, "python3"))))
        self._env: dict[str, str] | None = None

    @contextlib.contextmanager
    def connected(self) -> Iterator[paramiko.Transport]:
        """Within the block, a network failure is a `ConnectionLost`, and the next call connects anew."""
        transport = _transport(self.hop)
        try:
            yield transport
        except (OSError, EOFError, paramiko.SSHException) as error:
            if isinstance(error, OSError) and error.filename:  # Our own disk, and not the network.
                raise
            hop: Hop | None = self.hop
            while hop:
                with contextlib.suppress(Exception):
                    _transports.pop(hop).close()
                hop = hop.jump
            raise ConnectionLost(f"The SSH connection to {self.hop} dropped: {str(error) or 'no answer'}.") from None

    def begin(self, request: Request[Any]) -> tuple[paramiko.Channel, Reply, bytes]:
        """Send a request. Returns the channel, the reply, and whatever followed the reply."""
        message = {"boot": code.BOOT, "modules": code.login_modules(), "request": request.to_wire(), "env": self._env}
        with self.connected() as transport:
            channel = transport.open_session(timeout=SILENCE_S)
            channel.settimeout(SILENCE_S)
            channel.exec_command(f"{shell_path(self._pythons[0])} {_START}")
            with contextlib.suppress(OSError):  # If it has already ended, its own words are the better message.
                channel.sendall(json.dumps(message).encode() + b"\n")
            banner, line, rest = _read_reply(channel)
            if line:
                return channel, self._accepted(channel, wire.decode(Reply, json.loads(line))), rest
            said = (channel.recv_stderr(65536) or banner).decode(errors="replace").strip().splitlines()
        if len(self._pythons) > 1:  # The nodes' Python may exist only on the nodes.
            del self._pythons[0]
            return self.begin(request)
        raise ClusterError(
            f"{self.hop.alias}: python3 did not run: {''.join(said[-1:])}\n"
            "  Name a Python 3.9 or newer with `python:` in the cluster file."
        )

    def _accepted(self, channel: paramiko.Channel, reply: Reply) -> Reply:
        self._env = reply.env or self._env
        if reply.problem:
            channel.close()
            raise error_for(reply.cause, f"{self.hop.alias}: {reply.problem}")
        return reply

    def call(self, request: Request[T]) -> T:
        _transport(self.hop)  # Any prompt comes in the caller's thread.
        return request.read_answer(_undisturbed(lambda: self._exchange(request)).value)

    def _exchange(self, request: Request[Any]) -> Reply:
        channel, reply, _ = self.begin(request)
        with contextlib.suppress(OSError, EOFError):
            channel.close()
        return reply

    def tunnel(self, host: str, port: int) -> paramiko.Channel:
        return _transport(self.hop).open_channel("direct-tcpip", (host, port), ("127.0.0.1", 0), timeout=SILENCE_S)
