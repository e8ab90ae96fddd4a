"""What is asked of the login node, and its answers. Each request is one round trip, and safe to repeat."""

import base64
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal, Optional

from slurm_bench.contract.identity import Dependencies, Identity
from slurm_bench.contract.manifest import JobRecord
from slurm_bench.contract.plan import SchedulerKind
from slurm_bench.contract.prefetch import Needs, Weights
from slurm_bench.contract.processes import Checkout, FoundTool, Image, ToolSearch
from slurm_bench.contract.results import Finding, Progress
from slurm_bench.contract.wire import Request, StoredAs

ANSWER_MARK = b"\nslurm-bench-answer "
"""Over SSH, whatever comes before it is a banner."""
RERUN_RACE = "Another copy of this run was rerun at the same moment. Run the command again."
Cause = Literal["refused", "passing", "no_rsync", "dependency", "limit"]


class Refusal(Exception):
    """Slurm or the login node said no. The cause `passing` is for a controller that is only busy."""

    def __init__(self, message: str, cause: Cause = "refused") -> None:
        super().__init__(message)
        self.cause: Cause = cause


@dataclass
class Reply:
    """What comes back over SSH: a request's answer, or a refusal."""

    value: Any = None
    problem: Optional[str] = None
    cause: Cause = "refused"
    env: Optional[dict[str, str]] = None


@dataclass(frozen=True)
class Store(Request[None]):
    """Write the files, given in base64, that the run's folder does not have yet."""

    folder: str
    contents: dict[str, str]
    record: Optional[str] = None
    """The file that claims this submission's number."""
    links: dict[str, str] = field(default_factory=dict)
    """The run's names for files that were uploaded."""

    def conflicts_with(self, run_dir: Path) -> bool:
        """Return whether another copy of the run has already used this submission's number in that folder."""
        if not self.record or not (run_dir / self.record).exists():
            return False
        return (run_dir / self.record).read_bytes() != base64.b64decode(self.contents[self.record])


@dataclass(frozen=True)
class Uploaded:
    path: str
    size: int
    """How much of it is there."""


@dataclass(frozen=True)
class Upload(Request[Uploaded]):
    """A piece of a file for the cache, in base64. The file is named for its SHA-256."""

    workdir: str
    name: str
    size: int
    offset: int
    data: str


@dataclass(frozen=True)
class Provided:
    found: Optional[FoundTool]
    problem: str = ""
    fix: str = ""
    elsewhere: bool = False
    """Only a node can find or install it, as the login node has another architecture."""


@dataclass(frozen=True)
class Provide(Request[list[Provided]]):
    """Find or install routers and clients here, where there is a network and no GPU is waiting."""

    workdir: str
    searches: list[ToolSearch]


@dataclass(frozen=True)
class Lack:
    missing: Needs
    findings: list[Finding]
    """About the rest."""


@dataclass(frozen=True)
class FindLacks(Request[list[Lack]]):
    workdir: str
    needs: list[Needs]
    secrets: dict[str, str]
    has_setup: bool
    """A job may then have a proxy or a token that the login shell has not."""


@dataclass(frozen=True)
class FetchHere(Request[list[Finding]]):
    """Prefetch on the login node itself."""

    workdir: str
    needs: list[Needs]
    secrets: dict[str, str]
    has_store: bool
    """The login node is where the containers run."""


@dataclass(frozen=True)
class QueueEntry:
    """A job that is to be queued."""

    record: JobRecord
    command: list[str]
    """The sbatch command."""
    exclude_instead: Optional[str]
    """The nodes to exclude instead of the script's, if Slurm finds too few nodes without the avoided ones."""
    waits_for: Optional[str] = None
    """The name of the prefetch job that must succeed first."""

    @property
    def name(self) -> str:
        return self.record.name


@dataclass(frozen=True)
class Location:
    """Where a submission is, in terms that mean the same to every account."""

    remote_dir: Annotated[str, StoredAs("home")]
    """The absolute path of the run's folder on the cluster."""
    cluster: Optional[str]
    """Slurm's own name for the cluster."""
    user: str


@dataclass(frozen=True)
class Queued:
    ids: dict[str, str]
    problem: Optional[str] = None
    """What stopped the submission."""
    any_queued: bool = True
    at_limit: bool = False
    """Slurm takes the rest once some of the user's jobs have ended."""
    withdrawn: list[str] = field(default_factory=list)
    """The jobs that were cancelled before their turn came, and were never given to Slurm."""
    location: Optional[Location] = None


@dataclass(frozen=True)
class HeldAllocation:
    state: str
    nodes: int
    gpus_per_node: int
    """On the node that has the fewest."""


@dataclass(frozen=True)
class DescribeAllocation(Request[HeldAllocation]):
    id: str


@dataclass(frozen=True)
class Submit(Request[Queued]):
    store: Store
    workdir: str
    jobs: list[QueueEntry]
    secrets: dict[str, str]
    max_parallel: Optional[int]
    scheduler: SchedulerKind
    allocation: Optional[str] = None
    """With `--here`: the id of the user's allocation."""
    node_command: list[str] = field(default_factory=list)
    """The command that runs the archive of the nodes' code, from the run's folder."""
    number: int = 1
    has_begun: bool = False
    """Some jobs of the submission are known to have been queued, so it is never taken back."""
    earlier_cancels: list[str] = field(default_factory=list)
    """The run's cancel marks from before this submission began. Any other mark withdraws it."""


@dataclass(frozen=True)
class Verdict:
    accepted: bool
    text: str


@dataclass(frozen=True)
class TryScripts(Request[list[Verdict]]):
    """`sbatch --test-only`."""

    scripts: list[str]
    script_options: list[str]
    """The names of the options that the scripts set."""


