"""This module defines the format of manifest.json, and of the record of each rerun in reruns/.

Both files hold a `SubmissionRecord`, and manifest.json also holds the fields of `Manifest`. A record is written once
and never changed. `run/store/migration.py` brings the records of earlier formats into this one as they are read.

Specs, such as a deployment or a load, are stored as a recipe spells them, without the fields that have their default.
"""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, Optional, Union

from slurm_bench.contract.ids import stored_concurrency
from slurm_bench.contract.wire import StoredAs

FORMAT = 6
StoredSpec = dict[str, Any]


@dataclass(frozen=True)
class StoredWork:
    """What a stored point and a stored search have in common."""

    id: str
    digest: str
    variant: Optional[str]
    label: str
    load: StoredSpec
    accuracy: Optional[StoredSpec]
    timeouts: StoredSpec
    gpus: dict[str, int]
    swept: dict[str, Any]
    derived: dict[str, int]
    """The settings that were sized for the whole sweep, each with the concurrency that it was sized for."""
    parent: Optional[str]
    """The id of the point or search that `rerun --set` made this one from."""
    defaults: int
    """The index in `Defaults.work` of the defaults for this work item's specs."""
    deployment_digest: Annotated[str, StoredAs("servers")]
    """The key of the deployment in `SubmissionRecord.deployments`."""
    profile: Optional[StoredSpec] = None
    full_label: str = ""
    """If `label` was shortened: the label with every setting's name and value."""
    label_key: str = ""
    """If `label` was shortened: a sentence that says how to read it."""

    @property
    def concurrency(self) -> int:
        return stored_concurrency(self.load)


@dataclass(frozen=True)
class StoredPoint(StoredWork):
    """One deployment under one load."""

    search_id: Optional[str] = None
    """For a trial: the search that chose this point. Trials are listed in search.json, and not in any record."""
    kind: Literal["point"] = "point"


@dataclass(frozen=True)
class StoredSearch(StoredWork):
    """A search of one deployment. Its `load` is the one at its upper bound."""

    search: StoredSpec = field(default_factory=dict)
    sizes: dict[str, str] = field(default_factory=dict)
    """The expressions for `requests` and `warmup`, where these depend on the concurrency."""
    series: str = ""
    """The name with which the ids of the search's trials begin."""
    kind: Literal["search"] = "search"


@dataclass(frozen=True)
class Defaults:
    """The defaults that the specs had at submission, so that a later release's defaults change no rerun."""

    cluster: StoredSpec
    deployments: dict[str, StoredSpec]
    work: Annotated[list[dict[str, StoredSpec]], StoredAs("points")]


@dataclass(frozen=True)
class JobRecord:
    name: str
    nodes: int
    gpus: int
    attempts: dict[str, int]
    """The ids of the job's points and searches, each with the number of the attempt that the job makes."""
    prepares: Optional[list[str]] = None
    """For a prefetch job: the names of the jobs that wait for it."""
    resource_key: str = ""
    """Jobs that ask Slurm for the same resources have the same key."""
    sbatch_options: list[str] = field(default_factory=list)
    """The names of the options that the job's script sets."""
    gpus_held: Optional[int] = None
    """The GPUs that the job asks the scheduler for. Runs of earlier releases do not have it."""

    @property
    def is_prefetch(self) -> bool:
        return self.prepares is not None


@dataclass(frozen=True)
class InboxRecord:
    """Points that `Endpoint.measure` gave to a `serve` job that was already running."""

    job: str
    attempts: dict[str, int]


@dataclass(frozen=True)
class Submitter:
    slurm_bench: str
    python: str
    host: str
    account: Optional[str] = None
    """A hash that tells accounts apart. Formats before 6 do not have it."""


@dataclass(frozen=True)
class SubmissionRecord:
    """The first submission of a run, or a rerun."""

    number: int
    created: float
    cluster: StoredSpec
    simulated: bool
    deployments: dict[str, StoredSpec]
    defaults: Defaults
    jobs: list[JobRecord]
    work: Annotated[list[Union[StoredPoint, StoredSearch]], StoredAs("points")]
    remote_dir: Annotated[str, StoredAs("home")]
    """The run's folder on the cluster, as the cluster file spells it."""
    submitter: Annotated[Submitter, StoredAs("provenance")]
    pins: dict[str, str] = field(default_factory=dict)
    """Each image tag, with the digest that it resolved to."""
    revisions: dict[str, str] = field(default_factory=dict)
    """Each Hugging Face repository, with the commit that `main` resolved to."""
    secrets: list[str] = field(default_factory=list)
    """The names of the secrets that the jobs were given."""
    needs_api_key: Annotated[bool, StoredAs("protected")] = False
    max_parallel: Optional[int] = None
    fail_fast: bool = False
    hold_s: Optional[float] = None
    allocation: Optional[str] = None
    """With `--here`: the id of the user's allocation."""
    reused: dict[str, str] = field(default_factory=dict)
    """Each point that was taken over from another run, with the folder that its result was copied from."""
    is_retry: Annotated[bool, StoredAs("retry")] = False
    avoided_nodes: Annotated[list[str], StoredAs("avoids")] = field(default_factory=list)
    settings: dict[str, Any] = field(default_factory=dict)
    """For a rerun: what `--set` gave."""
    earlier_cancels: list[str] = field(default_factory=list)
    """The run's cancel marks from before this submission. Any other mark withdraws the submission."""
    inbox: Optional[InboxRecord] = None
    format: int = FORMAT


@dataclass(frozen=True)
class RecordOutline:
    """The fields of a `SubmissionRecord` that say which files belong to it. Every format has had them."""

    number: int
    jobs: list[JobRecord]
    format: int = 1
    fail_fast: bool = False
    reused: dict[str, str] = field(default_factory=dict)
    inbox: Optional[InboxRecord] = None


@dataclass(frozen=True)
class Manifest:
    """The properties of the whole run, which no rerun changes."""

    name: str
    uid: str
    benchmark: str
    created: float
    simulated: bool
    retries: int = 0
    pack: bool = False
    fingerprint: str = ""
    """A hash of the first submission, by which the same command finds the run again after an interruption."""
    arguments: Optional[list[str]] = None
    """The arguments with which `slurm-bench submit` plans the same run. None if a program built the benchmark."""
