"""After a fault: save what helps, and name the cause."""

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
from slurm_bench.node.supervisor.nodes.agents import Exited
from slurm_bench.node.supervisor.servers.lifecycle import Servers, tells

Logs = dict[str, list[agents.LogLine]]
_WHAT = {
    "out_of_memory": "ran out of memory",
    "bad_argument": "refused its settings",
    "model": "could not load the model",
    "fabric": "hit a fabric error",
    "disk_full": "ran out of disk space",
}


def describe_exit(code: int | None) -> str:
    if code is None:
        return "reported a fatal error"
    with contextlib.suppress(ValueError):
        return f"was ended by {signal.Signals(-code).name}"
    return f"exited with code {code}"


def diagnose(servers: Servers, trouble: Fault | Exited) -> Fault:
    """The fault as the user should read it. Faults that name no process already say all there is."""
    code = None
    if isinstance(trouble, Exited):
        code = trouble.code
        trouble = Fault("server_crash", describe_exit(trouble.code), process=trouble.name)
    if trouble.process not in servers.processes:
        return _with_fair_blame(servers, trouble)
    age_s = time.monotonic() - servers.began
    stuck = trouble.kind in ("stall", "startup_timeout")
    snapshots = servers.agents.ask_all(agents.Snapshot(servers.allocation.plan.vendor, stacks=stuck))
    logs = _latest(servers)
    cause = _cause(servers, trouble, code, _recent(servers, logs))
    _save(servers, logs, servers.agents.gather(snapshots, 1 if trouble.kind == "server_crash" else 12))
    fault = _with_evidence(_named(servers, trouble, cause, age_s), cause, logs)
    if trouble.kind == "server_crash" and not (cause and cause.is_known):
        fault.headline += " The cause is not known."
        fault.hint = KILLED if code == -signal.SIGKILL and not cause else fault.hint
    if servers.processes[fault.process or ""].spans:  # The line may be from any of the step's nodes.
        return _without_blame(fault)
    return _with_fair_blame(servers, fault)


def _without_blame(fault: Fault) -> Fault:
    if not fault.blames_node:
        return fault
    return replace(
        fault, blames_node=False, hint="Read the log. No node is avoided, as it does not show which is at fault."
    )


def _with_fair_blame(servers: Servers, fault: Fault) -> Fault:
    """The workdir is shared, even where its path looks like that of a node's own disk."""
    shared = (servers.allocation.run.root, servers.allocation.cache)
    if fault.kind == "disk_full" and any(str(folder) in (fault.line or "") for folder in shared):
        return replace(fault, blames_node=False, hint=None)
    return fault


def with_failed_transfer(servers: Servers, fault: Fault, answers: Iterable[str], failures: float | None) -> Fault:
    """Of requests that failed on servers that live: as a fault of the fabric, if their KV transfers failed."""
    signatures = servers.session.diagnostics.signatures
    logged = causes.failed_transfer(_recent(servers, _latest(servers)), signatures)
    answered = causes.failed_transfer([(0, "", answer) for answer in answers], signatures)
    if not (logged or answered or failures):
        return fault
    fault = Fault("fabric", f"KV transfers failed. {fault.headline}")
    if not logged:
        return fault
    process = servers.processes[logged.process]
    node, log = servers.agents.names[process.node], servers.allocation.log(process.name)
    return logged.explain(replace(fault, role=process.role, process=process.name, node=node, log=log))


def _latest(servers: Servers) -> Logs:
    by_node = servers.agents.gather(servers.agents.ask_all(agents.LatestLines()), 2)
    return {name: lines for found in by_node.values() for name, lines in found.items()}


def _recent(servers: Servers, logs: Logs) -> list[causes.Line]:
    since_s = time.monotonic() - servers.quiet_since
    lines = [(-line.age_s, name, line.text) for name in servers.processes for line in logs.get(name, ())]
    return [line for line in lines if -line[0] <= since_s]


def _cause(servers: Servers, trouble: Fault, code: int | None, lines: list[causes.Line]) -> Cause | None:
    signatures, died = servers.session.diagnostics.signatures, trouble.kind == "server_crash"
    if trouble.kind == "stall" and servers.processes[trouble.process or ""].role == "router":
        lines = [line for line in lines if line[1] == trouble.process]  # The workers only wait for it.
    cause = causes.first_cause(lines, signatures, trouble.process, died, code)
    if died or (cause and cause.is_known and not cause.signature.echo):
        return cause
    # A server that still runs may well have survived an exception.
    return causes.failed_transfer(lines, signatures) or (cause if cause and cause.is_known else None)


def _named(servers: Servers, trouble: Fault, cause: Cause | None, age_s: float) -> Fault:
    """Which process began it, and with what kind of fault."""
    name, kind = trouble.process or "", trouble.kind
    if cause and (cause.signature.transfer or not cause.signature.echo):
        name = cause.process
    if cause and cause.signature.kind != "server_crash":
        kind = cause.signature.kind
    what = _WHAT.get(kind, trouble.headline if name == trouble.process else "failed")
    if cause and WORKER_SETUP_MARK in cause.line:
        what = "failed in its setup"
    if trouble.kind == "server_crash":
        comma = "," if what[-1].isdigit() else ""  # Or an exit code would run into the seconds.
        what += f"{comma} {age_s:.0f} s after it started"
    process = servers.processes[name]
    node = servers.agents.names[process.node]
    return Fault(kind, f"{name} on {node} {what}.", process.role, name, node, log=servers.allocation.log(name))


def _with_evidence(fault: Fault, cause: Cause | None, logs: Logs) -> Fault:
    if cause and cause.is_known:
        return cause.explain(fault)
    said = [line.text[:300] for line in logs.get(fault.process or "", ())]
    tail = list(filter(tells, said))[-5:]
    if not cause:
        return replace(fault, tail=tail, line=tail[-1] if tail else None)
    if cause.line[:300] not in map(str.strip, tail):
        tail.insert(0, cause.line)
    return replace(cause.explain(fault), tail=tail)


def _save(servers: Servers, logs: Logs, snapshots: dict[int, str]) -> None:
    parts = [f"== {servers.agents.names[node]} ==\n{text}" for node, text in snapshots.items()]
    for name, lines in logs.items():
        parts.append(f"== end of {name}.log ==\n" + "\n".join(line.text for line in lines[-50:]))
    with contextlib.suppress(OSError):
        folder = files.make_folder(servers.allocation.paths.diagnostics)
        number = len(list(folder.glob("fault-*"))) + 1
        files.write_bytes(folder / f"fault-{number}.txt", "\n\n".join(parts).encode() + b"\n")
