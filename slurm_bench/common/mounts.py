"""This module finds the mount that holds a path."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import NamedTuple


class Mount(NamedTuple):
    point: str
    device: str
    root: str
    """The folder of the file system that is mounted. It is `/` unless this is a bind mount or a subvolume."""
    file_system: str


def _table(process: str) -> str:
    try:
        return Path(f"/proc/{process}/mountinfo").read_text(errors="replace")
    except OSError:
        return ""


def find(path: str, process: str = "self") -> Mount | None:
    """Return the mount that holds `path` as a process sees it, or None if that process's mounts cannot be read."""
    path = os.path.realpath(path) + "/"
    found = None
    for line in _table(process).splitlines():
        fields = line.split(" ")
        point = re.sub(r"\\([0-7]{3})", lambda escape: chr(int(escape[1], 8)), fields[4])
        if path.startswith(point.rstrip("/") + "/") and (not found or len(point) >= len(found.point)):
            found = Mount(point, fields[2], fields[3], fields[fields.index("-") + 1])
    return found
