"""This module adds the wrappers that run inside a container: setup lines, a package, a profiler and our modules."""

import shlex
from collections.abc import Sequence

from slurm_bench.contract import secret_references
from slurm_bench.contract.environment import WORKER_SETUP_MARK
from slurm_bench.contract.placeholders import CACHE, CODE, OUT
from slurm_bench.contract.processes import SETUP_SCRIPT, Process, Tool, Wrapper
from slurm_bench.contract.profiling import END_MARK
from slurm_bench.contract.secret_references import shell_word
from slurm_bench.contract.secret_rule import SHELL_PATTERNS
from slurm_bench.stack import keys
from slurm_bench.stack.base import read_template
from slurm_bench.stack.profiling import FOLDER, PROFILERS

_SHUTDOWN_SCRIPT = "end-for-profiler.py"


def _setup_script(lines: Sequence[str]) -> str:
    """Return the script that runs the setup lines. Each goes through `eval`, so even a syntax error names its line."""
    names = (secret_references.PATTERN.sub(r"$\1", " ".join(line.split()))[:300] for line in lines)
    calls = (
        f"run {shlex.quote(name)} {secret_references.shell_script(line)}"
        for name, line in zip(names, lines, strict=True)
    )
    values = " ".join(map(shell_word, secret_references.carriers_for(lines).values()))
    script = read_template(SETUP_SCRIPT).replace("{{ mark }}", WORKER_SETUP_MARK).replace("{{ values }}", values)
    return script.replace("{{ secrets }}", "|".join(SHELL_PATTERNS)).replace("{{ lines }}", "\n".join(calls))


def add_setup(process: Process, lines: Sequence[str]) -> None:
    """Run the recipe's `setup` lines before the command. Call this before the process is put in its container."""
    if lines:
        process.files = {**process.files, SETUP_SCRIPT: _setup_script(lines)}
        process.env = process.env | secret_references.carriers_for(lines)
        process.wrappers.append(Wrapper("setup", ["/bin/sh", f"{OUT}/{SETUP_SCRIPT}"]))


def add_package(process: Process, package: Tool) -> None:
    """Install a Python package for the process's Python to import, if it lacks the package or the pinned version."""
    policy = "exactly" if package.pinned else "if-missing"
    command = ["python3", CODE, "with-package", policy, package.requirement, package.without, CACHE, OUT]
    process.wrappers.append(Wrapper("package", command))


def add_profiler(process: Process) -> None:
    """Run the process under its profiler, if the profiler is a separate program."""
    if process.capture and process.capture.program:
        process.files = process.files | {_SHUTDOWN_SCRIPT: read_template(_SHUTDOWN_SCRIPT)}
        profiler = PROFILERS[process.capture.kind]
        command = [*profiler.command, "python3", f"{OUT}/{_SHUTDOWN_SCRIPT}", f"{FOLDER}/{END_MARK}"]
        process.wrappers.append(Wrapper("profiler", command))


def add_modules(process: Process) -> None:
    """Put the injected modules on PYTHONPATH. This is the innermost wrapper, as the user's may replace PYTHONPATH."""
    if keys.SCRIPT in process.files:
        process.wrappers.append(Wrapper("modules", ["/bin/sh", f"{OUT}/{keys.SCRIPT}"]))
