"""How this account, on this machine, reaches the cluster of a submission.

A record holds the cluster file of whoever submitted it, and its `ssh` is only right for that account on that machine.
Everyone else takes a route of their own. A route is checked before it is used, because on the wrong cluster every job
would seem to have vanished.
"""

from __future__ import annotations

import contextlib
import os
import platform
import shutil
from collections.abc import Iterator
from pathlib import Path

from slurm_bench.cluster.connection import connect
from slurm_bench.common.run_files import run_index
from slurm_bench.contract import login
from slurm_bench.contract.ids import digest_of
from slurm_bench.errors import ClusterError, ConnectionLost, InputError
from slurm_bench.run.store.directory import Route, RunDirectory, Submission
from slurm_bench.spec.cluster import SSH, ClusterSpec, clusters_folder


class NoRoute(ClusterError):
    """This account knows no way to the cluster, so none was tried."""


def this_account() -> str:
    """Tells accounts apart in a record, without naming them."""
    return digest_of([os.getuid(), str(Path.home())])[:12]


def has_slurm() -> bool:
    return shutil.which("sbatch") is not None


def own_clusters() -> list[ClusterSpec]:
    """The account's Slurm cluster files that can be read."""
    found = []
    for path in sorted(clusters_folder().glob("*.y*ml")):
        with contextlib.suppress(InputError):
            found.append(ClusterSpec.load(path))
    return [cluster for cluster in found if not cluster.is_local]


def is_home(run: RunDirectory) -> bool:
    """Whether this directory is the run's folder on the cluster, and not a copy of it."""
    with contextlib.suppress(OSError):
        return run.paths.remote_dir_mark.read_bytes() == os.fsencode(run.path)
    return False


def is_on_this_login_node(run: RunDirectory) -> bool:
    """Whether every job of the run can be looked up with this machine's own Slurm commands."""
    routes = (_known_route(run, submission) for submission in run.submissions)
    return all(route and not route.cluster.is_local and not route.cluster.ssh for route in routes)


def route_to(run: RunDirectory, submission: Submission) -> Route:
    """Raises `ClusterError` if no route of this account's leads to the cluster."""
    if submission.file not in run.routes:
        run.routes[submission.file] = _known_route(run, submission) or _search(run, submission)
    return run.routes[submission.file]


def _with_ssh(cluster: ClusterSpec, ssh: SSH | None) -> ClusterSpec:
    return cluster if cluster.ssh == ssh else cluster.with_(ssh=ssh)


def _was_submitted_from_here(run: RunDirectory, submission: Submission) -> bool:
    submitter = submission.record.submitter
    is_same_host = submitter.host == platform.node()
    if submitter.account not in (None, this_account()):
        return False
    if is_same_host and submitter.account:
        return True
    # A laptop's host name changes with its network, and earlier releases recorded no account.
    if not run_index.file_of(run.manifest.uid).exists():
        return False
    return is_same_host or bool(submission.cluster.ssh) != has_slurm()


def _known_route(run: RunDirectory, submission: Submission) -> Route | None:
    """A route that needs no check."""
    cluster, home = submission.cluster, submission.remote_dir
    if cluster.is_local:
        return Route(cluster)
    is_in_this_folder = home == str(run.path) if submission.location else Path(home).name == run.path.name
    if is_in_this_folder and is_home(run) and has_slurm():
        return Route(_with_ssh(cluster, None), is_owner=os.access(run.path, os.W_OK))
    if _was_submitted_from_here(run, submission):
        return Route(cluster)
    for other in run.submissions:
        if _is_same_place(other, submission) and _was_submitted_from_here(run, other):
            return Route(_with_ssh(cluster, other.cluster.ssh))
    return None


def _is_same_place(one: Submission, other: Submission) -> bool:
    if one.location and other.location:
        return one.location == other.location
    return (one.remote_dir, one.cluster.name) == (other.remote_dir, other.cluster.name)


def _candidates(run: RunDirectory, submission: Submission) -> Iterator[tuple[SSH | None, ClusterSpec | None]]:
    """Ways that may lead to the cluster, the likeliest first, each with the cluster file that it comes from."""
    recorded = submission.cluster
    records = [other for other in run.submissions if other.cluster.name == recorded.name]
    # Only the address is taken from someone else's record. The user and the key come from this account's SSH settings.
    addresses = [SSH(host=ssh.host.rpartition("@")[2], port=ssh.port) for one in records if (ssh := one.cluster.ssh)]
    hosts, own = {address.host for address in addresses}, own_clusters()
    named = [cluster for cluster in own if cluster.name == recorded.name]
    named += [cluster for cluster in own if cluster.ssh and cluster.ssh.host.rpartition("@")[2] in hosts]
    alike = [cluster for cluster in own if len(own) == 1 or cluster.partition == recorded.partition]
    if has_slurm():
        yield None, next((cluster for cluster in [*named, *alike] if not cluster.ssh), None)
    yield from ((cluster.ssh, cluster) for cluster in named if cluster.ssh)
    yield from ((one.cluster.ssh, one.cluster) for one in records if _was_submitted_from_here(run, one))
    yield from ((cluster.ssh, cluster) for cluster in alike if cluster.ssh)
    if not named:
        yield from ((address, None) for address in addresses)


def _search(run: RunDirectory, submission: Submission) -> Route:
    recorded, location = submission.cluster, submission.location
    wanted = location.cluster if location else None
    problems: dict[SSH | None, ClusterError] = {}
    for ssh, own in _candidates(run, submission):
        if ssh in problems:
            continue
        cluster = _with_ssh(recorded, ssh)
        try:
            found = connect(cluster).call(login.FindRun(submission.remote_dir, run.manifest.uid))
        except ClusterError as error:
            problems[ssh] = error
            continue
        is_there = found.access in ("own", "readable")
        if found.cluster == wanted if found.cluster and wanted else is_there:
            return _checked_route(submission, cluster, own, found)
        problems[ssh] = ClusterError(f"{ssh.host if ssh else 'This machine'} does not lead to {submission.remote_dir}.")
    advice = (
        f"{run.name} was submitted to {recorded.name} from another account or machine. Write a cluster file of your "
        f"own for it, with `slurm-bench init {recorded.name} --ssh USER@HOST`."
    )
    if not problems:
        raise NoRoute(advice)
    first = next(error for ssh, error in problems.items() if ssh or len(problems) == 1)
    kind = ConnectionLost if isinstance(first, ConnectionLost) else ClusterError
    raise kind(f"{first}\n  {advice}")


def _checked_route(
    submission: Submission, cluster: ClusterSpec, own: ClusterSpec | None, found: login.FoundRun
) -> Route:
    if found.access == "own":
        return Route(cluster)
    if own:  # What this account submits goes to its own workdir, and is charged to its own Slurm account.
        cluster = cluster.with_(workdir=own.workdir, account=own.account)
    if found.access != "unreadable":
        return Route(cluster, is_owner=False)
    owner = submission.location.user if submission.location else "its owner"
    problem = (
        f"You may not read {submission.remote_dir} on {cluster.name}. Ask {owner} for access, or for a newer copy."
    )
    return Route(cluster, is_owner=False, problem=problem)
