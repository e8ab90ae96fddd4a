"""The job's main process: it runs each stage, gives every point a result, and leaves nothing behind."""

from __future__ import annotations

import contextlib
import fcntl
import os
import re
import signal
import threading
import time
import traceback
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from . import accuracy, autopsy, faults, files, preflight, serving, shell
from .client.probe import PLAIN_LOAD
from .crew import Exited, Terminated
from .faults import Fault
from .job import Job
from .measure import CacheTooSmall, Meter
from .servers import PortTaken, Servers

RESULT_FORMAT = 1
EXIT_DISK_FULL = 28
_PORT_TRIES = 3
Point = dict[str, Any]


class Supervisor:
    def __init__(self, job: Job) -> None:
        self.job, self.crew = job, job.crew
        self.all_succeeded = True
        self.last_error: dict[str, Any] | None = None
        self._accuracy: dict[str, Any] | None = None
        self._stop_file = job.run / f"stop-{job.plan['submission']}"
        # Room for the last words of a job that fills its disk.
        self._ballast = job.folder / ".ballast"

    def unfinished(self, points: Iterable[Point]) -> list[Point]:
        """A requeued job finds the results of its earlier run, and does not measure them again."""
        return [point for point in points if not (self.job.attempt(point) / "result.json").exists()]

    def run(self) -> None:
        self._ballast.write_bytes(os.urandom(65536))
        self.job.event("started", job_id=self.job.id, restart=int(os.environ.get("SLURM_RESTART_COUNT", 0)))
        self._check_stop()
        self.job.progress("starting")
        self.job.meet_nodes()
        if self.job.plan.get("preflight"):
            return preflight.run(self.job)
        self.job.fetch_images()
        stages = self.job.plan["stages"]
        for number, stage in enumerate(stages):
            # A stage without points evaluates accuracy for the one after it.
            served = stage if stage["points"] or self.job.plan.get("idle_s") else stages[number + 1]
            if self.unfinished(served["points"]) or self.job.plan.get("idle_s"):
                self._run_stage(stage, number)

    def _run_stage(self, stage: dict[str, Any], number: int) -> None:
        points, evaluate = self.unfinished(stage["points"]), stage["accuracy"]
        port_tries = 1
        while True:
            servers, point = Servers(self.job, stage), None
            try:
                meter = Meter(servers)
                meter.builtin()
                servers.start()
                if evaluate:
                    servers.dialect(points[0]["load"] if points else PLAIN_LOAD)
                    self._accuracy = accuracy.evaluate(meter, evaluate, self.job.folder / "accuracy" / str(number))
                    evaluate = None
                idle_s = self.job.plan.get("idle_s")
                for point in serving.points_until_idle(servers, idle_s) if idle_s else list(points):
                    self._check_stop()
                    self._measure(meter, point)
                    points, point = points[1:], None
                return servers.stop()
            except (Fault, Exited, PortTaken) as trouble:
                fault = self._explain(servers, trouble)
            taken = not servers.ready and re.search(faults.PORT_IN_USE, fault.to_dict()["message"])
            if taken and port_tries < _PORT_TRIES:
                port_tries += 1
                self.job.event("port_taken", message=fault.headline)
                continue
            if fault.kind in faults.ENDS_JOB or self.job.plan.get("idle_s"):
                self.fail([point] if point else [], fault)
                raise fault
            if evaluate and (servers.ready or not points):  # The evaluation fell, but the timing may still stand.
                self._accuracy = {**evaluate, "process": None, "score": None, "problem": fault.to_dict()["message"]}
                evaluate = None
            else:
                lost = [point] if point and servers.ready else [] if servers.ready else points
                self.fail(lost, fault, servers)
                points = points[len(lost) :]
            if not points:
                return None
            self._check_stop()

    def _measure(self, meter: Meter, point: Point) -> None:
        try:
            result = meter.measure(point)
        except CacheTooSmall as fault:
            return self.fail([point], fault, meter.servers)
        except Fault as fault:
            if fault.kind not in ("client", "request_errors") or not meter.servers.ready:
                raise
            self.check_still_running()
            return self.fail([point], autopsy.examine(meter.servers, fault), meter.servers)
        result["fakes"] = meter.servers.stage["fakes"]
        if point["needs_accuracy"] and self._accuracy:
            accuracy.apply(result, self._accuracy)
        self._record(point, result)

    def _explain(self, servers: Servers, trouble: Fault | Exited | PortTaken) -> Fault:
        if isinstance(trouble, PortTaken):
            trouble = Fault("server_crash", f"Address already in use: {trouble}.", hint="Rerun.")
        still_running = self.crew.background(self.check_still_running)
        fault = autopsy.examine(servers, trouble)
        servers.stop(grace_s=0)
        still_running.result()
        with contextlib.suppress(OSError):
            self.job.event("fault", kind=fault.kind, message=fault.headline)
        return fault

    def slurm_view(self) -> str:
        return shell.run(["scontrol", "--oneliner", "show", "job", self.job.id], 2).out if self.job.on_slurm else ""

    def check_still_running(self) -> None:
        """Slurm signals every process at once, so a server's end may only be the first sign of the job's."""
        view = self.slurm_view()
        if self.crew.terminated or re.search(r"JobState=(?!RUNNING)|PreemptTime=\d", view):
            raise Terminated

    def fail(self, points: Iterable[Point], fault: Fault, servers: Servers | None = None) -> None:
        if fault.kind == "disk_full":
            self._ballast.unlink(missing_ok=True)
        self.all_succeeded, self.last_error = False, fault.to_dict()
        state = "cancelled" if fault.kind == "cancelled" else "failed"
        for point in self.unfinished(points):
            commands = servers.commands if servers else []
            self._record(point, {"state": state, "error": self.last_error, "provenance": {"commands": commands}})

    def _record(self, point: Point, fields: dict[str, Any]) -> None:
        result = {"format": RESULT_FORMAT, "id": point["id"], "attempt": point["attempt"], "ended_at": time.time(),
                  "simulated": self.job.plan["simulated"], **fields}  # fmt: skip
        result["provenance"] = {**self.job.provenance(), **fields["provenance"]}
        files.write_json(files.make_folder(self.job.attempt(point)) / "result.json", result, durable=True)
        self.job.event("point_ended", point=point["id"], state=result["state"])
        if result["state"] != "succeeded":
            self.all_succeeded = False
            print(f"{point['id']}: {result['error']['message']}", flush=True)
            if self.job.plan["fail_fast"] and not self._stop_file.exists():
                self._stop_sweep(point)

    def _stop_sweep(self, point: Point) -> None:
        files.write_bytes(self._stop_file, point["id"].encode())
        others = []
        for path in (self.job.run / "jobs").glob("*/submitted.json"):
            submitted = files.read_json(path) or {}
            if path.parent != self.job.folder and submitted.get("submission") == self.job.plan["submission"]:
                others.append(submitted["id"])
        if others and self.job.on_slurm:
            shell.run(["scancel", "--quiet", *others])

    def _check_stop(self) -> None:
        if self._stop_file.exists():
            raise Fault("cancelled", f"Cancelled by fail-fast, as {self._stop_file.read_text()} did not succeed.")

    def finish(self, fault: Fault | None, terminated: bool) -> int:
        """Free the nodes first, and write afterwards."""
        view = self.crew.background(self.slurm_view) if terminated else None
        self.crew.close()
        with contextlib.suppress(OSError):
            self._ballast.unlink(missing_ok=True)
            if view:
                # No result is written: Slurm may requeue the job, and then these points run again.
                self.job.event("terminated", preempted=bool(re.search(r"PreemptTime=\d", view.result())))
                return 143
            self.job.event("ended", error=fault.to_dict() if fault else self.last_error)
            if fault:
                self.fail([point for stage in self.job.plan["stages"] for point in stage["points"]], fault)
        return EXIT_DISK_FULL if fault and fault.kind == "disk_full" else int(bool(fault) or not self.all_succeeded)


