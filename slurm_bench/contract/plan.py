"""plan.json: all that a job's supervisor is told."""

from dataclasses import dataclass, field
from typing import Any, Literal, Optional, Union

from slurm_bench.contract.diagnostics import Diagnostics
from slurm_bench.contract.identity import Dependencies
from slurm_bench.contract.prefetch import Needs
from slurm_bench.contract.processes import Image, Process
from slurm_bench.contract.search import SearchParameters

SchedulerKind = Literal["slurm", "allocation", "local"]
"""What runs a job: Slurm's queue, a step in the user's own allocation (`--here`), or the `local` cluster's queue."""


@dataclass(frozen=True)
class Tolerances:
    input_tokens: float
    output_tokens: float
    failed_requests: float
    decode_prefill: float


@dataclass(frozen=True)
class LoadPlan:
    """A point's load with every value resolved. `spec/load.py` says what each means."""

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
    """False where the lengths come from a data set, so that there is nothing to hold them against."""
    salt: str
    """Equal loads get equal prompts on every deployment, and different loads on one deployment share none."""
    precision: Optional[float] = None
    trace_sha256: Optional[str] = None
    speed: float = 1.0
    block_size: int = 512
    window: str = "whole"
    burstiness: float = 1.0
    content: str = "random"

    @property
    def is_steady(self) -> bool:
        """Whether other requests keep the load on before, between and after the measured ones."""
        return self.window == "steady"

    @property
    def is_open(self) -> bool:
        """Requests are sent by the clock, and not as others end."""
        return bool(self.rate or self.trace_sha256)


@dataclass(frozen=True)
class PointPlan:
    id: str
    gpus: int
    load: LoadPlan
    process: Process
    """Its client."""
    needs_accuracy: bool
    notes: list[str]
    stand_in: Optional[Process] = None
    """The built-in client, for a rehearsal on nodes that lack the point's own."""
    attempt: int = 1
    needs_new_prompts: bool = False
    """Its servers have a cache that cannot be emptied, so it must not repeat the prompts of an earlier point."""
    gpus_held: int = 0
    """The GPUs of its job, used or not. Its cost counts these."""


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
    """None in a rehearsal that has no task to run."""


@dataclass(frozen=True)
class SessionPlan:
    """One start of a deployment's servers. A stage without points evaluates accuracy for the one after it."""

    model: str
    dialect: str
    url: str
    startup_s: float
    stall_s: float
    needs_fabric: bool
    fakes: list[str]
    diagnostics: Diagnostics
    servers: list[Process]
    accuracy: Optional[AccuracyPlan]
    points: list[PointPlan]
    searches: list[SearchPlan]
    groups_tokens: bool = False
    """Whether a chunk of an answer may hold several tokens, as with speculative decoding or `stream-interval`."""
    dependencies: list[Dependencies] = field(default_factory=list)

    @property
    def work(self) -> list[Union[PointPlan, SearchPlan]]:
        """The session's work in order. The searches come last, so that they can start from the points' results."""
        return [*self.points, *self.searches]


@dataclass(frozen=True)
class FabricPlan:
    """The cluster file's. What it leaves out is read from each node."""

    devices: list[str]
    traffic_class: Optional[int]
    service_level: Optional[int]
    check: bool
    needs_class: bool = False
    """Whether a process is told the lossless traffic class."""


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
    """Each prints PARSED once it has read an engine's flags, or REFUSED with the reason if it cannot build them."""
    diagnostics: Diagnostics
    profilers: list[Process]
    """Each asks a worker's image for its profiler's version."""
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
    """How long the nodes are kept after the first fault."""
