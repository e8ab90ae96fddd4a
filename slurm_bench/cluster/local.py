"""The `local` cluster: the login node's operations, with a queue process in place of Slurm."""

from __future__ import annotations

import fcntl
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from slurm_bench.node import files, login
from slurm_bench.node.scheduler import Env
from slurm_bench.shipped import PACKAGE


def is_held(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def submit(
    env: Env, folder: str, workdir: str, contents: dict[str, str], record: str, jobs: list[dict[str, Any]],
    secrets: Env, max_parallel: int | None,
) -> dict[str, Any]:  # fmt: skip
    home = Path(folder)
    login.stage(env, folder, contents, record)
    new = [job for job in jobs if not (home / "jobs" / job["name"] / "submitted.json").exists()]
    queue = f".queue-{os.urandom(4).hex()}"
    # The queue process inherits this lock, and holds it for as long as it lives.
    with open(os.open(home / queue, os.O_RDWR | os.O_CREAT, 0o644), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        lock.write("\n".join(job["name"] for job in new))
        lock.flush()
        for job in new:
            about = {
                "id": f"local-{os.urandom(3).hex()}",
                "submission": job["submission"],
                "time": time.time(),
                "queue": queue,
            }
            files.write_json(home / "jobs" / job["name"] / "submitted.json", about)
        start = f"import sys; sys.path.append({str(PACKAGE.parent)!r})\n"
        start += "from slurm_bench.cluster.local_queue import main; main()"
        subprocess.run(
            [sys.executable, "-c", start, queue, str(max_parallel or 1)], cwd=home, pass_fds=[lock.fileno()],
            env=login.job_env(env, workdir, secrets), start_new_session=True, check=True,
            stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL,
        )  # fmt: skip
    ids = {job["name"]: files.read_json(home / "jobs" / job["name"] / "submitted.json")["id"] for job in jobs}
    return {"ids": ids, "problem": None, "queued": True}


def status(env: Env, jobs: dict[str, str]) -> dict[str, dict[str, Any]]:
    found = {}
    for name, home in jobs.items():
        folder = Path(home, "jobs", name)
        about = files.read_json(folder / "submitted.json")
        cancelled = (folder / "cancel").exists()
        waiting = about and is_held(Path(home, about["queue"])) and not (folder / ".done").exists()
        if is_held(folder / ".alive"):
            state = "RUNNING"
        elif (
            waiting
            and not (folder / "events.jsonl").exists()
            and not (cancelled and not (folder / "slurm.log").exists())
        ):
            state = "PENDING"
        else:
            state = "CANCELLED" if cancelled else "GONE" if about else "UNSUBMITTED"
        found[name] = {
            "id": about and about["id"],
            "state": state,
            "reason": "local jobs take turns",
            **login.glance(folder),
        }
    return found


def cancel(env: Env, jobs: dict[str, str]) -> None:
    for name, home in jobs.items():
        Path(home, "jobs", name, "cancel").touch(0o644)


OPERATIONS = {work.__name__: work for work in (submit, status, cancel)}
