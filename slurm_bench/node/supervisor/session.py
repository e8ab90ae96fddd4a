"""Run one server session: start the servers, do the work on them, and start them again after a fault."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Sequence
from pathlib import Path

from slurm_bench.common import files
from slurm_bench.common.faults import ENDS_JOB, POINT_CANCELLED, Fault
from slurm_bench.contract import events
from slurm_bench.contract.plan import PointPlan, SessionPlan
from slurm_bench.contract.results import Caveat, Error, LaunchedProcess, PointResult, Progress, Score
from slurm_bench.node.client.handshake import DialectRequirements
from slurm_bench.node.supervisor.measuring import accuracy
from slurm_bench.node.supervisor.measuring.clients import Clients, PointCancelled
from slurm_bench.node.supervisor.measuring.measurement import CacheTooSmall
from slurm_bench.node.supervisor.nodes.agents import ServerExited
from slurm_bench.node.supervisor.nodes.retries import Retries
from slurm_bench.node.supervisor.records import Records
from slurm_bench.node.supervisor.servers.diagnose import diagnose
from slurm_bench.node.supervisor.servers.lifecycle import Servers
from slurm_bench.node.supervisor.servers.memory import record_memory
from slurm_bench.node.supervisor.startup.watch import Hang
from slurm_bench.node.supervisor.work import Work, WorkQueue

_PORT_RETRIES = 2
"""How often the servers are started again on other ports, after another process has taken one of theirs."""


class _RestartServers(Exception):
    """Raised to repeat the current work on new servers, because an outage may have left these unhealthy."""


class SessionRunner:
    def __init__(
        self, records: Records, session: SessionPlan, queue: WorkQueue, accuracy_folder: Path, score: Score | None
    ) -> None:
        self.score = score
        """The accuracy score, which an earlier session may have measured."""
        self._records = records
        self._allocation = records.allocation
        self._session = session
        self._queue = queue
        self._pending_accuracy = session.accuracy
        self._accuracy_folder = accuracy_folder
        self._current: tuple[Work, PointPlan] | None = None
        """The point that is being measured, and the work item that it belongs to."""
        self._port_retries = 0
        self._retries = Retries(self._allocation)

    def run(self) -> None:
        """Work through the queue, starting the servers as often as needed. Raise a fault that ends the job."""
        self._drop_cancelled()
        has_work = bool(self._queue.remaining) or not self._session.work
        can_close_streams = True
        if has_work:
            self._allocation.weight_reading.begin(self._session)
        while has_work:
            servers = Servers(self._allocation, self._session)
            clients, self._current = Clients(servers, can_close_streams), None
            self._retries.mark_healthy(servers.began)
            try:
                self._work_on(clients)
            except _RestartServers:
                servers.stop(grace_s=0)
                continue
            except (Fault, ServerExited) as symptom:
                if self._recover(servers, symptom):
                    continue
            finally:
                can_close_streams = clients.can_close_streams
            self._drop_cancelled()
            if has_work := bool(self._queue.remaining):
                self._records.check_not_stopped()

    def _recover(self, servers: Servers, symptom: Fault | ServerExited) -> bool:
        """Diagnose a fault and stop the servers. Return True if the same work is to be tried again.

        Otherwise the affected work is recorded as failed, and the nodes are held first if `--hold-on-failure` asks for
        that.
        """
        still_running = self._allocation.agents.background(self._allocation.check_still_running)
        fault = diagnose(servers, symptom)
        if self._should_restart(servers, fault.to_error()):
            servers.stop(grace_s=0)
            still_running.result()
            return True
        if isinstance(symptom, Hang):
            fault = servers.watch.explain(fault, may_abort=not self._may_hold)
        if not self._may_hold or fault.kind in ENDS_JOB or fault.port_in_use:
            servers.stop(grace_s=0)
        still_running.result()
        with contextlib.suppress(OSError):
            self._allocation.event(events.Fault(fault.kind, fault.headline))
        if self._retry_on_other_ports(servers, fault):
            return True
        self._fail_affected_work(servers, fault)
        if self._may_hold:
            self._hold(servers)
            servers.stop(grace_s=0)
        return False

    def _can_restart(self, servers: Servers) -> bool:
        """Return whether the servers may be replaced. Those of `serve` may not, once they are ready."""
        return self._queue.survives_faults or not servers.ready

    def _should_restart(self, servers: Servers, error: Error) -> bool:
        """Return whether an outage explains the error, and the work is to be repeated on new servers.

        A retry that is granted is also recorded and counted.
        """
        point_id = self._current[1].id if self._current else None
        return self._can_restart(servers) and self._retries.allows(error, point_id)

    def _work_on(self, clients: Clients) -> None:
        """Start the servers, and measure points until the queue is empty or the servers need a restart."""
        servers = clients.servers
        clients.start_early(item.template for item in self._queue.remaining)
        servers.start()
        self._allocation.kv_capacity_tokens = record_memory(servers)
        self._evaluate_accuracy(clients)
        with contextlib.closing(self._queue):
            self._queue.open(servers)
            self._drop_cancelled()
            while not servers.needs_restart and (item := self._queue.next_item()):
                if point := item.next_point():
                    self._current = item, point
                    self._records.check_not_stopped()
                    self._measure(clients, item, point)
                    self._current = None
                    self._hold(servers)
                self._drop_cancelled()
        servers.stop()

    def _drop_cancelled(self) -> None:
        paths, items = self._allocation.paths, self._queue.remaining
        marks = [paths.point_cancel_mark(item.plan.id) for item in items]
        files.access(lambda: files.look_again(paths.folder, marks))
        for item, mark in zip(items, marks):
            if files.exists(mark):
                self._give_up([item], Fault("cancelled", POINT_CANCELLED))

    def _give_up(self, items: list[Work], fault: Fault, commands: Sequence[LaunchedProcess] = ()) -> None:
        """Fail whole work items. Unlike `Work.fail`, this ends a search and not just its current trial."""
        for item in items:
            item.is_done = True
        self._records.fail([item.plan for item in items], fault, commands)

    @property
    def _may_hold(self) -> bool:
        return bool(self._allocation.plan.hold_s) and not self._records.has_held

    def _hold(self, servers: Servers) -> None:
        """Keep the nodes for `--hold-on-failure` if a point has failed. A job is held only once.

        The user may change the servers meanwhile, so nothing more is measured on them.
        """
        failure, hold_s = self._records.first_failure, self._allocation.plan.hold_s
        if not (failure and hold_s and self._may_hold):
            return
        self._records.has_held = True
        servers.release()
        workers = [process.name for process in self._session.servers if process.is_worker]
        worker = failure.process if failure.process in workers else workers[0]
        self._allocation.show(Progress("held after a fault", held_for=worker))
        self._allocation.agents.pause(hold_s)

    def _evaluate_accuracy(self, clients: Clients) -> None:
        """Run the accuracy evaluation if it is pending. A bad score after an outage is retried."""
        if not self._pending_accuracy:
            return
        remaining = self._queue.remaining
        try:
            clients.servers.dialect(
                DialectRequirements.for_load(remaining[0].template.load) if remaining else DialectRequirements()
            )
        except Fault:
            if not clients.servers.ready:  # Otherwise only the first load was refused, and it fails in its turn.
                raise
        score = accuracy.evaluate(clients, self._pending_accuracy, self._accuracy_folder)
        is_bad = not score.skipped and (score.score is None or score.score < (score.min or 0))
        fault = Fault("accuracy", score.problem or f"{score.task} scored too low.")
        if is_bad and self._retries.allows(fault.to_error(), None):
            raise _RestartServers
        self.score = score
        self._pending_accuracy = None

    def _measure(self, clients: Clients, item: Work, point: PointPlan) -> None:
        """Measure a point and record its result.

        A fault that leaves the servers healthy fails only this point. Any other fault is raised.
        """
        servers = clients.servers
        clients.cancel_file = self._allocation.paths.point_cancel_mark(item.plan.id)
        began = time.monotonic()
        try:
            result = self._measure_with_retries(clients, item, point)
        except PointCancelled:
            servers.needs_restart = True  # Workers may keep processing the aborted requests.
            return self._give_up([item], Fault("cancelled", POINT_CANCELLED))
        except CacheTooSmall as fault:
            return item.fail(point, fault, servers.commands)
        except Fault as fault:
            if fault.kind not in ("client", "request_errors") or not servers.ready:
                raise
            self._allocation.check_still_running()
            fault = diagnose(servers, fault)
            if self._should_restart(servers, fault.to_error()):
                raise _RestartServers from None
            return item.fail(point, fault, servers.commands)
        if result.error:
            suspects_servers = result.error.kind != "disturbed" or servers.needs_restart
            if suspects_servers and self._should_restart(servers, result.error):
                raise _RestartServers
        else:
            self._retries.mark_healthy(began)
        for reason in self._retries.reasons(point.id):
            result.disturbances.insert(0, reason)
            result = result.with_caveats([Caveat("remeasured", f"Measured again after an outage: {reason}.")])
        if point.needs_accuracy and self.score:
            result = accuracy.with_score(result, self.score)
        item.complete(result)

    def _measure_with_retries(self, clients: Clients, item: Work, point: PointPlan) -> PointResult:
        """Measure a point, and repeat it on the same servers after a harmless outage.

        An outage is harmless if it affected only the client, the disk or the timing.
        """

        def is_retried(error: Error) -> bool:
            return not clients.servers.needs_restart and self._retries.allows(error, point.id, on_same_servers=True)

        while True:
            try:
                result = item.measure(clients, point)
                if not (result.error and result.error.kind == "disturbed" and is_retried(result.error)):
                    return result
            except Fault as fault:
                if fault.role != "client" or not is_retried(fault.to_error()):
                    raise
                self._drain_requests(clients)
            except OSError as error:
                if not self._allocation.disk.is_transient(error):
                    raise
                failure = self._allocation.disk.to_fault(error)
                if not is_retried(failure.to_error()):
                    raise failure from None
                self._drain_requests(clients)

    def _drain_requests(self, clients: Clients) -> None:
        """Wait until the workers have dropped the requests of a failed client, or restart them."""
        if clients.telemetry.wait_until_idle() is None and self._can_restart(clients.servers):
            raise _RestartServers

    def _retry_on_other_ports(self, servers: Servers, fault: Fault) -> bool:
        """Return whether a start that failed on a taken port is retried, and count the retry."""
        if servers.ready or not fault.port_in_use or self._port_retries == _PORT_RETRIES:
            return False
        self._port_retries += 1
        self._allocation.event(events.PortTaken(fault.headline))
        return True

    def _fail_affected_work(self, servers: Servers, fault: Fault) -> None:
        """Fail the work that the fault has affected, and raise the fault if it ends the job."""
        if fault.kind in ENDS_JOB or not self._queue.survives_faults:
            if self._current:
                self._current[0].fail(self._current[1], fault, ())
            raise fault
        if self._pending_accuracy and (servers.ready or not self._queue.remaining):
            # The evaluation failed, and the points can still be measured.
            self.score = accuracy.unscored(self._pending_accuracy, fault)
            self._pending_accuracy = None
        elif not servers.ready:  # Another start would end in the same way.
            self._give_up(self._queue.remaining, fault, servers.commands)
        elif self._current:
            self._current[0].fail(self._current[1], fault, servers.commands)
        else:
            self._records.fail([], fault)
