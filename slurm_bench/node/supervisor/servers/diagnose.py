"""Diagnose a fault of the servers from their logs, and save the logs and the nodes' state for the user."""

from __future__ import annotations

import contextlib
import signal
import time
from collections.abc import Iterable
from dataclasses import replace

from slurm_bench.common import files
from slurm_bench.common.diagnosis import causes
from slurm_bench.common.diagnosis.causes import Cause
from slurm_bench.common.faults import Fault
from slurm_bench.contract import agents
from slurm_bench.contract.diagnostics import KILLED
from slurm_bench.contract.environment import WORKER_SETUP_MARK
from slurm_bench.node.supervisor.nodes.agents import ServerExited
from slurm_bench.node.supervisor.servers.lifecycle import Logs, Servers, is_informative

_HEADLINES = {
    "out_of_memory": "ran out of memory",
    "bad_argument": "refused its settings",
    "model": "could not load the model",
    "fabric": "hit a fabric error",
    "disk_full": "ran out of disk space",
}
"""What a fault's headline says of the process, for the kinds of fault that a log can show."""


def describe_exit(code: int | None) -> str:
    """Return a phrase such as `exited with code 1`. None is for a process that logged a fatal error."""
    if code is None:
        return "reported a fatal error"
    with contextlib.suppress(ValueError):
        return f"was ended by {signal.Signals(-code).name}"
    return f"exited with code {code}"


def diagnose(servers: Servers, symptom: Fault | ServerExited) -> Fault:
    """Return the fault to report for a symptom, with the process that caused it and the evidence from its log.

    A fault that names no server is already complete, and the logs are not read for it.
    """
    code = None
    if isinstance(symptom, ServerExited):
        code = symptom.code
        symptom = Fault("server_crash", describe_exit(symptom.code), process=symptom.name)
    if symptom.process not in servers.processes:
        return _unblame_shared_disk(servers, symptom)
    age_s = time.monotonic() - servers.began
    stuck = symptom.kind in ("stall", "startup_timeout")
    snapshots = servers.agents.ask_all(agents.DumpNodeState(servers.allocation.plan.vendor, stacks=stuck))
    logs = servers.latest_logs(timeout_s=2)
    cause = _find_cause(servers, symptom, code, _recent_lines(servers, logs))
    _save_diagnostics(servers, logs, servers.agents.gather(snapshots, 1 if symptom.kind == "server_crash" else 12))
    fault = _with_evidence(_attribute_cause(servers, symptom, cause, age_s), cause, logs)
    if not cause:
        fault.hint = symptom.hint
    if symptom.kind == "server_crash" and not (cause and cause.is_known):
        fault.headline += " The cause is not known."
        fault.hint = KILLED if code == -signal.SIGKILL and not cause else fault.hint
    if not servers.processes[fault.process or ""].spans:
        return _unblame_shared_disk(servers, fault)
    if fault.blames_node:  # The process spans several nodes, and the log line may be from any of them.
        hint = "Read the log. No node is avoided, as it does not show which is at fault."
        return replace(fault, blames_node=False, hint=hint)
    return fault


def _unblame_shared_disk(servers: Servers, fault: Fault) -> Fault:
    """Return the fault without blame on its node, if the disk that is full is the shared workdir.

    The workdir is shared even where its path looks like a node's local disk.
    """
    shared = (servers.allocation.run.root, servers.allocation.cache)
    if fault.kind == "disk_full" and any(str(folder) in (fault.line or "") for folder in shared):
        return replace(fault, blames_node=False, hint=None)
    return fault


