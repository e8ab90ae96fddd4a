"""Record when each entry of the cache was last used. Many clusters mount their disks without access times."""

import contextlib
from pathlib import Path

from slurm_bench.common import files


def mark_of(entry: Path) -> Path:
    """Return the file whose modification time is the entry's last use."""
    return entry.with_name(f".{entry.name}.used")


def record_use(entry: Path, cache: Path) -> None:
    """Record that `entry` is in use now, if it is in the cache. A disk that cannot be written stops no job."""
    with contextlib.suppress(OSError):
        if entry.is_relative_to(cache):
            with files.replacing(mark_of(entry)):
                pass
