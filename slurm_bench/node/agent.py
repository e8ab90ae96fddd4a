"""One agent runs on each node, under srun. It takes orders on standard input and answers on standard output.

So it needs no port and no password, and it ends when the supervisor does.
"""

from __future__ import annotations

import contextlib
import getpass
import json
import os
import resource
import shutil
import signal
import socket
import sys
import threading
import time
from pathlib import Path
from typing import Any, NoReturn

from . import faults, files, gpus, images, network, ports, shell, tools
from .children import Child, Family
from .scheduler import KEY_VARIABLE


class Agent:
    def __init__(self) -> None:
        self.family = Family()
        self.ports = ports.Ports()
        self.sampler: gpus.Sampler | None = None
        self.secrets: dict[str, str] = {}
        self.job_env: dict[str, str] = {}
        self._writing = threading.Lock()

    def emit(self, event: str, **fields: Any) -> None:
        with self._writing, contextlib.suppress(OSError):
            sys.stdout.write(json.dumps({"event": event, **fields}) + "\n")
            sys.stdout.flush()

    def answer(self, order: dict[str, Any]) -> None:
        try:
            self.emit("reply", id=order["id"], value=getattr(self, "do_" + order["do"])(**order["with"]))
        except Exception as error:
            fault = _as_fault(error)
            self.emit(
                "reply", id=order["id"], fault=[fault.kind, self.redact(fault.headline), self.redact(fault.details)]
            )

    def redact(self, data: Any) -> Any:
        text = json.dumps(data)
        for secret in self.secrets.values():
            text = text.replace(json.dumps(secret)[1:-1], "[secret]") if len(secret) >= 6 else text
        return json.loads(text)

    def do_hello(
        self, vendor: str, interface: str | None, fabric: Any, secrets: list[str], job_env: dict[str, str]
    ) -> Any:
        self.secrets = {name: os.environ[name] for name in secrets if name in os.environ}
        self.job_env = job_env
        interface, address = network.locate(interface) if job_env else (None, "127.0.0.1")
        try:
            user = getpass.getuser()
        except (KeyError, OSError):
            user = str(os.getuid())
        return {
            "name": os.environ.get("SLURMD_NODENAME", socket.gethostname()) if job_env else socket.gethostname(),
            "address": address,
            "fabric": {"interface": interface, **(network.discover(fabric) if fabric else {})},
            "gpus": gpus.allocated(vendor),
            "driver": gpus.driver(vendor),
            "uid": os.getuid(),
            "gid": os.getgid(),
            "user": user,
            "kfd_group": os.stat("/dev/kfd").st_gid if os.path.exists("/dev/kfd") else None,
            "/dev/infiniband": "/dev/infiniband" if os.path.exists("/dev/infiniband") else None,
        }

    def do_ports(self, counts: dict[str, int]) -> dict[str, int]:
        self.ports.release()
        return {name: self.ports.reserve(count) for name, count in counts.items()}

    def do_image(self, image: dict[str, Any]) -> Any:
        return images.prepare(image)

    def do_tool(
        self, tool: dict[str, Any], program: str, env: dict[str, str], cache: str, install: bool, any_version: bool
    ) -> Any:
        return tools.find(tool, program, {**os.environ, **env}, cache, install, any_version)

    def _with_key(self, text: str) -> str:
        return text.replace("<<secret:api-key>>", self.secrets.get(KEY_VARIABLE, ""))

    def do_start(self, order: dict[str, Any]) -> None:
        env = dict(os.environ)
        if order["argv"][0] == "srun":  # A step within a step must see the job's variables, and not this step's.
            env = {name: value for name, value in env.items() if not name.startswith("SLURM_")} | self.job_env
        for name in order["unset"]:
            env.pop(name, None)
        order["argv"] = [self._with_key(word) for word in order["argv"]]
        passed = {name: self._with_key(value) for name, value in order["env"].items()} | self.secrets
        env |= {"PYTHONUNBUFFERED": "1", **{order["env_prefix"] + name: value for name, value in passed.items()}}
        hidden = [secret.encode() for secret in self.secrets.values() if len(secret) >= 6]
        try:
            self.family.add(order["id"], lambda: Child(order, env, hidden, self.emit))
        except (FileNotFoundError, PermissionError) as error:
            if error.filename != order["argv"][0]:
                raise
            hint = "Put it on the nodes' PATH with the cluster's env or setup, or use a container runtime."
            raise faults.Fault(
                "image", f"{order['name']} could not start: {error.filename}: {error.strerror}.", hint=hint
            ) from None

    def do_tell(self, child: int, message: Any) -> None:
        self.family.members[child].tell(message)

    def do_stranger(self, port: int, contained: bool) -> bool:
        return ports.held_by_stranger(port, None if contained else self.family.pids())

    def do_lines(self) -> dict[str, list[tuple[float, str]]]:
        """The latest lines of each child, with their ages: the nodes' clocks need not agree."""
        now = time.time()
        return {
            child.name: [(now - when, line.decode(errors="replace").rstrip()) for when, line in child.lines.copy()]
            for child in list(self.family.members.values())
        }

    def do_snapshot(self, vendor: str, stacks: bool) -> str:
        parts = ["GPU state", gpus.state(vendor, 5 if stacks else 0.7), "Processes (id, state, waiting in, name)"]
        pids = self.family.pids()
        for pid in pids:
            with contextlib.suppress(OSError):
                head, _, rest = Path(f"/proc/{pid}/stat").read_text().rpartition(")")
                parts.append(
                    f"{pid} {rest.split()[0]} {Path(f'/proc/{pid}/wchan').read_text()} {head.partition('(')[2]}"
                )
        deadline = time.monotonic() + 5
        for pid in pids if stacks and shutil.which("py-spy") else ():
            if time.monotonic() < deadline:
                parts.append(shell.run(["py-spy", "dump", "--nonblocking", "--pid", str(pid)], 2).out)
        return str(self.redact("\n".join(parts)))

    def do_sample(self, vendor: str) -> None:
        if self.sampler:
            self.sampler.soon()
        else:
            self.sampler = gpus.Sampler(vendor, lambda readings: self.emit("gpus", readings=readings))

    def do_exists(self, path: str) -> bool:
        return os.path.exists(path)

    def do_stop(self, child: int | None = None, grace_s: float = 0.5) -> None:
        self.family.stop(child, grace_s)

    def beat(self) -> None:
        while True:
            self.emit("beat")
            time.sleep(1)

    def leave(self, *_: object) -> NoReturn:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        if self.sampler:
            self.sampler.stop()
        self.family.stop(grace_s=0)
        os._exit(0)


def _as_fault(error: Exception) -> faults.Fault:
    if isinstance(error, faults.Fault):
        return error
    if isinstance(error, tools.ToolError):
        return faults.Fault("image", str(error), hint="`slurm-bench doctor RECIPE` checks this.")
    if isinstance(error, OSError) and error.errno in files.NO_SPACE:
        return faults.Fault("disk_full", f"The disk is full: {error}.")
    return faults.Fault("unknown", f"{type(error).__name__}: {error}")


def main(argv: list[str]) -> int:
    for limit in (resource.RLIMIT_NOFILE, resource.RLIMIT_MEMLOCK):  # Slurm passes on the login node's soft limits.
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(limit, (resource.getrlimit(limit)[1],) * 2)
    agent = Agent()
    signal.signal(signal.SIGTERM, agent.leave)
    signal.signal(signal.SIGINT, agent.leave)
    threading.Thread(target=agent.beat, daemon=True).start()
    for line in sys.stdin:
        threading.Thread(target=agent.answer, args=(json.loads(line),), daemon=True).start()
    agent.leave()
