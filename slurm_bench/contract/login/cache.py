"""Define the request that lists or prunes a cluster's cache, and its response."""

from dataclasses import dataclass
from typing import Literal, Optional

from slurm_bench.contract.wire import Request

CacheKind = Literal["weights", "image", "kernels", "tool", "data_set"]


@dataclass(frozen=True)
class CacheEntry:
    """One model, image, JIT cache, tool or data set in a cluster's cache.

    Example:
        sum(entry.bytes for entry in cluster.cache().entries if entry.kind == "image")
    """

    kind: CacheKind
    """What the entry is. `kernels` is the JIT cache of one image on one GPU type."""
    name: str
    """The name of the model or image, or else of the entry's file or folder."""
    path: str
    """The entry's path on the cluster."""
    bytes: int
    """The total size of the entry's files."""
    last_used: float
    """The Unix time at which a submission or a job last used the entry."""
    removed: bool = False
    """Whether this call has deleted the entry."""
    kept_because: Optional[str] = None
    """The reason why pruning kept the entry although it is old enough."""


@dataclass(frozen=True)
class CacheListing:
    """The contents of a cluster's cache.

    Example:
        [entry.name for entry in cluster.cache(prune="30d").entries if entry.removed]
    """

    folder: str
    """The cache's path on the cluster."""
    entries: list[CacheEntry]
    """The entries, the largest first."""
    free_bytes: int
    """The free space of the cache's file system, after any pruning."""


@dataclass(frozen=True)
class ListCache(Request[CacheListing]):
    """List the workdir's cache. With `prune_s`, also delete the entries that have been unused for that long."""

    workdir: str
    prune_s: Optional[float]
    named_paths: list[str]
    """The paths that the cluster file names. An entry that holds one of them is kept."""
