"""After a fault: save what helps, and name the first cause."""

from __future__ import annotations

import contextlib
import re
import signal
import time

from . import faults, files
from .crew import Exited
from .faults import Fault
from .servers import Servers

_WHAT = {
    "out_of_memory": "ran out of memory",
    "bad_argument": "refused its settings",
    "model": "could not load the model",
    "fabric": "hit a fabric error",
    "disk_full": "ran out of disk space",
}
_POLL = re.compile(r'"GET /\S* HTTP/1\.1" 200')
"""An access log's line of our own polling, which would push the last words out of a quote."""


def describe_exit(code: int | None) -> str:
    if code is None:
        return "reported a fatal error"
    with contextlib.suppress(ValueError):
        return f"was ended by {signal.Signals(-code).name}"
    return f"exited with code {code}"


def examine(servers: Servers, trouble: Fault | Exited) -> Fault:
    """The fault as the user should read it. Faults that name no process already say all there is."""
    if isinstance(trouble, Exited):
        trouble = Fault("server_crash", describe_exit(trouble.code), process=trouble.name)
    culprit = trouble.details.get("process")
    if culprit not in servers.processes:
        return trouble
    job, crew = servers.job, servers.crew
    crashed, age = trouble.kind == "server_crash", time.monotonic() - servers.began
    snapshots = crew.ask_all(
        "snapshot", vendor=servers.stage["vendor"], stacks=trouble.kind in ("stall", "startup_timeout")
    )
    logs = {name: lines for found in crew.gather(crew.ask_all("lines"), 2).values() for name, lines in found.items()}
    since = time.monotonic() - servers.quiet_since
    recent = [(-ago, name, line) for name in servers.processes for ago, line in logs.get(name, ()) if ago <= since]
    cause = faults.first_cause(recent, culprit)
    _save(servers, logs, crew.gather(snapshots, 1 if crashed else 12))

    if cause and not crashed and not cause.signature.pattern:
        cause = None  # A server that still runs may well have survived an exception.
    named = cause.process if cause and not cause.signature.echo else culprit
    process = servers.processes[named]
    node = crew.names[process["node"]]
    kind = cause.signature.kind if cause and (crashed or cause.signature.kind != "server_crash") else trouble.kind
    what = _WHAT.get(kind, trouble.headline if named == culprit else "failed")
    if crashed:
        comma = "," if what[-1].isdigit() else ""  # Or an exit code would run into the seconds.
        what += f"{comma} {age:.0f} s after it started"
    headline = f"{named} on {node} {what}."
    details = {"role": process["role"], "process": named, "node": node, "log": job.log(named)}
    if cause:
        details |= {"line": cause.line, "hint": cause.signature.hint, "blames_node": cause.signature.blames_node}
    if not cause or not cause.signature.pattern:
        tail = [line[:300] for _, line in logs.get(named, ()) if line.strip() and not _POLL.search(line)][-5:]
        first = [cause.line] if cause and cause.line[:300] not in map(str.strip, tail) else []
        details |= {"tail": first + tail, "line": cause.line if cause else tail[-1] if tail else None}
    return Fault(kind, headline, **details)


def _save(servers: Servers, logs: dict[str, list[tuple[float, str]]], snapshots: dict[int, str]) -> None:
    parts = [f"== {servers.crew.names[node]} ==\n{text}" for node, text in snapshots.items()]
    parts += [f"== end of {name}.log ==\n" + "\n".join(line for _, line in lines[-50:]) for name, lines in logs.items()]
    with contextlib.suppress(OSError):
        folder = files.make_folder(servers.job.folder / "diagnostics")
        files.write_bytes(
            folder / f"fault-{len(list(folder.glob('fault-*'))) + 1}.txt", "\n\n".join(parts).encode() + b"\n"
        )
