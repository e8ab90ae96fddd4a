"""This module describes how to interpret a program's logs and Prometheus metrics.

Each engine and router supplies its `Diagnostics`. They are stored in the plan, so the supervisor needs to know no
engine.
"""

from dataclasses import dataclass, field
from typing import Literal, Optional

from slurm_bench.contract.memory.logged import MemoryPatterns
from slurm_bench.contract.results import ErrorKind


@dataclass(frozen=True)
class Signature:
    """A log pattern, and the kind of fault that a matching line shows."""

    kind: ErrorKind
    pattern: str
    hint: Optional[str] = None
    """Advice for the user, in place of the default advice for `kind`."""
    blames_node: bool = False
    """True if the line is evidence against the node, so that a rerun avoids the node."""
    echo: bool = False
    """True if the line may be only a consequence of another process's death."""
    port_in_use: bool = False
    vague: bool = False
    """True if the line shows that this program failed, but another line may give the reason."""
    ends: bool = False
    """True if the program does not survive the error, whatever its other processes print afterwards."""
    transfer: bool = False
    """True for a failed KV transfer, which fails a request but not the program."""
    exit_code: Optional[int] = None
    """If given, the line counts as a cause only if the program exits with this code."""


@dataclass(frozen=True)
class PrometheusSeries:
    """A Prometheus series called `name`, whose values are multiplied by `scale` and added to our `metric`."""

    metric: str
    name: str
    scale: float = 1
    labels: dict[str, str] = field(default_factory=dict)
    """Only the samples that have these labels count."""
    old_name: Optional[str] = None
    """The name of the series in earlier releases of the engine."""


def stage_series(stage: str, histogram: str, /, **labels: str) -> list[PrometheusSeries]:
    """Return the counters `STAGE_s` and `STAGE_count`, from a histogram of requests' seconds in a stage."""
    return [
        PrometheusSeries(f"{stage}_s", f"{histogram}_sum", labels=labels),
        PrometheusSeries(f"{stage}_count", f"{histogram}_count", labels=labels),
    ]


@dataclass(frozen=True)
class CacheInfo:
    """A series whose labels give the size of the KV cache, and the names of those labels."""

    name: str
    tokens: str
    """The label that holds one rank's capacity in tokens."""
    blocks: str
    """The label that holds the number of blocks of all ranks. It is used in releases without the `tokens` label."""
    block_size: str


@dataclass(frozen=True)
class LoadReport:
    """The layout of an engine's JSON page that reports its current load.

    `running`, `queued` and `kv_use` are the keys of those metrics in one rank's entry.
    """

    ranks: str
    """The key of the list of ranks."""
    running: str
    queued: list[str]
    """Dotted keys, whose values are summed."""
    kv_use: str
    optional: dict[str, str] = field(default_factory=dict)
    """Our metric for each dotted key that only some releases or roles have."""


@dataclass(frozen=True)
class LimitFlags:
    """The engine's flags that lift a bottleneck, as a recipe's `args` spell them. `explain` names them."""

    batch_limit: str = ""
    batch_limit_is_per_rank: bool = True
    """False if the engine divides `batch_limit` among its DP ranks."""
    token_budget: str = ""
    """The most prompt tokens that one step computes."""
    memory_share: str = ""
    kv_dtype: str = ""
    fp8: str = "fp8"
    """The value of `kv_dtype` for an FP8 cache."""
    kv_sizes: list[str] = field(default_factory=list)
    """The flags that fix the KV cache's size, whatever `memory_share` is."""
    speculation: str = ""


@dataclass(frozen=True)
class MetricNames:
    """The names under which an engine exposes its metrics."""

    gauges: list[PrometheusSeries] = field(default_factory=list)
    counters: list[PrometheusSeries] = field(default_factory=list)
    rank_label: str = ""
    """The Prometheus label that identifies the DP rank."""
    unlisted_zeros: list[str] = field(default_factory=list)
    """The metrics whose counters are missing from the page until they are first incremented."""
    cache_info: Optional[CacheInfo] = None
    load_report: Optional[LoadReport] = None
    counters_lag: bool = False
    """True if the counters are updated only every few seconds, so they cannot be checked against a client's counts."""
    flags: LimitFlags = field(default_factory=LimitFlags)


StartupStep = Literal["weights", "compile", "graph_capture"]


@dataclass(frozen=True)
class StepTiming:
    """A log line that an engine prints as a step of its start ends. The pattern's one group holds the seconds."""

    step: StartupStep
    pattern: str


@dataclass(frozen=True)
class Diagnostics:
    """The log patterns and metric names of one program, or of several that were added together."""

    signatures: list[Signature] = field(default_factory=list)
    fatal: list[str] = field(default_factory=list)
    """Log patterns after which the program cannot recover, though its main process may linger for minutes."""
    does_not_fit: list[str] = field(default_factory=list)
    """Patterns of the error response to a request that is within the context length but larger than the KV cache."""
    metric_names: list[MetricNames] = field(default_factory=list)
    """Alternative sets of names. The first set that is found on a metrics page is used."""
    compiling: list[str] = field(default_factory=list)
    """Log patterns that show that the program is compiling a kernel, which delays the running requests."""
    memory: list[MemoryPatterns] = field(default_factory=list)
    """Alternative sets of patterns for the memory that a worker logs. The first set that finds KV tokens is used."""
    timings: list[StepTiming] = field(default_factory=list)
    """The log lines in which a worker says how long the steps of its start took."""

    def __add__(self, other: "Diagnostics") -> "Diagnostics":
        return Diagnostics(
            self.signatures + other.signatures,
            self.fatal + other.fatal,
            self.does_not_fit + other.does_not_fit,
            self.metric_names + other.metric_names,
            self.compiling + other.compiling,
            self.memory + other.memory,
            self.timings + other.timings,
        )


# Hints that several signatures share.
LARGER_CACHE = (
    "Enlarge the KV cache (mem-fraction-static, gpu-memory-utilization, or a flag that fixes its size), "
    "lower the context length, or use more GPUs."
)
KILLED = (
    "The log does not say who sent SIGKILL. It is often the kernel's OOM killer: if `dmesg` or `sacct` shows that, "
    "raise the cluster's memory_gb_per_gpu."
)
GPU_IS_TAKEN = "Something else holds memory on the GPUs. See the job's diagnostics, or set `exclusive: true`."
