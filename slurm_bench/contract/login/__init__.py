"""This module defines the requests that the login node serves, and their responses.

Each request takes one round trip and is safe to repeat. `node/login/operations.py` lists the handlers.
"""

import base64
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal, Optional

from slurm_bench.contract.identity import Dependencies, Identity
from slurm_bench.contract.login.mail import Mail
from slurm_bench.contract.manifest import JobRecord
from slurm_bench.contract.plan import SchedulerKind
from slurm_bench.contract.prefetch import Needs, Weights
from slurm_bench.contract.processes import Checkout, FoundTool, Image, ToolSearch
from slurm_bench.contract.results import CheckResult, Progress
from slurm_bench.contract.wire import Request, StoredAs

RESPONSE_MARK = b"\nslurm-bench-answer "
"""The marker that precedes a response over SSH. Any output before the marker is a login banner."""
RERUN_RACE = "Another copy of this run was rerun at the same moment. Run the command again."
RefusalCause = Literal["refused", "passing", "no_rsync", "dependency", "limit"]
"""Why a request was refused. `passing` means a busy controller, and `limit` a limit on the user's queued jobs."""


class Refusal(Exception):
    """Slurm or the login node refused a request."""

    def __init__(self, message: str, cause: RefusalCause = "refused") -> None:
        super().__init__(message)
        self.cause: RefusalCause = cause


@dataclass
class LoginResponse:
    """The envelope that comes back over SSH: a response in `value`, or a refusal in `problem` and `cause`."""

    value: Any = None
    problem: Optional[str] = None
    cause: RefusalCause = "refused"
    env: Optional[dict[str, str]] = None
    """The login shell's variables. Only the first reply has them, and later requests send them back."""


@dataclass(frozen=True)
class StoreFiles(Request[None]):
    """Write the files that the run's folder on the cluster does not have yet."""

    folder: str
    contents: dict[str, str]
    """Each file's content in base64, keyed by its path in the run."""
    record: Optional[str] = None
    """The path of the submission's record. Writing the record claims the submission's number."""
    links: dict[str, str] = field(default_factory=dict)
    """Links to create. Each key is a path in the run, and each value is the path of an uploaded file."""

    def conflicts_with(self, run_dir: Path) -> bool:
        """Return whether another copy of the run has already used this submission's number in that folder."""
        if not self.record or not (run_dir / self.record).exists():
            return False
        return (run_dir / self.record).read_bytes() != base64.b64decode(self.contents[self.record])


@dataclass(frozen=True)
class Uploaded:
    path: str
    size: int
    """The number of bytes that the cluster has so far."""


@dataclass(frozen=True)
class Upload(Request[Uploaded]):
    """Append a piece of a file, given in base64, to the cluster's cache. The file is named for its SHA-256."""

    workdir: str
    name: str
    size: int
    offset: int
    data: str


@dataclass(frozen=True)
class ProvidedTool:
    """The tool that was found or installed, or else the problem and how to fix it."""

    found: Optional[FoundTool]
    problem: str = ""
    fix: str = ""
    elsewhere: bool = False
    """True if only a node can find or install the tool, because the login node has another architecture."""


@dataclass(frozen=True)
class ProvideTools(Request[list[ProvidedTool]]):
    """Find or install routers and clients on the login node, which has network access and keeps no GPU waiting."""

    workdir: str
    searches: list[ToolSearch]


@dataclass(frozen=True)
class MissingNeeds:
    """The part of one `Needs` that is missing from the cluster's cache."""

    missing: Needs
    findings: list[CheckResult]
    """The results of checking the images and weights that do not need to be fetched."""


@dataclass(frozen=True)
class FindMissingNeeds(Request[list[MissingNeeds]]):
    """Find out what must be prefetched for each `Needs`."""

    workdir: str
    needs: list[Needs]
    secrets: dict[str, str]
    has_setup: bool
    """True if jobs run setup lines, which may give them a proxy or a token that the login shell does not have."""


@dataclass(frozen=True)
class FetchHere(Request[list[CheckResult]]):
    """Prefetch on the login node, instead of in a job."""

    workdir: str
    needs: list[Needs]
    secrets: dict[str, str]
    has_store: bool
    """True if the containers run on the login node, so that images can be pulled into its runtime's store."""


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
class SubmissionLocation:
    """Where a submission is, in terms that mean the same to every account."""

    remote_dir: Annotated[str, StoredAs("home")]
    """The absolute path of the run's folder on the cluster."""
    cluster: Optional[str]
    """Slurm's own name for the cluster."""
    user: str


