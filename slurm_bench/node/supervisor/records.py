"""Give each point its result, once, and under fail-fast end the sweep at the first that did not succeed."""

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
from slurm_bench.contract.results import Command, Error, PointResult, State, Submitted
from slurm_bench.node.supervisor.allocation import Allocation


class Records:
    def __init__(self, allocation: Allocation) -> None:
        self.allocation = allocation
        self.results: list[PointResult] = []
        self.last_error: Error | None = None
        """Of a fault that left nothing to judge."""
        self.first_failure: Error | None = None
        self.has_held = False
        """Whether the nodes have been held for it."""
        self._any_missed = False
        self._stop_file = allocation.run.stop(allocation.plan.submission)
        self._ballast = allocation.paths.folder / ".ballast"

    @property
    def all_succeeded(self) -> bool:
        return not self.last_error and not self._any_missed

    def keep_room(self) -> None:
        """For the last words of a job that fills its disk."""
        files.write_bytes(self._ballast, os.urandom(65536))

    def free_room(self) -> None:
        self._ballast.unlink(missing_ok=True)

    def has_result(self, item: PointPlan | SearchPlan) -> bool:
        """A requeued job finds the results of its earlier run, and does not measure them again."""
        return files.exists(self.allocation.run.result(item.id, item.attempt))

    def failure(self, item: PointPlan | SearchPlan, fault: Fault, commands: Iterable[Command] = ()) -> PointResult:
        """Return the result of a point or a search that a fault has left without metrics."""
        if fault.kind == "disk_full":
            self.free_room()
        state: State = "cancelled" if fault.kind == "cancelled" else "failed"
        result = PointResult(item.id, item.attempt, state, self.allocation.plan.simulated, fault.to_error())
        return replace(result, provenance=self.allocation.provenance(list(commands)))

    def fail(self, items: Iterable[PointPlan | SearchPlan], fault: Fault, commands: Sequence[Command] = ()) -> None:
        """Record the fault as the job's own, and as the result of each of these items that has none yet."""
        self.last_error = fault.to_error()
        for item in items:
            if not self.has_result(item):
                self.add(self.failure(item, fault, commands))

    def add(self, result: PointResult, is_trial: bool = False) -> None:
        """Write a result. A search's trial may fail without failing the job, because that only bounds the search."""
        self.allocation.check_in_place()
        result.ended_at = time.time()
        path = self.allocation.run.result(result.id, result.attempt)
        files.make_folder(path.parent)
        files.write_json(path, self.allocation.mask.values(wire.encode(result)), durable=True)
        self.results.append(result)
        self.allocation.event(events.PointEnded(result.id, result.state, is_trial))
        self._any_missed |= result.state != "succeeded" and not is_trial
        if result.error:
            with contextlib.suppress(OSError):
                print(self.allocation.mask.text(f"{result.id}: {result.error.message}"), flush=True)
        # Another layout may meet the limit.
        if result.error and not is_trial and result.error.kind not in ("limit", "cancelled"):
            self.first_failure = self.first_failure or result.error
            if self.allocation.plan.fail_fast and not files.exists(self._stop_file):
                self._stop_sweep(result.id)

    def _stop_sweep(self, point: str) -> None:
        allocation = self.allocation
        files.write_bytes(self._stop_file, point.encode())
        others = []
        for folder in files.access(lambda: list(allocation.run.jobs.iterdir())):
            job = files.read(Submitted, allocation.run.job(folder.name).submitted)
            if job and job.submission == allocation.plan.submission and folder != allocation.paths.folder:
                others.append(job.id)
        if others and allocation.plan.scheduler == "slurm":
            shell.run(["scancel", "--quiet", *others])

    def check_not_stopped(self) -> None:
        if files.exists(self._stop_file):
            point = files.access(self._stop_file.read_text)
            raise Fault("cancelled", f"Cancelled by fail-fast, as {point} did not succeed.")
