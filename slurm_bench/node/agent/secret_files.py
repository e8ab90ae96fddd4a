"""A recipe's file that holds a secret lives in the node's memory, and the run directory only links to it."""

from __future__ import annotations

import os
import shutil
from pathlib import Path

from slurm_bench.contract import agents, secret_references


class SecretFiles:
    def __init__(self) -> None:
        self._folders: set[Path] = set()

    def write(self, request: agents.WriteSecretFile) -> None:
        path = Path(request.path)
        if path.parent not in self._folders:
            path.parent.mkdir(0o700)  # It fails if another user has put a folder or a link there.
            self._folders.add(path.parent)
        path.write_bytes(os.fsencode(secret_references.fill(request.text, os.environ)))

    def remove_all(self) -> None:
        for folder in self._folders:
            shutil.rmtree(folder, ignore_errors=True)
