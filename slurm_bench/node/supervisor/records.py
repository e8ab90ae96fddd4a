"""Write the result of each point and search, and under `--fail-fast` stop the sweep at the first failure."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Iterable, Sequence
from dataclasses import replace

from slurm_bench.common import files, shell
from slurm_bench.common.faults import Fault
from slurm_bench.contract import events, wire
from slurm_bench.contract.plan import PointPlan, SearchPlan
from slurm_bench.contract.results import Error, LaunchedProcess, PointResult, State, Submitted
from slurm_bench.node.supervisor.allocation import Allocation


class Records:
    def __init__(self, allocation: Allocation) -> None:
        self.allocation = allocation
        self.results: list[PointResult] = []
        self.last_error: Error | None = None
        """The latest fault that left work without metrics. It is reported as the job's own error."""
        self.first_failure: Error | None = None
        """The error of the first result that triggers `--fail-fast` and `--hold-on-failure`."""
        self.has_held = False
        """True once `--hold-on-failure` has paused this job. A job is held only once."""
        self._any_unsuccessful = False
        self._stop_file = allocation.run.stop(allocation.plan.submission)
        self._ballast = allocation.paths.folder / ".ballast"

    @property
    def all_succeeded(self) -> bool:
        return not self.last_error and not self._any_unsuccessful

    def reserve_disk_space(self) -> None:
        """Write a ballast file, whose removal lets the job record its failure if the disk fills up."""
        files.write_bytes(self._ballast, os.urandom(65536))

    def release_disk_space(self) -> None:
        self._ballast.unlink(missing_ok=True)

    def has_result(self, item: PointPlan | SearchPlan) -> bool:
        """Return whether the item has a result. A requeued job keeps the results of its earlier start."""
        return files.exists(self.allocation.run.result(item.id, item.attempt))

    def failed_result(
        self, item: PointPlan | SearchPlan, fault: Fault, commands: Iterable[LaunchedProcess] = ()
    ) -> PointResult:
        """Return the result of a point or a search that a fault has left without metrics."""
        if fault.kind == "disk_full":
            self.release_disk_space()
        state: State = "cancelled" if fault.kind == "cancelled" else "failed"
        result = PointResult(item.id, item.attempt, state, self.allocation.plan.simulated, fault.to_error())
        return replace(result, provenance=self.allocation.provenance(list(commands)))

    def fail(
        self, items: Iterable[PointPlan | SearchPlan], fault: Fault, commands: Sequence[LaunchedProcess] = ()
    ) -> None:
        """Record the fault as the job's own, and as the result of each of these items that has none yet."""
        self.last_error = fault.to_error()
        for item in items:
            if not self.has_result(item):
                self.add(self.failed_result(item, fault, commands))

    def add(self, result: PointResult, is_trial: bool = False) -> None:
        """Write a result. A search's trial may fail without failing the job, because that only bounds the search."""
        self.allocation.check_not_moved()
        result.ended_at = time.time()
        path = self.allocation.run.result(result.id, result.attempt)
        files.make_folder(path.parent)
        files.write_json(path, self.allocation.mask.values(wire.encode(result)), durable=True)
        self.results.append(result)
        self.allocation.event(events.PointEnded(result.id, result.state, is_trial))
        if result.state != "succeeded" and not is_trial:
            self._any_unsuccessful = True
        if result.error:
            with contextlib.suppress(OSError):
                print(self.allocation.mask.text(f"{result.id}: {result.error.message}"), flush=True)
        # A search that misses its SLO (the kind `limit`) does not stop the sweep, as another layout may meet it.
        if result.error and not is_trial and result.error.kind not in ("limit", "cancelled"):
            self.first_failure = self.first_failure or result.error
            if self.allocation.plan.fail_fast and not files.exists(self._stop_file):
                self._stop_sweep(result.id)

    def _stop_sweep(self, point_id: str) -> None:
        """Write the submission's stop file, which names the failed point, and cancel its other Slurm jobs."""
        allocation = self.allocation
        files.write_bytes(self._stop_file, point_id.encode())
        other_jobs = []
        for folder in files.access(lambda: list(allocation.run.jobs.iterdir())):
            job = files.read(Submitted, allocation.run.job(folder.name).submitted)
            if job and job.submission == allocation.plan.submission and folder != allocation.paths.folder:
                other_jobs.append(job.id)
        if other_jobs and allocation.plan.scheduler == "slurm":
            shell.run(["scancel", "--quiet", *other_jobs])

    def check_not_stopped(self) -> None:
        """Raise a fault if any job of this submission has stopped the sweep under `--fail-fast`."""
        if files.exists(self._stop_file):
            point_id = files.access(self._stop_file.read_text)
            raise Fault("cancelled", f"Cancelled by fail-fast, as {point_id} did not succeed.")