@dataclass(frozen=True)
class Queued:
    """The outcome of a `Submit` request."""

    ids: dict[str, str]
    """The id of each queued job, keyed by the job's name."""
    problem: Optional[str] = None
    """The error that stopped the submission."""
    any_queued: bool = True
    """False only if it is certain that no job of the submission was queued."""
    at_limit: bool = False
    """True if the user's job limit was reached. Slurm accepts the other jobs once some have ended."""
    withdrawn: list[str] = field(default_factory=list)
    """The jobs that were cancelled before their turn came, and were never given to Slurm."""
    location: Optional[SubmissionLocation] = None
    warnings: list[str] = field(default_factory=list)
    """Problems that did not stop the submission."""


@dataclass(frozen=True)
class HeldAllocation:
    """An allocation that the user already holds, for `--here`."""

    state: str
    nodes: int
    gpus_per_node: int
    """The number of GPUs on the node that has the fewest."""


@dataclass(frozen=True)
class DescribeAllocation(Request[HeldAllocation]):
    id: str


@dataclass(frozen=True)
class Submit(Request[Queued]):
    """Store a submission's files on the cluster, and queue its jobs."""

    store: StoreFiles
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
    """The submission's number in the run."""
    has_begun: bool = False
    """True if some of the submission's jobs are known to have been queued, so that it must not be rolled back."""
    earlier_cancels: list[str] = field(default_factory=list)
    """The run's cancel marks from before this submission began. Any other mark withdraws the submission."""
    mail: Optional[Mail] = None


@dataclass(frozen=True)
class ScriptCheck:
    """Whether Slurm would accept a job script, and what sbatch printed."""

    accepted: bool
    text: str


@dataclass(frozen=True)
class TryScripts(Request[list[ScriptCheck]]):
    """Check job scripts with `sbatch --test-only`."""

    scripts: list[str]
    script_options: list[str]
    """The names of the options that the scripts set."""


@dataclass
class JobState:
    """What the scheduler and the job's folder currently show about a job."""

    state: str
    """Slurm's name for the state, or GONE or UNSUBMITTED."""
    id: Optional[str] = None
    reason: Optional[str] = None
    code: int = 0
    signal: int = 0
    nodes: str = ""
    left_queue: bool = False
    """True if the job has left the queue, and only Slurm's accounting still knows it."""
    progress: Optional[Progress] = None
    events_bytes: int = 0
    """The size of the job's events.jsonl. A change shows that there is something new to fetch."""
    remote_dir_is_gone: bool = False
    """True if the run's folder is no longer where the job was submitted."""
    is_stored: bool = False
    """True if the job is UNSUBMITTED, but its script is on the cluster."""
    elapsed_s: Optional[float] = None
    """How long the job has held its nodes since its latest start, if Slurm says."""
    restarts: Optional[int] = None
    """How often the job has been requeued, if Slurm says."""
    expected_start: Optional[float] = None
    """For a pending job: the Unix time at which Slurm expects to start it, if it has an estimate."""


@dataclass(frozen=True)
class JobRef:
    """What the login node needs in order to find a job."""

    name: str
    remote_dir: str
    scheduler: SchedulerKind
    has_ended: bool = False
    """Whether this copy of the run has recorded the job's end."""
    earlier_cancels: Optional[list[str]] = None
    """`Submit.earlier_cancels` for a job that may not have been submitted yet, and None for any other job."""


@dataclass(frozen=True)
class Query(Request[dict[str, JobState]]):
    """Get the state of each job, keyed by the job's name."""

    jobs: list[JobRef]


@dataclass(frozen=True)
class Cancel(Request[dict[str, JobState]]):
    """Cancel jobs. The response holds those that are still queued or running, or whose sbatch has not returned."""

    jobs: list[JobRef]
    mark: Optional[str] = None
    """The name of a new cancel mark, if the whole run is cancelled. It withdraws every submission that has begun."""


@dataclass(frozen=True)
class RecordListing:
    """The rerun records, cancel marks and job folders that a run's folder on the cluster holds."""

    reruns: dict[str, str]
    """The SHA-256 of each undamaged rerun record, keyed by its path in the run."""
    cancels: list[str]
    job_folders: list[str]


@dataclass(frozen=True)
class ListRecords(Request[RecordListing]):
    """List what any copy of the run has submitted or cancelled in the run's folder on the cluster."""

    folder: str


@dataclass(frozen=True)
class FoundRun:
    cluster: Optional[str]
    """Slurm's name for the cluster that responded."""
    access: Literal["own", "readable", "unreadable", "missing"]


