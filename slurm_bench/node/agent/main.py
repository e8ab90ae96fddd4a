"""The agent serves the supervisor's requests on one node. Each node of a job runs one agent, under srun.

Requests arrive on standard input, and responses and notices leave on standard output. The agent therefore needs no port
and no password, and it exits when the supervisor does.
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

from slurm_bench.common import disk, masking
from slurm_bench.common.faults import Fault
from slurm_bench.contract import agents, placeholders, read_ahead, secret_references, startup, wire
from slurm_bench.contract.identity import Identity
from slurm_bench.contract.secret_references import CARRIER_PREFIX
from slurm_bench.node.agent import activity, gpu_survey, gpus, network, ports, profiling, reaching, stacks
from slurm_bench.node.agent.children import Child
from slurm_bench.node.agent.locating import Locator
from slurm_bench.node.agent.process_tree import ProcessTree
from slurm_bench.node.agent.read_ahead import WeightReader
from slurm_bench.node.identity import checkouts, dependencies, setup_env
from slurm_bench.node.prefetch import images, tools

_REFUSAL_PATIENCE_S = 10
"""How long a request is retried on a disk that is full or unwritable."""
_RETRIED_REQUESTS = (agents.GetImage, agents.FindTool, agents.ReadCheckout, agents.FindTraces, agents.ReduceTraces)
"""The requests that use the shared disk, and are retried while that disk fails."""


class Agent:
    def __init__(self) -> None:
        self.processes = ProcessTree()
        self.ports = ports.Ports()
        self.locator = Locator(self.processes.children)
        self.weight_reader = WeightReader()
        self.listener: reaching.Listener | None = None
        self.sampler: gpus.Sampler | None = None
        self.secrets: dict[str, str] = {}
        """The values of the job's secrets, by variable name. Every child gets them."""
        self.job_env: dict[str, str] = {}
        """The supervisor's SLURM_* variables. They are empty on the local cluster."""
        self.mask = masking.job_mask()
        self._memory_files: dict[str, IO[bytes]] = {}
        self._stdout_lock = threading.Lock()
        self._pause_lock = threading.Lock()
        self._last_pause_check = time.monotonic()
        self._handlers: dict[type, Callable[[Any], Any]] = {
            agents.Hello: self.hello,
            agents.Ping: lambda request: self._report_pause(),
            agents.MakeTemporaryFolder: lambda request: self.processes.make_folder(request.path),
            agents.ReservePorts: self.reserve_ports,
            agents.GetImage: lambda request: images.prepare(request.image, Path(request.cache)),
            agents.FindTool: lambda request: tools.find(request.search, request.cache, os.environ),
            agents.Start: self.start,
            agents.StartAgain: self.start_again,
            agents.WriteSecretFile: self.write_secret_file,
            agents.SendLoad: lambda request: self.processes.children[request.child].send_order(request.order),
            agents.IsPortTaken: self.held_by_stranger,
            agents.LatestLines: self.latest_lines,
            agents.NotedLines: self.noted_lines,
            agents.DumpNodeState: self.snapshot,
            agents.SampleGpus: self.sample_gpus,
            agents.Exists: lambda request: os.path.exists(request.path),
            agents.Stop: self.stop,
            agents.ReadCheckout: lambda request: checkouts.read(request.path, os.environ),
            agents.ReadIdentity: _read_identity,
            agents.FindTraces: profiling.find_traces,
            agents.ReduceTraces: profiling.reduce_traces,
            read_ahead.ReadAhead: self.weight_reader.run,
            read_ahead.StopReadingAhead: lambda request: self.weight_reader.stop(),
            startup.SurveyGpus: lambda request: gpu_survey.survey(request.vendor),
            startup.Listen: self.listen,
            startup.Reach: reaching.reach,
            startup.StopListening: self.stop_listening,
            startup.ReadActivity: lambda request: activity.read(request, self.locator),
            startup.ReadStacks: lambda request: stacks.read(request, self.locator, self.processes.children),
        }

    def notify(self, notice: agents.Notice) -> None:
        """Send a response or another notice to the supervisor."""
        with self._stdout_lock, contextlib.suppress(OSError):
            sys.stdout.write(json.dumps(notice.to_wire()) + "\n")
            sys.stdout.flush()

    def handle(self, request_id: int, message: dict[str, Any]) -> None:
        """Run one request and send its response. An exception is sent as a fault, with secrets masked."""
        try:
            request = wire.read_message(message, self._handlers)
            handler = partial(self._handlers[type(request)], request)
            value = _retry_on_disk_errors(handler) if isinstance(request, _RETRIED_REQUESTS) else handler()
            self.notify(agents.AgentResponse(request_id, value))
        except Exception as error:
            self.notify(agents.AgentResponse(request_id, fault=self.mask.values(wire.encode(_as_fault(error)))))

    def hello(self, request: agents.Hello) -> agents.Node:
        """Store the job's secrets and Slurm variables, and return a description of this node."""
        self.secrets = {name: os.environ[name] for name in request.secrets if name in os.environ}
        self.job_env = request.job_env
        name = socket.gethostname()
        interface, address = network.LOOPBACK
        if request.job_env:
            name = os.environ.get("SLURMD_NODENAME", name)
            interface, address = network.choose_interface(request.interface)
        job_gpus, render_nodes = gpus.allocated(request.vendor)
        return agents.Node(
            name=name,
            address=address,
            fabric=network.discover_fabric(interface, request.fabric),
            gpus=job_gpus,
            driver=gpus.driver_version(request.vendor),
            uid=os.getuid(),
            gid=os.getgid(),
            user=_user_name(),
            kfd_group=os.stat("/dev/kfd").st_gid if os.path.exists("/dev/kfd") else None,
            infiniband=_path_if_exists("/dev/infiniband"),
            imex=_path_if_exists("/dev/nvidia-caps-imex-channels"),
            groups=sorted(set(os.getgroups()) - {os.getgid()}),
            render_nodes=render_nodes,
            cpus=",".join(map(str, sorted(os.sched_getaffinity(0)))) if request.job_env else None,
        )

    def reserve_ports(self, request: agents.ReservePorts) -> dict[str, int]:
        """Release all earlier reservations, and return the first port of a new range for each name."""
        self.ports.release()
        return {name: self.ports.reserve(count) for name, count in request.counts.items()}

    def listen(self, request: startup.Listen) -> int:
        """Open the listener on a port like the servers', as a firewall may treat other ports differently."""
        port = self.ports.reserve(1)
        self.listener = reaching.Listener(request.name, request.address, port)
        return port

    def stop_listening(self, request: startup.StopListening) -> None:
        if self.listener:
            self.listener.close()

    def _inherited_env(self, order: agents.Start) -> dict[str, str]:
        """Return the environment that a child starts from, before its planned variables and secrets are added."""
        env = {name: value for name, value in os.environ.items() if not name.startswith(CARRIER_PREFIX)}
        if order.argv[0] == "srun":  # A nested step needs the job's Slurm variables, not those of the agent's step.
            env = {name: value for name, value in env.items() if not name.startswith("SLURM_")} | self.job_env
        if order.inherits is not None:
            env = masking.matching(env, order.inherits)
        env |= order.defaults
        return {name: value for name, value in env.items() if name not in order.unset} | {"PYTHONUNBUFFERED": "1"}

    def _write_to_memory(self, name: str, text: str) -> str:
        """Write `text` to a file in memory, and return its path. The file lasts until `name` is used again."""
        file = self._memory_files[name] = open(os.memfd_create(name), "wb", buffering=0)  # noqa: SIM115
        file.write(os.fsencode(text))
        return f"/proc/{os.getpid()}/fd/{file.fileno()}"

    def start(self, order: agents.Start) -> str | None:
        """Start a child. Return the path of its `AttachInfo` file, or None if no shell can attach to the child."""
        planned_env = secret_references.fill_variables(order.env, os.environ) | self.secrets
        env = self._inherited_env(order) | {order.env_prefix + name: value for name, value in planned_env.items()}
        paths = {}
        if placeholders.ENV_FILE in order.argv:
            variables = "".join(f"{name}={value}\n" for name, value in planned_env.items())
            paths[placeholders.ENV_FILE] = self._write_to_memory(f"variables of {order.name}", variables)
        self._launch(order, [paths.get(word, word) for word in order.argv], env)
        if not (order.attach and hasattr(os, "memfd_create")):
            return None
        commands = replace(order.attach, start_new=[paths.get(word, word) for word in order.attach.start_new])
        info = agents.AttachInfo(commands, env, order.folder)
        return self._write_to_memory(f"attach info of {order.name}", json.dumps(wire.encode(info)))

    def _launch(self, order: agents.Start, argv: list[str], env: dict[str, str]) -> None:
        try:
            self.processes.add(order.child, lambda: Child(replace(order, argv=argv), env, self.mask, self.notify))
        except (FileNotFoundError, PermissionError) as error:
            if error.filename != order.argv[0]:
                raise
            headline = f"{order.name} could not start: {error.filename}: {error.strerror}."
            hint = "Put it on the nodes' PATH with the cluster's env or setup, or use a container runtime."
            raise Fault("image", headline, hint=hint) from None

    def start_again(self, request: agents.StartAgain) -> None:
        self.processes.start_again(request.child, lambda old: Child(old.order, old.env, self.mask, self.notify))

    def write_secret_file(self, request: agents.WriteSecretFile) -> None:
        """Write a recipe's file that holds a secret to the node's memory. The run directory only links to it."""
        path = Path(request.path)
        if not self.processes.make_folder(str(path.parent)):
            headline = f"The private folder {path.parent} cannot be made for a file with a secret."
            raise Fault("unknown", headline, hint=f"Check that {path.parent.parent} is writable on the node.")
        path.write_bytes(os.fsencode(secret_references.fill(request.text, os.environ)))

    def held_by_stranger(self, request: agents.IsPortTaken) -> bool:
        return ports.has_foreign_listener(request.port, None if request.contained else self.processes.pids())

    def latest_lines(self, request: agents.LatestLines) -> dict[str, list[agents.LogLine]]:
        return {child.order.name: child.latest_lines(request.most) for child in list(self.processes.children.values())}

    def noted_lines(self, request: agents.NotedLines) -> dict[str, list[str]]:
        return {child.order.name: list(child.noted.copy()) for child in list(self.processes.children.values())}

    def snapshot(self, request: agents.DumpNodeState) -> str:
        """Return the state of the GPUs and the processes as text, for the diagnostics of a fault."""
        parts = ["GPU state", gpus.describe_state(request.vendor, 5 if request.stacks else 0.7)]
        parts.append("Processes (id, state, waiting in, name)")
        pids = self.processes.pids()
        for pid in pids:
            with contextlib.suppress(OSError):
                head, _, rest = Path(f"/proc/{pid}/stat").read_text().rpartition(")")
                waiting_in = Path(f"/proc/{pid}/wchan").read_text()
                parts.append(f"{pid} {rest.split()[0]} {waiting_in} {head.partition('(')[2]}")
        if request.stacks and shutil.which("py-spy"):
            parts += _dump_stacks(pids)
        return self.mask.text("\n".join(parts))

    def sample_gpus(self, request: agents.SampleGpus) -> None:
        if self.sampler:
            self.sampler.sample_soon()
        else:
            self.sampler = gpus.Sampler(request.vendor, lambda readings: self.notify(agents.GpusRead(readings)))

    def stop(self, request: agents.Stop) -> None:
        if fault := self.processes.stop(request.child, request.grace_s):
            raise fault

    def _report_pause(self) -> None:
        """Notify the supervisor if the agent has not run for a while, which means that its node was paused."""
        with self._pause_lock:
            before, self._last_pause_check = self._last_pause_check, time.monotonic()
            if (late_s := self._last_pause_check - before - agents.HEARTBEAT_S) > agents.PAUSE_S:
                self.notify(agents.NodePaused(late_s))

    def send_heartbeats(self) -> None:
        """Send heartbeats for as long as the guard process lives, and then shut the agent down."""
        while self.processes.is_guarded:
            self._report_pause()
            self.notify(agents.Heartbeat())
            time.sleep(agents.HEARTBEAT_S)
        os.kill(os.getpid(), signal.SIGTERM)

    def shut_down(self, *_: object) -> NoReturn:
        """Tear down everything that the agent started, and exit. This is also the handler of SIGTERM and SIGINT."""
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        if self.sampler:
            self.sampler.stop()
        self.processes.shut_down()
        os._exit(0)


