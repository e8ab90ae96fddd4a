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
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import IO, Any, NoReturn

from slurm_bench.common import disk, masking, shell
from slurm_bench.common.faults import Fault
from slurm_bench.contract import agents, placeholders, secret_references, wire
from slurm_bench.contract.processes import FoundTool
from slurm_bench.contract.secret_references import CARRIER_PREFIX
from slurm_bench.node.agent import gpus, identifying, network, ports, profiling, secret_files
from slurm_bench.node.agent.children import Child
from slurm_bench.node.agent.family import Family
from slurm_bench.node.identity import checkouts
from slurm_bench.node.prefetch import images, tools

_REFUSAL_PATIENCE_S = 10
_REPEATABLE = (agents.GetImage, agents.FindTool, agents.ReadCheckout, agents.FindTraces, agents.ReduceTraces)
"""The requests that use the shared disk, and are tried again while it fails."""


class Agent:
    def __init__(self) -> None:
        self.family = Family()
        self.ports = ports.Ports()
        self.sampler: gpus.Sampler | None = None
        self.secrets: dict[str, str] = {}
        self.job_env: dict[str, str] = {}
        self.mask = masking.of_this_job()
        self._memory_files: dict[str, IO[bytes]] = {}
        self._writing = threading.Lock()
        self._looking = threading.Lock()
        self._looked = time.monotonic()
        self._handlers: dict[type, Callable[[Any], Any]] = {
            agents.Hello: self.hello,
            agents.Ping: lambda request: self._tell_of_pause(),
            agents.MakeTemporary: lambda request: self.family.make_folder(request.path),
            agents.ReservePorts: self.reserve_ports,
            agents.GetImage: self.get_image,
            agents.FindTool: self.find_tool,
            agents.Start: self.start,
            agents.StartAgain: self.start_again,
            agents.WriteSecretFile: partial(secret_files.write, self.family),
            agents.Tell: self.tell,
            agents.HeldByStranger: self.held_by_stranger,
            agents.LatestLines: self.latest_lines,
            agents.Snapshot: self.snapshot,
            agents.SampleGpus: self.sample_gpus,
            agents.Exists: self.exists,
            agents.Stop: self.stop,
            agents.ReadCheckout: lambda request: checkouts.read(request.path, os.environ),
            agents.ReadIdentity: identifying.read,
            agents.FindTraces: profiling.traces_in,
            agents.ReduceTraces: profiling.reduce,
        }

    def say(self, notice: agents.Notice) -> None:
        with self._writing, contextlib.suppress(OSError):
            sys.stdout.write(json.dumps(notice.to_wire()) + "\n")
            sys.stdout.flush()

    def answer(self, number: int, message: dict[str, Any]) -> None:
        try:
            request = wire.read_message(message, self._handlers)
            handle = partial(self._handlers[type(request)], request)
            self.say(
                agents.Reply(number, _outlasting_the_disk(handle) if isinstance(request, _REPEATABLE) else handle())
            )
        except Exception as error:
            self.say(agents.Reply(number, fault=self.mask.values(wire.encode(_as_fault(error)))))

    def hello(self, request: agents.Hello) -> agents.Node:
        self.secrets = {name: os.environ[name] for name in request.secrets if name in os.environ}
        self.job_env = request.job_env
        name = socket.gethostname()
        interface, address = network.LOOPBACK
        if request.job_env:
            name = os.environ.get("SLURMD_NODENAME", name)
            interface, address = network.locate(request.interface)
        held, render_nodes = gpus.allocated(request.vendor)
        return agents.Node(
            name=name,
            address=address,
            fabric=network.discover(interface, request.fabric),
            gpus=held,
            driver=gpus.driver(request.vendor),
            uid=os.getuid(),
            gid=os.getgid(),
            user=_user(),
            kfd_group=os.stat("/dev/kfd").st_gid if os.path.exists("/dev/kfd") else None,
            infiniband=_if_there("/dev/infiniband"),
            imex=_if_there("/dev/nvidia-caps-imex-channels"),
            groups=sorted(set(os.getgroups()) - {os.getgid()}),
            render_nodes=render_nodes,
            cpus=",".join(map(str, sorted(os.sched_getaffinity(0)))) if request.job_env else None,
        )

    def reserve_ports(self, request: agents.ReservePorts) -> dict[str, int]:
        self.ports.release()
        return {name: self.ports.reserve(count) for name, count in request.counts.items()}

    def get_image(self, request: agents.GetImage) -> agents.ReadyImage:
        return images.prepare(request.image, Path(request.cache))

    def find_tool(self, request: agents.FindTool) -> FoundTool:
        return tools.find(request.search, request.cache, os.environ)

    def _inherited(self, order: agents.Start) -> dict[str, str]:
        env = {name: value for name, value in os.environ.items() if not name.startswith(CARRIER_PREFIX)}
        if order.argv[0] == "srun":  # A step within a step must see the job's variables, and not this step's.
            env = {name: value for name, value in env.items() if not name.startswith("SLURM_")} | self.job_env
        if order.inherits is not None:
            env = masking.matching(env, order.inherits)
        env |= order.defaults
        return {name: value for name, value in env.items() if name not in order.unset} | {"PYTHONUNBUFFERED": "1"}

    def _in_memory(self, name: str, text: str) -> str:
        """The path of a file that lasts until another of that name is made."""
        file = self._memory_files[name] = open(os.memfd_create(name), "wb", buffering=0)  # noqa: SIM115
        file.write(os.fsencode(text))
        return f"/proc/{os.getpid()}/fd/{file.fileno()}"

    def start(self, order: agents.Start) -> str | None:
        given = secret_references.filled(order.env, os.environ) | self.secrets
        env = self._inherited(order) | {order.env_prefix + name: value for name, value in given.items()}
        paths = {}
        if placeholders.ENV_FILE in order.argv:
            variables = "".join(f"{name}={value}\n" for name, value in given.items())
            paths[placeholders.ENV_FILE] = self._in_memory(f"variables of {order.name}", variables)
        self._launch(order, [paths.get(word, word) for word in order.argv], env)
        if not (order.attach and hasattr(os, "memfd_create")):
            return None
        entrance = replace(order.attach, start_new=[paths.get(word, word) for word in order.attach.start_new])
        door = agents.AttachInfo(entrance, env, order.folder)
        return self._in_memory(f"door of {order.name}", json.dumps(wire.encode(door)))

    def _launch(self, order: agents.Start, argv: list[str], env: dict[str, str]) -> None:
        try:
            self.family.add(order.child, lambda: Child(replace(order, argv=argv), env, self.mask, self.say))
        except (FileNotFoundError, PermissionError) as error:
            if error.filename != order.argv[0]:
                raise
            headline = f"{order.name} could not start: {error.filename}: {error.strerror}."
            hint = "Put it on the nodes' PATH with the cluster's env or setup, or use a container runtime."
            raise Fault("image", headline, hint=hint) from None

    def start_again(self, request: agents.StartAgain) -> None:
        self.family.start_again(request.child, lambda old: Child(old.order, old.env, self.mask, self.say))

    def tell(self, request: agents.Tell) -> None:
        self.family.members[request.child].tell(request.order)

    def held_by_stranger(self, request: agents.HeldByStranger) -> bool:
        return ports.held_by_stranger(request.port, None if request.contained else self.family.pids())

    def latest_lines(self, request: agents.LatestLines) -> dict[str, list[agents.LogLine]]:
        return {child.name: child.latest_lines(request.most) for child in list(self.family.members.values())}

    def snapshot(self, request: agents.Snapshot) -> str:
        parts = ["GPU state", gpus.state(request.vendor, 5 if request.stacks else 0.7)]
        parts.append("Processes (id, state, waiting in, name)")
        pids = self.family.pids()
        for pid in pids:
            with contextlib.suppress(OSError):
                head, _, rest = Path(f"/proc/{pid}/stat").read_text().rpartition(")")
                waiting_in = Path(f"/proc/{pid}/wchan").read_text()
                parts.append(f"{pid} {rest.split()[0]} {waiting_in} {head.partition('(')[2]}")
        if request.stacks and shutil.which("py-spy"):
            parts += _stacks(pids)
        return self.mask.text("\n".join(parts))

    def sample_gpus(self, request: agents.SampleGpus) -> None:
        if self.sampler:
            self.sampler.soon()
        else:
            self.sampler = gpus.Sampler(request.vendor, lambda readings: self.say(agents.GpusRead(readings)))

    def exists(self, request: agents.Exists) -> bool:
        return os.path.exists(request.path)

    def stop(self, request: agents.Stop) -> None:
        if fault := self.family.stop(request.child, request.grace_s):
            raise fault

    def _tell_of_pause(self) -> None:
        with self._looking:
            before, self._looked = self._looked, time.monotonic()
            if (late_s := self._looked - before - agents.BEAT_S) > agents.PAUSE_S:
                self.say(agents.NodePaused(late_s))

    def beat(self) -> None:
        while self.family.is_guarded:
            self._tell_of_pause()
            self.say(agents.Beat())
            time.sleep(agents.BEAT_S)
        os.kill(os.getpid(), signal.SIGTERM)

    def leave(self, *_: object) -> NoReturn:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        if self.sampler:
            self.sampler.stop()
        self.family.leave()
        os._exit(0)


