"""A `Link` is the Slurm step, or local process, through which the supervisor talks to the agent of one node."""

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

_RECONNECT_GRACE_S = 150
"""TCP may take two minutes to resume once a node is back, so a job waits that much longer than Slurm does."""
_ASK_SLURM_EVERY_S = 5
"""How often Slurm is asked for the state of a silent node."""
_MAX_LAUNCH_FAILURES = 3
"""How often an agent may fail to start, not counting failures that an outage explains."""
_SHORT_STEP_TIMEOUT_S = 10
"""How long the steps that test a node, or clean up on it, may take."""


def node_names(nodes: int) -> list[str]:
    """Return the names of the job's nodes. The supervisor's node is first, and runs the router and the client."""
    here = os.environ["SLURMD_NODENAME"]
    if nodes == 1:
        return [here]
    hostnames = shell.run(["scontrol", "show", "hostnames", os.environ["SLURM_JOB_NODELIST"]]).out.split()
    return [here, *(name for name in hostnames if name != here)][:nodes]


def _write_to_job_log(line: bytes) -> None:
    with contextlib.suppress(OSError):
        os.write(sys.stderr.fileno(), line)


def wait_for_controller(outages: Outages, is_wanted: Callable[[], bool]) -> bool:
    """Wait until Slurm's controller responds or `is_wanted` turns false, and return whether it was down.

    Raise a fault if the controller stays down for too long.
    """
    key, began = object(), outages.awake_s()
    try:
        while is_wanted() and not slurm.controller_is_up():
            outages.begin(key, "Slurm's controller was down", outages.awake_s() - began)
            if outages.awake_s() - began > slurm.CONTROLLER_TIMEOUT_S:
                raise Fault("slurm", f"Slurm's controller has not answered for {slurm.CONTROLLER_TIMEOUT_S} s.")
            time.sleep(2)
    finally:
        outage = outages.end(key)
    return bool(outage)


