"""What the supervisor asks of an agent and of the built-in client, and what they tell it."""

from dataclasses import dataclass, field
from typing import Any, Optional

from slurm_bench.contract.identity import Dependencies, Identity
from slurm_bench.contract.plan import FabricPlan, LoadPlan
from slurm_bench.contract.processes import AttachCommands, Checkout, FoundImage, FoundTool, Image, Teardown, ToolSearch
from slurm_bench.contract.profiling import RankProfile
from slurm_bench.contract.results import Dialect
from slurm_bench.contract.search import LoadEstimates, WatchOrder
from slurm_bench.contract.wire import Message, Request


@dataclass(frozen=True)
class NodeFabric:
    interface: Optional[str] = None
    devices: str = ""
    traffic_class: Optional[int] = None
    service_level: Optional[int] = None


@dataclass(frozen=True)
class NodeGpus:
    """The job's GPUs as its own processes number them, and as the machine does. Empty if nothing narrows them."""

    visible: list[str] = field(default_factory=list)
    physical: list[str] = field(default_factory=list)
    contained: list[str] = field(default_factory=list)
    """As a container counts them that was given the node's `render_nodes`."""
    pci: list[str] = field(default_factory=list)
    """Their addresses, on which Slurm, ROCr and the AMD tools agree though their numbers need not."""


@dataclass(frozen=True)
class Node:
    name: str
    address: Optional[str] = None
    fabric: NodeFabric = NodeFabric()
    gpus: NodeGpus = NodeGpus()
    driver: Optional[str] = None
    uid: int = 0
    gid: int = 0
    user: str = ""
    kfd_group: Optional[int] = None
    infiniband: Optional[str] = None
    """The folder of its RDMA devices, if it has one."""
    imex: Optional[str] = None
    """The folder of its channels for NVLink between nodes."""
    groups: list[int] = field(default_factory=list)
    render_nodes: list[str] = field(default_factory=list)
    cpus: Optional[str] = None
    """The job's, as a list with commas."""


@dataclass(frozen=True)
class LogLine:
    age_s: float
    """An age, since the nodes' clocks need not agree."""
    text: str


@dataclass(frozen=True)
class GpuReading:
    gpu: str
    power_w: Optional[float]
    memory_mib: Optional[float]
    use_percent: Optional[float]
    uuid: Optional[str] = None
    pci: Optional[str] = None


@dataclass(frozen=True)
class Hello(Request[Node]):
    vendor: str
    interface: Optional[str]
    fabric: Optional[FabricPlan]
    secrets: list[str]
    job_env: dict[str, str]


@dataclass(frozen=True)
class Ping(Request[None]):
    """Once it is answered, the agent has told of every pause of its node."""


@dataclass(frozen=True)
class MakeTemporary(Request[bool]):
    """Make the job's temporary folder, which the agent removes at its end. False if it cannot be had."""

    path: str


@dataclass(frozen=True)
class Leftovers:
    """What would outlive an agent's processes on its node."""

    containers: list[Teardown] = field(default_factory=list)
    steps: list[str] = field(default_factory=list)
    """The names of Slurm steps, which outlive an srun that is killed."""
    folders: list[str] = field(default_factory=list)
    """The temporary folder, and those of files with secrets."""


@dataclass(frozen=True)
class ReservePorts(Request[dict[str, int]]):
    counts: dict[str, int]


@dataclass(frozen=True)
class ReadyImage:
    found: FoundImage
    run_as: Optional[str] = None
    """What to call it, where its name does not lead to it on this node."""


@dataclass(frozen=True)
class GetImage(Request[ReadyImage]):
    image: Image
    cache: str


@dataclass(frozen=True)
class FindTool(Request[FoundTool]):
    search: ToolSearch
    cache: str


@dataclass(frozen=True)
class Start(Request[Optional[str]]):
    """With an entrance, the answer is the path of its `AttachInfo`."""

    child: int
    name: str
    argv: list[str]
    env: dict[str, str]
    unset: list[str]
    env_prefix: str
    inherits: Optional[list[str]]
    teardown: Optional[Teardown]
    log: str
    cwd: Optional[str]
    graceful: bool
    takes_orders: bool
    fatal: list[str]
    ready_line: Optional[str]
    attach: Optional[AttachCommands] = None
    folder: str = ""
    """Of its own files."""
    compiling: list[str] = field(default_factory=list)
    """The log lines with which it says that it compiles a kernel."""
    defaults: dict[str, str] = field(default_factory=dict)
    """Variables that replace the inherited ones, and that `env` and `unset` override."""

    step: Optional[str] = None
    """The name of the Slurm step, if the process runs as one."""


