"""Inspect a cluster from its login node, for `doctor`, and derive a cluster file from the findings, for `init`."""

import logging
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

from slurm_bench import shipped
from slurm_bench.cluster.connection import connect
from slurm_bench.contract.login import LoginNode, SurveyLoginNode
from slurm_bench.errors import ClusterError, InputError, suggest
from slurm_bench.spec.cluster import ClusterSpec
from slurm_bench.spec.parsing import yamlio
from slurm_bench.spec.values import slurm_seconds
from slurm_bench.stack.hardware import HARDWARE
from slurm_bench.stack.runtimes import RUNTIMES

log = logging.getLogger("slurm_bench")


@dataclass(frozen=True)
class Partition:
    """One row of sinfo: a partition's nodes of one kind. CPUs, memory and GPUs are those of a single node."""

    name: str
    default: bool
    nodes: int
    cpus: int
    memory_mb: int
    gpus: int
    description: str
    """The nodes' GRES and features, in lower case."""
    limit_s: float


def survey(cluster: ClusterSpec, paths: Sequence[str] = ()) -> LoginNode:
    """Ask the login node about Slurm, the workdir and the installed programs, and whether `paths` exist."""
    programs = ["rsync", *(runtime.program for runtime in RUNTIMES.values() if runtime.program)]
    python = cluster.python or "python3"
    with_sudo = cluster.runtime if cluster.sudo else None
    return connect(cluster).call(SurveyLoginNode(cluster.workdir, python, programs, list(paths), with_sudo))


def partitions(sinfo: str) -> list[Partition]:
    """Parse the output of sinfo that `survey` returns."""
    return [_parse_partition(line) for line in sinfo.splitlines() if line.count("|") == 6]


def _parse_partition(line: str) -> Partition:
    name, nodes, cpus, memory, gres, limit, features = line.split("|")
    gpus = sum(int(n) for n in re.findall(r"\bgpu:(?:[^:,(]+:)?(\d+)(?=[,(]|$)", gres))
    limit_s = slurm_seconds(limit) or math.inf
    node_count, cores, memory_mb = (int(number.rstrip("+")) for number in (nodes, cpus, memory))
    description = f"{gres} {features}".lower()
    return Partition(name.rstrip("*"), name.endswith("*"), node_count, cores, memory_mb, gpus, description, limit_s)


def _detect_hardware(description: str, architectures: set[str | None]) -> str | None:
    """Return the GPU type that the nodes' GRES or features name, unless that type comes with another kind of CPU."""
    cpus = {"arm64" if name == "aarch64" else "amd64" for name in architectures if name}
    named = [name for name in HARDWARE if name != "cpu" and name in description]
    possible = [name for name in named if not cpus or HARDWARE[name].cpu in cpus]
    return max(possible, key=len, default=None)  # The longest name, because "gb200" contains "b200".


def render_cluster_file(cluster: ClusterSpec) -> str:
    """Return the text of a cluster file, with the settings of `cluster` and the rest detected on the login node."""
    login = survey(cluster)
    if not login.sinfo.ok:
        raise ClusterError(
            f"sinfo failed on {login.host}: {login.sinfo.text}.\n  Run this on a login node, or give --ssh HOST."
        )
    if login.workdir.problem:
        log.warning("%s", login.workdir.problem)
    known = partitions(login.sinfo.text)
    candidates = [partition for partition in known if cluster.partition in (None, partition.name)]
    if not candidates:
        suggestion = suggest(cluster.partition, {partition.name for partition in known})
        raise InputError(f"There is no partition {cluster.partition}. {suggestion}")
    chosen = max(candidates, key=lambda partition: (partition.gpus > 0, partition.default, partition.nodes))
    size = (chosen.name, chosen.cpus, chosen.memory_mb)
    kinds = [kind for kind in login.node_kinds if (kind.partition, kind.cpus, kind.memory_mb) == size]
    cpus = min((kind.usable_cpus for kind in kinds), default=chosen.cpus)
    memory_mb = min((kind.usable_memory_mb for kind in kinds), default=chosen.memory_mb)
    hardware = _detect_hardware(chosen.description, {kind.architecture for kind in kinds})
    installed = (name for name, runtime in RUNTIMES.items() if login.programs.get(runtime.program or ""))
    runtime = next((name for name in installed if name != "pyxis"), "none")
    accounts = login.accounts.text.split() if login.accounts.ok else []
    detected = {
        "partition": chosen.name,
        "account": accounts[0] if len(set(accounts)) == 1 else None,
        "time": f"{int(chosen.limit_s // 60)}m" if chosen.limit_s < cluster.time else None,
        "nodes": sum(partition.nodes for partition in known if partition.name == chosen.name),
        "hardware": hardware,
        "gpus_per_node": chosen.gpus or None,
        "gpu_request": None if chosen.gpus else "none",
        "cpus_per_gpu": max(1, cpus // (chosen.gpus or 8)),
        "memory_gb_per_gpu": int(0.9 * memory_mb / 1024 / (chosen.gpus or 8)) or None,
        "runtime": "pyxis" if login.pyxis else runtime,
    }
    given = {"name": cluster.name, **cluster.to_dict(), "workdir": cluster.workdir}
    # The given settings come first in the file, and also override the detected ones.
    settings = {name: value for name, value in {**given, **detected, **given}.items() if value is not None}
    todo = "" if hardware else f"# sinfo does not name the GPUs. Add `hardware:`, one of {', '.join(HARDWARE)}.\n"
    return shipped.template("cluster.yaml").replace("{{ settings }}\n", yamlio.dump(settings) + todo)
