"""This module defines the requests by which the supervisor checks its nodes, and watches the servers start."""

from dataclasses import dataclass, field
from typing import Optional

from slurm_bench.contract.wire import Request

MARK_VARIABLE = "SLURM_BENCH_PROCESS"
"""The variable by which an agent recognises a server's processes that are not its descendants."""
HELPERS = ("resource_tracker", "compile_worker")
"""The titles that an agent gives Python's and PyTorch's helper processes, which are no ranks."""


@dataclass(frozen=True)
class GpuState:
    """The state of one GPU. A value that the driver does not report is None."""

    number: str
    """The number by which the job's processes know the GPU."""
    uuid: Optional[str] = None
    used_mib: Optional[float] = None
    total_mib: Optional[float] = None
    use_percent: Optional[float] = None
    power_w: Optional[float] = None
    power_limit_w: Optional[float] = None
    throttle: Optional[str] = None
    """Why the GPU's clocks are held down. Idleness, a power cap and a site's application clocks do not count."""
    failure: Optional[str] = None
    """The driver's words, if it reports that the GPU cannot be used."""


@dataclass(frozen=True)
class GpuSurvey:
    """The GPUs that the job can open on a node. It is empty if they cannot be read, which is no fault of the node."""

    gpus: list[GpuState] = field(default_factory=list)
    loss: Optional[str] = None
    """The driver's words, if it reports that it has lost a GPU or finds none."""


@dataclass(frozen=True)
class SurveyGpus(Request[GpuSurvey]):
    """Read the state of the node's GPUs once."""

    vendor: str


@dataclass(frozen=True)
class Peer:
    """An agent's listener for the test of the network."""

    name: str
    address: str
    port: int


@dataclass(frozen=True)
class Listen(Request[int]):
    """Answer every connection to `address` with the node's `name`, until `StopListening`. The response is the port."""

    name: str
    address: str


@dataclass(frozen=True)
class StopListening(Request[None]):
    """Close the listener that `Listen` has opened."""


@dataclass(frozen=True)
class Reached:
    errors: dict[str, str]
    """The error for each peer that was not reached, by the peer's name."""
    is_link_down: bool = False
    """True if the node's own interface is down or has no carrier."""


@dataclass(frozen=True)
class Reach(Request[Reached]):
    """Connect to each of the other nodes' listeners."""

    peers: list[Peer]
    interface: Optional[str]


@dataclass(frozen=True)
class Launch:
    """What an agent needs to find the operating system's processes of one server."""

    child: int
    mark: str
    """The value of `MARK_VARIABLE` in the environment of the server's launcher."""
    is_step: bool


@dataclass(frozen=True)
class CpuTime:
    user_s: float = 0
    system_s: float = 0

    @property
    def total_s(self) -> float:
        return self.user_s + self.system_s


@dataclass(frozen=True)
class ProcessActivity:
    """The counters of one process of the operating system, since it started."""

    pid: int
    name: str
    cpu: CpuTime = CpuTime()
    main_thread: CpuTime = CpuTime()
    children_s: float = 0
    """The CPU time of the process's children that have exited."""
    io_bytes: Optional[int] = 0
    """The bytes that the process has read and written. None for a process with more privileges than ours."""
    minor_faults: int = 0
    major_faults: int = 0
    resident_mib: float = 0
    waits_for_disk: bool = False
    """True if one of the process's threads is blocked in a file system at this moment."""


@dataclass(frozen=True)
class NodeActivity:
    servers: dict[str, list[ProcessActivity]]
    """The processes of each server, by its name. The list is empty if the agent cannot see all of them."""
    received_bytes: int = 0
    """The bytes that the whole node has received over its network interfaces and RDMA devices."""
    disk_bytes: int = 0
    """The bytes that the whole node has read from its own disks."""


@dataclass(frozen=True)
class ReadActivity(Request[NodeActivity]):
    """Read the counters of the named servers' processes on the node."""

    servers: dict[str, Launch]


@dataclass(frozen=True)
class ProcessStack:
    """Where one process of the operating system stands."""

    pid: int
    parent: int
    title: str
    """The name of the program, or the title that the process has given itself, such as `VLLM::Worker_TP3`."""
    is_python: bool = False
    task: Optional[int] = None
    """The process's rank in a Slurm step of several tasks."""
    is_running: bool = False
    waiting_in: Optional[str] = None
    """The function of the kernel in which the main thread sleeps."""
    frames: list[str] = field(default_factory=list)
    """The Python stack of the main thread, innermost frame first, each as `function (file:line)`."""


@dataclass(frozen=True)
class ReadStacks(Request[dict[str, list[ProcessStack]]]):
    """Find out where the named servers' processes on the node stand."""

    servers: dict[str, Launch]
    may_abort: bool
    """Whether a Python process that py-spy cannot read may be aborted, so that its faulthandler logs its stack."""
