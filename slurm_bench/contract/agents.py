"""This module defines the messages between a job's supervisor, its agents and the built-in client.

The supervisor is the job's main process. One agent runs on each node, and starts that node's processes, which are its
children. The supervisor sends `Request`s, and an agent sends `Notice`s, which include the responses.
"""

from dataclasses import dataclass, field
from typing import Any, Optional

from slurm_bench.contract.diagnostics import StartupStep, StepTiming
from slurm_bench.contract.identity import Dependencies, Identity
from slurm_bench.contract.plan import FabricPlan, LoadPlan
from slurm_bench.contract.processes import AttachCommands, Checkout, FoundImage, FoundTool, Image, Teardown, ToolSearch
from slurm_bench.contract.profiling import RankProfile
from slurm_bench.contract.results import Dialect
from slurm_bench.contract.search import LoadEstimates, WatchOrder
from slurm_bench.contract.wire import Message, Request


@dataclass(frozen=True)
class NodeFabric:
    """The network interface and the RDMA settings that a node uses."""

    interface: Optional[str] = None
    devices: str = ""
    traffic_class: Optional[int] = None
    service_level: Optional[int] = None


@dataclass(frozen=True)
class NodeGpus:
    """The job's GPUs on one node, in each numbering. A list is empty if nothing restricts the job to certain GPUs."""

    visible: list[str] = field(default_factory=list)
    """The numbers by which the job's processes know the GPUs, as in CUDA_VISIBLE_DEVICES."""
    physical: list[str] = field(default_factory=list)
    """The machine's numbers for the GPUs."""
    contained: list[str] = field(default_factory=list)
    """The numbers inside a container that was given the node's `render_nodes` or `nvidia_devices`."""
    pci: list[str] = field(default_factory=list)
    """The PCI addresses. Slurm, ROCr and the AMD tools agree on these even where their GPU numbers differ."""
    uuids: list[str] = field(default_factory=list)
    """The UUIDs of NVIDIA GPUs. Slurm numbers GPUs by their device files, which NVML may order differently."""


@dataclass(frozen=True)
class Node:
    """One node of a job, as its agent describes it. Each `<<node:...>>` placeholder of a node names a field here."""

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
    """The folder of the node's RDMA devices, if it has one."""
    imex: Optional[str] = None
    """The folder of the node's IMEX channels, which NVLink between nodes needs."""
    groups: list[int] = field(default_factory=list)
    render_nodes: list[str] = field(default_factory=list)
    cpus: Optional[str] = None
    """The job's CPUs on the node, as a comma-separated list."""

    @property
    def nvidia_devices(self) -> str:
        return ",".join(self.gpus.uuids or self.gpus.physical) or "all"


@dataclass(frozen=True)
class LogLine:
    age_s: float
    """How long ago the line was printed. A timestamp would not do, because the nodes' clocks may disagree."""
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
    """Give an agent the job's settings, and get a description of its node. This is the first request."""

    vendor: str
    interface: Optional[str]
    fabric: Optional[FabricPlan]
    secrets: list[str]
    """The names of the variables that hold secrets, which the agent passes on to its children."""
    job_env: dict[str, str]
    """The job's Slurm variables, which a child that runs `srun` needs in place of those of the agent's step."""


@dataclass(frozen=True)
class Ping(Request[None]):
    """Make the agent report any pause of its node. Every `NodePaused` notice arrives before the response."""


@dataclass(frozen=True)
class MakeTemporaryFolder(Request[bool]):
    """Create the job's temporary folder, which the agent removes when it exits. The response is False on failure."""

    path: str


@dataclass(frozen=True)
class Leftovers:
    """The things that remain on a node after an agent's processes are killed, and must be removed separately."""

    containers: list[Teardown] = field(default_factory=list)
    steps: list[str] = field(default_factory=list)
    """The names of Slurm steps, which outlive an srun that is killed."""
    folders: list[str] = field(default_factory=list)
    """The job's temporary folder, and the folders of files that hold secrets."""


@dataclass(frozen=True)
class ReservePorts(Request[dict[str, int]]):
    """Reserve, for each name, a range of consecutive free ports. The response gives the first port of each."""

    counts: dict[str, int]


