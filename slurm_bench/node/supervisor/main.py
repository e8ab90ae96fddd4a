"""The supervisor's entry point runs the job's task, gives every point a result, and frees the nodes."""

from __future__ import annotations

import contextlib
import json
import os
import re
import signal
import threading
import time
import traceback
from concurrent.futures import wait
from functools import partial
from pathlib import Path

from slurm_bench.common import disk, files, locks
from slurm_bench.common.faults import Fault
from slurm_bench.common.run_files import inventory
from slurm_bench.contract import events, wire
from slurm_bench.contract.environment import EXIT_DISK_FAILED, EXIT_DISK_FULL, EXIT_TERMINATED
from slurm_bench.contract.paths import JobPaths
from slurm_bench.contract.plan import BenchmarkPlan, JobPlan, PreflightPlan, SearchPlan, ServePlan, SessionPlan
from slurm_bench.contract.results import Progress
from slurm_bench.node.supervisor import preflight
from slurm_bench.node.supervisor.allocation import Allocation
from slurm_bench.node.supervisor.nodes.agents import Terminated
from slurm_bench.node.supervisor.records import Records
from slurm_bench.node.supervisor.searches import RunningSearch
from slurm_bench.node.supervisor.session import SessionRunner
from slurm_bench.node.supervisor.work import FixedPoint, Inbox, WorkQueue


def _run_task(allocation: Allocation, records: Records) -> None:
    task = allocation.plan.task
    if isinstance(task, BenchmarkPlan):
        _run_benchmark(allocation, records, task.sessions)
    elif isinstance(task, ServePlan):
        allocation.fetch_images()
        SessionRunner(records, task.session, Inbox(records, task.idle_s), allocation.paths.accuracy(0), None).run()
    elif isinstance(task, PreflightPlan):
        preflight.run(allocation, task)
    else:
        from slurm_bench.node.supervisor import prefetch  # No GPU job should wait for urllib to be imported.

        prefetch.run(allocation, task.needs)


def _has_work(records: Records, sessions: list[SessionPlan], number: int) -> bool:
    """A session without work evaluates accuracy for the next session, and is needed only if that has work left."""
    return not all(map(records.has_result, sessions[number].work or sessions[number + 1].work))


def _read_first_weights(allocation: Allocation, records: Records) -> None:
    """Have the nodes read the weights of the first session that will run, even before they fetch its images."""
    task = allocation.plan.task
    if isinstance(task, ServePlan):
        allocation.weight_reading.begin(task.session)
    elif isinstance(task, BenchmarkPlan):
        due = (session for number, session in enumerate(task.sessions) if _has_work(records, task.sessions, number))
        if first := next(due, None):
            allocation.weight_reading.begin(first)


def _run_benchmark(allocation: Allocation, records: Records, sessions: list[SessionPlan]) -> None:
    """Run the server sessions in order. Work that has a result from before a requeue is skipped."""
    allocation.fetch_images()
    score = None
    for number, session in enumerate(sessions):
        if not _has_work(records, sessions, number):
            continue
        work = [
            RunningSearch(records, item) if isinstance(item, SearchPlan) else FixedPoint(records, item)
            for item in session.work
            if not records.has_result(item)
        ]
        runner = SessionRunner(records, session, WorkQueue(work), allocation.paths.accuracy(number), score)
        runner.run()
        score = runner.score


def _supervise(allocation: Allocation, records: Records) -> Fault | None:
    """Run the job, and return the fault that ended it, if any. Raise `Terminated` if the job was told to end."""
    try:
        records.reserve_disk_space()
        allocation.event(events.Started(allocation.id, restart=int(os.environ.get("SLURM_RESTART_COUNT", 0))))
        records.check_not_stopped()
        allocation.show(Progress("starting"))
        _read_first_weights(allocation, records)
        allocation.connect_nodes()
        _run_task(allocation, records)
    except Fault as fault:
        allocation.check_still_running()
        return fault
    except Terminated:
        raise
    except Exception as error:
        if allocation.agents.terminated:
            raise Terminated from None
        if isinstance(error, OSError) and (error.errno in disk.NO_SPACE or allocation.disk.is_transient(error)):
            return allocation.disk.fault or allocation.disk.to_fault(error)
        with contextlib.suppress(OSError):
            traceback.print_exc()
        return Fault("unknown", f"The supervisor failed: {type(error).__name__}: {error}")
    return None


