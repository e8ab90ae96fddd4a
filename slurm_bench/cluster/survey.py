"""What the login node shows of a cluster, and the cluster file that follows from it."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

from slurm_bench import shipped
from slurm_bench.cluster.connection import connect
from slurm_bench.contract.login import LoginNode, Survey
from slurm_bench.errors import ClusterError, InputError, suggest
from slurm_bench.spec.cluster import ClusterSpec
from slurm_bench.spec.parsing import yamlio
from slurm_bench.spec.values import slurm_seconds
from slurm_bench.stack.hardware import HARDWARE
from slurm_bench.stack.runtimes import RUNTIMES


@dataclass(frozen=True)
class Partition:
    name: str
    default: bool
    nodes: int
    cpus: int
    memory_mb: int
    gpus: int
    description: str
    """Its GRES and features."""
    limit_s: float


def survey(cluster: ClusterSpec, paths: Sequence[str] = ()) -> LoginNode:
    programs = ["rsync", *(runtime.program for runtime in RUNTIMES.values() if runtime.program)]
    python = cluster.python or "python3"
    with_sudo = cluster.runtime if cluster.sudo else None
    return connect(cluster).call(Survey(cluster.workdir, python, programs, list(paths), with_sudo))


def partitions(sinfo: str) -> list[Partition]:
    found = []
    for row in (line.split("|") for line in sinfo.splitlines() if line.count("|") == 6):
        name, nodes, cpus, memory, gres, limit, features = row
        gpus = sum(int(n) for n in re.findall(r"\bgpu:(?:[^:,(]+:)?(\d+)(?=[,(]|$)", gres))
        seconds = slurm_seconds(limit) or math.inf
        count, cores, memory_mb = (int(number.rstrip("+")) for number in (nodes, cpus, memory))
        about = f"{gres} {features}".lower()
        found.append(Partition(name.rstrip("*"), name.endswith("*"), count, cores, memory_mb, gpus, about, seconds))
    return found


def describe(cluster: ClusterSpec) -> str:
    """The text of a cluster file: what `cluster` says, and what the login node shows of the rest."""
    seen = survey(cluster)
    if not seen.sinfo.ok:
        raise ClusterError(
            f"sinfo failed on {seen.host}: {seen.sinfo.text}.\n  Run this on a login node, or give --ssh HOST."
        )
    known = partitions(seen.sinfo.text)
    candidates = [partition for partition in known if cluster.partition in (None, partition.name)]
    if not candidates:
        raise InputError(
            f"There is no partition {cluster.partition}. {suggest(cluster.partition, {p.name for p in known})}"
        )
    chosen = max(candidates, key=lambda partition: (partition.gpus > 0, partition.default, partition.nodes))
    hardware = next(
        (name for name in sorted(HARDWARE, key=len, reverse=True) if name != "cpu" and name in chosen.description), None
    )
    runtimes = [
        name for name, runtime in RUNTIMES.items() if name != "pyxis" and seen.programs.get(runtime.program or "")
    ]
    accounts = seen.accounts.text.split() if seen.accounts.ok else []
    found = {
        "partition": chosen.name,
        "account": accounts[0] if len(set(accounts)) == 1 else None,
        "time": f"{int(chosen.limit_s // 60)}m" if chosen.limit_s < cluster.time else None,
        "hardware": hardware,
        "gpus_per_node": chosen.gpus or None,
        "gpu_request": None if chosen.gpus else "none",
        "cpus_per_gpu": max(1, chosen.cpus // (chosen.gpus or 8)),
        "memory_gb_per_gpu": int(0.9 * chosen.memory_mb / 1024 / (chosen.gpus or 8)) or None,
        "runtime": "pyxis" if seen.pyxis else next(iter(runtimes), "none"),
    }
    given = {"name": cluster.name, **cluster.to_dict(), "workdir": cluster.workdir}
    settings = {name: value for name, value in {**given, **found, **given}.items() if value is not None}
    todo = "" if hardware else f"# sinfo does not name the GPUs. Add `hardware:`, one of {', '.join(HARDWARE)}.\n"
    return shipped.template("cluster.yaml").replace("{{ settings }}\n", yamlio.dump(settings) + todo)
