"""This module defines result.json, and the small files in a job's folder that record the job's state."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Optional

from slurm_bench.contract.evidence import Bottleneck, Judgement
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
"""Why a point has no valid result. `common/error_kinds.py` explains each kind."""
WarningCode = Literal[
    "settings",
    "provenance",
    "timing",
    "load",
    "overloaded",
    "front_end",
    "few_requests",
    "failures",
    "remeasured",
    "accuracy",
    "profile",
    "other",
]
"""What a result's warning is about. `common/error_kinds.py` explains each code."""
Metrics = dict[str, Any]
"""Metric values, keyed by the names in docs/reference/metrics.md. A metric that was not measured is None."""
DEFAULT_BETWEEN_STARTS = 0.02
"""The relative standard deviation of a metric between starts of the same servers, assumed where it is not measured."""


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
    """The log line that shows the cause."""
    log: Optional[str] = None
    """The path of the log to read."""
    hint: str = ""
    blames_node: bool = False
    """True if the node is at fault. A rerun then avoids the node, and a retry is allowed."""
    tail: list[str] = field(default_factory=list)
    other_bad_nodes: list[str] = field(default_factory=list)
    """The nodes besides `node` that failed the same check. A rerun avoids them too."""


@dataclass(frozen=True)
class LaunchedProcess:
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
    """The request format that a server accepts, and how the server counts tokens, as the client's handshake found."""

    model: str
    path: str
    ids: bool
    """Whether prompts are sent as token ids instead of text."""
    ignore_eos: bool
    usage_option: bool
    """Whether requests ask for token usage in the stream."""
    tokens_per_word: float = 1.0
    overhead: float = 0.0
    """The number of tokens that the server adds to a prompt, as with a chat template."""
    turn_overhead: float = 0.0
    """The number of tokens that the server adds for each further turn of a conversation."""
    notes: list[str] = field(default_factory=list)
    running_counts: bool = False
    """Whether requests ask for the token count so far with every chunk."""
    returns_ids: bool = False
    """Whether requests ask for the token ids of the response, which the conversation's next turn sends back."""


@dataclass(frozen=True)
class Provenance:
    """Where, and with what software, a point was measured."""

    slurm_bench: str
    job: str
    job_id: str
    slurm: Optional[str]
    nodes: list[str]
    drivers: list[str]
    images: dict[str, FoundImage]
    tools: dict[str, Optional[str]]
    commands: list[LaunchedProcess]
    engine: Optional[str] = None
    seed: Optional[int] = None
    dialect: Optional[Dialect] = None
    inherited_env: dict[str, str] = field(default_factory=dict)
    """The variables that may change a metric, and that servers outside a container got from the login shell or `setup`.
    """
    checkouts: dict[str, Checkout] = field(default_factory=dict)
    """The state of each path that the recipe mounts."""
    identity: Optional[Identity] = None
    """The identity of the weights, programs, mounts and cluster. None if the servers never became ready."""


@dataclass(frozen=True)
class Score:
    """The outcome of an accuracy evaluation. If there is no `score`, either `skipped` or `problem` is set."""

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
    """The content of result.json: one attempt at one point."""

    id: str
    attempt: int
    state: State
    simulated: bool
    error: Optional[Error] = None
    client: Optional[str] = None
    metrics: Metrics = field(default_factory=dict)
    ci95: dict[str, float] = field(default_factory=dict)
    """The half-width of each metric's 95% confidence interval."""
    repeats: list[Metrics] = field(default_factory=list)
    requests_by_rank: dict[str, dict[str, float]] = field(default_factory=dict)
    accuracy: Optional[Score] = None
    fakes: list[str] = field(default_factory=list)
    """The settings that made the servers' output wrong on purpose."""
    warnings: list[str] = field(default_factory=list)
    warning_codes: list[WarningCode] = field(default_factory=list)
    """The code of each of `warnings`, in the same order."""
    started_at: Optional[float] = None
    ended_at: Optional[float] = None
    provenance: Optional[Provenance] = None
    profile: Optional[ProfileSummary] = None
    overloaded: bool = False
    """True if the servers did not keep up with the load's rate. The latencies then meet no SLO."""
    disturbances: list[str] = field(default_factory=list)
    """The disturbances because of which the measurement was repeated."""
    gpus_held: Optional[int] = None
    bottleneck: Bottleneck = "unknown"
    judgement: Optional[Judgement] = None
    """The evidence for `bottleneck`. None if the point was not judged, or if its repeats disagree."""
    format: int = RESULT_FORMAT

    @property
    def caveats(self) -> list[Caveat]:
        return list(map(Caveat, self.warning_codes, self.warnings))

    def with_caveats(self, caveats: Iterable[Caveat]) -> "PointResult":
        """Return a copy with these warnings appended. A warning is never repeated."""
        unique = dict.fromkeys([*self.caveats, *caveats])
        return replace(self, warnings=[each.message for each in unique], warning_codes=[each.code for each in unique])


@dataclass(frozen=True)
class Progress:
    """The content of progress.json: what the job is doing now."""

    phase: str
    point: Optional[str] = None
    done: Optional[int] = None
    total: Optional[int] = None
    elapsed_s: Optional[float] = None
    last_lines: dict[str, str] = field(default_factory=dict)
    """The last log line of each process that is starting."""
    held_for: Optional[str] = None
    """The worker to inspect, while the nodes are held after a fault."""


@dataclass(frozen=True)
class Submitted:
    """The content of submitted.json, which is written once the job has been queued."""

    id: str
    submission: int
    time: float
    queue: Optional[str] = None
    """For a job outside Slurm's queue: the step of the user's allocation that runs it, or the local queue's lock file.
    """


@dataclass(frozen=True)
class JobEnd:
    """The content of end.json, written once the job's files are fetched. The cluster is not needed after that."""

    state: State
    id: Optional[str] = None
    slurm_state: Optional[str] = None
    error: Optional[Error] = None
    unfinished: list[str] = field(default_factory=list)
    held_s: Optional[float] = None
    """How long the job held its nodes, over all its starts. Runs of earlier releases do not have it."""
    time_s: Optional[dict[str, Optional[float]]] = None
    """Where the job's time went. It is kept here so that `status` need not read every job's events."""


@dataclass(frozen=True)
class CheckResult:
    """The result of one check of `doctor --deep`, or of prefetching one item. `ok` is None if nothing was checked."""

    name: str
    ok: Optional[bool]
    detail: str
    fix: str


def show(value: Any) -> str:
    """Format a value with three significant digits, or with its whole integer part. None is a dash, never 0."""
    if value is None:
        return "-"
    if isinstance(value, bool) or not isinstance(value, (int, float)):
        return str(value)
    return f"{value:,.0f}" if isinstance(value, int) or abs(value) >= 99.95 else f"{value:.3g}"
