"""This module defines plan.json, which holds everything that a job's supervisor needs to know."""

from dataclasses import dataclass, field
from typing import Any, Literal, Optional, Union

from slurm_bench.contract.diagnostics import Diagnostics
from slurm_bench.contract.identity import Dependencies
from slurm_bench.contract.memory.logged import MemoryKey
from slurm_bench.contract.prefetch import Needs
from slurm_bench.contract.processes import Image, Process
from slurm_bench.contract.read_ahead import NodeWeights
from slurm_bench.contract.search import SearchParameters

SchedulerKind = Literal["slurm", "allocation", "local"]
"""What runs a job: Slurm's queue, a step in the user's own allocation (`--here`), or the `local` cluster's queue."""


@dataclass(frozen=True)
class Tolerances:
    """How far a point may be from what was requested, as fractions, before it is invalid."""

    input_tokens: float
    output_tokens: float
    failed_requests: float
    decode_prefill: float


@dataclass(frozen=True)
class RouterNeeds:
    """What a load's requests must look like, so that the router gets what it routes by and passes all else on."""

    text_prompts: bool = False
    """True if prompts must be sent as text to an OpenAI route, and not as token ids."""
    session_header: Optional[str] = None
    """The header from which the policy reads a session's id."""
    session_in_body: bool = False
    """True if the policy reads a session's id from the body's `session_params`."""


@dataclass(frozen=True)
class LoadPlan:
    """A point's load with every value resolved. `spec/load.py` documents the fields."""

    client: str
    concurrency: int
    requests: Optional[int]
    warmup: int
    isl: Optional[int]
    osl: Optional[int]
    duration: Optional[float]
    rate: Optional[float]
    arrival: str
    range_ratio: float
    shared_prefix: int
    turns: int
    session_header: str
    prompts_sha256: Optional[str]
    api: str
    ignore_eos: bool
    extra_body: dict[str, Any]
    seed: int
    repeats: int
    goodput: Optional[dict[str, float]]
    tolerance: Tolerances
    processes: Optional[int]
    sets_lengths: bool
    """False if the lengths come from a data set, so that there are no requested lengths to check the results against.
    """
    salt: str
    """The salt of the prompts. Equal loads get equal prompts on every deployment, and different loads share none."""
    precision: Optional[float] = None
    trace_sha256: Optional[str] = None
    speed: float = 1.0
    block_size: int = 512
    window: str = "whole"
    burstiness: float = 1.0
    content: str = "random"
    router_needs: RouterNeeds = RouterNeeds()

    @property
    def is_steady(self) -> bool:
        """True if unmeasured requests sustain the load before, between and after the measured requests."""
        return self.window == "steady"

    @property
    def is_open(self) -> bool:
        """True for an open loop, in which requests are sent on a schedule and not as earlier requests end."""
        return bool(self.rate or self.trace_sha256)


@dataclass(frozen=True)
class PointPlan:
    """One load to measure on a session's servers."""

    id: str
    gpus: int
    load: LoadPlan
    process: Process
    """The client that sends the load."""
    needs_accuracy: bool
    notes: list[str]
    """Warnings that the planner attaches to the point's result."""
    stand_in: Optional[Process] = None
    """The built-in client, which a rehearsal uses if the nodes do not have the point's client."""
    attempt: int = 1
    needs_new_prompts: bool = False
    """True if the servers have a cache that cannot be flushed, so an earlier point's prompts must not be repeated."""
    gpus_held: int = 0
    """The number of GPUs that the job holds, whether used or not. The point's cost is computed from this number."""


@dataclass(frozen=True)
class SearchPlan:
    """A search, which chooses its own points while it runs."""

    id: str
    parameters: SearchParameters
    template: PointPlan
    """The point at the search's upper bound. Each trial is a copy of it with another load and another id."""
    attempt: int = 1


@dataclass(frozen=True)
class AccuracyPlan:
    task: str
    min: Optional[float]
    metric: Optional[str]
    override: Optional[dict[str, Any]]
    process: Optional[Process]
    """The process that runs the evaluation. None in a rehearsal that has no task to run."""