@dataclass(frozen=True)
class StartAgain(Request[None]):
    """Repeat the start of a child whose step Slurm could not launch."""

    child: int


@dataclass(frozen=True)
class WriteSecretFile(Request[None]):
    """Fill in the secrets that `text` refers to, and keep it at `path`, in a private folder, until the job ends."""

    path: str
    text: str


@dataclass(frozen=True)
class AttachInfo:
    """All that it takes to get in beside a worker."""

    attach: AttachCommands
    env: dict[str, str]
    folder: str


@dataclass(frozen=True)
class ReadCheckout(Request[Optional[Checkout]]):
    path: str


@dataclass(frozen=True)
class ReadIdentity(Request[Identity]):
    dependencies: Dependencies
    cache: str
    folder: str
    """The folder of the process's own files."""


@dataclass(frozen=True)
class FindTraces(Request[list[str]]):
    folder: str
    pattern: str


@dataclass(frozen=True)
class ReduceTraces(Request[list[RankProfile]]):
    kind: str
    paths: list[str]


@dataclass(frozen=True)
class LoadOrder:
    """One load for the built-in client. With no `records` path, it is the warm-up of a whole load."""

    url: str
    load: LoadPlan
    dialect: Dialect
    repeat: int
    prompts: Optional[str]
    """The path of the stored prompts, or trace."""
    records: Optional[str] = None
    tally: Optional[str] = None
    watch: Optional[WatchOrder] = None
    groups_tokens: bool = False
    earlier_loads: int = 0
    """How many loads the servers have been sent since their caches were last emptied."""

    @property
    def is_watched(self) -> bool:
        """Whether the client may end it early."""
        return bool(self.records and (self.watch or self.load.precision))


@dataclass(frozen=True)
class Tell(Request[None]):
    child: int
    order: LoadOrder


@dataclass(frozen=True)
class HeldByStranger(Request[bool]):
    port: int
    contained: bool


@dataclass(frozen=True)
class LatestLines(Request[dict[str, list[LogLine]]]):
    """By process."""

    most: Optional[int] = None


@dataclass(frozen=True)
class Snapshot(Request[str]):
    vendor: str
    stacks: bool


@dataclass(frozen=True)
class SampleGpus(Request[None]):
    vendor: str


@dataclass(frozen=True)
class Exists(Request[bool]):
    path: str


@dataclass(frozen=True)
class Stop(Request[None]):
    """One child, or all of them."""

    child: Optional[int] = None
    grace_s: float = 0


@dataclass(frozen=True)
class ClientProgress:
    activity: int = 0
    """Grows with every event that carries a token."""
    done: int = 0
    in_flight: int = 1
    finished: bool = False
    blanks: int = 0
    """Changes with every event without text, which may or may not be a token."""
    beats: int = 0
    """Grows for as long as all of the client's processes run."""
    estimates: Optional[LoadEstimates] = None
    """Once a search's load has finished."""
    is_warming: bool = False


PAUSE_S = 0.5
"""A process of ours that has not run for this long has been paused, and not merely had to wait for a core."""
BEAT_S = 0.25
"""How often an agent says that it runs."""
CLIENT_MARK = "slurm-bench-progress "
"""From a process that speaks, a line that starts so holds a `ClientProgress`, and is not for the log."""


class Notice(Message):
    """What an agent says."""


@dataclass(frozen=True)
class Reply(Notice):
    id: int
    value: Any = None
    fault: Optional[dict[str, Any]] = None
    """The fields of a `Fault`."""


@dataclass(frozen=True)
class Beat(Notice):
    pass


@dataclass(frozen=True)
class ChildEnded(Notice):
    child: int
    code: Optional[int]
    """None if it still runs, but has said that it is lost."""


@dataclass(frozen=True)
class StepNotLaunched(Notice):
    """The child's srun has ended before its task ran, because Slurm's controller or a node did not answer."""

    child: int
    code: int


@dataclass(frozen=True)
class ChildReady(Notice):
    """Its log has the line that was waited for."""

    child: int


@dataclass(frozen=True)
class ChildSpoke(Notice):
    child: int
    progress: ClientProgress


@dataclass(frozen=True)
class GpusRead(Notice):
    readings: list[GpuReading]


@dataclass(frozen=True)
class NodePaused(Notice):
    """The agent has just run again, after this long in which it did not."""

    seconds: float


@dataclass(frozen=True)
class KernelBuilt(Notice):
    """A process has logged that it compiles a kernel."""

    process: str
    line: str


@dataclass(frozen=True)
class LogFailed(Notice):
    """A log could not be written for as long as a job waits for its disk."""

    errno: int
