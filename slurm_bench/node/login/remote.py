"""Serve one request that arrives over SSH. This code is sent along with the request, so nothing is installed."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import signal
import threading
import time
from typing import Any, NoReturn

from slurm_bench.common import workdir
from slurm_bench.contract import wire
from slurm_bench.contract.login import RESPONSE_MARK, ExecRsync, LoginResponse, Refusal
from slurm_bench.node.login import operations


def _write(data: bytes) -> None:
    with contextlib.suppress(OSError):
        while data:
            data = data[os.write(1, data) :]


def _send_heartbeats(stdout_lock: threading.Lock) -> None:
    """Print a dot every 3 s, to show the caller that a slow request is still running."""
    while True:
        time.sleep(3)
        with stdout_lock:
            _write(b".")


def serve_request(message: dict[str, Any], known_env: dict[str, str] | None, overrides: dict[str, str]) -> None:
    """Run the request, and write its response to standard output.

    `known_env` holds the login shell's variables. If it is None, they are read and added to the response, so that the
    caller can send them with each later request. `overrides` are the variables that the cluster file implies.
    """
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # A submission is finished even if the connection drops.
    request = wire.read_message(message, [*operations.OPERATIONS, ExecRsync])
    stdout_lock = threading.Lock()
    if not isinstance(request, ExecRsync):
        threading.Thread(target=_send_heartbeats, args=(stdout_lock,), daemon=True).start()
    env = known_env or operations.login_environment()
    reply = LoginResponse(env=None if known_env else env)
    try:
        if isinstance(request, ExecRsync):
            _become_rsync(request, env)
        reply.value = operations.OPERATIONS[type(request)](request, {**env, **overrides})
    except Refusal as refusal:
        reply.problem, reply.cause = str(refusal), refusal.cause
    except OSError as error:
        reply.problem = str(error)
    stdout_lock.acquire()
    _send(reply)


def _send(reply: LoginResponse) -> None:
    _write(RESPONSE_MARK + json.dumps(wire.encode(reply)).encode() + b"\n")


def _become_rsync(request: ExecRsync, env: dict[str, str]) -> NoReturn:
    """Confirm the request, and replace this process with rsync.

    rsync starts in the run's folder, so neither a shell nor rsync has to quote the folder's name.
    """
    os.chdir(workdir.resolve(request.folder, env))
    if not (program := shutil.which("rsync", path=env.get("PATH"))):
        raise Refusal("rsync is not installed on the cluster", "no_rsync")
    _send(LoginResponse())
    os.execve(program, request.argv, env)