def _finish(allocation: Allocation, records: Records, fault: Fault | None) -> int:
    """Free the nodes, then record how the job ended, and return its exit code.

    After a fault, every work item that has no result yet fails with that fault.
    """
    allocation.agents.close()
    allocation.disk.close()
    allocation.process_files.replace_links()
    try:
        with contextlib.suppress(OSError):
            allocation.check_not_moved()
    except Fault as moved:
        with contextlib.suppress(OSError):  # The working directory has moved with the run, and is the only way to it.
            files.append_line(JobPaths(Path()).events, events.Ended(moved.to_error()).to_line())
        return 1
    with contextlib.suppress(OSError):
        records.release_disk_space()
    with contextlib.suppress(OSError):
        allocation.event(events.Ended(fault.to_error() if fault else records.last_error))
    if not fault:
        return 0 if records.all_succeeded else 1
    if isinstance(task := allocation.plan.task, BenchmarkPlan):
        with contextlib.suppress(OSError):
            records.fail([item for session in task.sessions for item in session.work], fault)
    return {"disk_full": EXIT_DISK_FULL, "disk_failure": EXIT_DISK_FAILED}.get(fault.kind, 1)


def _abandon(allocation: Allocation, fault: Fault) -> None:
    """Free the nodes of a job whose disk hangs. The fault is recorded if the event log can still be written."""
    writing = allocation.agents.background(allocation.event, events.Ended(fault.to_error()))
    allocation.agents.close()
    wait([writing], 1)


def _finish_terminated(allocation: Allocation, records: Records) -> int:
    """Free the nodes of a job that was told to end, and return its exit code.

    No result is written, because Slurm may requeue the job, and then its unfinished points run again.
    """
    description = allocation.agents.background(allocation.describe_slurm_job)
    allocation.agents.close()
    allocation.disk.close()
    allocation.process_files.replace_links()
    with contextlib.suppress(OSError):
        records.release_disk_space()
    with contextlib.suppress(OSError):
        allocation.event(events.Terminated(preempted=bool(re.search(r"PreemptTime=\d", description.result()))))
    return EXIT_TERMINATED


def _watch_cancel_file(allocation: Allocation) -> None:
    """Terminate the job once its cancel file appears.

    A job outside Slurm's queue is cancelled by a file, which unlike a signal cannot hit an unrelated process.
    """
    paths, pause_s = allocation.paths, 0.5 if allocation.on_slurm else 0.1  # A cluster's disk is shared with others.
    while not os.path.exists(paths.cancel):
        time.sleep(pause_s)
        files.look_again(paths.folder, [paths.cancel])
    allocation.agents.terminate()


def main(argv: list[str]) -> int:
    paths = JobPaths(Path.cwd())
    allocation = Allocation(paths, wire.decode(JobPlan, json.loads(disk.retrying(paths.plan.read_bytes))))
    allocation.disk.start(partial(_abandon, allocation))
    if not allocation.on_slurm:
        alive = files.access(lambda: os.open(paths.alive, os.O_RDWR | os.O_CREAT, 0o644))
        locks.mark_alive(paths.alive, alive, os.getpid())
    if allocation.plan.scheduler != "slurm":
        threading.Thread(target=_watch_cancel_file, args=(allocation,), daemon=True).start()
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR2):
        signal.signal(number, allocation.agents.terminate)
    records = Records(allocation)
    try:
        fault = _supervise(allocation, records)
    except Terminated:
        code = _finish_terminated(allocation, records)
    else:
        code = _finish(allocation, records, fault)
    inventory.write(paths)
    return code