def _outlasting_the_disk(work: Callable[[], Any]) -> Any:
    """A disk that is full or unwritable gets less time than a broken one, as that is more often the user's mistake."""
    until = time.monotonic() + min(_REFUSAL_PATIENCE_S, disk.patience_s())
    return disk.retrying(
        work, lambda error: error.errno in disk.BROKEN or (disk.may_pass(error) and time.monotonic() < until)
    )


def _if_there(path: str) -> str | None:
    return path if os.path.exists(path) else None


def _user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):
        return str(os.getuid())


def _stacks(pids: list[int]) -> Iterator[str]:
    deadline = time.monotonic() + 5
    for pid in pids:
        if time.monotonic() < deadline:
            yield shell.run(["py-spy", "dump", "--nonblocking", "--pid", str(pid)], 2).out


def _as_fault(error: Exception) -> Fault:
    if isinstance(error, Fault):
        return error
    if isinstance(error, tools.ToolError):
        return Fault("image", str(error), hint="`slurm-bench doctor RECIPE` checks this.")
    if isinstance(error, OSError) and error.errno in (*disk.NO_SPACE, *disk.BROKEN):
        return disk.as_fault(error, f"{error.filename or 'a file'} cannot be used")
    return Fault("unknown", f"{type(error).__name__}: {error}")


def main(argv: list[str]) -> int:
    for limit in (resource.RLIMIT_NOFILE, resource.RLIMIT_MEMLOCK):  # Slurm passes on the login node's soft limits.
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(limit, (resource.getrlimit(limit)[1],) * 2)
    agent = Agent()
    signal.signal(signal.SIGTERM, agent.leave)
    signal.signal(signal.SIGINT, agent.leave)
    threading.Thread(target=agent.beat, daemon=True).start()
    for line in sys.stdin:
        threading.Thread(target=agent.answer, args=json.loads(line), daemon=True).start()
    agent.leave()
