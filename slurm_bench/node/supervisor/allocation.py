"""`Allocation` holds what every part of the supervisor shares: the plan, the job's folder, its nodes and agents."""

from __future__ import annotations

import os
import platform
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
from slurm_bench.contract.paths import JobPaths, RunPaths, relative_job_paths
from slurm_bench.contract.plan import JobPlan, PointPlan, PrefetchPlan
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
from slurm_bench.contract.results import ErrorKind, LaunchedProcess, Progress, Provenance, Submitted
from slurm_bench.contract.startup import MARK_VARIABLE
from slurm_bench.node.client.words import write_tokenizer
from slurm_bench.node.supervisor.nodes.agents import Agents, Terminated, all_done
from slurm_bench.node.supervisor.nodes.disk_watch import DiskWatch
from slurm_bench.node.supervisor.nodes.outages import Outage
from slurm_bench.node.supervisor.servers import secret_arguments
from slurm_bench.node.supervisor.servers.jit_cache import JitCaches
from slurm_bench.node.supervisor.servers.placeholders import Placeholders
from slurm_bench.node.supervisor.servers.process_files import ProcessFiles
from slurm_bench.node.supervisor.startup import reachability
from slurm_bench.node.supervisor.startup.gpus import GpuCheck
from slurm_bench.node.supervisor.startup.read_ahead import WeightReading

_AGENT_START_TIMEOUT_S = 300
"""The least time that every node's agent gets to start."""
_SHARED_GPU_VARIABLES = ("SLURM_SHARDS_ON_NODE", "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE")
"""Slurm sets one of these if it gives the job only a share of a GPU."""


@dataclass(frozen=True)
class Launched:
    """A process that an agent has been asked to start."""

    child: int
    """The id by which the agent knows the process."""
    mark: str
    """The value of `MARK_VARIABLE` that the process and its descendants inherit."""
    command: LaunchedProcess
    started: Future[str | None]
    """Resolves once the process has started, to the path of its `AttachInfo`, or to None if it has none."""


