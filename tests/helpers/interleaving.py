"""Run commands side by side in an order that a seed decides, against a stand-in for Slurm's commands."""

import contextlib
import os
import threading
import time
from dataclasses import dataclass
from pathlib import Path

import slurm_bench as sb
from slurm_bench.cluster.connection import Connection
from slurm_bench.common import files, locks, shell


class Killed(BaseException):
    """Ends a command as Ctrl-C or kill -9 would."""


class Command(threading.Thread):
    """It runs only while it has the turn, and gives the turn back at each step."""

    def __init__(self, work, may_start, killed_at, remote_half_survives):
        super().__init__(daemon=True)
        self.work, self.may_start = work, may_start
        self.killed_at, self.remote_half_survives = killed_at, remote_half_survives
        self.turn, self.turn_is_over = threading.Semaphore(0), threading.Semaphore(0)
        self.steps = self.requests_under_way = 0
        self.is_done, self.error = False, None

    def run(self):
        self.turn.acquire()
        try:
            self.work()
        except (Killed, sb.SlurmBenchError):
            pass
        except BaseException as error:
            self.error = error
        self.is_done = True
        self.turn_is_over.release()

    def step(self, can_die=True):
        self.turn_is_over.release()
        self.turn.acquire()
        self.steps += 1
        is_shielded = not can_die or (self.remote_half_survives and self.requests_under_way)
        if self.killed_at is not None and self.steps >= self.killed_at and not is_shielded:
            raise Killed


def step(can_die=True):
    if isinstance(command := threading.current_thread(), Command):
        command.step(can_die)


@dataclass
class SlurmJob:
    id: str
    folder: Path
    state: str = "PENDING"
    used: str = "0:00"
    start: int | str = "N/A"


class Slurm:
    """Jobs stay queued until they are cancelled."""

    def __init__(self):
        self.jobs = []
        self.limit = None

    @property
    def alive(self):
        return [job for job in self.jobs if job.state == "PENDING"]

    def run(self, argv, timeout=None, cwd=None, **options):
        step()
        step(can_die=False)  # A command of Slurm's outlives the process that started it.
        answer = self._answer(argv, cwd)
        step()
        return answer

    def _answer(self, argv, cwd):
        if argv[0] == "sbatch" and "--test-only" not in argv:
            if self.limit is not None and len(self.alive) >= self.limit:
                return shell.Output(1, "", "sbatch: error: QOSMaxSubmitJobPerUserLimit")
            self.jobs.append(SlurmJob(str(len(self.jobs) + 1), Path(cwd).resolve()))
            return shell.Output(0, self.jobs[-1].id, "")
        if argv[0] == "squeue":
            rows = (f"{job.id}|{job.state}|None|0||{job.used}|0|{job.start}|{job.folder}|\n" for job in self.jobs)
            return shell.Output(0, "".join(rows), "")
        if argv[0] == "scancel":
            for job in self.jobs:
                job.state = "CANCELLED" if job.id in argv else job.state
        return shell.Output(0, "", "")


def install(monkeypatch):
    """Make each of Slurm's commands, each request, each write and each wait a step. Returns the stand-in."""
    slurm, held, call, write = Slurm(), set(), Connection.call, files.write_bytes

    @contextlib.contextmanager
    def locked(path):
        while (key := os.path.realpath(path)) in held:
            step()
        held.add(key)
        try:
            yield
        finally:
            held.remove(key)

    def request(connection, asked):
        command = threading.current_thread()
        if not isinstance(command, Command):
            return call(connection, asked)
        step()
        command.requests_under_way += 1
        try:
            step()
            answer = call(connection, asked)
        finally:
            command.requests_under_way -= 1
        step()
        return answer

    def write_bytes(path, data, durable=False):
        step()
        write(path, data)

    monkeypatch.setattr(shell, "run", slurm.run)
    monkeypatch.setattr(locks, "locked", locked)
    monkeypatch.setattr(files, "write_bytes", write_bytes)
    monkeypatch.setattr(Connection, "call", request)
    monkeypatch.setattr(time, "sleep", lambda seconds: step())
    return slurm


def interleave(commands, random, after_each_turn):
    """Give turns at random, several in a row, until every command that may start has ended."""
    while ready := [one for one in commands if not one.is_done and (one.ident or one.may_start())]:
        command = random.choice(ready)
        if not command.ident:
            command.start()
        for _ in range(random.choice([1, 1, 2, 5, 20])):
            if not command.is_done:
                command.turn.release()
                command.turn_is_over.acquire()
        if command.error:
            raise command.error
        after_each_turn()
