"""A login node over SSH. Commands, rsync and tunnels share one link to it."""

from __future__ import annotations

import contextlib
import json
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any, TypeVar

import paramiko

from slurm_bench.cluster import code
from slurm_bench.cluster.refusals import error_for
from slurm_bench.cluster.ssh import config
from slurm_bench.cluster.ssh.links import SILENCE_S, Link, Stream, drop, link_to
from slurm_bench.contract import wire
from slurm_bench.contract.login import ANSWER_MARK, Reply
from slurm_bench.contract.wire import Request
from slurm_bench.errors import ClusterError, ConnectionLost
from slurm_bench.plan.sbatch import shell_path
from slurm_bench.spec.cluster import SSH

T = TypeVar("T")
# Only single quotes, which every login shell reads alike. All else arrives on standard input.
_START = "-I -c 'import sys,json;r=json.loads(sys.stdin.readline());exec(r[\"boot\"])'"


def _read_reply(channel: Stream) -> tuple[bytes, bytes, bytes]:
    """What came before the reply's line, that line, and what followed it. A program that ended first gave no line."""
    heard = bytearray()
    while (at := heard.find(ANSWER_MARK)) < 0 or (end := heard.find(b"\n", at + 1)) < 0:
        try:
            data = channel.recv(1 << 20)
        except ConnectionResetError:  # It ended without reading the request.
            data = b""
        if not data:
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
        self.hop = config.resolve(ssh)
        self._pythons = list(dict.fromkeys(filter(None, (python, "python3"))))
        self._env: dict[str, str] | None = None

    @contextlib.contextmanager
    def connected(self) -> Iterator[Link]:
        """Within the block, a network failure is a `ConnectionLost`, and the next call connects anew."""
        link = link_to(self.hop)
        try:
            yield link
        except (OSError, EOFError, paramiko.SSHException) as error:
            if isinstance(error, OSError) and error.filename:  # Our own disk, and not the network.
                raise
            drop(self.hop)
            raise ConnectionLost(f"The SSH connection to {self.hop} dropped: {str(error) or 'no answer'}.") from None

    def begin(self, request: Request[Any]) -> tuple[Stream, Reply, bytes]:
        """Send a request. Returns the channel, the reply, and whatever followed the reply."""
        message = {"boot": code.BOOT, "modules": code.login_modules(), "request": request.to_wire(), "env": self._env}
        with self.connected() as link:
            channel = link.run(f"{shell_path(self._pythons[0])} {_START}")
            channel.settimeout(SILENCE_S)
            with contextlib.suppress(OSError):  # If it has already ended, its own words are the better message.
                channel.sendall(json.dumps(message).encode() + b"\n")
            banner, line, rest = _read_reply(channel)
            if line:
                return channel, self._accepted(channel, wire.decode(Reply, json.loads(line))), rest
            said = (link.errors_of(channel) or banner).decode(errors="replace").strip().splitlines()
        if len(self._pythons) > 1:  # The nodes' Python may exist only on the nodes.
            del self._pythons[0]
            return self.begin(request)
        raise ClusterError(
            f"{self.hop.alias}: python3 did not run: {''.join(said[-1:])}\n"
            "  Name a Python 3.9 or newer with `python:` in the cluster file."
        )

    def _accepted(self, channel: Stream, reply: Reply) -> Reply:
        self._env = reply.env or self._env
        if reply.problem:
            channel.close()
            raise error_for(reply.cause, f"{self.hop.alias}: {reply.problem}")
        return reply

    def call(self, request: Request[T]) -> T:
        link_to(self.hop)  # Any prompt comes in the caller's thread.
        return request.read_answer(_undisturbed(lambda: self._exchange(request)).value)

    def _exchange(self, request: Request[Any]) -> Reply:
        channel, reply, _ = self.begin(request)
        with contextlib.suppress(OSError, EOFError):
            channel.close()
        return reply

    def tunnel(self, host: str, port: int) -> Stream:
        return link_to(self.hop).tunnel(host, port)

    @contextlib.contextmanager
    def sftp(self) -> Iterator[paramiko.SFTPClient]:
        with self.connected() as link:
            stream: Any = link.sftp()
            stream.settimeout(30)
            with paramiko.SFTPClient(stream) as client:
                yield client
