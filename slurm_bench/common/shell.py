"""This module runs short commands without ever raising, and builds the command lines that several programs share."""

from __future__ import annotations

import os
import subprocess
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple


class Output(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def error_summary(self) -> str:
        """The last three lines of stderr, or of stdout if stderr is empty, joined into one line."""
        return " ".join((self.err.strip() or self.out.strip()).splitlines()[-3:])


def own_program(*argv: str) -> list[str]:
    """Return the command that starts another program of the code archive that is running."""
    return [sys.executable, "-I", "-S", os.path.abspath(sys.argv[0]), *argv]


def step(name: str) -> list[str]:
    """Return the srun prefix for a step of one task, which shares all of its job's resources on a node."""
    one_task = ["--nodes=1", "--ntasks=1", "--cpu-bind=none", "--mpi=none"]
    return ["srun", "--overlap", *one_task, "--export=ALL", f"--job-name={name}"]


def run(argv: Sequence[str], timeout: float | None = 10, **options: Any) -> Output:
    """Run a command and capture its output. Exit code 127 means that the program is missing, and 124 a timeout."""
    if "input" not in options:
        options["stdin"] = subprocess.DEVNULL
    try:
        done = subprocess.run(argv, capture_output=True, timeout=timeout, encoding="utf-8", errors="replace", **options)
    except subprocess.TimeoutExpired:
        return Output(124, "", f"{argv[0]} did not answer within {timeout:g} s")
    except OSError as error:
        return Output(127, "", f"{argv[0]}: command not found ({error.strerror})")
    return Output(done.returncode, done.stdout, done.stderr)
