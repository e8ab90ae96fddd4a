"""Run the program that reads the weights ahead, and end it on request. Nothing that goes wrong here is a fault."""

from __future__ import annotations

import contextlib
import json
import subprocess

from slurm_bench.common import shell
from slurm_bench.contract import wire
from slurm_bench.contract.read_ahead import Outcome, ReadAhead

_STOP_S = 0.2
"""How long the program gets to report what it has read, before it is killed."""


class WeightReader:
    def __init__(self) -> None:
        self._running: list[subprocess.Popen[bytes]] = []

    def run(self, request: ReadAhead) -> Outcome:
        """Read the weights, and return the outcome once the program has exited."""
        command, pipe = shell.own_program("read-ahead"), subprocess.PIPE
        with contextlib.suppress(OSError, ValueError):
            program = subprocess.Popen(command, bufsize=0, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL)
            with program:
                assert program.stdin and program.stdout
                self._running.append(program)
                program.stdin.write(json.dumps(wire.encode(request)).encode() + b"\n")
                return wire.decode(Outcome, json.loads(program.stdout.read()))
        return Outcome("failed")

    def stop(self) -> None:
        while self._running:
            program = self._running.pop()
            assert program.stdin
            with contextlib.suppress(OSError, subprocess.TimeoutExpired):
                program.stdin.close()
                program.wait(_STOP_S)
            program.kill()
