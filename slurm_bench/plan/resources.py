"""This module works out what a job asks the scheduler for. `sbatch.py` renders it as #SBATCH lines."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from slurm_bench.contract.ids import digest_of
from slurm_bench.plan.sbatch_options import as_text
from slurm_bench.spec.cluster import ClusterSpec, Hardware
from slurm_bench.spec.values import slurm_seconds
from slurm_bench.stack.hardware import find_hardware


@dataclass(frozen=True)
class Resources:
    cluster: ClusterSpec
    """The cluster file, which says how the site wants GPUs, cores and memory to be requested."""
    hardware_name: str | None = None
    nodes: int = 1
    gpus_per_node: int = 0
    """The number of GPUs that the job uses on its fullest node."""
    time_s: float | None = None
    """The recipe's time limit. With None, the cluster file's applies."""
    avoided_nodes: Sequence[str] = ()

    @property
    def hardware(self) -> Hardware | None:
        return find_hardware(self.hardware_name, self.cluster) if self.hardware_name else None

    @property
    def vendor(self) -> str:
        return self.hardware.vendor if self.hardware else "none"

    @property
    def _requested_gpus_per_node(self) -> int:
        return self.hardware.gpus_per_node if self.hardware and self.cluster.exclusive else self.gpus_per_node

    @property
    def gpus_held(self) -> int:
        """The GPUs that the job holds, whether or not a worker uses them. Every cost counts these."""
        return 0 if self.vendor == "none" else self.nodes * self._requested_gpus_per_node

    def without_gpus(self, **cluster_fields: object) -> Resources:
        """Return the same nodes without their GPUs, shared with other jobs. `cluster_fields` replace the cluster's."""
        for_gpus = ("gres", "gpus", "mem-per-gpu", "cpus-per-gpu", "segment")
        options = {name: value for name, value in self.cluster.options.items() if not name.startswith(for_gpus)}
        changes = {"exclusive": False, "segment": False, "gpu_request": "none", "options": options, **cluster_fields}
        return replace(self, cluster=self.cluster.model_copy(update=changes), gpus_per_node=0)

    def _per_node_options(self) -> dict[str, Any]:
        cluster, gpus = self.cluster, self._requested_gpus_per_node
        options: dict[str, Any] = {}
        request = f"{cluster.gpu_type}:{gpus}" if cluster.gpu_type else str(gpus)
        if gpus and cluster.gpu_request == "gres":
            options["gres"] = f"gpu:{request}"
        elif gpus and cluster.gpu_request == "gpus-per-node":
            options["gpus-per-node"] = request
        if cluster.exclusive:
            return options | {"exclusive": True, "mem": "0"}
        options["cpus-per-task"] = cluster.cpus_per_gpu * max(gpus, 1)
        if cluster.memory_gb_per_gpu:
            options["mem"] = f"{cluster.memory_gb_per_gpu * max(gpus, 1)}G"
        return options

    @cached_property
    def options(self) -> dict[str, Any]:
        """The options of sbatch, by their long names. The cluster file's own `options` replace the computed ones."""
        cluster = self.cluster
        options = {"partition": cluster.partition, "account": cluster.account, "time": minutes(cluster.time)}
        options |= {"nodes": self.nodes, "segment": self.nodes if cluster.segment else None, **self._per_node_options()}
        gpu_request = options.get("gres")
        for name, value in cluster.options.items():
            options[name] = (value or None) if isinstance(value, bool | None) else as_text(value)
        if gpu_request and isinstance(options["gres"], str) and "gpu" not in options["gres"]:
            options["gres"] = f"{gpu_request},{options['gres']}"  # Other resources must not replace the GPUs.
        if options.get("mem-per-cpu") or options.get("mem-per-gpu"):
            options["mem"] = None  # sbatch takes only one of the three.
        if options.get("cpus-per-gpu"):
            options["cpus-per-task"] = None
        if self.time_s:
            options["time"] = minutes(self.time_s)
        if self.avoided_nodes:
            options["exclude"] = ",".join(map(str, filter(None, (options.get("exclude"), *self.avoided_nodes))))
        return options

    @property
    def option_names(self) -> list[str]:
        return [name for name, value in self.options.items() if value is not None]

    @property
    def key(self) -> str:
        """A hash that is equal for jobs with the same sbatch options."""
        return digest_of(self.options)

    @property
    def time_limit_s(self) -> float:
        """The time limit that Slurm is given. It is infinite if the cluster file removes the limit."""
        return slurm_seconds(str(self.options.get("time") or 0)) or math.inf


def minutes(seconds: float) -> int:
    return math.ceil(seconds / 60)
