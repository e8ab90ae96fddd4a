"""Where the cluster file's paths are on the cluster."""

from __future__ import annotations

import os
import re
from pathlib import Path

from slurm_bench.contract.environment import Variables


def resolve(text: str, env: Variables) -> Path:
    """`~` and `$USER` are the cluster's, and a relative path starts at home."""
    expanded = re.sub(r"\$\{?(\w+)\}?", lambda match: env.get(match[1], match[0]), text)
    return Path.home() / os.path.expanduser(expanded)


def cache_of(workdir: str, env: Variables) -> Path:
    return resolve(workdir, env) / "cache"


def cannot_write(folder: Path, error: OSError) -> str:
    return f"Cannot write to the workdir ({folder}): {error.strerror}. Free some space, or set another workdir."


def unusable(folder: Path) -> str | None:
    """Why no job can run there."""
    if "\\" in str(folder.resolve()):
        return f"Slurm cannot write a job's log below {folder}, as the path holds a backslash. Set another workdir."
    return None
