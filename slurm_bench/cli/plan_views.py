"""Print a plan in the terminal: its summary and, if asked, its commands."""

from __future__ import annotations

import itertools
import shlex
import textwrap
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from slurm_bench import markup
from slurm_bench.cli import output
from slurm_bench.contract.placeholders import OUT
from slurm_bench.contract.processes import Process
from slurm_bench.plan import summary

if TYPE_CHECKING:
    from slurm_bench import Plan

_MOST_WARNINGS = 10


def _argument_lines(words: Sequence[str]) -> list[str]:
    """Quote a command's words, and start a line at each long flag."""
    lines: list[str] = []
    for word in words:
        if not lines or word.startswith("--") or len(lines[-1]) + len(word) > 70:
            lines.append(shlex.quote(word))
        else:
            lines[-1] += f" {shlex.quote(word)}"
    return lines


def _continued(lines: Iterable[str]) -> str:
    return "    " + " \\\n    ".join(lines)


def _distinct(processes: Iterable[Process]) -> list[Process]:
    """Return each process once. A sweep has thousands of equal clients in a row, so repeats are skipped first."""
    return list({repr(process): process for process, _ in itertools.groupby(processes)}.values())


def _described(process: Process) -> list[str]:
    """Return a process's own command, then its variables, and then any file of options that it reads."""
    nodes = f"nodes {process.node} to {process.spans[-1]}" if process.spans else f"node {process.node}"
    lines = [f"  {process.name} on {nodes}:", _continued(_argument_lines(process.argv))]
    if process.env:
        lines += ["  with the variables:", *(f"    {name}={shlex.quote(value)}" for name, value in process.env.items())]
    for name, text in process.files.items():
        if f"{OUT}/{name}" in process.argv:
            lines += [f"  {name} of {process.name}:", textwrap.indent(text.rstrip(), "    ")]
    return [*lines, ""]


def _wrapping(processes: Sequence[Process]) -> list[str]:
    """Return what is put in front of each process's command, such as `docker run`. Equal wrappings are shown once."""
    by_launcher: dict[tuple[str, ...], dict[str, None]] = {}
    for process in processes:
        if process.launcher:
            by_launcher.setdefault(tuple(process.launcher), {})[process.name] = None
    lines = []
    for words, names in by_launcher.items():
        lines += [f"  The command of {', '.join(names)} is wrapped in:", _continued(_argument_lines(words)), ""]
    return lines


def _commands(plan: Plan) -> None:
    output.say("\nEach <<placeholder>> below is filled in on the node.")
    for job in plan.jobs:
        processes = sorted(_distinct(job.task.processes), key=lambda process: not process.is_worker)
        parts = [f"\nCommands of job {job.name}:", *(line for process in processes for line in _described(process))]
        if not plan.site.rehearse:
            parts += _wrapping(processes)
        output.verbatim(markup.printable("\n".join([*parts, f"jobs/{job.name}/job.sbatch:", job.script])))


def plan(plan: Plan, commands: bool) -> None:
    """Print a plan's summary. With `commands`, nothing is left out of it, and each job's commands follow."""
    output.say(summary.title(plan) + "\n", "bold")
    table = summary.points(plan, whole=commands)
    if table.header[0] == "point":
        output.table(table.header, output.with_ids_to_fit(table.header, table.rows), left=2)
    else:
        output.table(table.header, table.rows, left=1, cut_first=True)
    output.say("\n".join([*table.notes, "", *summary.node_lines(plan, whole=commands)]))
    if plan.cost_line:
        output.say(f"\n{plan.cost_line}")
    if commands:
        _commands(plan)
    else:
        output.say(("" if plan.cost_line else "\n") + "Add --commands to see every point, command and batch script.")


def warnings(messages: Sequence[str], whole: bool) -> None:
    """Print a plan's warnings to stderr. Unless `whole`, a long list is cut."""
    shown = messages if whole else messages[:_MOST_WARNINGS]
    output.flush()
    for message in shown:
        output.say(f"Warning: {message}", "yellow", stderr=True)
    if rest := len(messages) - len(shown):
        output.say(f"... and {markup.count(rest, 'more warning')}, which --commands shows.", "yellow", stderr=True)