def blame_failed_transfer(servers: Servers, fault: Fault, responses: Iterable[str], failures: float | None) -> Fault:
    """Return a `fabric` fault if failed KV transfers explain the failed requests, and else `fault`.

    The evidence may be in the logs of the servers, which are still running, in the error `responses` that the client
    got, or in the engines' count of transfer `failures`.
    """
    signatures = servers.session.diagnostics.signatures
    logged = causes.failed_transfer(_recent_lines(servers, servers.latest_logs(timeout_s=2)), signatures)
    in_response = causes.failed_transfer([(0, "", response) for response in responses], signatures)
    if not (logged or in_response or failures):
        return fault
    fault = Fault("fabric", f"KV transfers failed. {fault.headline}")
    if not logged:
        return fault
    return logged.explain(servers.allocation.attribute(fault, servers.processes[logged.process]))


def _recent_lines(servers: Servers, logs: Logs) -> list[causes.Line]:
    """Return the lines that the servers have logged since `logs_since`."""
    since_s = time.monotonic() - servers.logs_since
    lines = [(name, line) for name in servers.processes for line in logs.get(name, ())]
    return [(-line.age_s, name, line.text) for name, line in lines if line.age_s <= since_s]


def _find_cause(servers: Servers, symptom: Fault, code: int | None, lines: list[causes.Line]) -> Cause | None:
    """Return the log line that explains the symptom, if any. `code` is the exit code of a server that died."""
    signatures, died = servers.session.diagnostics.signatures, symptom.kind == "server_crash"
    if symptom.kind == "stall" and servers.processes[symptom.process or ""].role == "router":
        lines = [line for line in lines if line[1] == symptom.process]  # The workers only wait for the router.
    cause = causes.first_cause(lines, signatures, symptom.process, died, code)
    if died or (cause and cause.is_known and not cause.signature.echo):
        return cause
    # A server that still runs may well have survived an exception.
    return causes.failed_transfer(lines, signatures) or (cause if cause and cause.is_known else None)


def _attribute_cause(servers: Servers, symptom: Fault, cause: Cause | None, age_s: float) -> Fault:
    """Return a fault that names the process in which the trouble began, and the kind that its cause shows."""
    name, kind = symptom.process or "", symptom.kind
    if cause and (cause.signature.transfer or not cause.signature.echo):
        name = cause.process
    if cause and cause.signature.kind != "server_crash":
        kind = cause.signature.kind
    what = _HEADLINES.get(kind, symptom.headline if name == symptom.process else "failed")
    if cause and WORKER_SETUP_MARK in cause.line:
        what = "failed in its setup"
    if symptom.kind == "server_crash":
        comma = "," if what[-1].isdigit() else ""  # The comma separates an exit code from the seconds.
        what += f"{comma} {age_s:.0f} s after it started"
    return servers.allocation.process_fault(kind, servers.processes[name], what)


def _with_evidence(fault: Fault, cause: Cause | None, logs: Logs) -> Fault:
    """Return the fault with the line of its cause, or with the end of the log if the cause is not known."""
    if cause and cause.is_known:
        return cause.explain(fault)
    lines = [line.text[:300] for line in logs.get(fault.process or "", ())]
    tail = list(filter(is_informative, lines))[-5:]
    if not cause:
        return replace(fault, tail=tail, line=tail[-1] if tail else None)
    if cause.line[:300] not in map(str.strip, tail):
        tail.insert(0, cause.line)
    return replace(cause.explain(fault), tail=tail)


def _save_diagnostics(servers: Servers, logs: Logs, snapshots: dict[int, str]) -> None:
    """Write the nodes' snapshots and the end of each log to a new file in the job's diagnostics folder."""
    parts = [f"== {servers.agents.names[node]} ==\n{text}" for node, text in snapshots.items()]
    for name, lines in logs.items():
        parts.append(f"== end of {name}.log ==\n" + "\n".join(line.text for line in lines[-50:]))
    with contextlib.suppress(OSError):
        folder = files.make_folder(servers.allocation.paths.diagnostics)
        number = len(list(folder.glob("fault-*"))) + 1
        files.write_bytes(folder / f"fault-{number}.txt", "\n\n".join(parts).encode() + b"\n")