def _stand_in_for_slurm(job: Job) -> None:
    """On the local cluster a lock shows that the job lives, and a file cancels it. Neither can hit a stranger."""
    while not (job.folder / "cancel").exists():
        time.sleep(0.1)
    job.crew.terminate()


def main(argv: list[str]) -> int:
    job = Job(Path.cwd(), files.read_json(Path("plan.json")))
    if not job.on_slurm:
        fcntl.flock(os.open(".alive", os.O_RDWR | os.O_CREAT, 0o644), fcntl.LOCK_EX)
        threading.Thread(target=_stand_in_for_slurm, args=(job,), daemon=True).start()
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR2):
        signal.signal(number, job.crew.terminate)
    supervisor, fault = Supervisor(job), None
    try:
        try:
            supervisor.run()
        except Fault as error:
            supervisor.check_still_running()
            fault = error
    except Terminated:
        return supervisor.finish(None, terminated=True)
    except Exception as error:
        if isinstance(error, OSError) and error.errno in files.NO_SPACE:
            fault = Fault(
                "disk_full", f"The disk is full: {job.crew.names[0]} cannot write to {job.run}.", node=job.crew.names[0]
            )
        else:
            traceback.print_exc()
            fault = Fault("unknown", f"The supervisor failed: {type(error).__name__}: {error}")
    return supervisor.finish(fault, terminated=False)
