"""This module describes a deployment as a graph of processes. Any string in these classes may hold placeholders."""

from dataclasses import dataclass, field
from typing import Literal, Optional, get_args

from slurm_bench.contract import placeholders
from slurm_bench.contract.profiling import Capture

ROUTER = "router-0"
"""The name of a deployment's first router, which is its only one unless the recipe asks for several front ends."""
SETUP_SCRIPT = "setup.sh"
"""The file, among a process's `files`, that holds the recipe's setup lines."""
SETUP_EXPORTS = ".variables-setup"
"""The file in a process's folder that holds the variables that the setup lines exported."""
RECIPE_FILES = "files/"
"""The prefix of the names, among a process's `files`, of the files that the recipe supplies."""
PACKAGE_RECORD = "package.json"
"""The file in a process's folder that holds the version of the package that was installed beside its Python."""


@dataclass(frozen=True)
class Tool:
    """A Python package that the node finds, or installs once into the cluster's cache."""

    name: str
    requirement: str
    """The requirement for pip. If it does not pin a version, the program is only looked for and never installed."""
    minimum: str = "0"
    pinned: bool = False
    path: Optional[str] = None
    """The program's path, if the cluster file gives one."""
    pythons: Optional[str] = None
    """The Python versions that the tool can be installed with, best first, as in "3.12 3.11". None means any."""
    without: str = ""
    """The tool's dependencies that are not installed, as in "kubernetes redis"."""
    program: Optional[str] = None
    """The name of the executable. The default is the first word of the process's command."""
    any_version: bool = False
    """Whether another version is acceptable if the required one cannot be installed."""
    optional: bool = False
    """Whether the job can do without the tool. An optional tool is used where it is found, and is never installed."""

    @property
    def version(self) -> str:
        """The version that `requirement` pins, or an empty string."""
        return self.requirement.partition("==")[2]


@dataclass(frozen=True)
class ToolSearch:
    """Where to look for a tool, and whether to install it if it is missing."""

    tool: Tool
    program: str
    env: dict[str, str]
    install: bool
    machine: Optional[str] = None
    """The nodes' architecture, as `uname -m` names it, if it is known."""


@dataclass(frozen=True)
class FoundTool:
    path: str
    version: Optional[str]


@dataclass(frozen=True)
class Image:
    """How a node gets an image: into the container runtime's store, or as a `file` that all nodes share."""

    name: str
    nodes: list[int] = field(default_factory=list)
    file: Optional[str] = None
    fetch: list[str] = field(default_factory=list)
    """The command that downloads the image."""
    store: list[str] = field(default_factory=list)
    """The Docker-compatible command that manages the store."""
    reference: str = ""
    """The name by which the store and a launcher refer to the image."""
    expected_id: Optional[str] = None
    """The id that the image had when earlier points were measured."""
    tag: str = ""
    """The tag under which the store may hold an image that the user built or loaded, which then runs instead."""

    @property
    def digest(self) -> Optional[str]:
        """The image's name if the name contains a digest, and otherwise None."""
        return self.name if "@sha256:" in self.name else None


@dataclass(frozen=True)
class FoundImage:
    """The identity of the image that ran."""

    digest: Optional[str] = None
    id: Optional[str] = None
    file: Optional[str] = None
    bytes: Optional[int] = None
    modified: Optional[float] = None
    own_tag: Optional[str] = None
    """The tag under which the user built or loaded the image, if it ran in place of the registry's image."""


@dataclass(frozen=True)
class Checkout:
    """The state of a mounted folder or file."""

    commit: Optional[str] = None
    dirty: bool = False
    contents: Optional[str] = None
    """A digest of the uncommitted changes, or of all content if there is no commit. None if there are too many files.
    """

    @property
    def identity(self) -> Optional[str]:
        if self.commit and not self.dirty:
            return self.commit
        return self.contents and "+".join(filter(None, (self.commit, self.contents)))


@dataclass(frozen=True)
class AttachCommands:
    """The command prefixes that run a command in a worker's environment."""

    join_running: list[str] = field(default_factory=list)
    """The prefix that runs a command in the worker's container, while that container is running."""
    start_new: list[str] = field(default_factory=list)
    """The prefix that runs a command in a new container like the worker's."""
    terminal_flag: Optional[str] = None
    """The flag to remove from the prefixes if there is no terminal."""
    remove_stale: list[str] = field(default_factory=list)
    """The command that removes the worker's stopped container before a new one starts. It leaves a running one alone.
    """


@dataclass(frozen=True)
class Teardown:
    """The commands that end a container, which would otherwise outlive its process."""

    remove: list[str]
    list_remaining: list[str]
    """This command prints something for as long as the container exists."""
    finalize: list[str]
    """This command runs once the container is gone."""


WrapperKind = Literal["step", "container", "jit_cache", "setup", "package", "user", "profiler", "modules", "simulator"]
"""The kinds of wrapper, from the outermost to the innermost."""


