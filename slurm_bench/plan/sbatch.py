"""The batch script of a job."""

from __future__ import annotations

import re
import shlex

from slurm_bench import shipped
from slurm_bench.contract import secret_references
from slurm_bench.contract.secret_references import shell_word
from slurm_bench.contract.secret_rule import SHELL_PATTERNS
from slurm_bench.plan.resources import Resources
from slurm_bench.spec.cluster import ClusterSpec
from slurm_bench.submitit_adapter import sbatch_script
from slurm_bench.version import VERSION

NODE_ARCHIVE = f"node-{VERSION}.pyz"
"""The run's own copy of `node/`."""


def shell_path(path: str) -> str:
    """Quoted for a shell, which still expands a leading ~."""
    return "~/" + shlex.quote(path[2:]) if path.startswith("~/") else shlex.quote(path)


def setup_lines(cluster: ClusterSpec) -> list[str]:
    variables = cluster.env.items()
    exports = [f"unset {name}" if value is None else f"export {name}={shell_word(value)}" for name, value in variables]
    if any(map(secret_references.is_in, cluster.setup)):
        return [*exports, "eval " + secret_references.shell_script("\n".join(cluster.setup))]
    return [*exports, *cluster.setup]


def _masked_setup(cluster: ClusterSpec) -> list[str]:
    """The user's lines could print a secret, as under `set -x`, so their output goes through a filter."""
    lines = setup_lines(cluster)
    if not cluster.setup:
        return lines
    body = (
        shipped.template("masked-setup.sh")
        .rstrip()
        .replace("{{ secrets }}", "|".join((*SHELL_PATTERNS, *cluster.secrets)))
    )
    before, _, after = body.partition("\n{{ setup }}\n")
    return [before, *lines, after]


def job_script(name: str, resources: Resources, body: str) -> str:
    """Render a job's batch script. `body` is the template, with `{{ setup }}` and `{{ supervisor }}` in it."""
    cluster = resources.cluster
    options = {"job-name": name, "ntasks-per-node": 1, "output": "slurm.log", "export": "ALL", **resources.options}
    parts = {
        "setup": "\n".join(_masked_setup(cluster)),
        "supervisor": f"{shell_path(cluster.python or 'python3')} -I -S ../../code/{NODE_ARCHIVE} supervise",
    }
    return sbatch_script(options, re.sub(r"\{\{ *(setup|supervisor) *\}\}", lambda match: parts[match[1]], body))
