"""Run the prefetch job, which has no GPUs and fills the cluster's cache for the jobs that depend on it."""

import os
import platform
from dataclasses import replace

from slurm_bench.common import files
from slurm_bench.common.diagnosis import causes
from slurm_bench.common.faults import Fault
from slurm_bench.contract.environment import PACKAGE_MARK
from slurm_bench.contract.placeholders import SCRATCH
from slurm_bench.contract.prefetch import TRIAL_FILE, Needs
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
        if is_same_architecture:  # Otherwise this node cannot run the image.
            run_process = _check_container if process is needs.container_check else _install_packages
            add(run_process(allocation, process))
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


def _check_temporary_folder(folder: str) -> None:
    """Raise a fault unless the job sees the file that the container check wrote into its temporary folder."""
    if not os.path.exists(os.path.join(folder, TRIAL_FILE)):
        headline = f"A container cannot write to the job's temporary folder, {folder}."
        hint = (
            "Docker's daemon cannot mount a folder that is private to a job. Set TMPDIR in the cluster file's `env` "
            "to a folder on the nodes that is not, with a path of at most 24 characters, and add it to `mounts`."
        )
        raise Fault("bad_argument", headline, hint=hint)


def _check_container(allocation: Allocation, process: Process) -> CheckResult:
    """Check that a container starts and can write to the cache and the temporary folder. Raise a fault if not."""
    allocation.fetch_images()
    code, lines = allocation.run_to_end(process, _TIMEOUT_S)
    if code == 0:
        _check_temporary_folder(allocation.placeholders.text(SCRATCH))
        return CheckResult("container", True, "it starts as the cluster file asks, and can write to the cache", "")
    fault = Fault(
        "bad_argument",
        "A container could not start as the cluster file asks, or could not write to the workdir.",
        hint="If the site forbids root, or its disk does, remove `container_root` from the cluster file. "
        "Under Docker or `sudo`, root must also be able to enter every folder above the workdir.",
    )
    explained = causes.explain_from_output(fault, lines)
    raise explained if explained.kind in ("bad_argument", "image", "disk_full") else replace(fault, tail=lines[-3:])
