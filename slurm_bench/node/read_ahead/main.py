"""Read the weights into the page cache until the engine needs the disk, and print each `Outcome` as a line of JSON.

This is a process of its own, so that a disk that hangs cannot hold up the agent. The agent stops it by killing it, so
it prints now and then what the outcome would be in that case.
"""

from __future__ import annotations

import json
import os
import select
import sys
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn

from slurm_bench.common import mounts
from slurm_bench.contract import wire
from slurm_bench.contract.read_ahead import Ending, NodeWeights, Outcome, ReadAhead
from slurm_bench.node.read_ahead import host_memory, other_readers, weight_files
from slurm_bench.node.read_ahead.turns import Turns

_STREAMS = 4
"""The number of files that are read at once. One stream does not fill the link to a network file system."""
_BLOCK_BYTES = 1 << 20
"""The most that a stream still reads once it has been told to pause."""
_TICK_S = 0.05
_CHECK_S = 1
"""How often the memory is checked again, and the progress is printed."""
_CACHED_FILE_SYSTEMS = ("ext3", "ext4", "xfs", "btrfs", "f2fs", "overlay", "nfs", "nfs4", "lustre", "ceph", "wekafs")
"""The file systems that keep what was read in the page cache. GPFS, BeeGFS, ZFS and FUSE may not."""


class Streams:
    """The threads that read the files in order. Each file is opened once, by the constructor."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self.unread = set(paths)
        self.bytes_read = dict.fromkeys(paths, 0)
        self.may_read = threading.Event()
        self.has_failed = False
        self._waiting = iter([(path, os.open(path, os.O_RDONLY)) for path in paths])
        self._sink = os.open(os.devnull, os.O_WRONLY)
        for _ in range(_STREAMS):
            threading.Thread(target=self._read_files, daemon=True).start()

    def _read_files(self) -> None:
        try:
            for path, file in self._waiting:
                os.posix_fadvise(file, 0, 0, os.POSIX_FADV_SEQUENTIAL)
                # sendfile copies nothing, so a file that is cached already costs next to no time.
                while self.may_read.wait() and (
                    count := os.sendfile(self._sink, file, self.bytes_read[path], _BLOCK_BYTES)
                ):
                    self.bytes_read[path] += count
                self.unread.discard(path)
        except OSError:
            self.has_failed = True


def _read(paths: Sequence[Path], streams: Streams, total_bytes: int, report: Callable[[Ending], None]) -> Ending:
    """Let the streams read whenever no other process needs the disk, and return why the reading is over."""
    others, turns = other_readers.OtherReaders(paths), Turns(streams.unread)
    disk_users, checked = other_readers.DiskUsers(paths), time.monotonic()
    for path in other_readers.already_open(paths):
        turns.note(checked, path, is_open=True)
    while streams.unread:
        now = time.monotonic()
        for path, is_open in others.events():
            turns.note(now, path, is_open)
        if disk_users.have_read():
            turns.note_disk_use(now)
        if turns.engine_has_caught_up(now):
            return "engine_reading"
        if streams.has_failed:
            return "failed"
        if now - checked >= _CHECK_S:
            checked = now
            report("stopped")
            if host_memory.available_bytes() < total_bytes:  # The workers have taken more than was left for them.
                return "too_little_memory"
        if turns.may_read(now):
            streams.may_read.set()
        else:
            streams.may_read.clear()
        select.select([others], [], [], _TICK_S)
    return "finished"


def _print(outcome: Outcome) -> None:
    print(json.dumps(wire.encode(outcome)), flush=True)


def _reason_not_to_read(weights: NodeWeights, paths: Sequence[Path], total_bytes: int) -> Ending | None:
    if not total_bytes:
        return "no_weights"
    holders = [mounts.find(str(folder)) for folder in {path.parent for path in paths}]
    if not all(mount and mount.file_system in _CACHED_FILE_SYSTEMS for mount in holders):
        return "uncached_file_system"
    needed_bytes = total_bytes * (1 + weights.copies_in_memory) + weights.reserved_gib * 2**30
    return "too_little_memory" if host_memory.available_bytes() < needed_bytes else None


def _read_ahead(request: ReadAhead) -> None:
    began = time.monotonic()
    paths = weight_files.of_models(request.weights.models, Path(request.cache))
    total_bytes = sum(path.stat().st_size for path in paths)
    if reason := _reason_not_to_read(request.weights, paths, total_bytes):
        return _print(Outcome(reason, total_bytes=total_bytes))
    streams = Streams(paths)

    def report(ending: Ending) -> None:
        _print(Outcome(ending, sum(streams.bytes_read.values()), total_bytes, round(time.monotonic() - began, 2)))

    report("stopped")
    report(_read(paths, streams, total_bytes, report))


def main(argv: list[str]) -> NoReturn:
    """The request comes on standard input. An error ends the program, which the agent reports as `failed`."""
    _read_ahead(wire.decode(ReadAhead, json.load(sys.stdin)))
    os._exit(0)
