"""Run one stage: start its servers, evaluate and measure on them, and start them again after a fault."""

from __future__ import annotations

import contextlib
import time
from pathlib import Path

from slurm_bench.common import files
from slurm_bench.common.faults import ENDS_JOB, Fault
from slurm_bench.contract import events
from slurm_bench.contract.plan import PointPlan, StagePlan
from slurm_bench.contract.results import Error, PointResult, Progress, Score
from slurm_bench.node.client.handshake import Wish
from slurm_bench.node.supervisor.measuring import accuracy
from slurm_bench.node.supervisor.measuring.clients import Clients, PointCancelled
from slurm_bench.node.supervisor.measuring.measurement import CacheTooSmall
from slurm_bench.node.supervisor.nodes.agents import Exited
from slurm_bench.node.supervisor.nodes.retries import Retries
from slurm_bench.node.supervisor.records import Records
from slurm_bench.node.supervisor.servers.diagnose import diagnose
from slurm_bench.node.supervisor.servers.lifecycle import Servers
from slurm_bench.node.supervisor.work import PointSource

_PORT_RETRIES = 2


class _StartAgain(Exception):
    """An outage may have left the servers unfit, so the work is repeated on new ones."""


class StageRun:
    def __init__(
        self, records: Records, stage: StagePlan, source: PointSource, accuracy_folder: Path, score: Score | None
    ) -> None:
        self.score = score
        """An earlier stage may have made it."""
        self._records = records
        self._allocation = records.allocation
        self._stage = stage
        self._source = source
        self._to_evaluate = stage.accuracy
        self._accuracy_folder = accuracy_folder
        self._current: PointPlan | None = None
        self._port_retries = 0
        self._retries = Retries(self._allocation)

    def run(self) -> None:
        self._drop_cancelled()
        wanted = bool(self._source.waiting) or not self._stage.points
        while wanted:
            servers = Servers(self._allocation, self._stage)
            self._retries.servers_were_healthy(servers.began)
            try:
                self._work_on(servers)
            except _StartAgain:
                servers.stop(grace_s=0)
                self._put_back()
                continue
            except (Fault, Exited) as trouble:
                if self._recover(servers, trouble):
                    continue
            self._drop_cancelled()
            if wanted := bool(self._source.waiting):
                self._records.check_not_stopped()

    def _recover(self, servers: Servers, trouble: Fault | Exited) -> bool:
        """Returns whether the same start is to be tried again."""
        still_running = self._allocation.agents.background(self._allocation.check_still_running)
        fault = diagnose(servers, trouble)
        if self._can_restart(servers) and self._is_retried(fault):
            servers.stop(grace_s=0)
            still_running.result()
            self._put_back()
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
        return self._source.survives_faults or not servers.ready

    def _is_retried(self, fault: Fault) -> bool:
        return self._retries.allows(fault.to_error(), self._current.id if self._current else None)

    def _put_back(self) -> None:
        """A search needs nothing: it asks for the same load again, as it has not been given a result."""
        if self._current and not self._current.probe:
            self._source.waiting.insert(0, self._current)
        self._current = None

    def _work_on(self, servers: Servers) -> None:
        clients = Clients(servers)
        clients.start_early(self._source.waiting)
        servers.start()
        self._evaluate(clients)
        with contextlib.closing(self._source):
            self._source.open(servers)
            while point := self._next(servers):
                self._current = point
                self._records.check_not_stopped()
                self._measure(clients, point)
                self._current = None
                self._source.review(self._records.results)
                self._hold(servers)
        servers.stop()

    def _next(self, servers: Servers) -> PointPlan | None:
        self._drop_cancelled()
        if servers.is_spent or self._source.needs_fresh_servers:
            return None
        return self._source.next(self._records.results)

    def _drop_cancelled(self) -> None:
        for point in self._source.waiting:
            if files.exists(self._allocation.paths.cancel_of(point.id)):
                self._source.drop(point)
                self._records.cancel(point)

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
        workers = [process.name for process in self._stage.servers if process.is_worker]
        worker = failure.process if failure.process in workers else workers[0]
        self._allocation.show(Progress("held after a fault", held_for=worker))
        self._allocation.agents.pause(hold_s)

    def _evaluate(self, clients: Clients) -> None:
        if not self._to_evaluate:
            return
        waiting = self._source.waiting
        clients.servers.dialect(Wish.of(waiting[0].load) if waiting else Wish())
        score = accuracy.evaluate(clients, self._to_evaluate, self._accuracy_folder)
        is_bad = not score.skipped and (score.score is None or score.score < (score.min or 0))
        if is_bad and self._is_retried(Fault("accuracy", score.problem or f"{score.task} scored too low.")):
            raise _StartAgain
        self.score = score
        self._to_evaluate = None

    def _measure(self, clients: Clients, point: PointPlan) -> None:
        """A fault that leaves the servers well fails this point alone. Any other is raised."""
        servers = clients.servers
        planned = self._source.waiting[0] if point.probe else point
        clients.cancel = self._allocation.paths.cancel_of(planned.id)
        began = time.monotonic()
        try:
            result = self._measured(clients, point)
        except PointCancelled:
            servers.is_spent = True  # Workers may hold on to requests that were broken off.
            self._source.drop(planned)
            return self._records.cancel(planned)
        except CacheTooSmall as fault:
            return self._records.fail([point], fault, servers.commands)
        except Fault as fault:
            if fault.kind not in ("client", "request_errors") or not servers.ready:
                raise
            self._allocation.check_still_running()
            fault = diagnose(servers, fault)
            if self._can_restart(servers) and self._is_retried(fault):
                raise _StartAgain from None
            return self._records.fail([point], fault, servers.commands)
        if result.error and self._needs_new_servers(servers, result.error, point):
            raise _StartAgain
        if not result.error:
            self._retries.servers_were_healthy(began)
        for reason in self._retries.reasons(point.id):
            result.disturbances.insert(0, reason)
            result.warnings.append(f"Measured again after an outage: {reason}.")
        if point.needs_accuracy and self.score:
            accuracy.apply(result, self.score)
        self._records.add(result, point.probe)

    def _needs_new_servers(self, servers: Servers, error: Error, point: PointPlan) -> bool:
        if error.kind == "disturbed" and not servers.is_spent:
            return False
        return self._can_restart(servers) and self._retries.allows(error, point.id)

    def _measured(self, clients: Clients, point: PointPlan) -> PointResult:
        """What an outage did to the client or to the timing alone is repeated at once, on the same servers."""

        def is_retried(error: Error) -> bool:
            return not clients.servers.is_spent and self._retries.allows(error, point.id, on_same_servers=True)

        while True:
            try:
                result = self._source.measurement(clients, point).run()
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
        self._put_back()
        return True

    def _charge(self, servers: Servers, fault: Fault) -> None:
        """Fail what the fault has cost, or raise it if it ends the job."""
        lost = [self._current] if self._current else []
        self._current = None
        if fault.kind in ENDS_JOB or not self._source.survives_faults:
            self._records.fail(lost, fault)
            raise fault
        if self._to_evaluate and (servers.ready or not self._source.waiting):
            # The evaluation fell, but the timing may still stand.
            self.score = accuracy.unscored(self._to_evaluate, fault)
            self._to_evaluate = None
            return
        if not servers.ready:  # Another start would end alike.
            lost += self._source.waiting
            self._source.waiting.clear()
        self._records.fail(lost, fault, servers.commands)
        if servers.ready and lost:
            self._source.review(self._records.results)
