"""The job's main process: it runs each stage, gives every point a result, and leaves nothing behind."""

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
from slurm_bench.contract.plan import JobPlan
from slurm_bench.contract.results import Progress
from slurm_bench.node.supervisor import preflight
from slurm_bench.node.supervisor.allocation import Allocation
from slurm_bench.node.supervisor.nodes.agents import Terminated
from slurm_bench.node.supervisor.records import Records
from slurm_bench.node.supervisor.searches import Planned
from slurm_bench.node.supervisor.session import StageRun
from slurm_bench.node.supervisor.work import Inbox


def _benchmark(allocation: Allocation, records: Records) -> None:
    allocation.fetch_images()
    stages = allocation.plan.stages
    score = None
    for number, stage in enumerate(stages):
        timed = stage if stage.points else stages[number + 1]
        if records.unfinished(timed.points):
            source = Planned(records, records.unfinished(stage.points))
            run = StageRun(records, stage, source, allocation.paths.accuracy(number), score)
            run.run()
            score = run.score


def _serve(allocation: Allocation, records: Records) -> None:
    allocation.fetch_images()
    inbox = Inbox(allocation.plan.idle_s or 0)
    StageRun(records, allocation.plan.stages[0], inbox, allocation.paths.accuracy(0), score=None).run()


def _preflight(allocation: Allocation, records: Records) -> None:
    assert allocation.plan.preflight
    preflight.run(allocation, allocation.plan.preflight)


def _prefetch(allocation: Allocation, records: Records) -> None:
    from slurm_bench.node.supervisor import prefetch  # No GPU job should wait for urllib.

    assert allocation.plan.needs
    prefetch.run(allocation, allocation.plan.needs)


_MODES = {"benchmark": _benchmark, "serve": _serve, "preflight": _preflight, "prefetch": _prefetch}


def _supervise(allocation: Allocation, records: Records) -> Fault | None:
    """The fault that ended the job, if any. Raises `Terminated` if it was told to end."""
    try:
        records.keep_room()
        allocation.event(events.Started(allocation.id, restart=int(os.environ.get("SLURM_RESTART_COUNT", 0))))
        records.check_not_stopped()
        allocation.show(Progress("starting"))
        allocation.meet_nodes()
        _MODES[allocation.plan.mode](allocation, records)
    except Fault as fault:
        allocation.check_still_running()
        return fault
    except Terminated:
        raise
    except Exception as error:
        if allocation.agents.terminated:
            raise Terminated from None
        if isinstance(error, OSError) and (error.errno in disk.NO_SPACE or allocation.disk.may_pass(error)):
            return allocation.disk.fault or allocation.disk.explain(error)
        with contextlib.suppress(OSError):
            traceback.print_exc()
        return Fault("unknown", f"The supervisor failed: {type(error).__name__}: {error}")
    return None


def _finish(allocation: Allocation, records: Records, fault: Fault | None) -> int:
    """Free the nodes first, and write afterwards."""
    allocation.agents.close()
    allocation.disk.close()
    allocation.process_files.replace_links()
    try:
        with contextlib.suppress(OSError):
            allocation.check_in_place()
    except Fault as moved:
        return _finish_moved(moved)
    with contextlib.suppress(OSError):
        records.free_room()
    with contextlib.suppress(OSError):
        allocation.event(events.Ended(fault.to_error() if fault else records.last_error))
    if not fault:
        return 0 if records.all_succeeded else 1
    with contextlib.suppress(OSError):
        records.fail([point for stage in allocation.plan.stages for point in stage.points], fault)
    return {"disk_full": EXIT_DISK_FULL, "disk_failure": EXIT_DISK_FAILED}.get(fault.kind, 1)


def _abandon(allocation: Allocation, fault: Fault) -> None:
    """Free the nodes of a job whose disk hangs. The reason is recorded if that one file can still be written."""
    writing = allocation.agents.background(allocation.event, events.Ended(fault.to_error()))
    allocation.agents.close()
    wait([writing], 1)


def _finish_moved(moved: Fault) -> int:
    """The working directory has moved with the run, and is the only way to it."""
    with contextlib.suppress(OSError):
        files.append_line(JobPaths(Path()).events, events.Ended(moved.to_error()).to_line())
    return 1


def _finish_terminated(allocation: Allocation, records: Records) -> int:
    """No result is written: Slurm may requeue the job, and then its points run again."""
    view = allocation.agents.background(allocation.slurm_view)
    allocation.agents.close()
    allocation.disk.close()
    allocation.process_files.replace_links()
    with contextlib.suppress(OSError):
        records.free_room()
    with contextlib.suppress(OSError):
        allocation.event(events.Terminated(preempted=bool(re.search(r"PreemptTime=\d", view.result()))))
    return EXIT_TERMINATED


def _stand_in_for_slurm(allocation: Allocation) -> None:
    """A job that is not one of Slurm's is cancelled by a file, which cannot hit a stranger."""
    while not os.path.exists(allocation.paths.cancel):
        time.sleep(0.1)
    allocation.agents.terminate()


def main(argv: list[str]) -> int:
    paths = JobPaths(Path.cwd())
    allocation = Allocation(paths, wire.decode(JobPlan, json.loads(disk.retrying(paths.plan.read_bytes))))
    allocation.disk.start(partial(_abandon, allocation))
    if not allocation.on_slurm:
        alive = files.access(lambda: os.open(paths.alive, os.O_RDWR | os.O_CREAT, 0o644))
        locks.mark_alive(paths.alive, alive, os.getpid())
    if not allocation.on_slurm or allocation.plan.is_step:
        threading.Thread(target=_stand_in_for_slurm, args=(allocation,), daemon=True).start()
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