class Allocation:
    """The running job, through which processes are started and events are recorded.

    A node is identified by its index. Node 0 runs the supervisor, the router and the client.
    """

    def __init__(self, paths: JobPaths, plan: JobPlan) -> None:
        self.paths = paths
        self.plan = plan
        self.run = RunPaths(paths.folder.parent.parent)
        self.on_slurm = plan.scheduler in ("slurm", "allocation")
        if self.on_slurm:
            self.id = os.environ["SLURM_JOB_ID"]
        else:
            submitted = files.read(Submitted, paths.submitted)
            self.id = submitted.id if submitted else "local"
        self.cache = Path(os.environ.get(CACHE_VARIABLE) or self.run.root / "cache")  # Unset after an sbatch by hand.
        os.environ[SECRETS_VARIABLE] = " ".join(plan.secrets)
        self.mask = masking.job_mask()
        self.agents = Agents(self.on_slurm, plan.nodes, plan.time_s)
        self.agents.outages.on_end = self._record_outage
        self.agents.on_step = self._record_step
        self.weight_reading = WeightReading(self.agents, self.cache, self.event)
        self.disk = DiskWatch(self.agents, self.run.root, paths.progress)
        self.process_files = ProcessFiles(self.agents, plan.images)
        has_gpus = not (plan.simulated or isinstance(plan.task, PrefetchPlan))
        owns_gpus = plan.scheduler == "slurm" and not any(map(os.environ.get, _SHARED_GPU_VARIABLES))
        self.gpu_check = GpuCheck(self.agents, plan.vendor if has_gpus else "none", refuses=owns_gpus)
        self.placeholders = Placeholders(
            values={
                placeholders.PYTHON: sys.executable,
                placeholders.CODE: os.path.abspath(sys.argv[0]),
                placeholders.CACHE: self.cache,
                placeholders.IMAGE_FILES: placeholders.image_folder(self.cache, platform.machine()),
                placeholders.HOME: os.path.expanduser("~"),
                placeholders.TOKENIZER: paths.tokenizer,
                placeholders.JOB_ID: self.id,
            }
        )
        self.checkouts: dict[str, Checkout] = {}
        """The state of each path that the most recently started servers mount."""
        self.kv_capacity_tokens: float | None = None
        """The tokens that the KV caches of the current servers' decoding ranks hold together, if they report that."""
        self.identity: Identity | None = None
        """The identity of the most recently started servers. None until they are ready."""
        self._images: dict[str, FoundImage] = {}
        self._node_images: dict[tuple[str, int], agents.ReadyImage] = {}
        """The fetched images, keyed by image name and node."""
        self._jit_caches = JitCaches(self.cache, plan.hardware)
        self._tools: dict[Tool, FoundTool] = {}
        self._shown_at = 0.0
        self._slurm_version = self.agents.background(shell.run, ["srun", "--version"]) if self.on_slurm else None

    def event(self, event: events.Event) -> None:
        """Append an event, with any secrets masked, to the job's events.jsonl."""
        files.append_line(self.paths.events, self.mask.values(event.to_line()))

    def _record_outage(self, outage: Outage) -> None:
        if not self.disk.fault:
            self.agents.background(self.event, events.Outage(outage.what, round(outage.seconds, 1)))

    def _record_step(self, notice: agents.StepLogged) -> None:
        self.agents.background(self.event, events.StepTimed(notice.process, notice.step, notice.seconds, time.time()))

    def show(self, progress: Progress, every_s: float = 0) -> None:
        """Publish the progress that `status` shows, unless the last update was under `every_s` seconds ago."""
        if time.monotonic() - self._shown_at >= every_s:
            self.check_not_moved()
            self._shown_at = time.monotonic()
            self.disk.show(progress)

    def log_path(self, process: str) -> str:
        """Return the path of a process's log relative to the run directory, as error messages show it."""
        return str(relative_job_paths(self.paths.name).log(process))

    def attribute(self, fault: Fault, process: Process) -> Fault:
        """Return a copy of the fault that names the process, with its role, node and log."""
        node = self.agents.names[process.node]
        return replace(fault, role=process.role, process=process.name, node=node, log=self.log_path(process.name))

    def process_fault(self, kind: ErrorKind, process: Process, what: str, hint: str | None = None) -> Fault:
        """Return a fault of the process, with the headline `PROCESS on NODE WHAT.`"""
        headline = f"{process.name} on {self.agents.names[process.node]} {what}."
        return self.attribute(Fault(kind, headline, hint=hint), process)

    def attempt_folder(self, point: PointPlan) -> Path:
        return self.run.attempt(point.id, point.attempt)

    def check_not_moved(self) -> None:
        """Raise a fault if the run directory was moved or deleted.

        Every process was given the old path, so none could write its results any more.
        """
        if not files.exists(self.paths.folder):
            raise Fault("moved", f"The run directory {self.run.root} was moved or deleted while its job ran.")

    def describe_slurm_job(self) -> str:
        """Return the output of `scontrol show job`, or an empty string outside Slurm."""
        return shell.run(["scontrol", "--oneliner", "show", "job", self.id], 2).out if self.on_slurm else ""

    def check_still_running(self) -> None:
        """Raise `Terminated` if the job is being cancelled or preempted, or has otherwise ended.

        Slurm signals all processes at once, so a server's exit may only be the first sign that the whole job is ending.
        """
        description = self.describe_slurm_job()
        if self.agents.terminated or re.search(r"JobState=(?!RUNNING)|PreemptTime=\d", description):
            raise Terminated

    def connect_nodes(self) -> None:
        """Wait for every agent, learn of each node's GPUs and network, test the network, and make the job's folders."""
        plan = self.plan
        job_env = {name: value for name, value in os.environ.items() if self.on_slurm and name.startswith("SLURM_")}
        fabric = plan.fabric if plan.discovers_fabric else None
        hellos = self.agents.ask_all(agents.Hello(plan.vendor, plan.interface, fabric, plan.secrets, job_env))
        self.gpu_check.read_early()
        self._make_folders()
        self._await_agents(hellos)
        nodes = self.placeholders.nodes = [hello.result() for hello in hellos.values()]
        for link, node in zip(self.agents.links, nodes):
            link.name = node.name
        self.event(events.Nodes(nodes))
        reachability.check_addresses(nodes, plan.interface)
        if self.on_slurm and len(nodes) > 1:
            reachability.check_connections(self.agents, nodes, reachability.needs_all_pairs(plan.task))
        folder = self.placeholders.values[placeholders.SCRATCH] = self.process_files.make_temporary_folder()
        self.event(events.TemporaryFolder(folder))

    def _await_agents(self, hellos: dict[int, Future[agents.Node]]) -> None:
        """Wait until every agent has replied, or raise a fault that names the first that has not.

        The timeout is extended to Slurm's own timeout for a node, where that is longer.
        """
        if self.agents.until(lambda: all_done(hellos.values()), _AGENT_START_TIMEOUT_S):
            return
        timeout_s = max(_AGENT_START_TIMEOUT_S, slurm.node_timeout_s())
        if not self.agents.until(lambda: all_done(hellos.values()), timeout_s - _AGENT_START_TIMEOUT_S):
            late = next(node for node, hello in hellos.items() if not hello.done())
            raise self.agents.links[late].start_timeout_fault(timeout_s)

    def _make_folders(self) -> None:
        files.make_folder(self.paths.logs)
        if self.plan.images:
            files.make_folder(self.cache)
        if self.plan.makes_tokenizer:
            write_tokenizer(files.make_folder(self.paths.tokenizer))

    def fetch_images(self) -> None:
        """Fetch all images on all nodes in parallel, and check that the nodes hold the same ones.

        An image file on the shared disk is imported by one node, while the others wait for its lock.
        """
        replies: dict[tuple[str, int], Future[agents.ReadyImage]] = {}
        for image in self.plan.images:
            self.show(Progress(f"fetching {image.name}"))
            file = image.file and self.placeholders.text(image.file)
            request = agents.GetImage(replace(image, file=file), str(self.cache))
            replies |= {(image.name, node): self.agents.ask(node, request) for node in image.nodes}
        self._node_images = dict(zip(replies, self.agents.results(replies.values())))
        for (name, _), ready in self._node_images.items():
            if self._images.setdefault(name, ready.found).id != ready.found.id:
                hint = "Build, load or pull the same image on every node, or name the registry's by its digest."
                raise Fault("image", f"The nodes hold different images under the name {name}.", hint=hint)
        if self._images:
            self.event(events.Images(self._images))

    def find_tool(self, process: Process) -> FoundTool | None:
        """Return the tool that the process runs, if it has one, installing it if necessary.

        Raise a fault of the kind `image` if the tool can be neither found nor installed.
        """
        if not process.tool:
            return None
        if process.tool not in self._tools:
            search = ToolSearch(process.tool, process.program, process.env, install=not process.tool.optional)
            self._tools[process.tool] = self.agents.call(process.node, agents.FindTool(search, str(self.cache)))
        return self._tools[process.tool]

    def _fill_for_container(self, planned: Process, image_name: str, fill: Placeholders) -> Process:
        """Return the process with its JIT cache and the other placeholders filled in.

        If the node knows the image by another name than the plan does, the container's commands get that name.
        """
        ready = self._node_images.get((image_name, planned.node), agents.ReadyImage(FoundImage()))
        home = self._jit_caches.claim(planned, ready.found.id or image_name, self.checkouts)
        scratch = files.make_folder(home / "scratch")
        values = {placeholders.CONTAINER_HOME: home, placeholders.CONTAINER_SCRATCH: scratch}
        process = fill.with_values(values).process(planned)
        if ready.run_as:
            reference = next(image.reference for image in self.plan.images if image.name == image_name)
            container = process.wrapper("container")
            assert container and container.teardown
            start_new = process.attach.start_new if process.attach else []
            for words in (container.words, container.teardown.finalize, start_new):
                words[:] = [ready.run_as if word == reference else word for word in words]
        return process

    def _prepare(self, planned: Process, out: Path, seed: int) -> Process:
        """Return the process with its placeholders filled in and its tool found, and write its files to `out`."""
        tool = self.find_tool(planned)
        values = {placeholders.OUT: out, placeholders.SEED: seed, placeholders.TOOL: tool and tool.path}
        fill = self.placeholders.with_values(values)
        process = self._fill_for_container(planned, planned.image, fill) if planned.image else fill.process(planned)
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
        """Ask the agent of the process's node to start it, without waiting for the reply.

        `diagnostics` holds the patterns to look for in a server's log. `out` is a client's output folder, which is also
        its working directory, and `seed` is that client's seed.
        """
        folder = out or self.paths.process_folder(planned.name)
        process = self._prepare(planned, folder, seed)
        container = process.wrapper("container") or Wrapper("container", [])
        step = process.wrapper("step")
        mark = os.urandom(8).hex()
        request = agents.Start(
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
            is_builtin_client=process.is_builtin_client,
            fatal=diagnostics.fatal if diagnostics else [],
            compiling=[*diagnostics.compiling, *COMPILING] if diagnostics else [],
            noted=[pattern for each in diagnostics.memory for pattern in each.all] if diagnostics else [],
            timings=diagnostics.timings if diagnostics and process.is_worker else [],
            ready_line=process.ready.log_line,
            attach=process.attach,
            folder=str(folder),
            defaults={**self.process_files.temporary_variables(process), MARK_VARIABLE: mark},
        )
        command = LaunchedProcess(
            name=process.name,
            role=process.role,
            node=self.agents.names[process.node],
            gpus=process.gpus,
            image=process.image,
            launcher=process.launcher,
            argv=process.argv,
            env=process.env,
        )
        return Launched(request.child, mark, command, self.agents.ask(process.node, request))

    def run_to_end(self, process: Process, timeout_s: float) -> tuple[int | None, list[str]]:
        """Run a process on the first node, and return its exit code and the last lines of its log.

        After `timeout_s` seconds the process is stopped, and the exit code is None.
        """
        launched = self.start(process)
        self.agents.result(launched.started)
        self.agents.until(lambda: launched.child in self.agents.exits, timeout_s)
        return self.agents.exits.get(launched.child), self.stop_and_read_log(launched)

    def stop_and_read_log(self, launched: Launched) -> list[str]:
        """Stop a process on the first node, and return the last lines of its log."""
        lines = self.agents.call(0, agents.LatestLines()).get(launched.command.name, [])
        self.agents.call(0, agents.Stop(launched.child))
        return [line.text for line in lines if line.text.strip()]

    @property
    def packages(self) -> dict[str, str]:
        """The version of each package that was found in the router's Python, or was installed for it."""
        return dict(files.read_json(self.paths.process_folder(ROUTER) / PACKAGE_RECORD) or {})

    def provenance(self, commands: list[LaunchedProcess]) -> Provenance:
        """Return the provenance for a result that these commands have produced."""
        version_words = self._slurm_version.result().out.split() if self._slurm_version else []
        tools = {tool.requirement.partition("==")[0]: found.version for tool, found in self._tools.items()}
        return Provenance(
            slurm_bench=self.plan.version,
            job=self.paths.name,
            job_id=self.id,
            slurm=version_words[-1] if version_words else None,
            nodes=self.agents.names,
            drivers=sorted({node.driver for node in self.placeholders.nodes if node.driver}),
            images=self._images,
            tools={**tools, **self.packages},
            commands=commands,
            inherited_env=self._inherited_env(commands),
            checkouts=self.checkouts,
            identity=self.identity,
        )

    def _inherited_env(self, commands: list[LaunchedProcess]) -> dict[str, str]:
        """Return the job's variables that may affect a metric and reach a server outside a container."""
        on_host = [command for command in commands if not command.image and command.role != "client"]
        relevant = masking.matching(os.environ, self.plan.telling_variables)
        inherited = [name for name in relevant if any(name not in command.env for command in on_host)]
        return {name: relevant[name] for name in sorted(inherited) if name not in GPU_VARIABLES}