def _read_identity(request: agents.ReadIdentity) -> Identity:
    """Return the identity of what a server loads on this node, and how setup lines changed its environment."""
    wanted, cache = request.dependencies, Path(request.cache)
    process_env = setup_env.expand_folders(wanted.env, cache)
    exports = setup_env.read_exports(Path(request.folder)) if wanted.program and wanted.program.has_setup else {}
    changes = setup_env.find_changes(os.environ, process_env, exports)
    env = setup_env.apply_changes({**os.environ, **setup_env.at_login(os.environ), **process_env}, changes)
    parts = dependencies.IdentityReader(cache, env, asks_the_hub=False).read(wanted)
    return Identity(parts, {wanted.process: changes} if changes else {})


def _retry_on_disk_errors(work: Callable[[], Any]) -> Any:
    """Call `work`, and retry it while the disk fails.

    A disk that is full or unwritable gets less time than a broken one, because that is more often the user's mistake.
    """
    until = time.monotonic() + min(_REFUSAL_PATIENCE_S, disk.patience_s())
    return disk.retrying(
        work, lambda error: error.errno in disk.BROKEN or (disk.is_transient(error) and time.monotonic() < until)
    )


def _path_if_exists(path: str) -> str | None:
    return path if os.path.exists(path) else None


def _user_name() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):
        return str(os.getuid())


def _dump_stacks(pids: list[int]) -> Iterator[str]:
    """Yield py-spy's stack dump of each process. Processes that are not reached within 5 s are skipped."""
    deadline = time.monotonic() + 5
    for pid in pids:
        if time.monotonic() < deadline:
            yield stacks.py_spy(pid)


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
    signal.signal(signal.SIGTERM, agent.shut_down)
    signal.signal(signal.SIGINT, agent.shut_down)
    threading.Thread(target=agent.send_heartbeats, daemon=True).start()
    for line in sys.stdin:
        threading.Thread(target=agent.handle, args=json.loads(line), daemon=True).start()
    agent.shut_down()
