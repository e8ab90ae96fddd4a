"""What every part of the supervisor shares: the plan, the job's folder, its nodes and their agents."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import sys
import time
from concurrent.futures import Future
from dataclasses import dataclass, replace
from pathlib import Path

from slurm_bench.common import files, masking, shell, slurm
from slurm_bench.common.diagnosis.signatures import COMPILING
from slurm_bench.common.faults import Fault
from slurm_bench.contract import agents, events, placeholders
from slurm_bench.contract.diagnostics import Diagnostics
from slurm_bench.contract.environment import CACHE_VARIABLE, GPU_VARIABLES, SECRETS_VARIABLE
from slurm_bench.contract.identity import Identity
from slurm_bench.contract.paths import JobPaths, RunPaths, in_run
from slurm_bench.contract.plan import JobPlan, PointPlan
from slurm_bench.contract.processes import (
    PACKAGE_RECORD,
    ROUTER,
    Checkout,
    FoundImage,
    FoundTool,
    Process,
    Tool,
    ToolSearch,
    Wrapper,
)
from slurm_bench.contract.profiling import TRACES
from slurm_bench.contract.results import Command, Progress, Provenance, Submitted
from slurm_bench.node.client.words import write_tokenizer
from slurm_bench.node.supervisor.nodes import temporary
from slurm_bench.node.supervisor.nodes.agents import Agents, Terminated, all_done
from slurm_bench.node.supervisor.nodes.disk_watch import DiskWatch
from slurm_bench.node.supervisor.nodes.outages import Outage
from slurm_bench.node.supervisor.servers import secret_arguments
from slurm_bench.node.supervisor.servers.jit_cache import JitCaches
from slurm_bench.node.supervisor.servers.placeholders import Placeholders
from slurm_bench.node.supervisor.servers.process_files import ProcessFiles

_STEP_PATIENCE_S = 300


@dataclass(frozen=True)
class Launched:
    child: int
    """The number by which its agent knows it."""
    command: Command
    started: Future[str | None]
    """The path of its door, if it has one."""


class Allocation:
    def __init__(self, paths: JobPaths, plan: JobPlan) -> None:
        self.paths = paths
        self.plan = plan
        self.run = RunPaths(paths.folder.parent.parent)
        self.on_slurm = plan.scheduler != "local"
        self.id = self._job_id()
        self.cache = Path(os.environ.get(CACHE_VARIABLE) or self.run.root / "cache")  # Unset after an sbatch by hand.
        os.environ[SECRETS_VARIABLE] = " ".join(plan.secrets)
        self.mask = masking.of_this_job()
        self.agents = Agents(self.on_slurm, plan.nodes, plan.time_s)
        self.agents.outages.on_end = self._record_outage
        self.disk = DiskWatch(self.agents, self.run.root, paths.progress)
        self.process_files = ProcessFiles(self.agents)
        self.placeholders = Placeholders(
            values={
                placeholders.PYTHON: sys.executable,
                placeholders.CODE: os.path.abspath(sys.argv[0]),
                placeholders.CACHE: self.cache,
                placeholders.HOME: os.path.expanduser("~"),
                placeholders.TOKENIZER: paths.tokenizer,
                placeholders.JOB_ID: self.id,
            }
        )
        self.checkouts: dict[str, Checkout] = {}
        """Of the servers that were started last."""
        self.identity: Identity | None = None
        """Of those servers too, once they are ready."""
        self._images: dict[str, FoundImage] = {}
        self._ready: dict[tuple[str, int], agents.ReadyImage] = {}
        self._homes = JitCaches(self.cache, plan.hardware)
        self._tools: dict[Tool, FoundTool] = {}
        self._shown = 0.0
        self._slurm = self.agents.background(shell.run, ["srun", "--version"]) if self.on_slurm else None

    def _job_id(self) -> str:
        if self.on_slurm:
            return os.environ["SLURM_JOB_ID"]
        submitted = files.read(Submitted, self.paths.submitted)
        return submitted.id if submitted else "local"

    def event(self, event: events.Event) -> None:
        files.append_line(self.paths.events, self.mask.values(event.to_line()))

    def _record_outage(self, outage: Outage) -> None:
        if not self.disk.fault:
            self.agents.background(self.event, events.Outage(outage.what, round(outage.seconds, 1)))

    def show(self, progress: Progress, every_s: float = 0) -> None:
        if time.monotonic() - self._shown >= every_s:
            self.check_in_place()
            self._shown = time.monotonic()
            self.disk.show(progress)

    def log(self, process: str) -> str:
        """As a message names it."""
        return str(in_run(self.paths.name).log(process))

    def attempt(self, point: PointPlan) -> Path:
        return self.run.attempt(point.id, point.attempt)

    def check_in_place(self) -> None:
        """Every process has the run's path, and none could write its results once that is wrong."""
        if not files.exists(self.paths.folder):
            raise Fault("moved", f"The run directory {self.run.root} was moved or deleted while its job ran.")

    def slurm_view(self) -> str:
        return shell.run(["scontrol", "--oneliner", "show", "job", self.id], 2).out if self.on_slurm else ""

    def check_still_running(self) -> None:
        """Slurm signals every process at once, so a server's end may only be the first sign of the job's."""
        view = self.slurm_view()
        if self.agents.terminated or re.search(r"JobState=(?!RUNNING)|PreemptTime=\d", view):
            raise Terminated

    def meet_nodes(self) -> None:
        plan = self.plan
        job_env = {name: value for name, value in os.environ.items() if self.on_slurm and name.startswith("SLURM_")}
        fabric = plan.fabric if plan.discovers_fabric else None
        hellos = self.agents.ask_all(agents.Hello(plan.vendor, plan.interface, fabric, plan.secrets, job_env))
        self._make_folders()
        self._await_agents(hellos)
        nodes = self.placeholders.nodes = [hello.result() for hello in hellos.values()]
        for link, node in zip(self.agents.links, nodes):
            link.name = node.name
        self.event(events.Nodes(nodes))
        for node in nodes:
            if not node.address:
                headline = f"{node.name} has no IPv4 address on the interface {plan.interface}."
                raise Fault("fabric", headline, node=node.name)
        folder = self.placeholders.values[placeholders.SCRATCH] = temporary.make(self.agents)
        self.event(events.TemporaryFolder(folder))

    def _await_agents(self, hellos: dict[int, Future[agents.Node]]) -> None:
        """A node gets as long as Slurm gives it, where that is longer than usual."""
        if self.agents.until(lambda: all_done(hellos.values()), _STEP_PATIENCE_S):
            return
        patience_s = max(_STEP_PATIENCE_S, slurm.node_timeout_s())
        if not self.agents.until(lambda: all_done(hellos.values()), patience_s - _STEP_PATIENCE_S):
            late = next(node for node, hello in hellos.items() if not hello.done())
            raise self.agents.links[late].no_step_started(patience_s)

    def _make_folders(self) -> None:
        files.make_folder(self.paths.logs)
        if self.plan.images:
            files.make_folder(self.cache)
        if self.plan.makes_tokenizer:
            write_tokenizer(files.make_folder(self.paths.tokenizer))

    def fetch_images(self) -> None:
        """All at once. A shared file is imported by one node, while the others wait on its lock."""
        asked: dict[tuple[str, int], Future[agents.ReadyImage]] = {}
        for image in self.plan.images:
            self.show(Progress(f"fetching {image.name}"))
            file = image.file and self.placeholders.text(image.file)
            request = agents.GetImage(replace(image, file=file), str(self.cache))
            asked |= {(image.name, node): self.agents.ask(node, request) for node in image.nodes}
        self._ready = dict(zip(asked, self.agents.results(asked.values())))
        for (name, _), ready in self._ready.items():
            if self._images.setdefault(name, ready.found).id != ready.found.id:
                hint = "Build, load or pull the same image on every node, or name the registry's by its digest."
                raise Fault("image", f"The nodes hold different images under the name {name}.", hint=hint)
        if self._images:
            self.event(events.Images(self._images))

    def find_tool(self, process: Process) -> FoundTool | None:
        """Raises a fault of the kind `image` if the process needs a tool that cannot be had."""
        if not process.tool:
            return None
        if process.tool not in self._tools:
            search = ToolSearch(process.tool, process.program, process.env, install=not process.tool.optional)
            self._tools[process.tool] = self.agents.call(process.node, agents.FindTool(search, str(self.cache)))
        return self._tools[process.tool]

    def _in_container(self, planned: Process, name: str, fill: Placeholders) -> Process:
        ready = self._ready.get((name, planned.node), agents.ReadyImage(FoundImage()))
        home = self._homes.of(planned, ready.found.id or name, self.checkouts)
        scratch = files.make_folder(home / "scratch")
        own = {placeholders.CONTAINER_HOME: home, placeholders.CONTAINER_SCRATCH: scratch}
        process = fill.with_values(own).process(planned)
        if ready.run_as:
            reference = next(image.reference for image in self.plan.images if image.name == name)
            container = process.wrapper("container")
            assert container and container.teardown
            for words in (
                container.words,
                container.teardown.finalize,
                process.attach.start_new if process.attach else [],
            ):
                words[:] = [ready.run_as if word == reference else word for word in words]
        return process

    def _prepared(self, planned: Process, out: Path, seed: int) -> Process:
        """With its placeholders filled in, its files written and its program found."""
        tool = self.find_tool(planned)
        own = {placeholders.OUT: out, placeholders.SEED: seed, placeholders.TOOL: tool and tool.path}
        fill = self.placeholders.with_values(own)
        process = self._in_container(planned, planned.image, fill) if planned.image else fill.process(planned)
        for name, text in process.files.items():
            files.make_folder((out / name).parent)
            self.process_files.write(out / name, text, process.nodes)
        if placeholders.OUT in planned.placeholders:
            files.make_folder(out)
        if process.capture:
            shutil.rmtree(out / TRACES, ignore_errors=True)
            files.make_folder(out / TRACES)
        if tool and placeholders.TOOL not in planned.launcher:
            process.argv[0] = tool.path
        return process

    def start(
        self, planned: Process, diagnostics: Diagnostics | None = None, out: Path | None = None, seed: int = 0
    ) -> Launched:
        """`out` is a client's folder, in which it runs. `diagnostics` say how to read a server's log."""
        folder = out or self.paths.files_of(planned.name)
        process = self._prepared(planned, folder, seed)
        container, step = process.wrapper("container") or Wrapper("container", []), process.wrapper("step")
        order = agents.Start(
            child=self.agents.new_id(),
            name=process.name,
            argv=secret_arguments.command_for(process),
            env=process.env,
            unset=process.unset,
            env_prefix=container.env_prefix,
            inherits=container.inherits,
            teardown=container.teardown,
            step=step.name if step else None,
            log=str(self.paths.log(process.name)),
            cwd=str(out) if out else None,
            graceful=process.graceful,
            takes_orders=process.is_builtin_client,
            fatal=diagnostics.fatal if diagnostics else [],
            compiling=[*diagnostics.compiling, *COMPILING] if diagnostics else [],
            ready_line=process.ready.log_line,
            attach=process.attach,
            folder=str(folder),
            defaults=temporary.variables(process, self.agents.temporary),
        )
        command = Command(
            name=process.name,
            role=process.role,
            node=self.agents.names[process.node],
            gpus=process.gpus,
            image=process.image,
            launcher=process.launcher,
            argv=process.argv,
            env=process.env,
        )
        return Launched(order.child, command, self.agents.ask(process.node, order))

    def run_to_end(self, process: Process, patience_s: float) -> tuple[Launched, int | None]:
        """With its exit code, or None if it still runs."""
        launched = self.start(process)
        self.agents.result(launched.started)
        self.agents.until(lambda: launched.child in self.agents.exits, patience_s)
        return launched, self.agents.exits.get(launched.child)

    def last_words(self, launched: Launched) -> list[str]:
        """End a process on the first node, and return the last lines of its log."""
        lines = self.agents.call(0, agents.LatestLines()).get(launched.command.name, [])
        self.agents.call(0, agents.Stop(launched.child))
        return [line.text for line in lines if line.text.strip()]

    @property
    def packages(self) -> dict[str, str]:
        """The versions of those that the router's Python has, or was given."""
        return dict(files.read_json(self.paths.files_of(ROUTER) / PACKAGE_RECORD) or {})

    def provenance(self, commands: list[Command]) -> Provenance:
        slurm = None
        with contextlib.suppress(IndexError):
            slurm = self._slurm.result().out.split()[-1] if self._slurm else None
        tools = {tool.requirement.partition("==")[0]: found.version for tool, found in self._tools.items()}
        return Provenance(
            slurm_bench=self.plan.version,
            job=self.paths.name,
            job_id=self.id,
            slurm=slurm,
            nodes=self.agents.names,
            drivers=sorted({node.driver for node in self.placeholders.nodes if node.driver}),
            images=self._images,
            tools={**tools, **self.packages},
            commands=commands,
            inherited_env=self._inherited_by(commands),
            checkouts=self.checkouts,
            identity=self.identity,
        )

    def _inherited_by(self, commands: list[Command]) -> dict[str, str]:
        bare = [command for command in commands if not command.image and command.role != "client"]
        telling = masking.matching(os.environ, self.plan.telling_variables)
        inherited = [name for name in telling if name not in GPU_VARIABLES and any(name not in c.env for c in bare)]
        return {name: telling[name] for name in sorted(inherited)}
