"""Implement `Cluster.doctor`: check a cluster, and a plan against it, before any job waits in the queue."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from slurm_bench.api.run import Run
from slurm_bench.cluster import survey
from slurm_bench.common import files
from slurm_bench.contract.login import LoginNode, ProvidedTool
from slurm_bench.contract.placeholders import HOME
from slurm_bench.contract.processes import Tool
from slurm_bench.contract.results import CheckResult
from slurm_bench.errors import InputError, suggest
from slurm_bench.plan import preflight
from slurm_bench.plan.fit.report import RoleFit
from slurm_bench.plan.jobs import Job
from slurm_bench.plan.planner import Plan, check_cluster
from slurm_bench.plan.processes.containers import on_host
from slurm_bench.plan.resources import Resources
from slurm_bench.plan.validation import model_config
from slurm_bench.run.submitting import fitting, new_run, planning, prefetch, secrets
from slurm_bench.run.submitting.new_run import NewRun
from slurm_bench.spec.cluster import ClusterSpec
from slurm_bench.spec.secrets import SecretCollector
from slurm_bench.stack.base import version_key
from slurm_bench.stack.runtimes import RUNTIMES
from slurm_bench.stack.runtimes.base import is_file


@dataclass(frozen=True)
class Check:
    """One finding of `doctor` or `prefetch`.

    Attributes:
        name: What was checked.
        ok: Whether the check passed, or None if it could not be made.
        detail: What was found.
        fix: What to do if the check did not pass.

    Example:
        for check in cluster.doctor():
            print(check.name, check.ok, check.detail, check.fix)
    """

    name: str
    ok: bool | None
    detail: str
    fix: str = ""


def _check(name: str, ok: bool | None, detail: str, fix: str) -> Check:
    """Return a `Check` that carries the fix only if it did not pass."""
    return Check(name, ok, detail, "" if ok else fix)


def _image_architectures(jobs: Iterable[Job]) -> dict[str, str]:
    """Return each image of these jobs, with the CPU architecture that the image must be built for."""
    images: dict[str, str] = {}
    for job in jobs:
        cpu = job.resources.hardware and job.resources.hardware.cpu
        images |= {process.image: str(cpu) for process in job.task.processes if process.image}
    return images


def examine(cluster: ClusterSpec, plan: Plan | None, deep: bool, pinned_plan: Plan | None) -> list[Check]:
    """Return all checks of a cluster and, if one is given, of a plan.

    With `deep`, a short job checks a node too, unless an earlier check shows that no job can run. `pinned_plan` is the
    plan with its images pinned, for that job.
    """
    check_cluster(cluster)
    site = planning.site_for(cluster, rehearse=False)
    models = list(dict.fromkeys(site.model_path(point.deployment.model) for point in plan.points)) if plan else []
    images = _image_architectures(plan.jobs if plan else [])
    paths = {name: _host_path(name, cluster) for name in (*models, *images) if is_file(name)}
    login_node = survey.survey(site.cluster, list(paths.values()))
    checks = list(_check_login_node(cluster, login_node))
    if not cluster.is_local and login_node.slurm.ok:
        checks += _check_scheduler(cluster, plan, login_node)
    if plan:
        provided = prefetch.provide_tools(plan.jobs, site.cluster, install=False)
        checks += [_check_tool(tool, status, cluster) for tool, status in provided.items()]
    # A model or an image that is not seen from here may still be on the nodes.
    can_run_a_job = all(check.ok is not False for check in checks)
    if plan:
        checks += _check_sources(models, images, {name: login_node.paths[path] for name, path in paths.items()})
        checks += _check_memory(plan)
    if deep and can_run_a_job:
        job_site = pinned_plan.site if pinned_plan else secrets.site_without_secrets(site, SecretCollector())
        job = preflight.preflight_job(pinned_plan.jobs if pinned_plan else [], job_site)
        checks += run_check_jobs([job], pinned_plan)
    else:
        checks += _check_privileges(cluster, login_node)
    return checks


def _check_tool(tool: Tool, provided: ProvidedTool, cluster: ClusterSpec) -> Check:
    if provided.found:
        return Check(tool.name, True, f"{provided.found.path} ({provided.found.version or 'version unknown'})")
    if provided.elsewhere or (tool.version and not tool.path):
        return Check(tool.name, None, "not on the login node", "submit installs it into the workdir.")
    return Check(tool.name, None if cluster.setup else False, provided.problem, provided.fix)


def _host_path(path: str, cluster: ClusterSpec) -> str:
    """Return where a path that the recipe names, possibly inside a container's mount, is on the login node."""
    return on_host(path, cluster.mounts if cluster.runtime != "none" else ()) or path.replace(HOME, "~")


