"""Check a cluster, and a plan against it, before anything waits in the queue."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from slurm_bench.api.run import Run
from slurm_bench.cluster import survey
from slurm_bench.common import files
from slurm_bench.contract.login import LoginNode, Provided
from slurm_bench.contract.placeholders import HOME
from slurm_bench.contract.processes import Tool
from slurm_bench.contract.results import Finding
from slurm_bench.errors import suggest
from slurm_bench.plan import preflight
from slurm_bench.plan.jobs import Job
from slurm_bench.plan.planner import Plan, check_cluster
from slurm_bench.plan.processes.containers import on_host
from slurm_bench.plan.resources import Resources
from slurm_bench.run.submitting import new_run, planning, prefetch, secrets
from slurm_bench.run.submitting.new_run import NewRun
from slurm_bench.spec.cluster import ClusterSpec
from slurm_bench.spec.secrets import SecretCollector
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


def _images(plan: Plan | None) -> dict[str, str]:
    """Each image, and the CPU architecture that it must have."""
    images: dict[str, str] = {}
    for job in plan.jobs if plan else ():
        cpu = job.resources.hardware and job.resources.hardware.cpu
        images |= {process.image: str(cpu) for process in job.task.processes if process.image}
    return images


def examine(cluster: ClusterSpec, plan: Plan | None, deep: bool, to_run: Plan | None) -> list[Check]:
    """`to_run` is the plan with its images pinned, for the job of `deep`."""
    check_cluster(cluster)
    site = planning.site_for(cluster, rehearse=False)
    models = list(dict.fromkeys(site.model_path(point.deployment.model) for point in plan.points)) if plan else []
    images = _images(plan)
    paths = {name: _on_host(name, cluster) for name in (*models, *images) if is_file(name)}
    seen = survey.survey(site.cluster, list(paths.values()))
    checks = list(_login_node(cluster, seen))
    if not cluster.is_local and seen.slurm.ok:
        checks += _scheduler(cluster, plan, seen)
    if plan:
        provided = prefetch.provide_tools(plan.jobs, site.cluster, install=False)
        checks += [_tool(tool, answer, cluster) for tool, answer in provided.items()]
    # A model or an image that is not seen from here may still be on the nodes.
    can_run_a_job = all(check.ok is not False for check in checks)
    if plan:
        checks += _sources(models, images, {name: seen.paths[path] for name, path in paths.items()})
    if deep and can_run_a_job:
        checks += _in_a_job(cluster, to_run)
    else:
        checks += _privileges(cluster, seen)
    return checks


def _tool(tool: Tool, answer: Provided, cluster: ClusterSpec) -> Check:
    if answer.found:
        return Check(tool.name, True, f"{answer.found.path} ({answer.found.version or 'version unknown'})")
    if answer.elsewhere or (tool.version and not tool.path):
        return Check(tool.name, None, "not on the login node", "submit installs it into the workdir.")
    return Check(tool.name, None if cluster.setup else False, answer.problem, answer.fix)


def _on_host(path: str, cluster: ClusterSpec) -> str:
    return on_host(path, cluster.mounts if cluster.runtime != "none" else ()) or path.replace(HOME, "~")


def _login_node(cluster: ClusterSpec, seen: LoginNode) -> Iterator[Check]:
    if cluster.ssh:
        yield Check("ssh", True, f"connected to {seen.host}")
        missing = [
            side
            for side, found in (("this machine", shutil.which("rsync")), ("the cluster", seen.programs["rsync"]))
            if not found
        ]
        yield _check(
            "rsync",
            None if missing else True,
            f"missing on {' and '.join(missing)}" if missing else "on both sides",
            "Install it; until then files come over SFTP.",
        )
    if not cluster.is_local:
        fix = "Run this on a login node, or add `ssh:` to the cluster file."
        yield _check("slurm", seen.slurm.ok, seen.slurm.text, fix)
    workdir = seen.workdir
    detail = workdir.problem or f"{workdir.path}, {workdir.free_bytes / 1e9:,.1f} GB free"
    fix = "Set workdir to a writable folder, with room, that the nodes share."
    yield _check("workdir", workdir.free_bytes > 100e6, detail, fix)
    recent = seen.python.ok and version_key(seen.python.text) >= (3, 9)
    fix = "Name a Python 3.9 or newer with `python:`."
    yield _check("python", None if not recent and cluster.setup else recent, seen.python.text, fix)
    if program := RUNTIMES[cluster.runtime].program:
        # srun lists pyxis's options wherever the plug-in is installed. The others may be on the nodes alone.
        found = seen.pyxis if cluster.runtime == "pyxis" else bool(seen.programs[program]) or None
        fix = "Check `runtime` in the cluster file. `doctor --deep RECIPE` looks on the nodes."
        yield _check("runtime", found, f"{cluster.runtime} is {'' if found else 'not '}on the login node", fix)
    for name in cluster.secrets:
        yield _check(
            f"secret {name}",
            bool(os.environ.get(name)),
            "set" if os.environ.get(name) else "not set",
            f"Export {name}.",
        )


def _privileges(cluster: ClusterSpec, seen: LoginNode) -> Iterator[Check]:
    look = "`doctor --deep RECIPE` tries it on a node."
    if seen.sudo:
        # Without the runtime here, the login node's answer says nothing of the nodes'.
        allowed = seen.sudo.ok if seen.programs[cluster.runtime] else None
        yield _check("sudo", allowed, seen.sudo.text, f"If the site forbids it, remove `sudo`. {look}")
    if cluster.container_root:
        yield Check("root", None, "only a node can tell", f"If the site forbids it, remove `container_root`. {look}")


def _scheduler(cluster: ClusterSpec, plan: Plan | None, seen: LoginNode) -> Iterator[Check]:
    if not seen.sinfo.ok:
        yield Check("partition", False, seen.sinfo.text, "Slurm's controller does not answer. Try again later.")
        return
    known = survey.partitions(seen.sinfo.text)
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
        sizes = {job.resources.key: job for job in reversed(plan.jobs)}
        wanted_sizes = {f"size of {job.name}": job.resources for job in list(sizes.values())[:10]}
    else:
        gpus = 1 if cluster.hardware not in (None, "cpu") else 0
        wanted_sizes = {"account and size": Resources(cluster, gpus_per_node=gpus)}
    fix = "Check the cluster's partition, account, time, gpus_per_node, cpus_per_gpu and options, and the layout."
    verdicts = prefetch.try_resources(cluster, list(wanted_sizes.values())) if chosen else []
    for name, verdict in zip(wanted_sizes, verdicts, strict=False):
        yield _check(name, verdict.accepted, f"sbatch --test-only: {verdict.text}", fix)
    if cluster.prefetch_on == "job" and verdicts and all(verdict.accepted for verdict in verdicts):
        yield from _prefetch_job(cluster)


def _prefetch_job(cluster: ClusterSpec) -> Iterator[Check]:
    if refusal := prefetch.refusal_of_a_job(planning.site_for(cluster, rehearse=False)):
        yield Check("prefetch", True, f"{refusal}, so the login node will fetch. {prefetch.INSTEAD_OF_A_JOB}")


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
    if plan:
        return findings_of([preflight.preflight_job(plan.jobs, plan.site)], plan)
    site = secrets.site_without_secrets(planning.site_for(cluster, rehearse=False), SecretCollector())
    return findings_of([preflight.preflight_job([], site)], None)


def findings_of(jobs: list[Job], plan: Plan | None) -> Iterator[Check]:
    """Run jobs that measure nothing, and tell what they found. Interrupting it cancels them."""
    name, key = (plan.benchmark.name, plan.api_key) if plan else ("doctor", None)
    directory = new_run.create(NewRun(name, jobs[0].site, jobs, api_key=key))
    run = Run(directory)
    with contextlib.ExitStack() as undo:
        undo.callback(run.cancel)
        run.wait(until=lambda status: False)
    for job in jobs:
        yield from map(as_check, files.read(list[Finding], directory.paths.job(job.name).checks) or ())
        end = directory.end(job.name)
        if end and (error := end.error):
            without_advice = error.message.rpartition("\n")[0]
            yield Check(f"job ({error.kind})", False, without_advice, f"{error.hint} Its files are in {run.path}.")


def as_check(found: Finding) -> Check:
    return Check(found.name, found.ok, found.detail, found.fix)