@dataclass(frozen=True)
class ReadyImage:
    """An image that is ready to run on a node."""

    found: FoundImage
    run_as: Optional[str] = None
    """The reference to run, if the image's name does not resolve to this image on this node."""


@dataclass(frozen=True)
class GetImage(Request[ReadyImage]):
    """Make an image available on the node, and fetch it if necessary."""

    image: Image
    cache: str


@dataclass(frozen=True)
class FindTool(Request[FoundTool]):
    """Find a tool on the node, or install it if the search allows that."""

    search: ToolSearch
    cache: str


@dataclass(frozen=True)
class Start(Request[Optional[str]]):
    """Start a child process. If `attach` is given, the response is the path of the child's `AttachInfo`."""

    child: int
    """The id by which later messages refer to the child."""
    name: str
    argv: list[str]
    env: dict[str, str]
    unset: list[str]
    env_prefix: str
    """The prefix under which the container runtime takes the variables of `env`."""
    inherits: Optional[list[str]]
    """Patterns of the agent's variables that the child inherits. None means all of them."""
    teardown: Optional[Teardown]
    log: str
    cwd: Optional[str]
    graceful: bool
    is_builtin_client: bool
    """True for the built-in client, which reads `LoadOrder`s from its standard input."""
    fatal: list[str]
    """The log patterns of `Diagnostics.fatal`."""
    ready_line: Optional[str]
    """The log pattern at which the agent sends `ChildReady`."""
    attach: Optional[AttachCommands] = None
    folder: str = ""
    """The folder for the process's files."""
    compiling: list[str] = field(default_factory=list)
    """The log patterns that show that the process is compiling a kernel."""
    defaults: dict[str, str] = field(default_factory=dict)
    """Variables that replace the inherited ones, and that `env` and `unset` override."""
    step: Optional[str] = None
    """The name of the Slurm step, if the process runs as one."""
    noted: list[str] = field(default_factory=list)
    """Patterns of the log lines that the agent keeps for `NotedLines`, however many lines follow them."""
    timings: list[StepTiming] = field(default_factory=list)
    """The log lines at which the agent sends `StepLogged`."""


@dataclass(frozen=True)
class StartAgain(Request[None]):
    """Start a child again, after Slurm failed to launch its step."""

    child: int


@dataclass(frozen=True)
class WriteSecretFile(Request[None]):
    """Fill in the secrets that `text` refers to, and write it to `path`, in a private folder, until the job ends."""

    path: str
    text: str


@dataclass(frozen=True)
class AttachInfo:
    """Everything that is needed to run a shell or a command in a worker's environment."""

    attach: AttachCommands
    env: dict[str, str]
    folder: str


@dataclass(frozen=True)
class ReadCheckout(Request[Optional[Checkout]]):
    """Read the commit and the uncommitted changes of a mounted path."""

    path: str


@dataclass(frozen=True)
class ReadIdentity(Request[Identity]):
    """Read the commits and fingerprints of the weights, program and mounts that a server loads."""

    dependencies: Dependencies
    cache: str
    folder: str
    """The folder for the process's files."""


@dataclass(frozen=True)
class FindTraces(Request[list[str]]):
    """List the paths of the profiler traces in `folder` that match the glob `pattern`."""

    folder: str
    pattern: str


@dataclass(frozen=True)
class ReduceTraces(Request[list[RankProfile]]):
    """Reduce the traces of the profiler `kind` to the time that each rank spent in each kernel."""

    kind: str
    paths: list[str]


@dataclass(frozen=True)
class LoadOrder:
    """One load for the built-in client to send. Without `records`, this is the warm-up of a `window: whole` load."""

    urls: list[str]
    """The front ends over which the load is spread."""
    load: LoadPlan
    dialect: Dialect
    repeat: int
    prompts: Optional[str]
    """The path of the stored prompts file or trace."""
    records: Optional[str] = None
    """The path to which the client writes one record for each request."""
    tally: Optional[str] = None
    """The path to which the client writes the load's `Tally`."""
    watch: Optional[WatchOrder] = None
    groups_tokens: bool = False
    earlier_loads: int = 0
    """The number of loads from prompts files that the servers have received since their caches were last flushed."""
    routing_cycle: int = 1
    """The number of consecutive sessions that go to one front end. See `SessionPlan.routing_cycle`."""

    @property
    def is_watched(self) -> bool:
        """True if the client may end the load early."""
        return bool(self.records and (self.watch or self.load.precision))


