"""The batch script of a job."""

from __future__ import annotations

import math
import re
import shlex
from collections.abc import Sequence
from typing import Any

from slurm_bench.errors import FieldError
from slurm_bench.plan.processes import Site
from slurm_bench.submitit_adapter import sbatch_script
from slurm_bench.version import VERSION

CODE = f"node-{VERSION}.pyz"
"""The run's own copy of `node/`."""
_OWNED = {
    **dict.fromkeys(("nodes", "ntasks", "ntasks-per-node", "array"), "The layout comes from the recipe."),
    **dict.fromkeys(("output", "error", "chdir", "export", "wrap", "wait"), "The job needs its own value."),
}


def check_options(options: dict[str, Any]) -> None:
    for name, value in options.items():
        if name in _OWNED:
            raise FieldError(("options", name), f"is set by the planner. {_OWNED[name]}")
        if name.startswith("-") or len(name) == 1:
            raise FieldError(("options", name), "is a short option. Write its long name.")
        if isinstance(value, dict) or re.search(r"[\x00-\x1f]", "".join(map(str, _values(value)))):
            raise FieldError(("options", name), "must be one line of text, since it goes on an #SBATCH line.")


def shell_path(path: str) -> str:
    """Quoted for a shell, which still expands a leading ~."""
    return "~/" + shlex.quote(path[2:]) if path.startswith("~/") else shlex.quote(path)


def _values(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def job_script(
    name: str, nodes: int, gpus_per_node: int, time_s: float | None, site: Site, body: str, avoid: Sequence[str] = ()
) -> str:
    cluster = site.cluster
    gpus = 0 if site.rehearse else gpus_per_node
    whole_nodes = cluster.exclusive and not site.rehearse
    request = ":".join(filter(None, (cluster.gpu_type, str(gpus)))) if gpus else None
    options: dict[str, Any] = {
        "job-name": name,
        "partition": cluster.partition,
        "account": cluster.account,
        "nodes": nodes,
        "ntasks-per-node": 1,
        "cpus-per-task": None if whole_nodes else 2 if site.rehearse else cluster.cpus_per_gpu * max(gpus, 1),
        "gres": f"gpu:{request}" if request and cluster.gpu_request == "gres" else None,
        "gpus-per-node": request if cluster.gpu_request == "gpus-per-node" else None,
        "mem": "0"
        if whole_nodes
        else f"{cluster.memory_gb_per_gpu * max(gpus, 1)}G"
        if cluster.memory_gb_per_gpu
        else None,
        "exclusive": whole_nodes or None,
        "time": math.ceil(cluster.time / 60),
        "output": "slurm.log",
        "open-mode": "append",
        "export": "ALL",
    }
    for option, value in cluster.options.items():
        if not (site.rehearse and option.startswith(("gres", "gpus", "mem-per-gpu", "cpus-per-gpu"))):
            options[option] = (value or None) if isinstance(value, bool | None) else ",".join(map(str, _values(value)))
    if cluster.options.get("mem-per-cpu") or cluster.options.get("mem-per-gpu"):
        options["mem"] = None  # sbatch takes only one of the three.
    if cluster.options.get("cpus-per-gpu") and not site.rehearse:
        options["cpus-per-task"] = None
    if time_s:
        options["time"] = math.ceil(time_s / 60)
    if avoid:
        options["exclude"] = ",".join(filter(None, (options.get("exclude"), *avoid)))
    exports = [f"unset {k}" if v is None else f"export {k}={shlex.quote(v)}" for k, v in cluster.env.items()]
    blanks = {
        "setup": "\n".join([*exports, *cluster.setup]),
        "supervisor": f"{shell_path(cluster.python or 'python3')} -I -S ../../code/{CODE} supervise",
    }
    return sbatch_script(options, re.sub(r"\{\{ *(setup|supervisor) *\}\}", lambda match: blanks[match[1]], body))
