"""Write the report's last section: the commands that reproduce its runs, and the commands that ran for each point."""

import json
import shlex

from slurm_bench.results.report.model import Block, Code, Paragraph, PointCommands, Section
from slurm_bench.results.report.scope import Scope
from slurm_bench.results.result import Result
from slurm_bench.results.wording import at_rows
from slurm_bench.run.submitting import reproduce
from slurm_bench.version import VERSION


def _commands(row: Result) -> str:
    provenance = row.provenance
    lines = [
        f"# {key}: {json.dumps(value)}"
        for key, value in provenance.items()
        if key not in ("commands", "dialect") and value
    ]
    for command in provenance.get("commands", ()):
        variables = [f"{name}={shlex.quote(value)}" for name, value in command["env"].items()]
        launcher = [] if row.simulated else command["launcher"]
        lines.append(f"\n# {command['name']} on {command['node']}")
        lines.append(" ".join([*variables, shlex.join([*launcher, *command["argv"]])]))
    return "\n".join(lines) or "No command was recorded."


def section(scope: Scope) -> Section:
    commands = dict.fromkeys(line for run, _ in scope.runs for line in reproduce.commands(run))
    images = dict.fromkeys(row.image for row in scope.asked if row.image)
    points = [(f"{scope.names.full(row)} {at_rows([row])}: {row.id}", _commands(row)) for row in scope.shown]
    blocks: list[Block] = [
        Code("\n".join(commands), "sh"),
        *(Paragraph(f"Image: {image}") for image in images),
        PointCommands(points),
        Paragraph(f"Written by slurm-bench {VERSION}."),
    ]
    return Section("reproduce", "To reproduce it", blocks)