@dataclass
class JobState:
    """As Slurm names it, or GONE or UNSUBMITTED."""

    state: str
    id: Optional[str] = None
    reason: Optional[str] = None
    code: int = 0
    signal: int = 0
    nodes: str = ""
    left_queue: bool = False
    """It is known from accounting alone."""
    progress: Optional[Progress] = None
    written: int = 0
    """The size of its events, which tells when there is something to fetch."""
    remote_dir_is_gone: bool = False
    """The run's folder is not where the job was submitted."""
    is_stored: bool = False
    """It is UNSUBMITTED, and the cluster has its script."""


@dataclass(frozen=True)
class JobRef:
    name: str
    remote_dir: str
    scheduler: SchedulerKind
    has_ended: bool = False
    """Whether this copy of the run has recorded the job's end."""
    earlier_cancels: Optional[list[str]] = None
    """For a job that may not have been submitted yet: the same as in its `Submit`. None for any other job."""


@dataclass(frozen=True)
class Query(Request[dict[str, JobState]]):
    jobs: list[JobRef]


@dataclass(frozen=True)
class Cancel(Request[dict[str, JobState]]):
    """The response holds the jobs that are still queued or running, and those whose sbatch has not returned."""

    jobs: list[JobRef]
    mark: Optional[str] = None
    """Given when the whole run is cancelled. The mark withdraws every submission that has begun."""


@dataclass(frozen=True)
class Records:
    reruns: dict[str, str]
    """The file of each rerun that is whole, and its SHA-256."""
    cancels: list[str]
    job_folders: list[str]


@dataclass(frozen=True)
class ListRecords(Request[Records]):
    """What any copy of the run has submitted to its folder on the cluster, or cancelled there."""

    folder: str


@dataclass(frozen=True)
class FoundRun:
    cluster: Optional[str]
    """Slurm's own name for the cluster that answered."""
    access: Literal["own", "readable", "unreadable", "missing"]


@dataclass(frozen=True)
class FindRun(Request[FoundRun]):
    folder: str
    uid: str


@dataclass(frozen=True)
class Remove(Request[Optional[list[str]]]):
    """Delete a run's files from its folder. The answer lists what was kept, and is None if the run is not there."""

    folder: str
    uid: str


@dataclass(frozen=True)
class ReadCheckouts(Request[dict[str, Optional[Checkout]]]):
    paths: list[str]


@dataclass(frozen=True)
class Revision:
    """The commit that a branch stands for."""

    on_hub: Optional[str]
    """None if Hugging Face may not or cannot be asked."""
    cached: Optional[str]


@dataclass(frozen=True)
class ResolveRevisions(Request[list[Revision]]):
    workdir: str
    weights: list[Weights]
    secrets: dict[str, str]


@dataclass(frozen=True)
class IdentityQuestion:
    dependencies: Dependencies
    setup_env: dict[str, str]
    """What the setup lines did to the lookup variables in an earlier job."""


@dataclass(frozen=True)
class Identities:
    cluster: Optional[str]
    servers: list[Identity]
    """One for each question."""
    image_ids: dict[str, Optional[str]]


@dataclass(frozen=True)
class ReadIdentities(Request[Identities]):
    """What a job that started now would load, as far as the login node can see it."""

    workdir: str
    is_local: bool
    questions: list[IdentityQuestion]
    images: list[Image]
    secrets: dict[str, str]


@dataclass(frozen=True)
class OwnImage:
    id: Optional[str]
    """The id of the image that the user built or loaded under the tag in the login node's store, if there is one."""
    nodes: list[str]
    """The nodes on which a job has found such an image."""


@dataclass(frozen=True)
class FindOwnImages(Request[list[OwnImage]]):
    workdir: str
    images: list[Image]


@dataclass(frozen=True)
class ReadPart(Request[str]):
    """Up to `size` bytes of a file from the offset `start`, compressed with zlib and encoded in base64."""

    path: str
    start: int
    size: int


@dataclass(frozen=True)
class StepCommand(Request[list[str]]):
    """What runs a command on a node of a running job, from any shell on the login node."""

    job_id: str
    node: str
    terminal: bool


@dataclass(frozen=True)
class ListedFile:
    name: str
    size: int
    modified_ns: int


@dataclass(frozen=True)
class Listing:
    path: str
    files: list[ListedFile]


@dataclass(frozen=True)
class ListFiles(Request[Listing]):
    folder: str


@dataclass(frozen=True)
class Checksums(Request[dict[str, str]]):
    """The SHA-256 of each of these files that exists."""

    folder: str
    names: list[str]


@dataclass(frozen=True)
class BecomeRsync(Request[None]):
    """After its answer, the channel belongs to rsync."""

    folder: str
    argv: list[str]


@dataclass(frozen=True)
class Said:
    """What a command printed, or its complaint if it failed."""

    ok: bool
    text: str


@dataclass(frozen=True)
class Workdir:
    path: str
    problem: Optional[str] = None
    free_bytes: int = 0


@dataclass(frozen=True)
class LoginNode:
    host: str
    workdir: Workdir
    python: Said
    slurm: Said
    sinfo: Said
    accounts: Said
    pyxis: bool
    programs: dict[str, Optional[str]]
    paths: dict[str, bool]
    sudo: Optional[Said] = None


@dataclass(frozen=True)
class Survey(Request[LoginNode]):
    """What `init` and `doctor` want to know."""

    workdir: str
    python: str
    programs: list[str]
    paths: list[str]
    with_sudo: Optional[str] = None
    """A program that jobs are to run with sudo."""