@dataclass(frozen=True)
class FindRun(Request[FoundRun]):
    """Check whether `folder` holds the run with this `uid`, and what access the user has to it."""

    folder: str
    uid: str


@dataclass(frozen=True)
class Remove(Request[Optional[list[str]]]):
    """Delete a run's files from its folder. The response lists what was kept, or is None if the run is not there."""

    folder: str
    uid: str


@dataclass(frozen=True)
class ReadCheckouts(Request[dict[str, Optional[Checkout]]]):
    paths: list[str]


@dataclass(frozen=True)
class Revision:
    """The commit that a branch of a Hugging Face repository points to, on the Hub and in the cluster's cache."""

    on_hub: Optional[str]
    """None if Hugging Face cannot be reached, or must not be contacted."""
    cached: Optional[str]


@dataclass(frozen=True)
class ResolveRevisions(Request[list[Revision]]):
    workdir: str
    weights: list[Weights]
    secrets: dict[str, str]


@dataclass(frozen=True)
class IdentityQuery:
    """One set of dependencies whose identity the login node is to read."""

    dependencies: Dependencies
    setup_env: dict[str, str]
    """The changes that the setup lines made to the lookup variables in an earlier job."""


@dataclass(frozen=True)
class Identities:
    cluster: Optional[str]
    servers: list[Identity]
    """One identity for each of `ReadIdentities.questions`, in the same order."""
    image_ids: dict[str, Optional[str]]


@dataclass(frozen=True)
class ReadIdentities(Request[Identities]):
    """Identify what a job would load if it started now, as far as the login node can see."""

    workdir: str
    is_local: bool
    questions: list[IdentityQuery]
    images: list[Image]
    secrets: dict[str, str]


@dataclass(frozen=True)
class OwnImage:
    """Where the user has built or loaded an image under a tag, which then runs in place of the registry's image."""

    id: Optional[str]
    """The id of that image in the login node's store, if the store has one."""
    nodes: list[str]
    """The nodes on which a job has found such an image."""


@dataclass(frozen=True)
class FindOwnImages(Request[list[OwnImage]]):
    workdir: str
    images: list[Image]


@dataclass(frozen=True)
class ReadPart(Request[str]):
    """Read up to `size` bytes of a file from the offset `start`. The response is zlib-compressed, in base64."""

    path: str
    start: int
    size: int


@dataclass(frozen=True)
class StepCommand(Request[list[str]]):
    """Get the srun prefix that runs a command on a node of a running job, from any shell on the login node."""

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
    """List the files below a folder, without hidden ones. In a run's folder, only what a fetch brings is listed."""

    folder: str


@dataclass(frozen=True)
class Checksums(Request[dict[str, str]]):
    """Get the SHA-256 of each named file that exists."""

    folder: str
    names: list[str]


@dataclass(frozen=True)
class ExecRsync(Request[None]):
    """Replace the remote process with rsync. After the response, the SSH channel carries rsync's protocol."""

    folder: str
    argv: list[str]


@dataclass(frozen=True)
class CommandOutput:
    """A command's output, or its error message if it failed."""

    ok: bool
    text: str


@dataclass(frozen=True)
class Workdir:
    """The resolved path of the workdir, and either its free space or why it cannot be used."""

    path: str
    problem: Optional[str] = None
    free_bytes: int = 0


@dataclass(frozen=True)
class NodeKind:
    """The nodes of a partition that are alike. The usable CPUs and memory exclude what the site reserves for itself."""

    partition: str
    architecture: Optional[str]
    """As `uname -m` prints it. None for nodes that have never been up."""
    cpus: int
    memory_mb: int
    usable_cpus: int
    usable_memory_mb: int


@dataclass(frozen=True)
class LoginNode:
    """What a `Survey` found on the login node."""

    host: str
    workdir: Workdir
    python: CommandOutput
    slurm: CommandOutput
    sinfo: CommandOutput
    accounts: CommandOutput
    pyxis: bool
    programs: dict[str, Optional[str]]
    """The path of each requested program, or None if it is not on PATH."""
    paths: dict[str, bool]
    """Whether each requested path exists."""
    sudo: Optional[CommandOutput] = None
    node_kinds: list[NodeKind] = field(default_factory=list)


@dataclass(frozen=True)
class SurveyLoginNode(Request[LoginNode]):
    """Collect the facts about the login node and Slurm that `init` and `doctor` need."""

    workdir: str
    python: str
    programs: list[str]
    paths: list[str]
    with_sudo: Optional[str] = None
    """A program that jobs are to run with sudo."""
