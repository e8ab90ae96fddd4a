"""Find the route by which this account, on this machine, reaches the cluster of a submission.

A record holds the cluster file of whoever submitted it, and its `ssh` settings are only right for that account on that
machine. Everyone else needs another route. Such a route is checked before it is used, because on the wrong cluster
every job would seem to have vanished.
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
    """This account has no settings that could lead to the cluster, so no connection was tried."""


def this_account() -> str:
    """Return a hash that distinguishes this account from others in a record, without naming the user."""
    return digest_of([os.getuid(), str(Path.home())])[:12]


def has_slurm() -> bool:
    return shutil.which("sbatch") is not None


def own_clusters() -> list[ClusterSpec]:
    """Return this account's cluster files for Slurm clusters. Files that cannot be loaded are skipped."""
    clusters = []
    for path in sorted(clusters_folder().glob("*.y*ml")):
        with contextlib.suppress(InputError):
            clusters.append(ClusterSpec.load(path))
    return [cluster for cluster in clusters if not cluster.is_local]


def is_remote_dir(run: RunDirectory) -> bool:
    """Return whether this directory is the run's folder on the cluster, and not a copy of it."""
    with contextlib.suppress(OSError):
        return run.paths.remote_dir_mark.read_bytes() == os.fsencode(run.path)
    return False


def is_on_this_login_node(run: RunDirectory) -> bool:
    """Return whether every job of the run can be looked up with this machine's own Slurm commands."""
    routes = (_known_route(run, submission) for submission in run.submissions)
    return all(route and not route.cluster.is_local and not route.cluster.ssh for route in routes)


def route_to(run: RunDirectory, submission: Submission) -> Route:
    """Return this account's route to a submission's cluster. Raise `ClusterError` if no route leads there."""
    if submission.file not in run.routes:
        run.routes[submission.file] = _known_route(run, submission) or _find_route(run, submission)
    return run.routes[submission.file]


def _with_ssh(cluster: ClusterSpec, ssh: SSH | None) -> ClusterSpec:
    return cluster if cluster.ssh == ssh else cluster.with_(ssh=ssh)


def _was_submitted_from_here(run: RunDirectory, submission: Submission) -> bool:
    """Return whether this account on this machine made the submission, so that its `ssh` settings are valid here.

    If the host name and account do not settle it, the run must be in this account's index, and this must be the same
    kind of machine: one without Slurm for a submission over SSH, and a login node for any other.
    """
    submitter = submission.record.submitter
    is_same_host = submitter.host == platform.node()
    if submitter.account not in (None, this_account()):
        return False
    if is_same_host and submitter.account:
        return True
    # A laptop's host name changes with its network, and earlier releases recorded no account.
    if not run_index.entry_path(run.manifest.uid).exists():
        return False
    return is_same_host or bool(submission.cluster.ssh) != has_slurm()


def _known_route(run: RunDirectory, submission: Submission) -> Route | None:
    """Return a route that needs no check, or None if the route must be searched for."""
    cluster, remote_dir = submission.cluster, submission.remote_dir
    if cluster.is_local:
        return Route(cluster)
    is_this_folder = remote_dir == str(run.path) if submission.location else Path(remote_dir).name == run.path.name
    if is_this_folder and is_remote_dir(run) and has_slurm():
        return Route(_with_ssh(cluster, None), is_owner=os.access(run.path, os.W_OK))
    if _was_submitted_from_here(run, submission):
        return Route(cluster)
    for other in run.submissions:
        if _is_same_location(other, submission) and _was_submitted_from_here(run, other):
            return Route(_with_ssh(cluster, other.cluster.ssh))
    return None


def _is_same_location(first: Submission, second: Submission) -> bool:
    if first.location and second.location:
        return first.location == second.location
    return (first.remote_dir, first.cluster.name) == (second.remote_dir, second.cluster.name)


def _candidates(run: RunDirectory, submission: Submission) -> Iterator[tuple[SSH | None, ClusterSpec | None]]:
    """Yield the SSH settings that may lead to the cluster, likeliest first, each with the cluster file it comes from.

    None in place of the SSH settings means this machine's own Slurm commands.
    """
    recorded = submission.cluster
    related = [other for other in run.submissions if other.cluster.name == recorded.name]
    # Only the address is taken from someone else's record. The user and the key come from this account's SSH settings.
    recorded_ssh = [other.cluster.ssh for other in related if other.cluster.ssh]
    addresses = [SSH(host=ssh.host.rpartition("@")[2], port=ssh.port) for ssh in recorded_ssh]
    hosts, clusters = {address.host for address in addresses}, own_clusters()
    matching = [cluster for cluster in clusters if cluster.name == recorded.name]
    matching += [cluster for cluster in clusters if cluster.ssh and cluster.ssh.host.rpartition("@")[2] in hosts]
    similar = [cluster for cluster in clusters if len(clusters) == 1 or cluster.partition == recorded.partition]
    if has_slurm():
        yield None, next((cluster for cluster in [*matching, *similar] if not cluster.ssh), None)
    yield from ((cluster.ssh, cluster) for cluster in matching if cluster.ssh)
    yield from ((other.cluster.ssh, other.cluster) for other in related if _was_submitted_from_here(run, other))
    yield from ((cluster.ssh, cluster) for cluster in similar if cluster.ssh)
    if not matching:
        yield from ((address, None) for address in addresses)


def _find_route(run: RunDirectory, submission: Submission) -> Route:
    """Try each candidate, and return the first route that leads to the submission's cluster.

    A cluster is recognised by Slurm's `ClusterName` or, where either side lacks that, by having the run's folder.
    """
    recorded, location = submission.cluster, submission.location
    name = location.cluster if location else None
    problems: dict[SSH | None, ClusterError] = {}
    for ssh, own_file in _candidates(run, submission):
        if ssh in problems:
            continue
        cluster = _with_ssh(recorded, ssh)
        try:
            response = connect(cluster).call(login.FindRun(submission.remote_dir, run.manifest.uid))
        except ClusterError as error:
            problems[ssh] = error
            continue
        is_match = response.cluster == name if response.cluster and name else response.access in ("own", "readable")
        if is_match:
            return _checked_route(submission, cluster, own_file, response.access)
        problems[ssh] = ClusterError(f"{ssh.host if ssh else 'This machine'} does not lead to {submission.remote_dir}.")
    advice = (
        f"{run.name} was submitted to {recorded.name} from another account or machine. Write a cluster file of your "
        f"own for it, with `slurm-bench init {recorded.name} --ssh USER@HOST`."
    )
    if not problems:
        raise NoRoute(advice)
    first = next(error for ssh, error in problems.items() if ssh or len(problems) == 1)
    error_type = ConnectionLost if isinstance(first, ConnectionLost) else ClusterError
    raise error_type(f"{first}\n  {advice}")


def _checked_route(submission: Submission, cluster: ClusterSpec, own_file: ClusterSpec | None, access: str) -> Route:
    """Return the route through `cluster`, given the access that this account has to the run's folder there."""
    if access == "own":
        return Route(cluster)
    if own_file:  # What this account submits goes to its own workdir, and is charged to its own Slurm account.
        cluster = cluster.with_(workdir=own_file.workdir, account=own_file.account)
    if access != "unreadable":
        return Route(cluster, is_owner=False)
    owner = submission.location.user if submission.location else "its owner"
    advice = f"Ask {owner} for access, or for a newer copy."
    problem = f"You may not read {submission.remote_dir} on {cluster.name}. {advice}"
    return Route(cluster, is_owner=False, problem=problem)