def _check_login_node(cluster: ClusterSpec, login_node: LoginNode) -> Iterator[Check]:
    if cluster.ssh:
        yield Check("ssh", True, f"connected to {login_node.host}")
        rsync = {"this machine": shutil.which("rsync"), "the cluster": login_node.programs["rsync"]}
        if missing := " and ".join(side for side, path in rsync.items() if not path):
            yield Check("rsync", None, f"missing on {missing}", "Install it; until then files come over SFTP.")
        else:
            yield Check("rsync", True, "on both sides")
    if not cluster.is_local:
        fix = "Run this on a login node, or add `ssh:` to the cluster file."
        yield _check("slurm", login_node.slurm.ok, login_node.slurm.text, fix)
    workdir = login_node.workdir
    detail = workdir.problem or f"{workdir.path}, {workdir.free_bytes / 1e9:,.1f} GB free"
    fix = "Set workdir to a writable folder, with room, that the nodes share."
    yield _check("workdir", workdir.free_bytes > 100e6, detail, fix)
    recent = login_node.python.ok and version_key(login_node.python.text) >= (3, 9)
    fix = "Name a Python 3.9 or newer with `python:`."
    yield _check("python", None if not recent and cluster.setup else recent, login_node.python.text, fix)
    if program := RUNTIMES[cluster.runtime].program:
        # srun lists pyxis's options wherever the plug-in is installed. The others may be on the nodes alone.
        found = login_node.pyxis if cluster.runtime == "pyxis" else bool(login_node.programs[program]) or None
        fix = "Check `runtime` in the cluster file. `doctor --deep RECIPE` looks on the nodes."
        yield _check("runtime", found, f"{cluster.runtime} is {'' if found else 'not '}on the login node", fix)
    for name in cluster.secrets:
        is_set = bool(os.environ.get(name))
        yield _check(f"secret {name}", is_set, "set" if is_set else "not set", f"Export {name}.")


def _check_privileges(cluster: ClusterSpec, login_node: LoginNode) -> Iterator[Check]:
    """Check `sudo` and `container_root`, as far as the login node can show whether the site allows them."""
    look = "`doctor --deep RECIPE` tries it on a node."
    if login_node.sudo:
        # Without the runtime here, the result on the login node says nothing about the nodes.
        allowed = login_node.sudo.ok if login_node.programs[cluster.runtime] else None
        yield _check("sudo", allowed, login_node.sudo.text, f"If the site forbids it, remove `sudo`. {look}")
    if cluster.container_root:
        yield Check("root", None, "only a node can tell", f"If the site forbids it, remove `container_root`. {look}")


def _check_scheduler(cluster: ClusterSpec, plan: Plan | None, login_node: LoginNode) -> Iterator[Check]:
    """Check that the partition exists, and that Slurm accepts up to ten of the plan's job sizes and a prefetch job."""
    if not login_node.sinfo.ok:
        yield Check("partition", False, login_node.sinfo.text, "Slurm's controller does not answer. Try again later.")
        return
    partitions = survey.partitions(login_node.sinfo.text)
    wanted = (cluster.partition or "").split(",")
    chosen = [p for p in partitions if p.name in wanted or (not cluster.partition and p.default)]
    if not chosen:
        fix = f"Set `partition`. {suggest(cluster.partition, {p.name for p in partitions})}"
        yield Check("partition", False, f"there is no partition {cluster.partition or 'by default'}", fix)
        return
    yield Check("partition", True, f"{chosen[0].name}, {sum(p.nodes for p in chosen)} nodes")
    if plan:
        job_by_size = {job.resources.key: job for job in reversed(plan.jobs)}
        sizes = {f"size of {job.name}": job.resources for job in list(job_by_size.values())[:10]}
    else:
        gpus = 1 if cluster.hardware not in (None, "cpu") else 0
        sizes = {"account and size": Resources(cluster, gpus_per_node=gpus)}
    fix = "Check the cluster's partition, account, time, gpus_per_node, cpus_per_gpu and options, and the layout."
    verdicts = prefetch.try_resources(cluster, list(sizes.values()))
    for name, verdict in zip(sizes, verdicts, strict=False):
        yield _check(name, verdict.accepted, f"sbatch --test-only: {verdict.text}", fix)
    may_prefetch = cluster.prefetch_on == "job" and verdicts and all(verdict.accepted for verdict in verdicts)
    if may_prefetch and (refusal := prefetch.prefetch_job_refusal(planning.site_for(cluster, rehearse=False))):
        yield Check("prefetch", True, f"{refusal}, so the login node will fetch. {prefetch.NO_PREFETCH_JOB_ADVICE}")


