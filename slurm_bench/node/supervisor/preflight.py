"""Run the checks of `doctor --deep`, which can only be made from inside a job. No weights are loaded."""

from collections.abc import Iterator
from dataclasses import replace

from slurm_bench.common import files
from slurm_bench.common.diagnosis import causes
from slurm_bench.common.faults import Fault
from slurm_bench.contract import agents
from slurm_bench.contract.environment import WORKER_SETUP_MARK
from slurm_bench.contract.plan import PARSED, REFUSED, PreflightPlan
from slurm_bench.contract.processes import Process
from slurm_bench.contract.results import CheckResult
from slurm_bench.node.supervisor.allocation import Allocation
from slurm_bench.node.supervisor.servers.identity import read_mounts
from slurm_bench.node.supervisor.servers.lifecycle import NO_TRAFFIC_CLASS, TRAFFIC_CLASS_HINT
from slurm_bench.node.supervisor.startup import gpus

_TIMEOUT_S = 300
"""How long an engine's flag parser, or a profiler's version command, may run."""


def run(allocation: Allocation, plan: PreflightPlan) -> None:
    """Run every check, and write the findings to the job's folder after each one."""
    findings = []
    for finding in _run_checks(allocation, plan):
        findings.append(replace(finding, fix="") if finding.ok else finding)
        files.write(allocation.paths.checks, findings)


def _run_checks(allocation: Allocation, plan: PreflightPlan) -> Iterator[CheckResult]:
    yield _check_shared_disk(allocation)
    fill = allocation.placeholders
    for index, node in enumerate(fill.nodes):
        if plan.gpus:
            yield _check_gpus(allocation, index, plan.gpus)
        if allocation.plan.fabric.check:
            yield _check_fabric(node, plan.needs_fabric)
        if allocation.plan.fabric.check and allocation.plan.fabric.needs_class:
            yield _check_traffic_class(node)
    fill.ports = dict.fromkeys(plan.ports, 20000)
    fill.nodes = fill.nodes * plan.nodes  # The flags may name any node of the deployment. This node fills in for all.
    allocation.fetch_images()
    allocation.checkouts = read_mounts(allocation.agents, [*plan.parsers, *plan.profilers], must_exist=True)
    for process in plan.profilers:
        yield _check_profiler(allocation, process)
    for process in plan.parsers:
        yield from _check_engine_flags(allocation, process, plan)


def _check_shared_disk(allocation: Allocation) -> CheckResult:
    names = allocation.agents.names
    replies = allocation.agents.ask_all(agents.Exists(str(allocation.paths.plan)))
    missing_on = [names[node] for node, reply in replies.items() if not allocation.agents.result(reply)]
    detail = f"not seen from {', '.join(missing_on)}" if missing_on else f"seen from {', '.join(names)}"
    return CheckResult("shared disk", not missing_on, detail, "Put workdir on a file system that all nodes share.")


def _check_gpus(allocation: Allocation, index: int, wanted: int) -> CheckResult:
    node = allocation.placeholders.nodes[index]
    problems = allocation.gpu_check.read(allocation.placeholders.nodes, {index: range(wanted)})
    if not all(problem.is_minor for problem in problems):
        return CheckResult("GPUs", False, gpus.describe(problems), "Tell the cluster's administrators.")
    allocated = len(node.gpus.visible)
    detail = f"{node.name}: {allocated} of {wanted} allocated, driver {node.driver or 'not found'}"
    return CheckResult(
        "GPUs", allocated >= wanted if allocated else None, detail, "Check gpu_request and gpus_per_node."
    )


def _check_fabric(node: agents.Node, needed: bool) -> CheckResult:
    devices = node.fabric.devices
    detail = f"{node.name}: {devices or 'no active RDMA device'}, interface {node.fabric.interface}"
    fix = "Check ibv_devinfo there. The cluster file can name fabric.devices, or say `fabric: none`."
    return CheckResult("fabric", bool(devices) if devices or needed else None, detail, fix)


def _check_traffic_class(node: agents.Node) -> CheckResult:
    fabric = node.fabric
    if fabric.traffic_class is None:
        return CheckResult("traffic class", None, f"{NO_TRAFFIC_CLASS} on {node.name}", TRAFFIC_CLASS_HINT)
    detail = f"{node.name}: {fabric.traffic_class}, service level {fabric.service_level}"
    return CheckResult("traffic class", True, detail, "")


def _check_profiler(allocation: Allocation, process: Process) -> CheckResult:
    """Check that a worker's image has the profiler, by asking for its version."""
    fix = "Take an image that has it, install it with `setup`, or profile with torch."
    try:
        code, output = allocation.run_to_end(process, _TIMEOUT_S)
    except Fault as fault:
        if fault.kind != "image":
            raise
        return CheckResult(process.name, False, fault.headline, fix)
    lines = [line.strip() for line in output]
    detail = next((line for line in lines if "version" in line), "") if code == 0 else "".join(lines[-1:])
    return CheckResult(process.name, None if code is None else code == 0, detail, fix)


def _check_engine_flags(allocation: Allocation, process: Process, plan: PreflightPlan) -> Iterator[CheckResult]:
    """Check that the engine parses a worker's flags, and that it can build its configuration from them."""
    code, lines = allocation.run_to_end(process, _TIMEOUT_S)
    name = f"flags of {process.name}"
    if PARSED in lines:
        yield CheckResult(name, True, "the engine's own parser takes them", "")
        name = f"configuration of {process.name}"
    if code is None:
        yield CheckResult(name, None, f"the engine did not finish in {_TIMEOUT_S} s", "")
    elif code == 0:
        yield CheckResult(name, True, "the engine builds it", "")
    else:
        yield _explain_failure(name, lines, plan)


def _explain_failure(name: str, lines: list[str], plan: PreflightPlan) -> CheckResult:
    """Return the finding for an engine that exited with an error. It is undecided if the cause is unclear."""
    error = causes.explain_from_output(Fault("unknown", ""), lines, plan.diagnostics.signatures).to_error()
    line = error.line or "".join(lines[-1:])
    if error.kind == "model" or WORKER_SETUP_MARK in line:
        return CheckResult(name, False, line, error.hint)
    fix = "Correct the recipe's args, or choose another image."
    if refusals := [line.removeprefix(REFUSED) for line in lines if line.startswith(REFUSED)]:
        return CheckResult(name, False, refusals[0].partition(" [type=")[0][:500], fix)
    # Once the flags are parsed, a module that is missing may be missing only for this check.
    if error.kind == "unknown" or (PARSED in lines and error.kind == "image"):
        return CheckResult(name, None, line, f"It could not be checked here. {fix}")
    return CheckResult(name, False, line, fix)
