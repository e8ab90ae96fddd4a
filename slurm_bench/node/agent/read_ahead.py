"""Run the program that reads the weights ahead, and kill it on request. Nothing that goes wrong here is a fault."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import subprocess

from slurm_bench.common import shell
from slurm_bench.contract import wire
from slurm_bench.contract.read_ahead import Outcome, ReadAhead

_LOWEST_PRIORITY = 19


class WeightReader:
    def __init__(self) -> None:
        self._running: list[subprocess.Popen[bytes]] = []

    def run(self, request: ReadAhead) -> Outcome:
        """Read the weights, and return the last outcome that the program printed before it exited or was killed."""
        command, pipe = shell.own_program("read-ahead"), subprocess.PIPE
        with contextlib.suppress(OSError, ValueError):
            program = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL)
            self._running.append(program)
            with contextlib.suppress(OSError):
                os.setpriority(os.PRIO_PROCESS, program.pid, _LOWEST_PRIORITY)
            lines = program.communicate(json.dumps(wire.encode(request)).encode())[0].splitlines()
            if program.returncode in (0, -signal.SIGKILL):
                return wire.decode(Outcome, json.loads(lines[-1])) if lines else Outcome("stopped")
        return Outcome("failed")

    def stop(self) -> None:
        """Kill the program. It then starts no further read, so its exit need not be waited for."""
        while self._running:
            self._running.pop().kill()
