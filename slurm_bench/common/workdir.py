"""This module resolves the cluster file's paths on the cluster, and explains why a workdir cannot be used."""

from __future__ import annotations

import errno
import os
import re
from pathlib import Path

from slurm_bench.contract.environment import Variables


def resolve(text: str, env: Variables) -> Path:
    """Expand `~` and variables such as `$USER` in a path. A relative path starts at the user's home folder."""
    expanded = re.sub(r"\$\{?(\w+)\}?", lambda match: env.get(match[1], match[0]), text)
    return Path.home() / os.path.expanduser(expanded)


def resolve_cache(workdir: str, env: Variables) -> Path:
    """Return the path of the workdir's cache."""
    return resolve(workdir, env) / "cache"


def cannot_write(folder: Path, error: OSError) -> str:
    """Return the message for a workdir that could not be written to."""
    is_forbidden = error.errno in (errno.EACCES, errno.EPERM, errno.EROFS)
    advice = "Set another workdir" if is_forbidden else "Free some space, or set another workdir"
    return f"Cannot write to the workdir ({folder}): {error.strerror}. {advice}."


def why_unusable(folder: Path) -> str | None:
    """Return the reason why no job can run in the folder, or None if there is no such reason."""
    if "\\" in str(folder.resolve()):
        return f"Slurm cannot write a job's log below {folder}, as the path holds a backslash. Set another workdir."
    return None
