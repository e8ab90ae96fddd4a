"""How to read a program: its logs and its metrics. Each engine says this of itself, and it travels in the plan."""

from dataclasses import dataclass, field
from typing import Optional

from slurm_bench.contract.results import ErrorKind


@dataclass(frozen=True)
class Signature:
    """A line of a log, and the kind of fault that it shows."""

    kind: ErrorKind
    pattern: str
    hint: Optional[str] = None
    blames_node: bool = False
    echo: bool = False
    """The line follows from another process's death as readily as from a fault of its own."""
    port_in_use: bool = False
    vague: bool = False
    """It is a fault of the program's own, and another line may say why."""
    ends: bool = False
    """The program does not outlive it, whatever its other processes go on to print."""
    transfer: bool = False
    """A KV transfer failed, which fails a request and not the program."""
    exit_code: Optional[int] = None
    """It is a cause only of a program that exits so."""


@dataclass(frozen=True)
class PrometheusSeries:
    """A Prometheus series, and the figure that it adds to."""

    metric: str
    name: str
    scale: float = 1
    labels: dict[str, str] = field(default_factory=dict)
    """Only the samples that have these labels count."""
    old_name: Optional[str] = None


@dataclass(frozen=True)
class CacheInfo:
    """A series whose labels give the size of the KV cache, and the names of those labels."""

    name: str
    tokens: str
    """One rank's tokens."""
    blocks: str
    """The blocks of all ranks, in releases without `tokens`."""
    block_size: str


@dataclass(frozen=True)
class LoadReport:
    """A JSON page with the load of the moment. Each field holds the key, in one rank, of that figure."""

    ranks: str
    """The key of the list of ranks."""
    running: str
    queued: list[str]
    """Dotted keys, which are summed."""
    kv_use: str


@dataclass(frozen=True)
class MetricNames:
    gauges: list[PrometheusSeries] = field(default_factory=list)
    counters: list[PrometheusSeries] = field(default_factory=list)
    rank_label: str = ""
    """The label that tells the DP ranks apart."""
    unlisted_zeros: list[str] = field(default_factory=list)
    """The figures whose counters appear only once they have counted."""
    cache_info: Optional[CacheInfo] = None
    load_report: Optional[LoadReport] = None
    counters_lag: bool = False
    """Its counters are renewed only every few seconds, so they cannot be held against a client's own counts."""


@dataclass(frozen=True)
class Diagnostics:
    signatures: list[Signature] = field(default_factory=list)
    fatal: list[str] = field(default_factory=list)
    """The program is lost once it prints one of these, though its main process may linger for minutes."""
    does_not_fit: list[str] = field(default_factory=list)
    """Its answers to a request that is within the context length, and larger than the KV cache."""
    metric_names: list[MetricNames] = field(default_factory=list)
    """The first that a page has is used."""
    compiling: list[str] = field(default_factory=list)
    """It prints one of these when it compiles a kernel, which holds up the requests that are running."""

    def __add__(self, other: "Diagnostics") -> "Diagnostics":
        return Diagnostics(
            self.signatures + other.signatures,
            self.fatal + other.fatal,
            self.does_not_fit + other.does_not_fit,
            self.metric_names + other.metric_names,
            self.compiling + other.compiling,
        )


LARGER_CACHE = (
    "Enlarge the KV cache (mem-fraction-static, gpu-memory-utilization, or a flag that fixes its size), "
    "lower the context length, or use more GPUs."
)
KILLED = "SIGKILL most often means that the host ran out of memory. Raise the cluster's memory_gb_per_gpu."
GPU_IS_TAKEN = "Something else holds memory on the GPUs. See the job's diagnostics, or set `exclusive: true`."
