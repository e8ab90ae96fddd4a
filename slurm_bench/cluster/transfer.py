"""Fetch a run's files from the cluster, with rsync or file by file. Nothing local is ever deleted."""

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
from typing import TYPE_CHECKING, Any

from slurm_bench.common import files
from slurm_bench.contract.login import ExecRsync, ListedFile, ListFiles
from slurm_bench.contract.paths import FETCHED, is_fetched, relative_job_paths
from slurm_bench.errors import ClusterError, ConnectionLost, NoRsync

if TYPE_CHECKING:
    from slurm_bench.cluster.ssh.remote import Remote

LARGE_BYTES = 64 * 2**20
_LARGE_NAMES = ("*.trace.json*", "*.pt.trace*", "*.nsys-rep", "*.rpd", "*.pftrace", "traces", "profiles")
"""Files above `LARGE_BYTES`, and files or folders with these names, are fetched only with `fetch --large`."""
_END_FILES = str(relative_job_paths("*").end)
"""The pattern of the jobs' end.json files, which are never fetched.

Each copy of a run writes its own, once it has a job's other files. One that arrived first would hide the rest.
"""
Progress = Callable[[str], None]
"""A callback that gets the name of each file as it is fetched."""


def is_large(name: str, size: int) -> bool:
    """Return whether a file, named by its path in the run, is fetched only with `fetch --large`."""
    inside = name.split("/")[2:]  # Skip the name of the job or point, which the user chooses.
    return size > LARGE_BYTES or any(fnmatch(part, pattern) for part in inside for pattern in _LARGE_NAMES)


@dataclass(frozen=True)
class FetchOptions:
    """Which of a run's files to fetch, and into which local folder."""

    into: Path
    large: bool
    progress: Progress
    keep: frozenset[str]
    """The local files and folders that must not be replaced, as paths in the run."""

    def includes(self, file: ListedFile) -> bool:
        name = file.name
        if not is_fetched(name.partition("/")[0]) or ".." in name.split("/") or fnmatch(name, _END_FILES):
            return False
        kept = self.keep and self.keep & {name, *map(str, Path(name).parents)}
        return not kept and (self.large or not is_large(name, file.size))


def copy_files(listing: Iterable[ListedFile], read: Callable[[str], Any], wanted: FetchOptions) -> None:
    """Copy the files that are new or changed, opening each as bytes with `read`. An interrupted copy is resumed."""
    # A rerun's record comes after its jobs' files, as it does with rsync.
    for file in sorted(filter(wanted.includes, listing), key=lambda file: file.name.startswith("reruns/")):
        name, size, modified_ns = file.name, file.size, file.modified_ns
        target = wanted.into / name
        with contextlib.suppress(FileNotFoundError):
            existing = target.stat()
            if existing.st_size == size and abs(existing.st_mtime_ns - modified_ns) < 1000:
                continue
        wanted.progress(name)
        partial = files.make_folder(target.parent) / f".{target.name}.{modified_ns}.partial"
        with contextlib.suppress(FileNotFoundError), read(name) as source:
            with open(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644), "ab") as sink:
                source.seek(sink.tell())
                shutil.copyfileobj(source, sink, 1 << 20)
            os.utime(partial, ns=(modified_ns, modified_ns))
            os.replace(partial, target)


def sftp(remote: Remote, folder: str, wanted: FetchOptions) -> None:
    """Fetch a run's files over SFTP."""
    listing = remote.call(ListFiles(folder))
    with remote.sftp() as client:
        copy_files(listing.files, lambda name: client.open(f"{listing.path}/{name}", "rb"), wanted)


def _bridge(listener: socket.socket, remote: Remote, folder: str, problems: list[Exception]) -> None:
    """Accept the connection of `ssh/rsh.py`, start its rsync command on the cluster, and relay between the two.

    This runs in a thread, so errors are appended to `problems`.
    """
    try:
        with listener.accept()[0] as local:
            with local.makefile("rb") as lines:
                argv = json.loads(lines.readline())
            channel, _, early = remote.begin(ExecRsync(folder, argv))
            channel.settimeout(60)

            def upload() -> None:
                with contextlib.suppress(OSError, EOFError):
                    while data := local.recv(65536):
                        channel.sendall(data)
                    channel.shutdown(socket.SHUT_WR)

            local.sendall(b"+" + early)
            threading.Thread(target=upload, daemon=True).start()
            with contextlib.closing(channel), contextlib.suppress(OSError, EOFError):
                while data := channel.recv(65536):
                    local.sendall(data)
            local.shutdown(socket.SHUT_RDWR)
    except (ClusterError, OSError, ValueError, EOFError) as error:
        problems.append(error)


def _literal(name: str) -> str:
    """Return an rsync pattern that matches this name. Characters that are special in a pattern become wildcards."""
    return re.sub(r"[*?\[\\\r\n]", "?", name)


def rsync(remote: Remote, folder: str, wanted: FetchOptions) -> None:
    """Fetch a run's files with rsync, through our SSH connection. Raise `NoRsync` if either side lacks a usable one."""
    if not shutil.which("rsync"):
        raise NoRsync("rsync is not installed on this machine")
    # Only options that macOS's rsync 2.6.9 has too.
    options = ["-rtvK", "--partial-dir=.partial", "--exclude=.*", f"--exclude=/{_END_FILES}"]
    if not wanted.large:
        options.append(f"--max-size={LARGE_BYTES}")
        options += [f"--exclude=/*/*/{between}{name}" for name in _LARGE_NAMES for between in ("", "**/")]
    problems: list[Exception] = []
    # /tmp, because a socket's path must be short.
    with tempfile.TemporaryDirectory(dir="/tmp") as private, socket.socket(socket.AF_UNIX) as listener:
        Path(private, "keep").write_bytes(b"".join(os.fsencode(f"/{_literal(name)}\n") for name in wanted.keep))
        options += [f"--exclude-from={private}/keep", *(f"--include=/{name}" for name in FETCHED), "--exclude=/*"]
        listener.bind(f"{private}/s")
        listener.listen()
        threading.Thread(target=_bridge, args=(listener, remote, folder, problems), daemon=True).start()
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
            complaints = []
            for line in map(str.strip, process.stdout or ()):
                if line.startswith("rsync"):
                    complaints.append(line)
                elif line.startswith(("jobs/", "points/")) and not line.endswith("/"):
                    wanted.progress(line)
    if process.returncode in (0, 24):  # 24: a file vanished during the transfer, because it was renamed.
        return
    if problems and isinstance(problems[0], NoRsync):
        raise NoRsync("rsync is not installed on the cluster")
    if problems and isinstance(problems[0], ClusterError):
        raise problems[0]
    complaint = complaints[0] if complaints else f"rsync exited with code {process.returncode}"
    if process.returncode in (1, 2, 4, 126, 127):  # Usage or protocol errors, or a command that cannot be run.
        raise NoRsync(f"this rsync cannot be used ({complaint})")
    error_type = ClusterError if process.returncode in (11, 23) else ConnectionLost  # 11 and 23 are file errors.
    raise error_type(f"The fetch was cut short: {complaint}")
