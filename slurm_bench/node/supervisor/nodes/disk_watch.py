"""Keep a job going while the disk of its run directory fails or stalls, and end the job if that lasts."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from slurm_bench.common import disk, files
from slurm_bench.common.faults import Fault
from slurm_bench.contract import wire
from slurm_bench.contract.environment import EXIT_DISK_FAILED
from slurm_bench.contract.results import Progress
from slurm_bench.node.supervisor.nodes.agents import Agents
from slurm_bench.node.supervisor.nodes.outages import OUTAGE_S

T = TypeVar("T")
_WRITE_EVERY_S = 2
"""The longest time between two writes of the progress file."""
_ABANDON_AFTER_S = 10
"""How long the main thread gets to end the job by itself, once the job has given up on a stalled disk."""


class DiskWatch:
    """Retries and times the job's disk calls, and keeps rewriting its progress file, which also tests the disk."""

    def __init__(self, agents: Agents, root: Path, progress_file: Path) -> None:
        self.fault: Fault | None = None
        """The disk's fault, once the job has given up on the disk."""
        self._agents = agents
        self._outages = agents.outages
        self._root = root
        self._file = progress_file
        self._progress = Progress("starting")
        self._due = threading.Event()
        self._closed = False
        self._calls: dict[int, float] = {}
        """The start time of each ongoing disk call, by thread id and on the clock `Outages.awake_s`."""
        self._writer = threading.Thread(target=self._keep_writing, daemon=True)

    def start(self, abandon: Callable[[Fault], object]) -> None:
        """Route this process's file access through `call_with_retries`, and start the background threads.

        `abandon` must end the job from another thread. It is called if the main thread is stuck in a disk call.
        """
        files.access_through(self.call_with_retries)
        self._writer.start()
        threading.Thread(target=self._keep_watching, args=(abandon,), daemon=True).start()

    def show(self, progress: Progress) -> None:
        self._progress = progress
        self._due.set()

    def close(self) -> None:
        self._closed = True
        self._due.set()
        self._writer.join(OUTAGE_S)

    def is_transient(self, error: OSError) -> bool:
        """Return whether the error is a disk outage that the job should wait out.

        A full or unwritable disk outside the run directory does not count, and is left for the caller to explain.
        """
        is_in_run = not error.filename or str(error.filename).startswith(str(self._root))
        return disk.is_transient(error) and (is_in_run or error.errno in disk.BROKEN or self._outages.any_ongoing)

    def call_with_retries(self, work: Callable[[], T]) -> T:
        """Call `work`, which must be safe to repeat, until the disk lets it succeed or the job gives up on the disk."""
        thread = threading.get_ident()
        if thread in self._calls:
            return work()

        def attempt() -> T:
            self._calls[thread] = self._outages.awake_s()
            try:
                return work()
            finally:
                del self._calls[thread]

        def should_retry(error: OSError) -> bool:
            if self.fault or not self.is_transient(error):
                return False
            self._outages.begin(thread, f"the disk failed ({error.strerror})")
            return not self._agents.terminated

        try:
            return disk.retrying(attempt, should_retry)
        except OSError as error:
            if self.is_transient(error) and not self._agents.terminated:
                self._give_up(self.to_fault(error))
            raise
        finally:
            self._outages.end(thread)

    def to_fault(self, error: OSError) -> Fault:
        node = self._agents.names[0]
        return disk.as_fault(error, f"{node} cannot write to {self._root}", node)

    def wait_until_it_works(self) -> None:
        """Wait until the disk works and any other outage has ended. Raise a fault if one lasts."""
        self._write_progress()
        self._agents.wait_out_outages()

    def _give_up(self, fault: Fault) -> None:
        self.fault = self.fault or fault
        self._agents.fail(self.fault)

    def _write_progress(self) -> None:
        with contextlib.suppress(OSError):
            files.write_json(self._file, wire.encode(self._progress))

    def _keep_writing(self) -> None:
        while not self._closed and not self.fault:
            self._due.wait(_WRITE_EVERY_S)
            self._due.clear()
            self._write_progress()

    def _stalled_s(self) -> float:
        """Return for how long the oldest ongoing disk call has been running."""
        now = self._outages.awake_s()
        return now - min(list(self._calls.values()), default=now)

    def _keep_watching(self, abandon: Callable[[Fault], object]) -> None:
        """Record a stalled disk call as an outage, and end the process if the stall lasts too long."""
        limit_s = max(disk.patience_s(), OUTAGE_S)
        while (stalled_s := self._stalled_s()) <= limit_s:
            if stalled_s > OUTAGE_S:
                self._outages.begin("stall", "the disk did not answer", stalled_s)
            else:
                self._outages.end("stall")
            time.sleep(0.25)
        node = self._agents.names[0]
        fault = Fault("disk_failure", f"The disk of {self._root} has not answered {node} for {limit_s:g} s.", node=node)
        self._give_up(fault)
        time.sleep(min(_ABANDON_AFTER_S, limit_s))
        abandon(fault)
        os._exit(EXIT_DISK_FAILED)
