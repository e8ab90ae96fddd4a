"""result.json, and the small files in which a job's folder says how the job stands."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Optional

from slurm_bench.contract.identity import Identity
from slurm_bench.contract.processes import Checkout, FoundImage
from slurm_bench.contract.profiling import ProfileSummary

RESULT_FORMAT = 1
State = Literal["pending", "running", "succeeded", "invalid", "failed", "cancelled"]
"""The state of a point, a job or a run. A point is `invalid` if it was measured, and its metrics failed a check."""
ACTIVE_STATES: tuple[State, ...] = ("pending", "running")
ErrorKind = Literal[
    "out_of_memory",
    "bad_argument",
    "image",
    "model",
    "fabric",
    "startup_timeout",
    "server_crash",
    "stall",
    "client",
    "token_mismatch",
    "request_errors",
    "kv_transfer",
    "cache_hits",
    "disturbed",
    "accuracy",
    "profile",
    "limit",
    "time_limit",
    "preempted",
    "node_failure",
    "disk_full",
    "disk_failure",
    "slurm",
    "moved",
    "cancelled",
    "unknown",
]
"""Why a point has no valid result. `common/faults.py` has the advice for each kind."""
WarningCode = Literal[
    "settings",
    "provenance",
    "timing",
    "load",
    "overloaded",
    "few_requests",
    "failures",
    "remeasured",
    "accuracy",
    "profile",
    "other",
]
"""What a result's warning is about. docs/results.md describes each code."""
Metrics = dict[str, Any]
"""By the names in docs/metrics.md. One that was not measured is None."""
DEFAULT_BETWEEN_STARTS = 0.02
"""The standard deviation between starts of the same servers, as a share of a metric, where it is not measured."""


@dataclass(frozen=True)
class Caveat:
    """A warning that must be shown wherever a valid result is shown."""

    code: WarningCode
    message: str


@dataclass(frozen=True)
class Error:
    """Why a point has no valid result."""

    kind: ErrorKind
    message: str
    """A headline, the evidence, and as its last line the advice."""
    role: Optional[str] = None
    process: Optional[str] = None
    node: Optional[str] = None
    line: Optional[str] = None
    log: Optional[str] = None
    hint: str = ""
    blames_node: bool = False
    """A rerun avoids the node, and a retry is allowed."""
    tail: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Command:
    """A process as it was started."""

    name: str
    role: str
    node: str
    gpus: list[int]
    image: Optional[str]
    launcher: list[str]
    argv: list[str]
    env: dict[str, str]


@dataclass
class Dialect:
    """How a server wants to be asked, and how it counts tokens."""

    model: str
    path: str
    ids: bool
    ignore_eos: bool
    usage_option: bool
    tokens_per_word: float = 1.0
    overhead: float = 0.0
    turn_overhead: float = 0.0
    notes: list[str] = field(default_factory=list)
    running_counts: bool = False
    """Whether it is asked for the count of tokens so far with every chunk."""
    returns_ids: bool = False
    """Whether it is asked for the token ids of its answers, which the next turn of a session resends."""


@dataclass(frozen=True)
class Provenance:
    slurm_bench: str
    job: str
    job_id: str
    slurm: Optional[str]
    nodes: list[str]
    drivers: list[str]
    images: dict[str, FoundImage]
    tools: dict[str, Optional[str]]
    commands: list[Command]
    engine: Optional[str] = None
    seed: Optional[int] = None
    dialect: Optional[Dialect] = None
    inherited_env: dict[str, str] = field(default_factory=dict)
    """What the login shell and `setup` gave to servers outside a container, as far as it may change a figure."""
    checkouts: dict[str, Checkout] = field(default_factory=dict)
    """By the paths that the recipe mounts."""
    identity: Optional[Identity] = None
    """Of the weights, the programs, the mounts and the cluster. None if the servers never became ready."""


@dataclass(frozen=True)
class Score:
    """An evaluation of accuracy. Without a `score`, it was `skipped` or there is a `problem`."""

    task: str
    min: Optional[float]
    override: Optional[dict[str, Any]]
    score: Optional[float] = None
    metric: Optional[str] = None
    stderr: Optional[float] = None
    samples: Optional[int] = None
    argv: list[str] = field(default_factory=list)
    problem: Optional[str] = None
    skipped: bool = False


@dataclass
class PointResult:
    id: str
    attempt: int
    state: State
    simulated: bool
    error: Optional[Error] = None
    client: Optional[str] = None
    metrics: Metrics = field(default_factory=dict)
    ci95: dict[str, float] = field(default_factory=dict)
    repeats: list[Metrics] = field(default_factory=list)
    requests_by_rank: dict[str, dict[str, float]] = field(default_factory=dict)
    accuracy: Optional[Score] = None
    fakes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    warning_codes: list[WarningCode] = field(default_factory=list)
    """The code of each of `warnings`, in the same order."""
    started_at: Optional[float] = None
    ended_at: Optional[float] = None
    provenance: Optional[Provenance] = None
    profile: Optional[ProfileSummary] = None
    overloaded: bool = False
    """The servers did not keep up with its rate, so its latencies meet no limit."""
    disturbances: list[str] = field(default_factory=list)
    """What disturbed a measurement, so that it was made again."""
    gpus_held: Optional[int] = None
    format: int = RESULT_FORMAT

    @property
    def caveats(self) -> list[Caveat]:
        return list(map(Caveat, self.warning_codes, self.warnings))

    def with_caveats(self, caveats: Iterable[Caveat]) -> "PointResult":
        """Return a copy with these warnings after its own. A warning is never repeated."""
        every = dict.fromkeys([*self.caveats, *caveats])
        return replace(self, warnings=[one.message for one in every], warning_codes=[one.code for one in every])


@dataclass(frozen=True)
class Progress:
    phase: str
    point: Optional[str] = None
    done: Optional[int] = None
    total: Optional[int] = None
    elapsed_s: Optional[float] = None
    last_lines: dict[str, str] = field(default_factory=dict)
    """Of the log of each process that is starting."""
    held_for: Optional[str] = None
    """The worker to look at, while the nodes are held after a fault."""


@dataclass(frozen=True)
class Submitted:
    id: str
    submission: int
    time: float
    queue: Optional[str] = None
    """What runs it in Slurm's place: a step of the user's own allocation, or the local queue's lock file."""


@dataclass(frozen=True)
class JobEnd:
    """It is written once the job's files are here, and then the cluster is not needed."""

    state: State
    id: Optional[str] = None
    slurm_state: Optional[str] = None
    error: Optional[Error] = None
    unfinished: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Finding:
    """One check of `doctor --deep`, or one thing to prefetch. `ok` is None where it could not be made."""

    name: str
    ok: Optional[bool]
    detail: str
    fix: str


def show(value: Any) -> str:
    """Three significant digits, or all that stand before the point. A missing value is a dash, never 0."""
    if value is None:
        return "-"
    if isinstance(value, bool) or not isinstance(value, (int, float)):
        return str(value)
    return f"{value:,.0f}" if isinstance(value, int) or abs(value) >= 99.95 else f"{value:.3g}"
