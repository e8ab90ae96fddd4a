"""This module renders a job's batch script."""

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
"""The file name of the run's copy of the `node/` code."""
_SUPERVISOR = f"../../code/{NODE_ARCHIVE} supervise"


def shell_path(path: str) -> str:
    """Quote a path for a shell, such that a leading ~ is still expanded."""
    return "~/" + shlex.quote(path[2:]) if path.startswith("~/") else shlex.quote(path)


def setup_lines(cluster: ClusterSpec) -> list[str]:
    """Return the shell lines that apply the cluster file's `env` and `setup`."""
    variables = cluster.env.items()
    exports = [f"unset {name}" if value is None else f"export {name}={shell_word(value)}" for name, value in variables]
    if any(map(secret_references.has_reference, cluster.setup)):
        return [*exports, "eval " + secret_references.shell_script("\n".join(cluster.setup))]
    return [*exports, *cluster.setup]


def _masked_setup(cluster: ClusterSpec) -> list[str]:
    """Return the setup lines with a filter on their output, because they could print a secret, as under `set -x`."""
    lines = setup_lines(cluster)
    if not cluster.setup:
        return lines
    secrets = "|".join((*SHELL_PATTERNS, *cluster.secrets))
    body = shipped.template("masked-setup.sh").rstrip().replace("{{ secrets }}", secrets)
    before, _, after = body.partition("\n{{ setup }}\n")
    return [before, *lines, after]


def job_script(name: str, resources: Resources, body: str, program: str = _SUPERVISOR) -> str:
    """Render a job's batch script.

    `body` is the template, with `{{ setup }}` and `{{ supervisor }}` in it. `program` is what Python runs there.
    """
    cluster = resources.cluster
    options = {"job-name": name, "ntasks-per-node": 1, "output": "slurm.log", "export": "ALL", **resources.options}
    parts = {
        "setup": "\n".join(_masked_setup(cluster)),
        "supervisor": f"{shell_path(cluster.python or 'python3')} -I -S {program}",
    }
    return sbatch_script(options, re.sub(r"\{\{ *(setup|supervisor) *\}\}", lambda match: parts[match[1]], body))