class Link:
    """The connection to one agent. It retries a failed launch, and distinguishes a silent node from a lost one."""

    def __init__(
        self,
        slurm_node: str,
        outages: Outages,
        on_notice: Callable[[agents.Notice], None],
        on_reconnect: Callable[[Outage], None],
        on_loss: Callable[[Fault], None],
    ) -> None:
        """Launch the agent. `slurm_node` is the node's name in Slurm, and is empty for a job outside Slurm.

        The callbacks run in the link's threads: for each notice, when a silence ends, and once if the agent is lost.
        """
        self.name = slurm_node
        self.is_lost = False
        self.may_be_up = False
        """True if the agent has ended, and nothing shows that its node is down."""
        self._slurm_node = slurm_node
        self._outages = outages
        self._on_notice = on_notice
        self._on_reconnect = on_reconnect
        self._on_loss = on_loss
        self._last_heard: float | None = None
        """When the agent last sent a notice, by the clock `Outages.awake_s`. None until its first notice."""
        self._heard_lock = threading.Lock()
        self._closing = False
        self._stderr_tail: deque[str] = deque(maxlen=10)
        self._outbox: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._process = self._launch()

    def start(self) -> None:
        for work in (self._keep_listening, self._keep_watching):
            threading.Thread(target=work, daemon=True).start()

    @property
    def silent_s(self) -> float:
        heard = self._last_heard
        return 0 if heard is None else self._outages.awake_s() - heard

    def send(self, line: bytes) -> None:
        """Queue a request for the agent. This never blocks, although the pipe to a silent node may be full."""
        self._outbox.put(line)

    def _as_step(self, name: str, command: list[str]) -> list[str]:
        return [*shell.step(name), f"--nodelist={self._slurm_node}", *command] if self._slurm_node else command

    def _launch(self) -> subprocess.Popen[bytes]:
        pipe = subprocess.PIPE
        command = self._as_step("agent", shell.own_program("agent"))
        return subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, start_new_session=not self._slurm_node)

    def _keep_sending(self, pipe: IO[bytes]) -> None:
        with contextlib.suppress(OSError), pipe:
            while line := self._outbox.get():
                pipe.write(line)
                pipe.flush()

    def _forward_stderr(self, process: subprocess.Popen[bytes]) -> None:
        for line in process.stderr or ():
            self._stderr_tail.append(line.decode(errors="replace").strip()[:300])
            _write_to_job_log(line)

    def _listen(self) -> None:
        """Pass on the agent's notices until its step ends."""
        self._stderr_tail.clear()
        forwarder = threading.Thread(target=self._forward_stderr, args=(self._process,), daemon=True)
        forwarder.start()
        for line in self._process.stdout or ():
            try:
                notice = wire.read_message(json.loads(line), agents.Notice.__subclasses__())
                self._note_heard()
                self._on_notice(notice)
            except (ValueError, KeyError, TypeError):  # A site's task prolog may print here.
                _write_to_job_log(line)
        forwarder.join(1)

    def _note_heard(self) -> None:
        if self._last_heard is None:  # Requests are queued until now, so that a step that fails to start loses none.
            threading.Thread(target=self._keep_sending, args=(self._process.stdin,), daemon=True).start()
        with self._heard_lock:
            self._note_silence()
            self._last_heard = self._outages.awake_s()
            if outage := self._outages.end(self):
                self._on_reconnect(outage)

    def _note_silence(self) -> bool:
        """Begin an outage if the agent has been silent for too long, and return whether it has."""
        silent_s = self.silent_s
        if silent_s > OUTAGE_S:
            self._outages.begin(self, f"{self.name} was silent", silent_s)
        return silent_s > OUTAGE_S

    def _keep_listening(self) -> None:
        """Listen to the agent, relaunching it if it never started. Mark it as lost if it ends before the job."""
        failures = 0
        try:
            self._listen()
            while self._last_heard is None and not self._closing:
                was_down = bool(self._slurm_node) and wait_for_controller(self._outages, lambda: not self._closing)
                if not (was_down or self._outages.any_ongoing or slurm.step_never_started(self._stderr_tail)):
                    failures += 1
                if failures == _MAX_LAUNCH_FAILURES or self._closing:
                    break
                time.sleep(1)
                self._process = self._launch()
                self._listen()
        except Fault as fault:
            return self._mark_lost(fault)
        if not self._closing:
            self._mark_lost(self._diagnose_exit())

    def _diagnose_exit(self) -> Fault:
        """Return the fault for an agent that has ended.

        The agent may just have been killed, which is no evidence against its node, so the node is tested.
        """
        if self._last_heard is None:
            headline = f"The job's agent would not start on {self.name}."
        else:
            headline = f"The node {self.name} is lost: its step ended."
        tail = [line for line in self._stderr_tail if line][-3:]
        is_down = bool(self._slurm_node) and self._refuses_steps()
        self.may_be_up = self._last_heard is not None and not is_down
        return self._node_fault(headline, is_down, tail)

    def _refuses_steps(self) -> bool:
        """Return whether Slurm reports the node as unhealthy, or fails to launch a test step on it."""
        if self._slurm_suspects_node():
            return True
        attempt = shell.run(self._as_step("check", ["true"]), _SHORT_STEP_TIMEOUT_S)
        return f"failed on node {self._slurm_node}" in attempt.err

    def _slurm_suspects_node(self) -> bool:
        return bool(self._slurm_node and slurm.node_state(self._slurm_node) & {"DOWN", "NOT_RESPONDING"})

    def _node_fault(self, headline: str, has_evidence: bool, tail: list[str]) -> Fault:
        """Return a `node_failure`. A rerun avoids the node only if `has_evidence` is true."""
        hint = None if has_evidence else "Nothing shows that the node is at fault. Read the job's slurm.log, and rerun."
        return Fault("node_failure", headline, node=self.name, hint=hint, blames_node=has_evidence, tail=tail)

    def start_timeout_fault(self, seconds: float) -> Fault:
        headline = f"No step would start on {self.name} within {seconds:.0f} s."
        return self._node_fault(headline, self._slurm_suspects_node(), list(self._stderr_tail)[-3:])

    def _keep_watching(self) -> None:
        while not (self._closing or self.is_lost):
            time.sleep(0.25)
            with self._heard_lock:
                is_silent = self._note_silence()
            if is_silent:
                self._judge_silence()

    def _judge_silence(self) -> None:
        """Mark a silent node as lost if Slurm has set it down, or if it has been silent beyond Slurm's timeout.

        Slurm itself ends the job when it sets a node down, unless the job has `--no-kill`.
        """
        time.sleep(_ASK_SLURM_EVERY_S)
        if self.silent_s < _ASK_SLURM_EVERY_S:
            return
        if self._slurm_node and "DOWN" in slurm.node_state(self._slurm_node):
            self._mark_lost(self._node_fault(f"The node {self.name} is lost: Slurm has set it down.", True, []))
        # The first comparison avoids asking Slurm for its timeout before that can matter.
        elif self.silent_s > _RECONNECT_GRACE_S and self.silent_s > slurm.node_timeout_s() + _RECONNECT_GRACE_S:
            headline = f"The node {self.name} is lost: it has been silent for {self.silent_s:.0f} s."
            self._mark_lost(self._node_fault(headline, self._slurm_suspects_node(), []))

    def _mark_lost(self, fault: Fault) -> None:
        if not (self.is_lost or self._closing):
            self._on_loss(fault)
            self.is_lost = True

    def close_input(self) -> None:
        """Close the agent's standard input, which makes it stop its processes and exit."""
        self._closing = True
        self._outbox.put(None)

    def end(self, deadline: float) -> None:
        """Wait until `deadline` for the agent to exit, and then kill it.

        The srun of a node that has died would hang, so it is killed without waiting.
        """
        while self._process.poll() is None and time.monotonic() < deadline:
            if self._last_heard is None or self.is_lost or (self._slurm_node and self.silent_s > OUTAGE_S):
                break
            time.sleep(0.005)
        self._process.kill()

    def clear(self, leftovers: agents.Leftovers) -> None:
        """Remove the containers and folders that an agent left on the node when it and its guard were killed."""
        command = self._as_step("clear", shell.own_program("clear"))
        shell.run(command, _SHORT_STEP_TIMEOUT_S, input=json.dumps(wire.encode(leftovers)))
