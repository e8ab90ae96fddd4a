"""This module keeps the ledger, which lists the files written into one copy of a run that its records do not name.

These are reports, attempts that were reused from another run, and the files of a submission that has no record yet. A
file is listed before it is written, so a command that is killed leaves no file unaccounted for.
"""

import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from slurm_bench.common import files
from slurm_bench.contract.paths import RunPaths


@dataclass
class Ledger:
    names: set[str] = field(default_factory=set)
    """Paths relative to the run directory."""
    checksums: dict[str, set[str]] = field(default_factory=dict)
    """Files that a user may edit, with the SHA-256 of each version that we wrote. An edited file is the user's."""
    is_users_folder: bool = False
    """True if the run directory existed before the run did."""


def read(root: Path) -> Ledger:
    ledger = Ledger()
    for line in files.read_lines(RunPaths(root).ledger):
        ledger.names.update(line.get("names", ()))
        ledger.is_users_folder |= line.get("is_users_folder", False)
        for name, checksum in line.get("checksums", {}).items():
            ledger.checksums.setdefault(name, set()).add(checksum)
    return ledger


def _append(root: Path, line: Mapping[str, object]) -> None:
    # The newline in front ends a line that a killed command left unfinished.
    with open(os.open(RunPaths(root).ledger, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644), "w") as file:
        file.write(f"\n{json.dumps(line)}\n")


def add(root: Path, paths: Iterable[Path]) -> None:
    _append(root, {"names": [str(path.relative_to(root)) for path in paths]})


def add_checksums(root: Path, checksums: Mapping[Path, str]) -> None:
    _append(root, {"checksums": {str(path.relative_to(root)): checksum for path, checksum in checksums.items()}})


def mark_users_folder(root: Path) -> None:
    _append(root, {"is_users_folder": True})
