"""The batch script of a job."""

from __future__ import annotations

import math
import re
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from slurm_bench import shipped
from slurm_bench.contract import secret_references
from slurm_bench.contract.ids import digest_of
from slurm_bench.contract.secret_references import shell_word
from slurm_bench.contract.secret_rule import SHELL_PATTERNS
from slurm_bench.errors import FieldError
from slurm_bench.plan.site import Site
from slurm_bench.spec.cluster import ClusterSpec
from slurm_bench.submitit_adapter import sbatch_script
from slurm_bench.version import VERSION

CODE = f"node-{VERSION}.pyz"
"""The run's own copy of `node/`."""
_OWNED = {
    **dict.fromkeys(("nodes", "ntasks", "ntasks-per-node", "array"), "The layout comes from the recipe."),
    **dict.fromkeys(("output", "error", "chdir", "export", "wrap", "wait"), "The job needs its own value."),
}


def check_options(options: Mapping[str, Any], field: str) -> None:
    for name, value in options.items():
        if name in _OWNED:
            raise FieldError((field, name), f"is set by the planner. {_OWNED[name]}")
        if name.startswith("-") or len(name) == 1:
            raise FieldError((field, name), "is a short option. Write its long name.")
        if isinstance(value, dict) or re.search(r"[\x00-\x1f]", "".join(map(str, _values(value)))):
            raise FieldError((field, name), "must be one line of text, since it goes on an #SBATCH line.")


def shape_of(script: str) -> str:
    """Equal for the jobs that ask Slurm for the same."""
    return digest_of(re.findall(r"^#SBATCH --(?!job-name).*", script, re.MULTILINE))


def shell_path(path: str) -> str:
    """Quoted for a shell, which still expands a leading ~."""
    return "~/" + shlex.quote(path[2:]) if path.startswith("~/") else shlex.quote(path)


def _values(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def resources(cluster: ClusterSpec, gpus: int) -> dict[str, Any]:
    """What to ask of each node for that many GPUs."""
    options: dict[str, Any] = {}
    if gpus:
        request = f"{cluster.gpu_type}:{gpus}" if cluster.gpu_type else str(gpus)
        if cluster.gpu_request == "gres":
            options["gres"] = f"gpu:{request}"
        elif cluster.gpu_request == "gpus-per-node":
            options["gpus-per-node"] = request
    if cluster.exclusive:
        options |= {"exclusive": True, "mem": "0"}
    else:
        options["cpus-per-task"] = cluster.cpus_per_gpu * max(gpus, 1)
        if cluster.memory_gb_per_gpu:
            options["mem"] = f"{cluster.memory_gb_per_gpu * max(gpus, 1)}G"
    return options


def site_options(cluster: ClusterSpec, asked: dict[str, Any]) -> dict[str, Any]:
    """The options that the cluster file gives, laid over `asked`. None leaves one out."""
    options = {"partition": cluster.partition, "account": cluster.account, "time": minutes(cluster.time), **asked}
    for name, value in cluster.options.items():
        if isinstance(value, bool | None):
            options[name] = value or None
        else:
            options[name] = ",".join(map(str, _values(value)))
    if options.get("mem-per-cpu") or options.get("mem-per-gpu"):
        options["mem"] = None  # sbatch takes only one of the three.
    if options.get("cpus-per-gpu"):
        options["cpus-per-task"] = None
    return options


def setup_lines(cluster: ClusterSpec) -> list[str]:
    variables = cluster.env.items()
    exports = [f"unset {name}" if value is None else f"export {name}={shell_word(value)}" for name, value in variables]
    if any(map(secret_references.is_in, cluster.setup)):
        return [*exports, "eval " + secret_references.shell_script("\n".join(cluster.setup))]
    return [*exports, *cluster.setup]


def minutes(seconds: float) -> int:
    return math.ceil(seconds / 60)


def without_gpus(cluster: ClusterSpec) -> ClusterSpec:
    """For a job that takes a part of each node, and no GPU."""
    for_gpus = ("gres", "gpus", "mem-per-gpu", "cpus-per-gpu", "segment")
    options = {name: value for name, value in cluster.options.items() if not name.startswith(for_gpus)}
    return cluster.model_copy(update={"exclusive": False, "segment": False, "gpu_request": "none", "options": options})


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


def job_script(
    name: str, nodes: int, gpus_per_node: int, time_s: float | None, site: Site, body: str, avoid: Sequence[str] = ()
) -> str:
    cluster = without_gpus(site.cluster).model_copy(update={"cpus_per_gpu": 2}) if site.rehearse else site.cluster
    ours = {"job-name": name, "nodes": nodes, "ntasks-per-node": 1, "output": "slurm.log", "export": "ALL"}
    if cluster.segment:
        ours["segment"] = nodes
    options = site_options(cluster, ours | resources(cluster, 0 if site.rehearse else gpus_per_node))
    if time_s:
        options["time"] = minutes(time_s)
    if avoid:
        options["exclude"] = ",".join(filter(None, (options.get("exclude"), *avoid)))
    parts = {
        "setup": "\n".join(_masked_setup(cluster)),
        "supervisor": f"{shell_path(cluster.python or 'python3')} -I -S ../../code/{CODE} supervise",
    }
    return sbatch_script(options, re.sub(r"\{\{ *(setup|supervisor) *\}\}", lambda match: parts[match[1]], body))
