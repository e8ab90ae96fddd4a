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
from slurm_bench.contract.results import Caveat, Command, Error, PointResult, Progress, Score
from slurm_bench.node.client.handshake import Wish
from slurm_bench.node.supervisor.measuring import accuracy
from slurm_bench.node.supervisor.measuring.clients import Clients, PointCancelled
from slurm_bench.node.supervisor.measuring.measurement import CacheTooSmall
from slurm_bench.node.supervisor.nodes.agents import Exited
from slurm_bench.node.supervisor.nodes.retries import Retries
from slurm_bench.node.supervisor.records import Records
from slurm_bench.node.supervisor.servers.diagnose import diagnose
from slurm_bench.node.supervisor.servers.lifecycle import Servers
from slurm_bench.node.supervisor.work import Work, WorkQueue

_PORT_RETRIES = 2


class _StartAgain(Exception):
    """An outage may have left the servers unfit, so the work is repeated on new ones."""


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
        self._to_evaluate = session.accuracy
        self._accuracy_folder = accuracy_folder
        self._current: tuple[Work, PointPlan] | None = None
        """The point that is being measured, and the work item that it belongs to."""
        self._port_retries = 0
        self._retries = Retries(self._allocation)

    def run(self) -> None:
        self._drop_cancelled()
        is_wanted = bool(self._queue.remaining) or not self._session.work
        can_close_streams = True
        while is_wanted:
            servers = Servers(self._allocation, self._session)
            clients, self._current = Clients(servers, can_close_streams), None
            self._retries.servers_were_healthy(servers.began)
            try:
                self._work_on(clients)
            except _StartAgain:
                servers.stop(grace_s=0)
                continue
            except (Fault, Exited) as trouble:
                if self._recover(servers, trouble):
                    continue
            finally:
                can_close_streams = clients.can_close_streams
            self._drop_cancelled()
            if is_wanted := bool(self._queue.remaining):
                self._records.check_not_stopped()

    def _recover(self, servers: Servers, trouble: Fault | Exited) -> bool:
        """Returns whether the same start is to be tried again."""
        still_running = self._allocation.agents.background(self._allocation.check_still_running)
        fault = diagnose(servers, trouble)
        if self._can_restart(servers) and self._is_retried(fault):
            servers.stop(grace_s=0)
            still_running.result()
            return True
        if not self._may_hold or fault.kind in ENDS_JOB or fault.port_in_use:
            servers.stop(grace_s=0)
        still_running.result()
        with contextlib.suppress(OSError):
            self._allocation.event(events.Fault(fault.kind, fault.headline))
        if self._retries_ports(servers, fault):
            return True
        self._charge(servers, fault)
        if self._may_hold:
            self._hold(servers)
            servers.stop(grace_s=0)
        return False

    def _can_restart(self, servers: Servers) -> bool:
        return self._queue.survives_faults or not servers.ready

    def _is_retried(self, fault: Fault) -> bool:
        return self._retries.allows(fault.to_error(), self._current[1].id if self._current else None)

    def _work_on(self, clients: Clients) -> None:
        servers = clients.servers
        clients.start_early(item.template for item in self._queue.remaining)
        servers.start()
        self._evaluate(clients)
        with contextlib.closing(self._queue):
            self._queue.open(servers)
            self._drop_cancelled()
            while not servers.is_spent and (item := self._queue.next_item()):
                if point := item.next_point():
                    self._current = item, point
                    self._records.check_not_stopped()
                    self._measure(clients, item, point)
                    self._current = None
                    self._hold(servers)
                self._drop_cancelled()
        servers.stop()

    def _drop_cancelled(self) -> None:
        for item in self._queue.remaining:
            if files.exists(self._allocation.paths.cancel_of(item.plan.id)):
                self._give_up([item], Fault("cancelled", POINT_CANCELLED))

    def _give_up(self, items: list[Work], fault: Fault, commands: Sequence[Command] = ()) -> None:
        """Fail whole work items. Unlike `Work.fail`, this ends a search and not just its current trial."""
        for item in items:
            item.is_done = True
        self._records.fail([item.plan for item in items], fault, commands)

    @property
    def _may_hold(self) -> bool:
        return bool(self._allocation.plan.hold_s) and not self._records.has_held

    def _hold(self, servers: Servers) -> None:
        """Once in a job, after its first failure. What the user may have touched meanwhile measures nothing more."""
        failure, hold_s = self._records.first_failure, self._allocation.plan.hold_s
        if not (failure and hold_s and self._may_hold):
            return
        self._records.has_held = True
        servers.release()
        workers = [process.name for process in self._session.servers if process.is_worker]
        worker = failure.process if failure.process in workers else workers[0]
        self._allocation.show(Progress("held after a fault", held_for=worker))
        self._allocation.agents.pause(hold_s)

    def _evaluate(self, clients: Clients) -> None:
        if not self._to_evaluate:
            return
        remaining = self._queue.remaining
        clients.servers.dialect(Wish.of(remaining[0].template.load) if remaining else Wish())
        score = accuracy.evaluate(clients, self._to_evaluate, self._accuracy_folder)
        is_bad = not score.skipped and (score.score is None or score.score < (score.min or 0))
        if is_bad and self._is_retried(Fault("accuracy", score.problem or f"{score.task} scored too low.")):
            raise _StartAgain
        self.score = score
        self._to_evaluate = None

    def _measure(self, clients: Clients, item: Work, point: PointPlan) -> None:
        """A fault that leaves the servers well fails this point alone. Any other is raised."""
        servers = clients.servers
        clients.cancel = self._allocation.paths.cancel_of(item.plan.id)
        began = time.monotonic()
        try:
            result = self._measured(clients, item, point)
        except PointCancelled:
            servers.is_spent = True  # Workers may hold on to requests that were broken off.
            return self._give_up([item], Fault("cancelled", POINT_CANCELLED))
        except CacheTooSmall as fault:
            return item.fail(point, fault, servers.commands)
        except Fault as fault:
            if fault.kind not in ("client", "request_errors") or not servers.ready:
                raise
            self._allocation.check_still_running()
            fault = diagnose(servers, fault)
            if self._can_restart(servers) and self._is_retried(fault):
                raise _StartAgain from None
            return item.fail(point, fault, servers.commands)
        if result.error and self._needs_new_servers(servers, result.error, point):
            raise _StartAgain
        if not result.error:
            self._retries.servers_were_healthy(began)
        for reason in self._retries.reasons(point.id):
            result.disturbances.insert(0, reason)
            result = result.with_caveats([Caveat("remeasured", f"Measured again after an outage: {reason}.")])
        if point.needs_accuracy and self.score:
            result = accuracy.with_score(result, self.score)
        item.complete(result)

    def _needs_new_servers(self, servers: Servers, error: Error, point: PointPlan) -> bool:
        if error.kind == "disturbed" and not servers.is_spent:
            return False
        return self._can_restart(servers) and self._retries.allows(error, point.id)

    def _measured(self, clients: Clients, item: Work, point: PointPlan) -> PointResult:
        """What an outage did to the client or to the timing alone is repeated at once, on the same servers."""

        def is_retried(error: Error) -> bool:
            return not clients.servers.is_spent and self._retries.allows(error, point.id, on_same_servers=True)

        while True:
            try:
                result = item.measure(clients, point)
                if not (result.error and result.error.kind == "disturbed" and is_retried(result.error)):
                    return result
            except Fault as fault:
                if fault.role != "client" or not is_retried(fault.to_error()):
                    raise
                self._let_requests_end(clients)
            except OSError as error:
                if not self._allocation.disk.may_pass(error):
                    raise
                failure = self._allocation.disk.explain(error)
                if not is_retried(failure.to_error()):
                    raise failure from None
                self._let_requests_end(clients)

    def _let_requests_end(self, clients: Clients) -> None:
        """Workers may hold on to the requests of a client that has died."""
        if clients.telemetry.wait_until_idle() is None and self._can_restart(clients.servers):
            raise _StartAgain

    def _retries_ports(self, servers: Servers, fault: Fault) -> bool:
        if servers.ready or not fault.port_in_use or self._port_retries == _PORT_RETRIES:
            return False
        self._port_retries += 1
        self._allocation.event(events.PortTaken(fault.headline))
        return True

    def _charge(self, servers: Servers, fault: Fault) -> None:
        """Fail the work that the fault has cost, or raise the fault if it ends the job."""
        if fault.kind in ENDS_JOB or not self._queue.survives_faults:
            if self._current:
                self._current[0].fail(self._current[1], fault, ())
            raise fault
        if self._to_evaluate and (servers.ready or not self._queue.remaining):
            # The evaluation failed, and the points can still be measured.
            self.score = accuracy.unscored(self._to_evaluate, fault)
            self._to_evaluate = None
        elif not servers.ready:  # Another start would end in the same way.
            self._give_up(self._queue.remaining, fault, servers.commands)
        elif self._current:
            self._current[0].fail(self._current[1], fault, servers.commands)
        else:
            self._records.fail([], fault)
