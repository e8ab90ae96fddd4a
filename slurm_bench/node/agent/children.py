"""A process that an agent has started, and its log."""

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
from slurm_bench.common.masking import Mask, quoted
from slurm_bench.contract import agents, secret_references, wire
from slurm_bench.node.agent.endings import send

_CLIENT_MARK = agents.CLIENT_MARK.encode()


class Child:
    def __init__(
        self, order: agents.Start, env: dict[str, str], mask: Mask, say: Callable[[agents.Notice], None]
    ) -> None:
        self.name = order.name
        self.teardown = order.teardown
        self.graceful = order.graceful
        self.stopping = False
        self.order = order
        self.env = env
        self._mask = mask
        self._say = say
        self._fatal = re.compile("|".join(order.fatal).encode()) if order.fatal else None
        self._compiling = re.compile("|".join(order.compiling).encode()) if order.compiling else None
        self._awaited = re.compile(order.ready_line.encode()) if order.ready_line else None
        self._lines: deque[tuple[float, bytes]] = deque(maxlen=1500)
        self._muted = False
        self._writing = threading.Lock()
        self._log = BackgroundLog(order.log, self._log_failed)  # A full pipe would stop the engine.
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
        self.pump = threading.Thread(target=self._pump, daemon=True)
        self.pump.start()
        threading.Thread(target=self._watch, daemon=True).start()

    def latest_lines(self, most: int | None) -> list[agents.LogLine]:
        now = time.time()
        lines = list(self._lines.copy())[-(most or 0) :]
        return [agents.LogLine(now - when, line.decode(errors="replace").rstrip()) for when, line in lines]

    def tell(self, order: agents.LoadOrder) -> None:
        assert self.popen.stdin
        with contextlib.suppress(OSError):
            data = memoryview(secret_references.fill(json.dumps(wire.encode(order)), os.environ).encode() + b"\n")
            while data:
                data = data[self.popen.stdin.write(data) :]

    def ask_to_end(self) -> None:
        """An engine's processes take each other's end for a crash, and a healthy run's log must not say so."""
        self._record(b"slurm-bench: the work is done, and this process is ended. Its log stops here.\n")
        self._muted = True
        send([-self.popen.pid], signal.SIGTERM)

    def _pump(self) -> None:
        assert self.popen.stdout
        rest = b""
        while data := self.popen.stdout.read(65536):
            data = self._mask.data(rest + data)
            # Only whole lines are written, so that a secret is never cut in two.
            end = max(data.rfind(b"\n"), data.rfind(b"\r"), len(data) - 1_000_000) + 1
            self._record(data[:end])
            rest = data[end:]
        self._record(rest)
        with self._writing:
            self._muted = True
        self._log.close()

    def _record(self, data: bytes) -> None:
        now = time.time()
        kept = []
        for line in data.splitlines(keepends=True):
            if self.order.takes_orders and line.startswith(_CLIENT_MARK):
                progress = wire.decode(agents.ClientProgress, json.loads(line[len(_CLIENT_MARK) :]))
                self._say(agents.ChildSpoke(self.order.child, progress))
                continue
            kept.append(line)
            self._lines.append((now, line[:2000]))
            if self._awaited and self._awaited.search(line):
                self._awaited = None
                self._say(agents.ChildReady(self.order.child))
        if self._fatal and not self.stopping and self._fatal.search(data):
            # After its traceback.
            threading.Timer(0.3, self._say, [agents.ChildEnded(self.order.child, None)]).start()
        if self._compiling and (found := next(filter(self._compiling.search, kept), None)):
            self._say(agents.KernelBuilt(self.name, quoted(found.decode(errors="replace").strip(), 200)))
        with self._writing:
            if not self._muted:
                self._log.write(b"".join(kept))

    def _log_failed(self, error: OSError) -> None:
        if disk.may_pass(error):
            self._say(agents.LogFailed(error.errno or 0))

    def _watch(self) -> None:
        code = self.popen.wait()
        self.pump.join(0.2)  # Its own children may hold the pipe open.
        if self.stopping:
            return
        if code and self.order.step and slurm.step_never_started(line.text for line in self.latest_lines(None)):
            self._say(agents.StepNotLaunched(self.order.child, code))
        else:
            self._say(agents.ChildEnded(self.order.child, code))
