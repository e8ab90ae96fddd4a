"""Delete a run that has ended."""

from __future__ import annotations

import logging

from slurm_bench.cluster.connection import connect
from slurm_bench.common.run_files import removal, run_index
from slurm_bench.contract import login
from slurm_bench.errors import InputError
from slurm_bench.run.tracking import access
from slurm_bench.run.tracking.tracker import Tracker

log = logging.getLogger("slurm_bench")


def check_ended(tracker: Tracker, on_cluster: bool) -> None:
    if on_cluster:  # Another copy of the run may have jobs that write there.
        tracker.look_for_reruns(strict=True)
    tracker.refresh()
    if live := tracker.run.open_jobs():
        raise InputError(
            f"{tracker.run.name} is not removed, as its job {live[0].name} has not ended. Wait for it, or cancel it."
        )


def remove(tracker: Tracker, on_cluster: bool) -> dict[str, list[str]]:
    """Returns each folder that the run was removed from, with the files there that were kept as not the run's."""
    run, uid = tracker.run, tracker.run.manifest.uid
    check_ended(tracker, on_cluster)
    elsewhere = {}
    routes = [(access.route_to(run, submission), submission.remote_dir) for submission in run.submissions if on_cluster]
    for home in dict.fromkeys(home for route, home in routes if not route.is_owner):
        log.warning("%s on the cluster belongs to another user, and is kept.", home)
    for connection, home in {(connect(route.cluster), home) for route, home in routes if route.is_owner}:
        if not connection.is_here(home, run.path) and (kept := connection.call(login.Remove(home, uid))) is not None:
            elsewhere[home] = kept
    kept_here = removal.remove_run(run.path)
    run_index.forget(run.path, uid)
    return {str(run.path): kept_here, **elsewhere}
