"""`doctor --deep`: what can only be checked from inside a job. It loads no weights."""

from __future__ import annotations

from typing import Any, Optional

from . import faults, files
from .job import Job

Verdict = tuple[Optional[bool], str, str]
"""Whether it is right, what was found, and the fix."""
_PARSED, _REFUSED = "slurm-bench: parsed", "slurm-bench: refused: "
_PATIENCE_S = 300


def run(job: Job) -> None:
    crew, found = job.crew, []

    def note(name: str, ok: bool | None, detail: str, fix: str = "") -> None:
        found.append({"name": name, "ok": ok, "detail": detail, "fix": "" if ok else fix})
        files.write_json(job.folder / "checks.json", found)

    sees = {
        node: crew.result(asked) for node, asked in crew.ask_all("exists", path=str(job.folder / "plan.json")).items()
    }
    blind = [crew.names[node] for node, ok in sees.items() if not ok]
    note(
        "shared disk",
        not blind,
        f"not seen from {', '.join(blind)}" if blind else f"seen from {', '.join(crew.names)}",
        "Put workdir on a file system that all nodes share.",
    )
    wanted = job.plan["preflight"]
    for node in job.blanks.nodes:
        have, fabric = len(node["gpus"]["visible"]), node["fabric"]
        if wanted["gpus"]:
            detail = f"{node['name']}: {have} of {wanted['gpus']} allocated, driver {node['driver'] or 'not found'}"
            note("GPUs", have >= wanted["gpus"] if have else None, detail, "Check gpu_request and gpus_per_node.")
        if job.plan["fabric"]["check"]:
            detail = f"{node['name']}: {fabric['devices'] or 'no active RDMA device'}, interface {fabric['interface']}"
            fix = "Check ibv_devinfo there. The cluster file can name fabric.devices, or say `fabric: none`."
            note("fabric", bool(fabric["devices"]) or (False if wanted["needs_fabric"] else None), detail, fix)
    job.blanks.ports = dict.fromkeys(wanted["ports"], 20000)
    job.blanks.nodes *= wanted["nodes"]  # Every address in the flags is this node's.
    job.fetch_images()
    for process in wanted["parsers"]:
        for subject, verdict in _check_settings(job, process).items():
            note(f"{subject} of {process['name']}", *verdict)


def _check_settings(job: Job, process: dict[str, Any]) -> dict[str, Verdict]:
    crew = job.crew
    child, _, started = job.start(process)
    crew.result(started)
    finished = crew.until(lambda: child in crew.exits, _PATIENCE_S)
    lines = [line for _, line in crew.result(crew.ask(0, "lines")).get(process["name"], ()) if line.strip()]
    crew.result(crew.ask(0, "stop", child=child, grace_s=0))
    if not finished:
        last: Verdict = None, f"the engine did not finish in {_PATIENCE_S} s", ""
    elif crew.exits[child] == 0:
        last = True, "the engine builds it", ""
    else:
        last = _failure(lines)
    if _PARSED not in lines:
        return {"flags": last}
    return {"flags": (True, "the engine's own parser takes them", ""), "configuration": last}


def _failure(lines: list[str]) -> Verdict:
    error = faults.from_output("unknown", "", lines).to_dict()
    if error["kind"] == "model":
        return False, error["line"], error["hint"]
    fix = "Correct the recipe's args, or choose another image."
    if refusals := [line.removeprefix(_REFUSED) for line in lines if line.startswith(_REFUSED)]:
        return False, refusals[0].partition(" [type=")[0][:500], fix
    # Once the flags are parsed, a module that is missing may be missing only for this check.
    if error["kind"] == "unknown" or (_PARSED in lines and error["kind"] == "image"):
        return None, error["line"] or "".join(lines[-1:]), f"It could not be checked here. {fix}"
    return False, error["line"], fix
