"""Run the prefetch job, which has no GPUs and fills the cluster's cache for the jobs that depend on it."""

import os
import platform
from dataclasses import replace

from slurm_bench.common import files
from slurm_bench.common.diagnosis import causes
from slurm_bench.common.faults import Fault
from slurm_bench.contract.environment import PACKAGE_MARK
from slurm_bench.contract.prefetch import Needs
from slurm_bench.contract.processes import Process
from slurm_bench.contract.results import CheckResult, Progress
from slurm_bench.node.prefetch.cache import Cache
from slurm_bench.node.supervisor.allocation import Allocation

_TIMEOUT_S = 900
"""How long the container check, or the installation of the router's packages, may take."""


def run(allocation: Allocation, needs: Needs) -> None:
    """Fetch all that `needs` lists, with the weights last, and write a finding for each item."""
    cache = Cache(allocation.cache, os.environ)
    findings: list[CheckResult] = []

    def add(finding: CheckResult) -> None:
        findings.append(replace(finding, detail=allocation.mask.text(finding.detail)))
        files.write(allocation.paths.checks, findings)

    def fetch(subset: Needs) -> None:
        for finding in cache.fetch(subset, lambda name: allocation.show(Progress(f"fetching {name}")), has_store=True):
            add(finding)

    def wait_for(subset: Needs) -> None:
        allocation.agents.result(allocation.agents.background(fetch, subset))

    wait_for(replace(needs, weights=[]))
    is_same_architecture = needs.machine in (None, platform.machine())
    for process in needs.processes:  # Before the weights, which may take an hour.
        if process is needs.container_check:
            add(_check_container(allocation, process))
        elif is_same_architecture:
            add(_install_packages(allocation, process))
        mark = cache.completion_mark(process)
        files.write_bytes(files.make_folder(mark.parent) / mark.name, b"")
    wait_for(Needs(weights=needs.weights))


def _install_packages(allocation: Allocation, process: Process) -> CheckResult:
    """Run the process that installs the router's packages. Raise a fault if the installer itself fails."""
    allocation.fetch_images()
    code, lines = allocation.run_to_end(process, _TIMEOUT_S)
    if code == 0:
        versions = ", ".join(f"{name} {version}" for name, version in allocation.packages.items())
        return CheckResult("packages", True, versions, "")
    fault = causes.explain_from_output(Fault("image", "The router's package could not be installed."), lines)
    if any(PACKAGE_MARK in line for line in lines):
        raise fault
    # A setup line may have failed because it needs a GPU, which this job does not have.
    return CheckResult(
        "packages", None, f"not installed: {''.join(lines[-1:])}", "The GPU job will install them itself."
    )


def _check_container(allocation: Allocation, process: Process) -> CheckResult:
    """Check that a container starts and can write to the cache. Raise a fault if it cannot."""
    allocation.fetch_images()
    code, lines = allocation.run_to_end(process, _TIMEOUT_S)
    if code == 0:
        return CheckResult("container", True, "it starts as the cluster file asks, and can write to the cache", "")
    fault = Fault(
        "bad_argument",
        "A container could not start as the cluster file asks, or could not write to the workdir.",
        hint="If the site forbids root, or its disk does, remove `container_root` from the cluster file.",
    )
    explained = causes.explain_from_output(fault, lines)
    raise explained if explained.kind in ("bad_argument", "image", "disk_full") else replace(fault, tail=lines[-3:])
