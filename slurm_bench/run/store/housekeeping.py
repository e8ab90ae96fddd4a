"""Delete a run that has ended."""

import logging

from slurm_bench.cluster.connection import connect
from slurm_bench.common.run_files import removal, run_index
from slurm_bench.contract import login
from slurm_bench.errors import InputError
from slurm_bench.run.tracking import access
from slurm_bench.run.tracking.tracker import Tracker

log = logging.getLogger("slurm_bench")


def check_ended(tracker: Tracker, on_cluster: bool) -> None:
    """Refresh the run, and raise `InputError` if one of its jobs has not ended."""
    if on_cluster:  # Another copy of the run may have jobs that write there.
        tracker.look_for_reruns(strict=True)
    tracker.refresh()
    if live := tracker.run.open_jobs():
        raise InputError(
            f"{tracker.run.name} is not removed, as its job {live[0].name} has not ended. Wait for it, or cancel it."
        )


def remove(tracker: Tracker, on_cluster: bool) -> dict[str, list[str]]:
    """Delete the run's files here and, with `on_cluster`, in its folders on the cluster.

    Returns each folder that the run was removed from, with the files there that were kept because they are the user's.
    """
    run, uid = tracker.run, tracker.run.manifest.uid
    check_ended(tracker, on_cluster)
    kept_there = {}
    submissions = run.submissions if on_cluster else []
    routes = [(access.route_to(run, submission), submission.remote_dir) for submission in submissions]
    for remote_dir in dict.fromkeys(remote_dir for route, remote_dir in routes if not route.is_owner):
        log.warning("%s on the cluster belongs to another user, and is kept.", remote_dir)
    for connection, folder in {(connect(route.cluster), remote_dir) for route, remote_dir in routes if route.is_owner}:
        kept = None if connection.is_here(folder, run.path) else connection.call(login.Remove(folder, uid))
        if kept is not None:
            kept_there[folder] = kept
    kept_here = removal.remove_run(run.path)
    run_index.forget(run.path, uid)
    return {str(run.path): kept_here, **kept_there}
