"""Check a cluster, and a plan against it, before anything waits in the queue."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

from slurm_bench.api.run import Run
from slurm_bench.cluster import survey
from slurm_bench.cluster.connection import connect
from slurm_bench.errors import suggest
from slurm_bench.node import files
from slurm_bench.plan import preflight
from slurm_bench.plan.planner import Plan, check_cluster
from slurm_bench.plan.sbatch import job_script
from slurm_bench.runs import planning, submit
from slurm_bench.spec.cluster import ClusterSpec
from slurm_bench.stack.base import version_key
from slurm_bench.stack.runtimes import RUNTIMES
from slurm_bench.stack.runtimes.base import is_file


@dataclass(frozen=True)
class Check:
    """One finding of `doctor`. `ok` is None where it could not be checked.

    Example:
        for check in cluster.doctor():
            print(check.name, check.ok, check.detail, check.fix)
    """

    name: str
    ok: bool | None
    detail: str
    fix: str = ""


def _check(name: str, ok: bool | None, detail: str, fix: str) -> Check:
    return Check(name, ok, detail, "" if ok else fix)


def examine(cluster: ClusterSpec, plan: Plan | None, deep: bool) -> list[Check]:
    check_cluster(cluster)
    site = planning.site_for(cluster, rehearse=False)
    models = list(dict.fromkeys(site.model_path(point.deployment.model) for point in plan.points)) if plan else []
    images: dict[str, str] = {
        process["image"]: job.stages[0].roles[0].hardware.cpu
        for job in (plan.jobs if plan else ()) for process in job.processes if "image" in process
    }  # fmt: skip
    paths = {name: _on_host(name, cluster) for name in (*models, *images) if is_file(name)}
    seen = survey.survey(site.cluster, list(paths.values()))
    checks = list(_login_node(cluster, seen))
    if cluster.scheduler == "slurm" and seen["slurm"][0] == 0:
        checks += _scheduler(cluster, plan, seen)
    if plan:
        wanted = submit.tools_for(plan.jobs, site)
        for item, found in zip(
            wanted,
            connect(site.cluster).call("provide", workdir=cluster.workdir, wanted=wanted, install=False),
            strict=True,
        ):
            checks.append(_tool(item["tool"], found, cluster))
        checks += _sources(models, images, {name: seen["paths"][path] for name, path in paths.items()})
    if deep and all(check.ok is not False for check in checks if not check.name.startswith(("model", "image"))):
        checks += _in_a_job(cluster, plan)
    return checks


def _tool(tool: dict[str, Any], found: dict[str, Any], cluster: ClusterSpec) -> Check:
    if "path" in found:
        return Check(tool["name"], True, f"{found['path']} ({found['version'] or 'version unknown'})")
    if "==" in tool["requirement"] and not tool["path"]:
        return Check(tool["name"], None, "not on the login node", "submit installs it into the workdir.")
    problem, _, fix = found["problem"].partition("\n  ")
    return Check(tool["name"], None if cluster.setup else False, problem, fix)


def _on_host(path: str, cluster: ClusterSpec) -> str:
    for mount in cluster.mounts if cluster.runtime != "none" else ():
        outside, inside = mount.split(":")[:2]
        if f"{path}/".startswith(inside.rstrip("/") + "/"):
            return outside + path[len(inside) :]
    return path.replace("<<path:home>>", "~")


def _login_node(cluster: ClusterSpec, seen: dict[str, Any]) -> Iterator[Check]:
    if cluster.ssh:
        yield Check("ssh", True, f"connected to {seen['host']}")
        missing = [
            side
            for side, found in (("this machine", shutil.which("rsync")), ("the cluster", seen["programs"]["rsync"]))
            if not found
        ]
        yield _check(
            "rsync",
            None if missing else True,
            f"missing on {' and '.join(missing)}" if missing else "on both sides",
            "Install it; until then files come over SFTP.",
        )
    if cluster.scheduler == "slurm":
        code, version, complaint = seen["slurm"]
        yield _check(
            "slurm",
            code == 0,
            complaint if code else version.strip(),
            "Run this on a login node, or add `ssh:` to the cluster file.",
        )
    workdir = seen["workdir"]
    roomy = not workdir["problem"] and workdir["free"] > 100e6
    detail = workdir["problem"] or f"{workdir['path']}, {workdir['free'] / 1e9:,.1f} GB free"
    yield _check("workdir", roomy, detail, "Set workdir to a writable folder, with room, that the nodes share.")
    code, version, complaint = seen["python"]
    recent = code == 0 and version_key(version) >= (3, 9)
    yield _check(
        "python",
        None if not recent and cluster.setup else recent,
        complaint if code else version.strip(),
        "Name a Python 3.9 or newer with `python:`.",
    )
    if program := RUNTIMES[cluster.runtime].program:
        # srun lists pyxis's options wherever the plug-in is installed. The others may be on the nodes alone.
        found = seen["pyxis"] if cluster.runtime == "pyxis" else True if seen["programs"][program] else None
        fix = "Check `runtime` in the cluster file. `doctor --deep RECIPE` looks on the nodes."
        yield _check("runtime", found, f"{cluster.runtime} is {'' if found else 'not '}on the login node", fix)
    for name in cluster.secrets:
        yield _check(
            f"secret {name}",
            bool(os.environ.get(name)),
            "set" if os.environ.get(name) else "not set",
            f"Export {name}.",
        )


def _scheduler(cluster: ClusterSpec, plan: Plan | None, seen: dict[str, Any]) -> Iterator[Check]:
    if seen["sinfo"][0]:
        yield Check("partition", False, seen["sinfo"][2], "Slurm's controller does not answer. Try again later.")
        return
    known = survey.partitions(seen["sinfo"][1])
    wanted = (cluster.partition or "").split(",")
    chosen = [
        partition for partition in known if partition.name in wanted or (not cluster.partition and partition.default)
    ]
    detail = (
        f"{chosen[0].name}, {sum(p.nodes for p in chosen)} nodes"
        if chosen
        else f"there is no partition {cluster.partition or 'by default'}"
    )
    yield _check(
        "partition", bool(chosen), detail, f"Set `partition`. {suggest(cluster.partition, {p.name for p in known})}"
    )
    if plan:
        shapes = {job.script.partition("\n\n")[0].replace(job.name, ""): job for job in reversed(plan.jobs)}
        scripts = {f"size of {job.name}": job.script for job in list(shapes.values())[:10]}
    else:
        gpus = 1 if cluster.hardware not in (None, "cpu") else 0
        scripts = {"account and size": job_script("doctor", 1, gpus, None, planning.site_for(cluster, False), "true\n")}
    fix = "Check the cluster's partition, account, time, gpus_per_node, cpus_per_gpu and options, and the layout."
    for name, answer in zip(
        scripts, connect(cluster).call("test", scripts=list(scripts.values())) if chosen else (), strict=False
    ):
        yield _check(name, answer["code"] == 0, f"sbatch --test-only: {answer['text']}", fix)


def _sources(models: list[str], images: dict[str, str], exists: dict[str, bool]) -> Iterator[Check]:
    from slurm_bench.cluster import registries  # requests is slow to import, and only this needs it.

    with ThreadPoolExecutor(8) as pool:
        asked = {f"model {name}": pool.submit(registries.check_model, name) for name in models if name not in exists}
        asked |= {
            f"image {name}": pool.submit(registries.check_image, name, cpu)
            for name, cpu in images.items()
            if name not in exists
        }
    for name, found in exists.items():
        fix = "Correct the path. If it is on the nodes alone, ignore this."
        yield _check(
            f"{'model' if name in models else 'image'} {name}",
            found,
            "exists" if found else "is not on the login node",
            fix,
        )
    for name, verdict in asked.items():
        ok, detail = verdict.result()
        fix = (
            "Correct its name, or export HF_TOKEN."
            if name.startswith("model")
            else "Choose a tag that exists for the nodes' architecture."
        )
        yield Check(name, ok, detail, fix if ok is False else "")


def _in_a_job(cluster: ClusterSpec, plan: Plan | None) -> Iterator[Check]:
    site = planning.site_for(cluster, rehearse=False)
    plan = plan or planning.plan_for(preflight.smallest(cluster), site)[0]
    job, wanted = preflight.job_for(plan, planning.script_body(cluster))
    directory = submit.create(replace(plan, points=[], jobs=[job]), None, {}, extra_plan=wanted)
    run = Run(directory)
    with contextlib.ExitStack() as undo:
        undo.callback(run.cancel)
        run.wait(until=lambda status: False)
    yield from (Check(**found) for found in files.read_json(directory.job_folder(job.name) / "checks.json") or ())
    if error := (directory.end(job.name) or {}).get("error"):
        yield Check(
            f"job ({error['kind']})",
            False,
            error["message"].rpartition("\n")[0],
            f"{error['hint']} Its files are in {run.path}.",
        )
