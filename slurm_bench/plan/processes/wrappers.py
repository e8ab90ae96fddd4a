"""Add the wrappers that run inside a process's container: setup lines, a package, a profiler and our own modules."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from functools import cache

from slurm_bench import shipped
from slurm_bench.contract import secret_references
from slurm_bench.contract.environment import WORKER_SETUP_MARK
from slurm_bench.contract.placeholders import CACHE, CODE, OUT
from slurm_bench.contract.processes import SETUP_SCRIPT, Process, Tool, Wrapper
from slurm_bench.contract.profiling import END_MARK
from slurm_bench.contract.secret_references import shell_word
from slurm_bench.contract.secret_rule import SHELL_PATTERNS
from slurm_bench.stack import keys
from slurm_bench.stack.profiling import FOLDER, PROFILERS

_ENDER = "end-for-profiler.py"
_template = cache(shipped.template)


def _setup_script(lines: Sequence[str]) -> str:
    """Each line is run by `eval`, so that even one with a syntax error is named."""
    names = (secret_references.PATTERN.sub(r"$\1", " ".join(line.split()))[:300] for line in lines)
    calls = (
        f"run {shlex.quote(name)} {secret_references.shell_script(line)}"
        for name, line in zip(names, lines, strict=True)
    )
    values = " ".join(map(shell_word, secret_references.carriers_for(lines).values()))
    script = _template(SETUP_SCRIPT).replace("{{ mark }}", WORKER_SETUP_MARK).replace("{{ values }}", values)
    return script.replace("{{ secrets }}", "|".join(SHELL_PATTERNS)).replace("{{ lines }}", "\n".join(calls))


def add_setup(process: Process, lines: Sequence[str]) -> None:
    """Run the recipe's `setup` lines before the command. Call this before the process is put in its container."""
    if lines:
        process.files = {**process.files, SETUP_SCRIPT: _setup_script(lines)}
        process.env = process.env | secret_references.carriers_for(lines)
        process.wrappers.append(Wrapper("setup", ["/bin/sh", f"{OUT}/{SETUP_SCRIPT}"]))


def add_package(process: Process, package: Tool) -> None:
    """Install a Python package beside the process's own Python, if that lacks the package."""
    when = "exactly" if package.pinned else "if-missing"
    command = ["python3", CODE, "with-package", when, package.requirement, package.without, CACHE, OUT]
    process.wrappers.append(Wrapper("package", command))


def add_profiler(process: Process) -> None:
    if process.capture and process.capture.program:
        process.files = {**process.files, _ENDER: _template(_ENDER)}
        profiler = PROFILERS[process.capture.kind]
        command = [*profiler.command, "python3", f"{OUT}/{_ENDER}", f"{FOLDER}/{END_MARK}"]
        process.wrappers.append(Wrapper("profiler", command))


def add_modules(process: Process) -> None:
    """Put our modules on PYTHONPATH. This wrapper is the innermost, because the user's may replace PYTHONPATH."""
    if keys.SCRIPT in process.files:
        process.wrappers.append(Wrapper("modules", ["/bin/sh", f"{OUT}/{keys.SCRIPT}"]))
