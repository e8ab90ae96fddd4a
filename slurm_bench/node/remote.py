"""The far end of one request over SSH. Its code arrives with the request, so nothing is installed."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import signal
import threading
import time
from typing import Any

from . import login
from .scheduler import Refusal

MARK = b"\nslurm-bench-answer "
"""Whatever comes before it is a banner."""


def _write(data: bytes) -> None:
    with contextlib.suppress(OSError):
        while data:
            data = data[os.write(1, data) :]


def answer(request: dict[str, Any]) -> None:
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # A submission is finished even if the connection drops.
    writing = threading.Lock()

    def beat() -> None:
        while True:
            time.sleep(3)
            with writing:
                _write(b".")

    if request["do"] != "rsync":
        threading.Thread(target=beat, daemon=True).start()
    env = request["env"] or login.login_environment()
    reply: dict[str, Any] = {} if request["env"] else {"env": env}
    try:
        if request["do"] == "rsync":
            return _become_rsync(env, **request["with"])
        reply["value"] = login.OPERATIONS[request["do"]](env, **request["with"])
    except (Refusal, OSError) as error:
        reply |= {"problem": str(error), "passing": getattr(error, "passing", False)}
    writing.acquire()
    _write(MARK + json.dumps(reply).encode() + b"\n")


def _become_rsync(env: dict[str, str], folder: str, argv: list[str]) -> None:
    """It starts in the run's folder, so no shell and no rsync ever has to quote the folder's name."""
    os.chdir(login.resolve(folder, env))
    if not (program := shutil.which("rsync", path=env.get("PATH"))):
        raise Refusal("rsync is not installed on the cluster")
    _write(MARK + b"{}\n")
    os.execve(program, argv, env)
