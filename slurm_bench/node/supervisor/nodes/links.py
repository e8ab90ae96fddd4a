"""The Slurm step, or local process, through which the supervisor talks to the agent of one node."""

from __future__ import annotations

import contextlib
import json
import os
import queue
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import IO

from slurm_bench.common import shell, slurm
from slurm_bench.common.faults import Fault
from slurm_bench.contract import agents, wire
from slurm_bench.node.supervisor.nodes.outages import OUTAGE_S, Outage, Outages

_RECONNECTING_S = 150
"""TCP may take two minutes to resume once a node is back, so a job waits that much longer than Slurm does."""
_ASK_SLURM_EVERY_S = 5
_LAUNCHES = 3
_CLEARING_S = 10


def node_names(nodes: int) -> list[str]:
    """The job's nodes, this one first: the router and the client run beside the supervisor."""
    here = os.environ["SLURMD_NODENAME"]
    others = (
        shell.run(["scontrol", "show", "hostnames", os.environ["SLURM_JOB_NODELIST"]]).out.split() if nodes > 1 else []
    )
    return [here, *(name for name in others if name != here)][:nodes]


def _to_job_log(line: bytes) -> None:
    with contextlib.suppress(OSError):
        os.write(sys.stderr.fileno(), line)


def wait_for_controller(outages: Outages, is_wanted: Callable[[], bool]) -> bool:
    """Returns whether the controller was down. Raises a fault if it stays so."""
    key, began = object(), outages.awake_s()
    try:
        while is_wanted() and not slurm.controller_answers():
            outages.begin(key, "Slurm's controller was down", outages.awake_s() - began)
            if outages.awake_s() - began > slurm.CONTROLLER_PATIENCE_S:
                raise Fault("slurm", f"Slurm's controller has not answered for {slurm.CONTROLLER_PATIENCE_S} s.")
            time.sleep(2)
    finally:
        outage = outages.end(key)
    return bool(outage)