@dataclass(frozen=True)
class SessionPlan:
    """One start of a deployment's servers. A session without work items evaluates accuracy for the next session."""

    model: str
    dialect: str
    """The engine's native API: `generate` if it takes token ids at /generate, and otherwise `openai`."""
    url: str
    startup_s: float
    stall_s: float
    needs_fabric: bool
    fakes: list[str]
    """The settings that make the servers' output wrong on purpose, such as dummy weights."""
    diagnostics: Diagnostics
    servers: list[Process]
    accuracy: Optional[AccuracyPlan]
    points: list[PointPlan]
    searches: list[SearchPlan]
    groups_tokens: bool = False
    """Whether a chunk of a response may hold several tokens, as with speculative decoding or `stream-interval`."""
    dependencies: list[Dependencies] = field(default_factory=list)
    startup_stall_s: float = 300
    longest_startup_s: float = 0
    """The time to which `startup_s` is extended while the start makes progress."""
    routing_cycle: int = 1
    """The number of requests with which one front end's round robin reaches each worker of a role equally often."""
    memory_keys: dict[str, MemoryKey] = field(default_factory=dict)
    """The key under which the job leaves each role's logged memory in the cluster's cache, by role."""
    read_ahead: list[NodeWeights] = field(default_factory=list)
    """The weights that each node reads into its page cache while its workers start."""

    @property
    def front_ends(self) -> list[str]:
        """The URLs over which the built-in client spreads a load: each router's, or else the only worker's."""
        return [process.url for process in self.servers if process.role == "router" and process.url] or [self.url]

    @property
    def work(self) -> list[Union[PointPlan, SearchPlan]]:
        """The session's work in order. The searches come last, so that they can start from the points' results."""
        return [*self.points, *self.searches]


@dataclass(frozen=True)
class FabricPlan:
    """The cluster file's `fabric` settings. Any that the file leaves out are discovered on each node."""

    devices: list[str]
    traffic_class: Optional[int]
    service_level: Optional[int]
    check: bool
    needs_class: bool = False
    """Whether any process is given the lossless traffic class."""


@dataclass(frozen=True)
class BenchmarkPlan:
    """The task of a job that measures points and runs searches."""

    sessions: list[SessionPlan]
    kind: Literal["benchmark"] = "benchmark"


@dataclass(frozen=True)
class ServePlan:
    """The task of `serve`: keep one deployment up until no request has come for `idle_s` seconds."""

    session: SessionPlan
    idle_s: float
    kind: Literal["serve"] = "serve"


@dataclass(frozen=True)
class PrefetchPlan:
    """The task of a job without GPUs that fills the cluster's cache."""

    needs: Needs
    kind: Literal["prefetch"] = "prefetch"


@dataclass(frozen=True)
class PreflightPlan:
    """The task of `doctor --deep`: the checks that can only be made from inside a job."""

    gpus: int
    nodes: int
    needs_fabric: bool
    ports: list[str]
    parsers: list[Process]
    """Processes that each print PARSED once they have read an engine's flags, or else REFUSED and the reason."""
    diagnostics: Diagnostics
    profilers: list[Process]
    """Processes that each print the version of the profiler in a worker's image."""
    kind: Literal["preflight"] = "preflight"


TaskPlan = Union[BenchmarkPlan, ServePlan, PrefetchPlan, PreflightPlan]

PARSED = "slurm-bench: parsed"
REFUSED = "slurm-bench: refused: "


@dataclass(frozen=True)
class JobPlan:
    """The content of plan.json."""

    version: str
    name: str
    task: TaskPlan
    simulated: bool
    nodes: int
    time_s: Optional[float]
    hardware: str
    vendor: str
    secrets: list[str]
    """The names of the variables that hold secrets."""
    interface: Optional[str]
    fabric: FabricPlan
    discovers_fabric: bool
    makes_tokenizer: bool
    price_per_gpu_hour: Optional[float]
    images: list[Image]
    telling_variables: list[str]
    """Patterns of the variables that may change a metric. A result records those that its servers inherited."""
    scheduler: SchedulerKind = "slurm"
    submission: int = 1
    fail_fast: bool = False
    hold_s: Optional[float] = None
    """For `--hold-on-failure`: how long the job keeps its nodes after the first fault."""
