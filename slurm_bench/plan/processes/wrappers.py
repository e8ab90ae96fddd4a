"""What comes between a container and its program: setup lines, a package, a profiler, modules, or the simulator."""

from __future__ import annotations

import json
import shlex
from collections.abc import Mapping, Sequence
from functools import cache

from slurm_bench import shipped
from slurm_bench.contract import secret_references
from slurm_bench.contract.environment import WORKER_SETUP_MARK
from slurm_bench.contract.placeholders import CACHE, CODE, OUT
from slurm_bench.contract.processes import SETUP_SCRIPT, Process, Tool
from slurm_bench.contract.profiling import END_MARK
from slurm_bench.contract.secret_references import shell_word
from slurm_bench.contract.secret_rule import SHELL_PATTERNS
from slurm_bench.stack import keys
from slurm_bench.stack.base import PYTHON
from slurm_bench.stack.profiling import FOLDER, PROFILERS

WITH_PACKAGE = "with-package"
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


def write_setup(process: Process, lines: Sequence[str]) -> None:
    """Before it is put in its container, which then knows that it has some."""
    if lines:
        process.files = {**process.files, SETUP_SCRIPT: _setup_script(lines)}
        process.env = process.env | secret_references.carriers_for(lines)


def add_setup(process: Process) -> None:
    if SETUP_SCRIPT in process.files:
        process.launcher += ["/bin/sh", f"{OUT}/{SETUP_SCRIPT}"]


def add_package(process: Process, package: Tool) -> None:
    when = "exactly" if package.pinned else "if-missing"
    process.launcher += ["python3", CODE, WITH_PACKAGE, when, package.requirement, package.without, CACHE, OUT]


def simulator(about: Mapping[str, object], python: Sequence[str] = PYTHON) -> list[str]:
    """The launcher that plays a program, in its place."""
    return [*python, "simulate", json.dumps(about)]


def is_simulated(process: Process) -> bool:
    return CODE in process.launcher and "simulate" in process.launcher


def add_profiler(process: Process) -> None:
    if process.capture and process.capture.program:
        process.files = {**process.files, _ENDER: _template(_ENDER)}
        profiler = PROFILERS[process.capture.kind]
        process.launcher += [*profiler.command, "python3", f"{OUT}/{_ENDER}", f"{FOLDER}/{END_MARK}"]


def add_modules(process: Process) -> None:
    """It comes last, as `setup` or a wrapper may replace PYTHONPATH."""
    if keys.SCRIPT in process.files:
        process.launcher = [*process.launcher, "/bin/sh", f"{OUT}/{keys.SCRIPT}"]


def without_profiler(process: Process) -> list[str]:
    """Its launcher."""
    if not (process.capture and process.capture.program):
        return process.launcher
    ender = process.launcher.index(f"{OUT}/{_ENDER}")
    start = ender - 1 - len(PROFILERS[process.capture.kind].command)
    return process.launcher[:start] + process.launcher[ender + 2 :]
