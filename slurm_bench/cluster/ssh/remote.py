"""Send requests to a login node over SSH. Requests, rsync and tunnels all share one link to it."""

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
from slurm_bench.contract.login import RESPONSE_MARK, LoginResponse
from slurm_bench.contract.wire import Request
from slurm_bench.errors import ClusterError, ConnectionLost
from slurm_bench.plan.sbatch import shell_path
from slurm_bench.spec.cluster import SSH

T = TypeVar("T")
# The shell sees only single quotes, which every login shell reads alike. All else arrives on standard input.
_PYTHON_ARGUMENTS = "-I -c 'import sys,json;r=json.loads(sys.stdin.readline());exec(r[\"boot\"])'"


def _read_reply(channel: Stream) -> tuple[bytes, bytes, bytes]:
    """Read up to the reply, and return the output before it, its line, and the bytes that followed it.

    The line is empty if the program ended without a reply.
    """
    received = bytearray()
    while (at := received.find(RESPONSE_MARK)) < 0 or (end := received.find(b"\n", at + 1)) < 0:
        try:
            data = channel.recv(1 << 20)
        except ConnectionResetError:  # The program ended without reading the request.
            data = b""
        if not data:
            return bytes(received), b"", b""
        received += data
    return bytes(received[:at]), bytes(received[at + len(RESPONSE_MARK) : end]), bytes(received[end + 1 :])


def _run_uninterrupted(work: Callable[[], T]) -> T:
    """Run `work` in a thread, which Ctrl-C does not interrupt. An interrupted packet would corrupt the connection."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future.result()


class Remote:
    """A login node over SSH. Each request carries the code that handles it, so the node needs only a Python."""

    def __init__(self, ssh: SSH, python: str | None, overrides: dict[str, str]) -> None:
        self.hop = config.resolve(ssh.host, ssh)
        self._pythons = list(dict.fromkeys(filter(None, (python, "python3"))))
        self._env: dict[str, str] | None = None
        self._overrides = overrides

    @contextlib.contextmanager
    def connected(self) -> Iterator[Link]:
        """Yield the link. A network failure in the block raises `ConnectionLost`, and the next call connects anew."""
        link = link_to(self.hop)
        try:
            yield link
        except (OSError, EOFError, paramiko.SSHException) as error:
            if isinstance(error, OSError) and error.filename:  # The local disk has failed, not the network.
                raise
            drop(self.hop)
            raise ConnectionLost(f"The SSH connection to {self.hop} dropped: {str(error) or 'no answer'}.") from None

    def begin(self, request: Request[Any]) -> tuple[Stream, LoginResponse, bytes]:
        """Send a request, and return the open channel, the reply, and the bytes that followed the reply."""
        message: dict[str, Any] = {"boot": code.BOOT, "modules": code.login_modules(), "request": request.to_wire()}
        message |= {"env": self._env, "overrides": self._overrides}
        with self.connected() as link:
            channel = link.run(f"{shell_path(self._pythons[0])} {_PYTHON_ARGUMENTS}")
            channel.settimeout(SILENCE_S)
            with contextlib.suppress(OSError):  # If Python has already exited, its output is the better error.
                channel.sendall(json.dumps(message).encode() + b"\n")
            banner, line, rest = _read_reply(channel)
            if line:
                return channel, self._check_reply(channel, wire.decode(LoginResponse, json.loads(line))), rest
            output = (link.read_stderr(channel) or banner).decode(errors="replace").strip().splitlines()
        if len(self._pythons) > 1:  # The nodes' Python may exist only on the nodes.
            del self._pythons[0]
            return self.begin(request)
        raise ClusterError(
            f"{self.hop.alias}: python3 did not run: {''.join(output[-1:])}\n"
            "  Name a Python 3.9 or newer with `python:` in the cluster file."
        )

    def _check_reply(self, channel: Stream, reply: LoginResponse) -> LoginResponse:
        """Keep a reply's environment for later requests, and return the reply. Raise its error if it is a refusal."""
        self._env = reply.env or self._env
        if reply.problem:
            channel.close()
            raise error_for(reply.cause, f"{self.hop.alias}: {reply.problem}")
        return reply

    def call(self, request: Request[T]) -> T:
        """Send a request, and return its response."""
        link_to(self.hop)  # Connect first, so that any prompt appears in the caller's thread.
        return request.read_response(_run_uninterrupted(lambda: self._exchange(request)).value)

    def _exchange(self, request: Request[Any]) -> LoginResponse:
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