@dataclass(frozen=True)
class SendLoad(Request[None]):
    """Pass a load to a child that is the built-in client."""

    child: int
    order: LoadOrder


@dataclass(frozen=True)
class IsPortTaken(Request[bool]):
    """Check whether a process that does not belong to the job listens on a port."""

    port: int
    contained: bool
    """True if the server runs in a container. The listener can then be identified only by its user."""


@dataclass(frozen=True)
class NotedLines(Request[dict[str, list[str]]]):
    """Get each child's log lines that match `Start.noted`, keyed by process name."""


@dataclass(frozen=True)
class LatestLines(Request[dict[str, list[LogLine]]]):
    """Get the last log lines of each child, keyed by process name."""

    most: Optional[int] = None
    """The maximum number of lines for each child. None means all that the agent has kept."""


@dataclass(frozen=True)
class DumpNodeState(Request[str]):
    """Describe the state of the node's GPUs and of the job's processes, for the diagnostics folder."""

    vendor: str
    stacks: bool
    """Whether to include Python stack traces, where py-spy is installed."""


@dataclass(frozen=True)
class SampleGpus(Request[None]):
    """Start sending `GpusRead` notices. If sampling has already started, take the next sample soon."""

    vendor: str


@dataclass(frozen=True)
class Exists(Request[bool]):
    path: str


@dataclass(frozen=True)
class Stop(Request[None]):
    """Stop one child, or all children if `child` is None."""

    child: Optional[int] = None
    grace_s: float = 0


@dataclass(frozen=True)
class ClientProgress:
    """The built-in client's periodic report on the load that it is sending."""

    activity: int = 0
    """A counter that grows with every streamed event that carries a token."""
    done: int = 0
    in_flight: int = 1
    finished: bool = False
    blanks: int = 0
    """A counter that changes with every streamed event without text. Such an event may or may not be a token."""
    beats: int = 0
    """A heartbeat counter, which grows for as long as all of the client's processes run."""
    estimates: Optional[LoadEstimates] = None
    """The estimates for a search's trial, once the load has finished."""
    is_warming: bool = False


PAUSE_S = 0.5
"""A process of ours that has not run for this long was paused, and was not merely waiting for a core."""
HEARTBEAT_S = 0.25
"""The interval between an agent's heartbeats."""
CLIENT_MARK = "slurm-bench-progress "
"""The prefix of a line of the built-in client's output that holds a `ClientProgress`. Such a line is not logged."""


class Notice(Message):
    """A message from an agent to the supervisor."""


@dataclass(frozen=True)
class AgentResponse(Notice):
    """The response to the request with this `id`."""

    id: int
    value: Any = None
    fault: Optional[dict[str, Any]] = None
    """The fields of a `Fault`, if the request failed."""


@dataclass(frozen=True)
class Heartbeat(Notice):
    """The agent's heartbeat."""


@dataclass(frozen=True)
class ChildEnded(Notice):
    child: int
    code: Optional[int]
    """The exit code. None if the child still runs, but has logged a fatal error."""


@dataclass(frozen=True)
class StepNotLaunched(Notice):
    """The child's srun exited before its task ran, because Slurm's controller or a node did not respond."""

    child: int
    code: int


@dataclass(frozen=True)
class ChildReady(Notice):
    """A line of the child's log has matched `Start.ready_line`."""

    child: int


@dataclass(frozen=True)
class ClientReported(Notice):
    """The built-in client has reported its progress."""

    child: int
    progress: ClientProgress


@dataclass(frozen=True)
class GpusRead(Notice):
    readings: list[GpuReading]


@dataclass(frozen=True)
class NodePaused(Notice):
    """The agent is running again after a pause of this length."""

    seconds: float


@dataclass(frozen=True)
class KernelBuilt(Notice):
    """A process has logged that it is compiling a kernel."""

    process: str
    line: str


@dataclass(frozen=True)
class StepLogged(Notice):
    """A process has logged that a step of its start has just ended, and how long the step took."""

    process: str
    step: StartupStep
    seconds: float


@dataclass(frozen=True)
class LogFailed(Notice):
    """Writing a log kept failing for the whole time that a job waits for its disk."""

    errno: int