def _check_sources(models: list[str], images: dict[str, str], exists: dict[str, bool]) -> Iterator[Check]:
    """Check that each model and image exists, on Hugging Face, in its registry or on the login node.

    `images` maps each image to its CPU architecture. `exists` has the models and images that are paths, each with
    whether the login node has the path.
    """
    from slurm_bench.cluster import registries  # requests is slow to import, and only this needs it.

    with ThreadPoolExecutor(8) as pool:
        on_hub = {name: pool.submit(registries.check_model, name) for name in models if name not in exists}
        tags = {name: pool.submit(registries.check_image, name, images[name]) for name in images if name not in exists}
    for name, is_there in exists.items():
        kind = "model" if name in models else "image"
        detail = "exists" if is_there else "is not on the login node"
        yield _check(f"{kind} {name}", is_there, detail, "Correct the path. If it is on the nodes alone, ignore this.")
    for name, lookup in on_hub.items():
        ok, detail = lookup.result()
        yield Check(f"model {name}", ok, detail, "Correct its name, or export HF_TOKEN." if ok is False else "")
    for name, lookup in tags.items():
        ok, detail = lookup.result()
        fix = "Choose a tag that exists for the nodes' architecture."
        yield Check(f"image {name}", ok, detail, fix if ok is False else "")


def _check_memory(plan: Plan) -> Iterator[Check]:
    """Check that each role fits its GPUs. Only a role that certainly does not fit fails its check."""
    if not fitting.is_checkable(plan):
        return
    survey = fitting.Survey(plan)
    try:
        for warning in model_config.check(plan, survey.config, {}):
            yield Check("config.json", None, warning)
    except InputError as error:
        yield Check("config.json", False, str(error))
        return
    yield from dict.fromkeys(map(_memory_check, survey.fit().roles))


def _memory_check(role: RoleFit) -> Check:
    name = f"memory of {role.name}"
    if role.problem:
        detail = role.problem if role.is_certain else f"It will probably not fit. {role.problem}"
        return Check(name, False if role.is_certain else None, detail, role.advice)
    if role.kv_tokens is None:
        return Check(f"memory of {role.model}", None, role.note)
    weights = f"{role.weights_gib_per_gpu:,.1f} GiB of weights on each GPU, and " if role.weights_gib_per_gpu else ""
    crowding = f". {role.crowding.removeprefix(f'{role.name}: ')}" if role.crowding else ""
    return Check(name, True, f"{weights}{role.kv_tokens:,} KV tokens on each DP rank{crowding}")


def run_check_jobs(jobs: list[Job], plan: Plan | None) -> Iterator[Check]:
    """Run preflight or prefetch jobs as a new run, wait for them, and yield their findings.

    The run is cancelled however the wait ends, so an interruption leaves no job behind.
    """
    name, key = (plan.benchmark.name, plan.api_key) if plan else ("doctor", None)
    directory = new_run.create(NewRun(name, jobs[0].site, jobs, api_key=key))
    run = Run(directory)
    try:
        run.wait(until=lambda status: False)
    finally:
        run.cancel()
    for job in jobs:
        yield from map(as_check, files.read(list[CheckResult], directory.paths.job(job.name).checks) or ())
        end = directory.end(job.name)
        if end and (error := end.error):
            without_advice = error.message.rpartition("\n")[0]
            yield Check(f"job ({error.kind})", False, without_advice, f"{error.hint} Its files are in {run.path}.")


def as_check(finding: CheckResult) -> Check:
    return Check(finding.name, finding.ok, finding.detail, finding.fix)