@dataclass(frozen=True)
class Wrapper:
    """A command that runs the rest of a process's command line, as `srun`, `docker run` and `nsys profile` do."""

    kind: WrapperKind
    words: list[str]
    name: Optional[str] = None
    """For a step: the name under which Slurm lists the step."""
    teardown: Optional[Teardown] = None
    env_prefix: str = ""
    """For a container: the prefix under which its runtime takes variables."""
    inherits: Optional[list[str]] = None
    """For a container: patterns of the job's variables that its runtime may see. None means all of them."""


@dataclass(frozen=True)
class Roster:
    """A router's page that lists its workers.

    A router may start to serve with one worker, but the load must not begin until all workers have registered.
    """

    url: str
    workers: int
    """The number of workers that must be listed."""
    entries: str = "workers"
    """The JSON key of the list of workers."""
    identity: str = "url"
    """The key in an entry that identifies the worker."""
    where: dict[str, str] = field(default_factory=dict)
    """Only the entries that have these keys and values count."""
    mark: Optional[str] = "stats"
    """A page without this key comes from a release that does not list its workers, and the check then passes."""
    models: Optional[str] = None
    """The URL of a page that lists the model once the router has loaded its tokenizer."""
    routed: Optional[str] = None
    """The URL of a page, in some releases, whose counts of `workers` exclude any that registered but were rejected."""


@dataclass(frozen=True)
class Post:
    """An HTTP POST request that configures a process. The body may hold the placeholder of the API key."""

    url: str
    body: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Readiness:
    """The conditions under which a process is ready. All must hold, and without any the process is ready at once."""

    log_line: Optional[str] = None
    """A pattern that a line of the process's log must match."""
    tcp: Optional[str] = None
    """The host:port at which the process must listen."""
    http: list[str] = field(default_factory=list)
    """Alternative URLs, one of which must return 200. Each is tried only if the one before it does not exist."""
    roster: Optional[Roster] = None
    posts: list[Post] = field(default_factory=list)
    """Requests that are sent in order once the other conditions hold. Each must succeed."""


@dataclass
class Process:
    """One process of a job, such as a worker, a router, a service or a client."""

    name: str
    role: str
    node: int
    """The index of the process's node among the job's nodes."""
    gpus: list[int]
    """The positions of the process's GPUs among the job's GPUs on that node."""
    argv: list[str]
    env: dict[str, str]
    unset: list[str] = field(default_factory=list)
    ports: dict[str, int] = field(default_factory=dict)
    """The number of consecutive ports that the process needs, keyed by purpose."""
    needs: list[str] = field(default_factory=list)
    """The names of the processes that must be ready before this process starts."""
    ready: Readiness = Readiness()
    files: dict[str, str] = field(default_factory=dict)
    """The files to write into the process's folder, `placeholders.OUT`, before it starts: the text for each name."""
    image: Optional[str] = None
    tool: Optional[Tool] = None
    wrappers: list[Wrapper] = field(default_factory=list)
    """At most one wrapper of each kind, in any order. `launcher` nests them."""
    graceful: bool = False
    """True if the process is asked to exit after successful work, instead of being killed."""
    is_builtin_client: bool = False
    """True for the built-in client, which reads `LoadOrder`s from its standard input."""
    url: Optional[str] = None
    routes: dict[str, Optional[str]] = field(default_factory=dict)
    """The HTTP paths for health, metrics, loads, version, flush and flush_offloaded. A service has whole URLs here."""
    mounted: list[str] = field(default_factory=list)
    """The paths on the node that the recipe mounts."""
    attach: Optional[AttachCommands] = None
    capture: Optional[Capture] = None
    spans: list[int] = field(default_factory=list)
    """The other nodes of a Slurm step that has one task for each GPU. The step has the same `gpus` on each node."""

    @property
    def launcher(self) -> list[str]:
        """The words that precede `argv` on the command line."""
        nested = sorted(self.wrappers, key=lambda wrapper: get_args(WrapperKind).index(wrapper.kind))
        return [word for wrapper in nested for word in wrapper.words]

    def wrapper(self, kind: WrapperKind) -> Optional[Wrapper]:
        return next((wrapper for wrapper in self.wrappers if wrapper.kind == kind), None)

    @property
    def nodes(self) -> list[int]:
        return [self.node, *self.spans]

    @property
    def held_gpus(self) -> list[tuple[int, int]]:
        """The (node, GPU) pairs that the process occupies. A service may see the workers' GPUs, but occupies none."""
        return [(node, gpu) for node in self.nodes for gpu in self.gpus if self.role != "service"]

    @property
    def program(self) -> str:
        return (self.tool and self.tool.program) or self.argv[0]

    @property
    def is_worker(self) -> bool:
        return self.role in ("worker", "prefill", "decode")

    @property
    def placeholders(self) -> set[str]:
        texts = (*self.launcher, *self.argv, *self.env.values(), *self.files.values())
        return {match[0] for text in texts for match in placeholders.PATTERN.finditer(text)}
