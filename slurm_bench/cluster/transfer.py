"""Bring a run's files back: with rsync, or file by file. Nothing local is ever deleted."""

from __future__ import annotations

import contextlib
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from slurm_bench.common import files
from slurm_bench.contract.login import BecomeRsync, ListedFile, ListFiles
from slurm_bench.contract.paths import FETCHED, in_run, is_fetched
from slurm_bench.errors import ClusterError, ConnectionLost, NoRsync

if TYPE_CHECKING:
    from slurm_bench.cluster.ssh.remote import Remote

LARGE_BYTES = 64 * 2**20
LARGE_NAMES = ("*.trace.json*", "*.pt.trace*", "*.nsys-rep", "*.rpd", "*.pftrace", "traces", "profiles")
_ENDS = str(in_run("*").end)
"""Each copy of a run writes these itself, once it has the job's files. One that came first would hide the rest."""
Progress = Callable[[str], None]


def is_large(name: str, size: int) -> bool:
    inside = name.split("/")[2:]  # Past the names of jobs and points, which are the user's.
    return size > LARGE_BYTES or any(fnmatch(part, pattern) for part in inside for pattern in LARGE_NAMES)


@dataclass(frozen=True)
class Fetch:
    into: Path
    large: bool
    progress: Progress
    keep: frozenset[str]
    """The files and folders that stay as they are here."""

    def takes(self, file: ListedFile) -> bool:
        name = file.name
        if not is_fetched(name.partition("/")[0]) or ".." in name.split("/") or fnmatch(name, _ENDS):
            return False
        kept = self.keep and self.keep & {name, *map(str, Path(name).parents)}
        return not kept and (self.large or not is_large(name, file.size))


def copy_files(listing: Iterable[ListedFile], read: Callable[[str], IO[bytes]], wanted: Fetch) -> None:
    """Copy what is new or changed. A copy that was cut short goes on from where it stopped."""
    # A rerun's record comes after its jobs' files, as it does with rsync.
    for file in sorted(filter(wanted.takes, listing), key=lambda file: file.name.startswith("reruns/")):
        name, size, modified_ns = file.name, file.size, file.modified_ns
        target = wanted.into / name
        with contextlib.suppress(FileNotFoundError):
            have = target.stat()
            if have.st_size == size and abs(have.st_mtime_ns - modified_ns) < 1000:
                continue
        wanted.progress(name)
        partial = files.make_folder(target.parent) / f".{target.name}.{modified_ns}.partial"
        with contextlib.suppress(FileNotFoundError), read(name) as source:
            with open(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644), "ab") as sink:
                source.seek(sink.tell())
                shutil.copyfileobj(source, sink, 1 << 20)
            os.utime(partial, ns=(modified_ns, modified_ns))
            os.replace(partial, target)


def sftp(remote: Remote, folder: str, wanted: Fetch) -> None:
    found = remote.call(ListFiles(folder))
    with remote.sftp() as client:

        def read(name: str) -> Any:
            return client.open(f"{found.path}/{name}", "rb")

        copy_files(found.files, read, wanted)


def _bridge(door: socket.socket, remote: Remote, folder: str, problems: list[Exception]) -> None:
    try:
        with door.accept()[0] as near:
            with near.makefile("rb") as lines:
                argv = json.loads(lines.readline())
            channel, _, early = remote.begin(BecomeRsync(folder, argv))
            channel.settimeout(60)

            def upward() -> None:
                with contextlib.suppress(OSError, EOFError):
                    while data := near.recv(65536):
                        channel.sendall(data)
                    channel.shutdown(socket.SHUT_WR)

            near.sendall(b"+" + early)
            threading.Thread(target=upward, daemon=True).start()
            with contextlib.closing(channel), contextlib.suppress(OSError, EOFError):
                while data := channel.recv(65536):
                    near.sendall(data)
            near.shutdown(socket.SHUT_RDWR)
    except (ClusterError, OSError, ValueError, EOFError) as error:
        problems.append(error)


def _literal(name: str) -> str:
    """A pattern for rsync that matches this name. A character that a pattern cannot hold plainly becomes a wildcard."""
    return re.sub(r"[*?\[\\\r\n]", "?", name)


def rsync(remote: Remote, folder: str, wanted: Fetch) -> None:
    if not shutil.which("rsync"):
        raise NoRsync("rsync is not installed on this machine")
    # Only options that macOS's rsync 2.6.9 has too.
    options = ["-rtvK", "--partial-dir=.partial", "--exclude=.*", f"--exclude=/{_ENDS}"]
    if not wanted.large:
        options.append(f"--max-size={LARGE_BYTES}")
        options += [f"--exclude=/*/*/{between}{name}" for name in LARGE_NAMES for between in ("", "**/")]
    problems: list[Exception] = []
    # /tmp, because a socket's path must be short.
    with tempfile.TemporaryDirectory(dir="/tmp") as private, socket.socket(socket.AF_UNIX) as door:
        Path(private, "keep").write_bytes(b"".join(os.fsencode(f"/{_literal(name)}\n") for name in wanted.keep))
        options += [f"--exclude-from={private}/keep", *(f"--include=/{name}" for name in FETCHED), "--exclude=/*"]
        door.bind(f"{private}/s")
        door.listen()
        threading.Thread(target=_bridge, args=(door, remote, folder, problems), daemon=True).start()
        shell = f'"{sys.executable}" -I -S "{Path(__file__).with_name("ssh") / "rsh.py"}" {private}/s'
        with subprocess.Popen(
            ["rsync", *options, "-e", shell, "cluster:./", "./"],
            cwd=wanted.into,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            umask=0o022,
        ) as process:
            said = []
            for line in map(str.strip, process.stdout or ()):
                if not line.startswith(("jobs/", "points/")):
                    said.append(line)
                elif not line.endswith("/"):
                    wanted.progress(line)
    complaint = next(
        (line for line in said if line.startswith("rsync")), f"rsync exited with code {process.returncode}"
    )
    if process.returncode in (0, 24):  # 24: a file was renamed as we came to it.
        return
    if problems and isinstance(problems[0], NoRsync):
        raise NoRsync("rsync is not installed on the cluster")
    if problems and isinstance(problems[0], ClusterError):
        raise problems[0]
    if process.returncode in (1, 2, 4, 126, 127):
        raise NoRsync(f"this rsync cannot be used ({complaint})")
    raise (ClusterError if process.returncode in (11, 23) else ConnectionLost)(f"The fetch was cut short: {complaint}")
