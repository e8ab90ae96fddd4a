"""Run one of the agent's child processes, write its log, and notify the supervisor of what the log shows."""

from __future__ import annotations

import contextlib
import json
import os
import re
import signal
import subprocess
import threading
import time
from collections import deque
from collections.abc import Callable

from slurm_bench.common import disk, slurm
from slurm_bench.common.background_file import BackgroundLog
from slurm_bench.common.masking import Mask, masked_excerpt
from slurm_bench.contract import agents, secret_references, wire
from slurm_bench.node.agent.teardown import send_signal

_CLIENT_MARK = agents.CLIENT_MARK.encode()
_GROUP_NAME = re.compile(r"\(\?P<\w+>")
"""The start of a named group. Patterns that use the same name cannot be joined into one."""


class Child:
    def __init__(
        self, order: agents.Start, env: dict[str, str], mask: Mask, notify: Callable[[agents.Notice], None]
    ) -> None:
        self.stopping = False
        """True once the agent has begun to stop the process. Its exit is then not reported."""
        self.line_count = 0
        """The number of lines that the process has logged."""
        self.noted: deque[str] = deque(maxlen=1000)
        """The log lines that match `order.noted`."""
        self.order = order
        self.env = env
        self._mask = mask
        self._notify = notify
        self._fatal = re.compile("|".join(order.fatal).encode()) if order.fatal else None
        self._compiling = re.compile("|".join(order.compiling).encode()) if order.compiling else None
        self._noted = re.compile("|".join(_GROUP_NAME.sub("(?:", each) for each in order.noted).encode())
        self._timings = [(timing.step, re.compile(timing.pattern.encode())) for timing in order.timings]
        self._ready_line = re.compile(order.ready_line.encode()) if order.ready_line else None
        self._lines: deque[tuple[float, bytes]] = deque(maxlen=1500)
        self._muted = False
        self._log_lock = threading.Lock()
        self._log = BackgroundLog(order.log, self._report_log_error)  # A full pipe would block the engine.
        try:
            self.popen = subprocess.Popen(
                order.argv,
                env=env,
                cwd=order.cwd,
                start_new_session=True,
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
            )
        except OSError:
            self._log.close()
            raise
        self.output_reader = threading.Thread(target=self._read_output, daemon=True)
        self.output_reader.start()
        threading.Thread(target=self._report_exit, daemon=True).start()

    def latest_lines(self, limit: int | None) -> list[agents.LogLine]:
        """Return the last `limit` lines of output, or all that are kept in memory if `limit` is None."""
        now = time.time()
        lines = list(self._lines.copy())[-(limit or 0) :]
        return [agents.LogLine(now - when, line.decode(errors="replace").rstrip()) for when, line in lines]

    def send_order(self, order: agents.LoadOrder) -> None:
        """Write a load, with its secrets filled in, to the standard input of the built-in client."""
        assert self.popen.stdin
        with contextlib.suppress(OSError):
            data = memoryview(secret_references.fill(json.dumps(wire.encode(order)), os.environ).encode() + b"\n")
            while data:
                data = data[self.popen.stdin.write(data) :]

    def note(self, text: str) -> None:
        """Add a line of our own to the process's log."""
        self._record(f"slurm-bench: {text}\n".encode())

    def terminate(self) -> None:
        """Stop logging, and send SIGTERM to the process group.

        An engine's processes report each other's exit as a crash, which must not appear in the log of a healthy run.
        """
        self.note("the work is done, and this process is ended. Its log stops here.")
        self._muted = True
        send_signal([-self.popen.pid], signal.SIGTERM)

    def _read_output(self) -> None:
        """Mask the secrets in the process's output and record it, until the pipe closes."""
        assert self.popen.stdout
        rest = b""
        while data := self.popen.stdout.read(65536):
            data = self._mask.data(rest + data)
            # Only whole lines are written, so that a secret is never cut in two.
            end = max(data.rfind(b"\n"), data.rfind(b"\r"), len(data) - 1_000_000) + 1
            self._record(data[:end])
            rest = data[end:]
        self._record(rest)
        with self._log_lock:
            self._muted = True
        self._log.close()

    def _record(self, data: bytes) -> None:
        """Log a chunk of output, and report client progress, readiness, fatal errors and kernel compilation in it."""
        now = time.time()
        log_lines = []
        for line in data.splitlines(keepends=True):
            if self.order.is_builtin_client and line.startswith(_CLIENT_MARK):
                progress = wire.decode(agents.ClientProgress, json.loads(line[len(_CLIENT_MARK) :]))
                self._notify(agents.ClientReported(self.order.child, progress))
                continue
            log_lines.append(line)
            self._lines.append((now, line[:2000]))
            self.line_count += 1
            if self._ready_line and self._ready_line.search(line):
                self._ready_line = None
                self._notify(agents.ChildReady(self.order.child))
        if self.order.noted and self._noted.search(data):
            self.noted += (line[:2000].decode(errors="replace") for line in log_lines if self._noted.search(line))
        for step, pattern in self._timings:
            for seconds in pattern.findall(data):
                self._notify(agents.StepLogged(self.order.name, step, float(seconds)))
        if self._fatal and not self.stopping and self._fatal.search(data):
            # The delay lets the traceback arrive first.
            threading.Timer(0.3, self._notify, [agents.ChildEnded(self.order.child, None)]).start()
        if self._compiling and (jit_line := next(filter(self._compiling.search, log_lines), None)):
            self._notify(
                agents.KernelBuilt(self.order.name, masked_excerpt(jit_line.decode(errors="replace").strip(), 200))
            )
        with self._log_lock:
            if not self._muted:
                self._log.write(b"".join(log_lines))

    def _report_log_error(self, error: OSError) -> None:
        if disk.is_transient(error):
            self._notify(agents.LogFailed(error.errno or 0))

    def _report_exit(self) -> None:
        """Wait for the process to exit, and report the exit unless the agent caused it."""
        code = self.popen.wait()
        self.output_reader.join(0.2)  # The process's descendants may hold the pipe open.
        if self.stopping:
            return
        if code and self.order.step and slurm.step_never_started(line.text for line in self.latest_lines(None)):
            self._notify(agents.StepNotLaunched(self.order.child, code))
        else:
            self._notify(agents.ChildEnded(self.order.child, code))
