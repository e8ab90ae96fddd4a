"""`doctor --deep`: what can only be checked from inside a job. It loads no weights."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from slurm_bench.common import files
from slurm_bench.common.diagnosis import causes
from slurm_bench.common.faults import Fault
from slurm_bench.contract import agents
from slurm_bench.contract.environment import WORKER_SETUP_MARK
from slurm_bench.contract.plan import PARSED, REFUSED, PreflightPlan
from slurm_bench.contract.processes import Process
from slurm_bench.contract.results import Finding
from slurm_bench.node.supervisor.allocation import Allocation
from slurm_bench.node.supervisor.servers import mounts
from slurm_bench.node.supervisor.servers.lifecycle import NAME_THE_CLASS, NO_CLASS

_PATIENCE_S = 300


def run(allocation: Allocation, wanted: PreflightPlan) -> None:
    found = []
    for finding in _findings(allocation, wanted):
        found.append(replace(finding, fix="") if finding.ok else finding)
        files.write(allocation.paths.checks, found)


def _findings(allocation: Allocation, wanted: PreflightPlan) -> Iterator[Finding]:
    yield _shared_disk(allocation)
    fill = allocation.placeholders
    for node in fill.nodes:
        if wanted.gpus:
            yield _gpus(node, wanted.gpus)
        if allocation.plan.fabric.check:
            yield _fabric(node, wanted.needs_fabric)
        if allocation.plan.fabric.check and allocation.plan.fabric.needs_class:
            yield _traffic_class(node)
    fill.ports = dict.fromkeys(wanted.ports, 20000)
    fill.nodes = fill.nodes * wanted.nodes  # Every address in the flags is this node's.
    allocation.fetch_images()
    allocation.checkouts = mounts.read(allocation.agents, [*wanted.parsers, *wanted.profilers], must_exist=True)
    for process in wanted.profilers:
        yield _profiler(allocation, process)
    for process in wanted.parsers:
        yield from _settings(allocation, process, wanted)


def _shared_disk(allocation: Allocation) -> Finding:
    names = allocation.agents.names
    asked = allocation.agents.ask_all(agents.Exists(str(allocation.paths.plan)))
    blind = [names[node] for node, sees in asked.items() if not allocation.agents.result(sees)]
    detail = f"not seen from {', '.join(blind)}" if blind else f"seen from {', '.join(names)}"
    return Finding("shared disk", not blind, detail, "Put workdir on a file system that all nodes share.")


def _gpus(node: agents.Node, wanted: int) -> Finding:
    have = len(node.gpus.visible)
    detail = f"{node.name}: {have} of {wanted} allocated, driver {node.driver or 'not found'}"
    return Finding("GPUs", have >= wanted if have else None, detail, "Check gpu_request and gpus_per_node.")


def _fabric(node: agents.Node, needed: bool) -> Finding:
    devices = node.fabric.devices
    detail = f"{node.name}: {devices or 'no active RDMA device'}, interface {node.fabric.interface}"
    fix = "Check ibv_devinfo there. The cluster file can name fabric.devices, or say `fabric: none`."
    return Finding("fabric", bool(devices) if devices or needed else None, detail, fix)


def _traffic_class(node: agents.Node) -> Finding:
    found = node.fabric
    if found.traffic_class is None:
        return Finding("traffic class", None, f"{NO_CLASS} on {node.name}", NAME_THE_CLASS)
    return Finding(
        "traffic class", True, f"{node.name}: {found.traffic_class}, service level {found.service_level}", ""
    )


def _profiler(allocation: Allocation, process: Process) -> Finding:
    fix = "Take an image that has it, install it with `setup`, or profile with torch."
    try:
        launched, code = allocation.run_to_end(process, _PATIENCE_S)
    except Fault as fault:
        if fault.kind != "image":
            raise
        return Finding(process.name, False, fault.headline, fix)
    lines = [line.strip() for line in allocation.last_words(launched)]
    said = next((line for line in lines if "version" in line), "") if code == 0 else "".join(lines[-1:])
    return Finding(process.name, None if code is None else code == 0, said, fix)


def _settings(allocation: Allocation, process: Process, wanted: PreflightPlan) -> Iterator[Finding]:
    launched, code = allocation.run_to_end(process, _PATIENCE_S)
    lines = allocation.last_words(launched)
    name = f"flags of {process.name}"
    if PARSED in lines:
        yield Finding(name, True, "the engine's own parser takes them", "")
        name = f"configuration of {process.name}"
    if code is None:
        yield Finding(name, None, f"the engine did not finish in {_PATIENCE_S} s", "")
    elif code == 0:
        yield Finding(name, True, "the engine builds it", "")
    else:
        yield _failure(name, lines, wanted)


def _failure(name: str, lines: list[str], wanted: PreflightPlan) -> Finding:
    error = causes.from_output(Fault("unknown", ""), lines, wanted.diagnostics.signatures).to_error()
    line = error.line or "".join(lines[-1:])
    if error.kind == "model" or WORKER_SETUP_MARK in line:
        return Finding(name, False, line, error.hint)
    fix = "Correct the recipe's args, or choose another image."
    if refusals := [line.removeprefix(REFUSED) for line in lines if line.startswith(REFUSED)]:
        return Finding(name, False, refusals[0].partition(" [type=")[0][:500], fix)
    # Once the flags are parsed, a module that is missing may be missing only for this check.
    if error.kind == "unknown" or (PARSED in lines and error.kind == "image"):
        return Finding(name, None, line, f"It could not be checked here. {fix}")
    return Finding(name, False, line, fix)