class Link:
    """Starts the agent, again if Slurm could not, and tells a node that is silent for a while from one that is lost."""

    def __init__(
        self,
        step_on: str,
        outages: Outages,
        on_notice: Callable[[agents.Notice], None],
        on_return: Callable[[Outage], None],
        on_loss: Callable[[Fault], None],
    ) -> None:
        """`step_on` is the node's name in Slurm, and empty for a job outside Slurm."""
        self.name = step_on
        self.is_lost = False
        self.may_be_up = False
        """True if the agent has ended, and nothing shows that its node is down."""
        self._step_on = step_on
        self._outages = outages
        self._on_notice = on_notice
        self._on_return = on_return
        self._on_loss = on_loss
        self._heard: float | None = None
        self._hearing = threading.Lock()
        self._closing = False
        self._complaints: deque[str] = deque(maxlen=10)
        self._outbox: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._process = self._launch()

    def start(self) -> None:
        for work in (self._keep_listening, self._keep_watching):
            threading.Thread(target=work, daemon=True).start()

    @property
    def silent_s(self) -> float:
        heard = self._heard
        return 0 if heard is None else self._outages.awake_s() - heard

    def send(self, line: bytes) -> None:
        """Never waits, as the pipe to a silent node may be full."""
        self._outbox.put(line)

    def _command(self, program: str) -> list[str]:
        return self._as_step(program, shell.own_program(program))

    def _as_step(self, name: str, command: list[str]) -> list[str]:
        return [*shell.step(name), f"--nodelist={self._step_on}", *command] if self._step_on else command

    def _launch(self) -> subprocess.Popen[bytes]:
        pipe = subprocess.PIPE
        command = self._command("agent")
        return subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, start_new_session=not self._step_on)

    def _keep_sending(self, pipe: IO[bytes]) -> None:
        with contextlib.suppress(OSError), pipe:
            while line := self._outbox.get():
                pipe.write(line)
                pipe.flush()

    def _pass_on_complaints(self, process: subprocess.Popen[bytes]) -> None:
        for line in process.stderr or ():
            self._complaints.append(line.decode(errors="replace").strip()[:300])
            _to_job_log(line)

    def _listen(self) -> None:
        """Until the step ends."""
        self._complaints.clear()
        complaints = threading.Thread(target=self._pass_on_complaints, args=(self._process,), daemon=True)
        complaints.start()
        for line in self._process.stdout or ():
            try:
                notice = wire.read_message(json.loads(line), agents.Notice.__subclasses__())
                self._hear()
                self._on_notice(notice)
            except (ValueError, KeyError, TypeError):  # A site's task prolog may print here.
                _to_job_log(line)
        complaints.join(1)

    def _hear(self) -> None:
        if self._heard is None:  # Orders are held back until now, so that a step that fails to start loses none.
            threading.Thread(target=self._keep_sending, args=(self._process.stdin,), daemon=True).start()
        with self._hearing:
            self._note_silence()
            self._heard = self._outages.awake_s()
            if outage := self._outages.end(self):
                self._on_return(outage)

    def _note_silence(self) -> bool:
        silent_s = self.silent_s
        if silent_s > OUTAGE_S:
            self._outages.begin(self, f"{self.name} was silent", silent_s)
        return silent_s > OUTAGE_S

    def _keep_listening(self) -> None:
        failures = 0
        try:
            self._listen()
            while self._heard is None and not self._closing:
                was_down = bool(self._step_on) and wait_for_controller(self._outages, lambda: not self._closing)
                if not (was_down or self._outages.current or slurm.step_never_started(self._complaints)):
                    failures += 1
                if failures == _LAUNCHES or self._closing:
                    break
                time.sleep(1)
                self._process = self._launch()
                self._listen()
        except Fault as fault:
            return self._lose(fault)
        if not self._closing:
            self._lose(self._ended())

    def _ended(self) -> Fault:
        """The agent may have been killed, which says nothing against its node. So the node is put to the test."""
        if self._heard is None:
            headline = f"The job's agent would not start on {self.name}."
        else:
            headline = f"The node {self.name} is lost: its step ended."
        tail = [line for line in self._complaints if line][-3:]
        is_down = bool(self._step_on) and self._refuses_steps()
        self.may_be_up = self._heard is not None and not is_down
        return self._failure(headline, is_down, tail)

    def _refuses_steps(self) -> bool:
        if self.slurm_doubts_node():
            return True
        tried = shell.run(self._as_step("check", ["true"]), _CLEARING_S)
        return f"failed on node {self._step_on}" in tried.err

    def slurm_doubts_node(self) -> bool:
        return bool(self._step_on and slurm.node_state(self._step_on) & {"DOWN", "NOT_RESPONDING"})

    def _failure(self, headline: str, has_evidence: bool, tail: list[str]) -> Fault:
        hint = None if has_evidence else "Nothing shows that the node is at fault. Read the job's slurm.log, and rerun."
        return Fault("node_failure", headline, node=self.name, hint=hint, blames_node=has_evidence, tail=tail)

    def no_step_started(self, seconds: float) -> Fault:
        headline = f"No step would start on {self.name} within {seconds:.0f} s."
        return self._failure(headline, self.slurm_doubts_node(), list(self._complaints)[-3:])

    def _keep_watching(self) -> None:
        while not (self._closing or self.is_lost):
            time.sleep(0.25)
            with self._hearing:
                is_silent = self._note_silence()
            if is_silent:
                self._judge_silence()

    def _judge_silence(self) -> None:
        """Slurm ends the job itself when it sets a node down, unless the job has `--no-kill`."""
        time.sleep(_ASK_SLURM_EVERY_S)
        if self.silent_s < _ASK_SLURM_EVERY_S:
            return
        if self._step_on and "DOWN" in slurm.node_state(self._step_on):
            self._lose(self._failure(f"The node {self.name} is lost: Slurm has set it down.", True, []))
        elif self.silent_s > _RECONNECTING_S and self.silent_s > slurm.node_timeout_s() + _RECONNECTING_S:
            headline = f"The node {self.name} is lost: it has been silent for {self.silent_s:.0f} s."
            self._lose(self._failure(headline, self.slurm_doubts_node(), []))

    def _lose(self, fault: Fault) -> None:
        if not (self.is_lost or self._closing):
            self._on_loss(fault)
            self.is_lost = True

    def close_input(self) -> None:
        """The agent then ends its processes, and itself."""
        self._closing = True
        self._outbox.put(None)

    def end(self, deadline: float) -> None:
        """An srun whose node has died would hang, so it is killed without waiting for it."""
        while self._process.poll() is None and time.monotonic() < deadline:
            if self._heard is None or self.is_lost or (self._step_on and self.silent_s > OUTAGE_S):
                break
            time.sleep(0.005)
        self._process.kill()

    def clear(self, leftovers: agents.Leftovers) -> None:
        """Remove what an agent that was killed with its guard has left on the node."""
        shell.run(self._command("clear"), _CLEARING_S, input=json.dumps(wire.encode(leftovers)))
