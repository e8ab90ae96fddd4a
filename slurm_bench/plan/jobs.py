"""A job consists of the resources that it asks for, and the task that it runs on them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from slurm_bench.contract import wire
from slurm_bench.contract.environment import KEY_VARIABLE
from slurm_bench.contract.ids import slug
from slurm_bench.contract.placeholders import API_KEY, FABRIC_PLACEHOLDERS, TOKENIZER, TRAFFIC_CLASS
from slurm_bench.contract.plan import BenchmarkPlan, FabricPlan, JobPlan, PreflightPlan, ServePlan, TaskPlan
from slurm_bench.contract.processes import Image, Process
from slurm_bench.plan.points import WorkItem
from slurm_bench.plan.resources import Resources
from slurm_bench.plan.sbatch import job_script
from slurm_bench.plan.sessions import ServerSession
from slurm_bench.plan.site import Site
from slurm_bench.stack.base import AnyDeployment, KeyUse
from slurm_bench.stack.jit_cache import RECORDED_VARIABLES
from slurm_bench.version import VERSION


class Task(ABC):
    """What a job does. The tasks of prefetch and of `doctor --deep` are in `prefetch.py` and `preflight.py`."""

    sessions: Sequence[ServerSession] = ()
    """The task's server sessions, in the order in which it runs them."""

    @property
    def processes(self) -> list[Process]:
        return [process for session in self.sessions for process in session.processes]

    @property
    def deployments(self) -> Sequence[AnyDeployment]:
        """The deployments that the task's commands were made from, and whose secrets it therefore needs."""
        return [session.deployment for session in self.sessions]

    @property
    def needs_api_key(self) -> bool:
        is_required = any(session.target.requires_key for session in self.sessions)
        return is_required or any(API_KEY in process.placeholders for process in self.processes)

    @abstractmethod
    def for_node(self, attempts: Mapping[str, int]) -> TaskPlan:
        """Return the task as plan.json holds it."""


@dataclass(frozen=True)
class BenchmarkTask(Task):
    sessions: Sequence[ServerSession] = field()

    def for_node(self, attempts: Mapping[str, int]) -> BenchmarkPlan:
        return BenchmarkPlan([session.for_node(attempts) for session in self.sessions])


@dataclass(frozen=True)
class ServeTask(Task):
    sessions: Sequence[ServerSession] = field()
    idle_s: float

    @property
    def needs_api_key(self) -> bool:
        # The relay in front of the servers asks for the key, even if the servers themselves cannot.
        return self.sessions[0].key is not KeyUse.OFF or super().needs_api_key

    def for_node(self, attempts: Mapping[str, int]) -> ServePlan:
        return ServePlan(self.sessions[0].for_node(attempts), self.idle_s)


@dataclass(frozen=True)
class Job:
    """One allocation of a plan.

    Example:
        print(cluster.plan(bench).jobs[0].script)
    """

    name: str
    title: str
    """The name of the benchmark, with which the job's name in Slurm begins."""
    resources: Resources
    task: Task
    site: Site

    @cached_property
    def script(self) -> str:
        """The batch script."""
        name = self.name if slug(self.title) == self.name else f"{slug(self.title)}.{self.name}"
        return job_script(name, self.resources, self.site.script_body)

    @property
    def sessions(self) -> Sequence[ServerSession]:
        return self.task.sessions

    @property
    def points(self) -> list[WorkItem]:
        """The job's points and searches, in the order in which it runs them."""
        return [item for session in self.sessions for item in session.work]

    @property
    def nodes(self) -> int:
        return self.resources.nodes

    @property
    def gpus(self) -> int:
        """The number of GPUs that the job's largest deployment uses. A rehearsal asks Slurm for none of them."""
        return max((sum(len(server.held_gpus) for server in session.servers) for session in self.sessions), default=0)

    @property
    def gpus_held(self) -> int:
        """The number of GPUs that a real run of the job holds, whether or not a worker uses them."""
        return self.sessions[0].resources.gpus_held if self.sessions else self.resources.gpus_held

    @property
    def processes(self) -> list[dict[str, Any]]:
        """Every process as `plan --json` shows it, with its role, node, gpus, argv and env."""
        workers = {process.name for process in self.task.processes if process.is_worker}
        return [_process_as_json(process, workers) for process in self.task.processes]

    @property
    def images(self) -> list[Image]:
        """The job's container images, each with the nodes that need it and the way in which they get it."""
        nodes: dict[str, set[int]] = {}
        for process in self.task.processes:
            if process.image:
                nodes.setdefault(process.image, set()).update(process.nodes)
        return [self.site.image_on(image, sorted(users)) for image, users in nodes.items()]

    def for_node(self, attempts: Mapping[str, int] | None = None) -> JobPlan:
        """Return the content of plan.json. `attempts` has each work item's attempt number, which is 1 by default."""
        cluster, task = self.site.cluster, self.task.for_node(attempts or {})
        processes = [process for process in self.task.processes if not process.is_builtin_client]
        placeholders = {name for process in processes for name in process.placeholders}
        fabric = FabricPlan(
            devices=list(cluster.fabric.devices),
            traffic_class=cluster.fabric.traffic_class,
            service_level=cluster.fabric.service_level,
            check=cluster.fabric.check,
            needs_class=TRAFFIC_CLASS in placeholders,
        )
        return JobPlan(
            version=VERSION,
            name=self.name,
            task=task,
            simulated=False,
            nodes=self.nodes,
            time_s=self.resources.time_s or (cluster.time if cluster.is_local else None),
            hardware=self.resources.hardware_name or "",
            vendor=self.resources.vendor,
            secrets=[*cluster.secrets, KEY_VARIABLE] if self.task.needs_api_key else list(cluster.secrets),
            interface=cluster.interface,
            fabric=fabric,
            discovers_fabric=self.nodes > 1
            or isinstance(task, PreflightPlan)
            or bool(placeholders & FABRIC_PLACEHOLDERS),
            makes_tokenizer=TOKENIZER in placeholders,
            price_per_gpu_hour=cluster.price_per_gpu_hour,
            images=self.images,
            telling_variables=list(RECORDED_VARIABLES),
        )


def _process_as_json(process: Process, workers: Container[str]) -> dict[str, Any]:
    """Return a process as JSON, without its empty fields and with its wrappers rendered."""
    always = ("name", "role", "node", "gpus", "argv", "env")
    data = {
        **vars(process),
        "wrappers": None,
        "launcher": process.launcher,
        "ready": {name: value for name, value in vars(process.ready).items() if value},
        "after_workers": process.role == "router" and any(name in workers for name in process.needs),
    }
    return {name: wire.encode(value) for name, value in data.items() if value or name in always}


class JobNames:
    """Hands out job names that differ in more than case, because macOS's file system ignores case."""

    def __init__(self, taken: Iterable[str]) -> None:
        self._taken = {name.lower() for name in taken}
        self._numbers: dict[str, int] = {}

    def new(self, label: str) -> str:
        """Return `label`, with a number appended if that name is taken."""
        name = label
        while name.lower() in self._taken:
            self._numbers[label] = self._numbers.get(label, 1) + 1
            name = f"{label}-{self._numbers[label]}"
        self._taken.add(name.lower())
        return name
