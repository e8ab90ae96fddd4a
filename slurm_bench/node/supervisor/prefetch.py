"""The job without GPUs that fills the cache for those that wait on it."""

from __future__ import annotations

import os
import platform
from dataclasses import replace

from slurm_bench.common import files
from slurm_bench.common.diagnosis import causes
from slurm_bench.common.faults import Fault
from slurm_bench.contract.environment import PACKAGE_MARK
from slurm_bench.contract.prefetch import Needs
from slurm_bench.contract.processes import Process
from slurm_bench.contract.results import Finding, Progress
from slurm_bench.node.prefetch.cache import Cache
from slurm_bench.node.supervisor.allocation import Allocation

_TRIAL_S = 900


def run(allocation: Allocation, needs: Needs) -> None:
    cache = Cache(allocation.cache, os.environ)
    found: list[Finding] = []

    def add(finding: Finding) -> None:
        found.append(replace(finding, detail=allocation.mask.text(finding.detail)))
        files.write(allocation.paths.checks, found)

    def fetch(some: Needs) -> None:
        for finding in cache.fetch(some, lambda name: allocation.show(Progress(f"fetching {name}")), has_store=True):
            add(finding)

    def wait_for(some: Needs) -> None:
        allocation.agents.result(allocation.agents.background(fetch, some))

    wait_for(replace(needs, weights=[]))
    fits = needs.machine in (None, platform.machine())
    for process in needs.processes:  # Before the weights, which may take an hour.
        if process is needs.container_check:
            add(_try(allocation, process))
        elif fits:
            add(_install(allocation, process))
        mark = cache.done_mark(process)
        files.write_bytes(files.make_folder(mark.parent) / mark.name, b"")
    wait_for(Needs(weights=needs.weights))


def _install(allocation: Allocation, process: Process) -> Finding:
    allocation.fetch_images()
    launched, code = allocation.run_to_end(process, _TRIAL_S)
    lines = allocation.last_words(launched)
    if code == 0:
        return Finding(
            "packages", True, ", ".join(f"{name} {version}" for name, version in allocation.packages.items()), ""
        )
    fault = causes.from_output(Fault("image", "The router's package could not be installed."), lines)
    if any(PACKAGE_MARK in line for line in lines):
        raise fault
    # A setup line may need a GPU.
    return Finding("packages", None, f"not installed: {''.join(lines[-1:])}", "The GPU job will install them itself.")


def _try(allocation: Allocation, trial: Process) -> Finding:
    allocation.fetch_images()
    launched, code = allocation.run_to_end(trial, _TRIAL_S)
    lines = allocation.last_words(launched)
    if code == 0:
        return Finding("container", True, "it starts as the cluster file asks, and can write to the cache", "")
    fault = Fault(
        "bad_argument",
        "A container could not start as the cluster file asks, or could not write to the workdir.",
        hint="If the site forbids root, or its disk does, remove `container_root` from the cluster file.",
    )
    explained = causes.from_output(fault, lines)
    raise explained if explained.kind in ("bad_argument", "image", "disk_full") else replace(fault, tail=lines[-3:])
