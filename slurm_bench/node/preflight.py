"""`doctor --deep`: what can only be checked from inside a job. It loads no weights."""

from __future__ import annotations

from typing import Any

from . import faults, files
from .job import Job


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
        note(f"flags of {process['name']}", *_parse(job, process))


def _parse(job: Job, process: dict[str, Any]) -> tuple[bool | None, str, str]:
    crew = job.crew
    child, _, started = job.start(process)
    crew.result(started)
    if not crew.until(lambda: child in crew.exits, 300):
        return None, "the parser did not finish in 300 s", ""
    lines = [line for _, line in crew.result(crew.ask(0, "lines")).get(process["name"], ()) if line.strip()]
    crew.result(crew.ask(0, "stop", child=child, grace_s=0))
    if crew.exits[child] == 0:
        return True, "the engine's own parser takes them", ""
    error = faults.from_output("unknown", "", lines).to_dict()
    verdict = False if error["kind"] != "unknown" else None
    return verdict, error["line"] or "".join(lines[-1:]), "Correct the recipe's args, or choose another image."
