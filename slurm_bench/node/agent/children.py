"""The processes that an agent starts: their logs, and their end however the agent itself ends."""

from __future__ import annotations

import contextlib
import ctypes
import json
import os
import re
import signal
import subprocess
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from pathlib import Path

from slurm_bench.contract import agents, wire
from slurm_bench.node.common import files, shell

_CLIENT_MARK = agents.CLIENT_MARK.encode()
_PR_SET_CHILD_SUBREAPER = 36


def descendants(roots: Iterable[int]) -> list[int]:
    """The living processes below `roots`, or in their sessions."""
    wanted = set(roots)
    children: dict[int, list[int]] = {}
    for entry in os.listdir("/proc") if os.path.isdir("/proc") else ():
        with contextlib.suppress(OSError, ValueError):
            pid = int(entry)
            state, parent, _, session = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[:4]
            if state != b"Z":
                for owner in {int(parent), int(session)} - {pid}:
                    children.setdefault(owner, []).append(pid)
    found: dict[int, None] = {}
    queue = list(wanted)
    while queue:
        for pid in children.pop(queue.pop(), ()):
            found[pid] = None
            queue.append(pid)
    return list(found)


def send(pids: Iterable[int], number: int) -> None:
    """A negative id is a process group."""
    for pid in pids:
        with contextlib.suppress(OSError):
            os.kill(pid, number)


def _clean_up(commands: Iterable[list[str]]) -> None:
    threads = [threading.Thread(target=shell.run, args=(command, 20)) for command in commands if command]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


def _guard(pipe: int) -> None:
    """Runs in a process of its own. When the agent is gone, even by SIGKILL, it ends what the agent left."""
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    os.setsid()
    os.closerange(0, 3)
    for _ in range(3):
        os.open(os.devnull, os.O_RDWR)
    left: dict[str, list[str]] = {}
    with open(pipe) as updates:
        for line in updates:
            left = json.loads(line)
    pids = [int(pid) for pid in left]
    send([*descendants(pids), *(-pid for pid in pids)], signal.SIGKILL)
    _clean_up(left.values())


class Child:
    def __init__(
        self, order: agents.Start, env: dict[str, str], secrets: list[bytes], say: Callable[[agents.Notice], None]
    ) -> None:
        self.name = order.name
        self.cleanup = order.cleanup
        self.graceful = order.graceful
        self.stopping = False
        self._order = order
        self._secrets = secrets
        self._say = say
        self._fatal = re.compile("|".join(order.fatal).encode()) if order.fatal else None
        self._awaited = re.compile(order.ready_line.encode()) if order.ready_line else None
        self._lines: deque[tuple[float, bytes]] = deque(maxlen=1500)
        self._muted = False
        self._writing = threading.Lock()
        self._log = os.open(order.log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644)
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
            os.close(self._log)
            raise
        self.pump = threading.Thread(target=self._pump, daemon=True)
        self.pump.start()
        threading.Thread(target=self._watch, daemon=True).start()

    def latest_lines(self) -> list[agents.LogLine]:
        now = time.time()
        return [agents.LogLine(now - when, line.decode(errors="replace").rstrip()) for when, line in self._lines.copy()]

    def tell(self, order: agents.LoadOrder) -> None:
        assert self.popen.stdin
        with contextlib.suppress(OSError):
            data = memoryview(json.dumps(wire.encode(order)).encode() + b"\n")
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
            data = self._redact(rest + data)
            # Only whole lines are written, so that a secret is never cut in two.
            end = max(data.rfind(b"\n"), data.rfind(b"\r"), len(data) - 1_000_000) + 1
            self._record(data[:end])
            rest = data[end:]
        self._record(rest)
        with self._writing:
            self._muted = True
            os.close(self._log)

    def _redact(self, data: bytes) -> bytes:
        for secret in self._secrets:
            data = data.replace(secret, b"[secret]")
        return data

    def _record(self, data: bytes) -> None:
        now = time.time()
        kept = []
        for line in data.splitlines(keepends=True):
            if self._order.speaks and line.startswith(_CLIENT_MARK):
                progress = wire.decode(agents.ClientProgress, json.loads(line[len(_CLIENT_MARK) :]))
                self._say(agents.ChildSpoke(self._order.child, progress))
                continue
            kept.append(line)
            self._lines.append((now, line[:2000]))
            if self._awaited and self._awaited.search(line):
                self._awaited = None
                self._say(agents.ChildReady(self._order.child))
        if self._fatal and not self.stopping and self._fatal.search(data):
            # After its traceback.
            threading.Timer(0.3, self._say, [agents.ChildEnded(self._order.child, None)]).start()
        try:
            with self._writing:
                if not self._muted:
                    os.write(self._log, b"".join(kept))
        except OSError as error:
            if error.errno in files.NO_SPACE:
                self._say(agents.DiskFull())

    def _watch(self) -> None:
        code = self.popen.wait()
        self.pump.join(0.2)  # Its own children may hold the pipe open.
        if not self.stopping:
            self._say(agents.ChildEnded(self._order.child, code))


class Family:
    """Every process that this agent started."""

    def __init__(self) -> None:
        self.members: dict[int, Child] = {}
        self._lock = threading.Lock()
        reading, self._to_guard = os.pipe()
        self._guard = os.fork()
        if self._guard == 0:
            try:
                os.close(self._to_guard)
                _guard(reading)
            finally:
                os._exit(0)
        os.close(reading)
        with contextlib.suppress(AttributeError, OSError):  # Linux only: a child that daemonizes stays ours.
            ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)

    def add(self, key: int, make: Callable[[], Child]) -> Child:
        with self._lock:
            child = self.members[key] = make()
            self._tell_guard()
        return child

    def _tell_guard(self) -> None:
        left = {child.popen.pid: child.cleanup for child in self.members.values()}
        with contextlib.suppress(OSError):
            os.write(self._to_guard, json.dumps(left).encode() + b"\n")

    def pids(self, key: int | None = None) -> list[int]:
        root = os.getpid() if key is None else self.members[key].popen.pid
        return [pid for pid in descendants([root]) if pid != self._guard] + ([] if key is None else [root])

    def stop(self, key: int | None = None, grace_s: float = 0.5) -> None:
        """End one child, or all of them and whatever they left behind. Returns once they are gone."""
        with self._lock:
            chosen = {k: child for k, child in self.members.items() if key in (None, k)}
            if key is not None and not chosen:
                return
            for child in chosen.values():
                child.stopping = True
                if child.graceful and grace_s:
                    child.ask_to_end()
                else:
                    send([-child.popen.pid], signal.SIGKILL)
            deadline = time.monotonic() + grace_s
            while time.monotonic() < deadline and any(child.popen.returncode is None for child in chosen.values()):
                time.sleep(0.005)
            send([-child.popen.pid for child in chosen.values()], signal.SIGKILL)
            _clean_up(child.cleanup for child in chosen.values())
            # A process gives its GPU memory back only when it is gone, and the next start needs that memory.
            deadline = time.monotonic() + 60
            while (
                alive := descendants([chosen[key].popen.pid]) if key else self.pids()
            ) and time.monotonic() < deadline:
                send(alive, signal.SIGKILL)
                time.sleep(0.01)
            for k, child in chosen.items():
                child.pump.join(0.2)
                if child.popen.stdin:
                    child.popen.stdin.close()
                del self.members[k]
            self._tell_guard()
