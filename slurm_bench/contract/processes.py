"""A deployment is a graph of processes. Any text here may hold placeholders."""

from dataclasses import dataclass, field
from typing import Literal, Optional, get_args

from slurm_bench.contract import placeholders
from slurm_bench.contract.profiling import Capture

ROUTER = "router-0"
"""The name of a deployment's router."""
SETUP_SCRIPT = "setup.sh"
"""Among a process's files, it holds the recipe's setup lines."""
SETUP_EXPORTS = ".variables-setup"
"""In a process's folder: the variables that those lines exported."""
RECIPE_FILES = "files/"
"""The start of the names of those that the recipe gave."""
PACKAGE_RECORD = "package.json"
"""In a process's folder: the version of the package that was laid beside its Python."""


@dataclass(frozen=True)
class Tool:
    """A Python package that the node finds, or installs once into the cluster's cache."""

    name: str
    requirement: str
    """What pip installs. With no version in it, the program is only looked for."""
    minimum: str = "0"
    pinned: bool = False
    path: Optional[str] = None
    """Where the cluster file says that it is."""
    pythons: Optional[str] = None
    """The versions that it can be installed with, best first, as in "3.12 3.11". By default any."""
    without: str = ""
    """The packages that it asks for and we do without, as in "kubernetes redis"."""
    program: Optional[str] = None
    """By default the first word of the process's command."""
    any_version: bool = False
    """Whether another version will do if this one cannot be installed."""
    optional: bool = False
    """Whether the job can do without the tool. An optional tool is used where it is found, and is never installed."""

    @property
    def version(self) -> str:
        """The one that can be installed, if any."""
        return self.requirement.partition("==")[2]


@dataclass(frozen=True)
class ToolSearch:
    """Where to look for a tool, and how far to go."""

    tool: Tool
    program: str
    env: dict[str, str]
    install: bool
    machine: Optional[str] = None
    """The nodes', as `uname -m` names it, where it is known."""


@dataclass(frozen=True)
class FoundTool:
    path: str
    version: Optional[str]


@dataclass(frozen=True)
class Image:
    """How a node gets an image: into the runtime's own store, or as a `file` that all nodes share."""

    name: str
    nodes: list[int] = field(default_factory=list)
    file: Optional[str] = None
    fetch: list[str] = field(default_factory=list)
    store: list[str] = field(default_factory=list)
    """The program, with Docker's commands, that keeps the store."""
    reference: str = ""
    """What the store, and a launcher, call it."""
    expected_id: Optional[str] = None
    """The id that it had when earlier points were measured."""
    tag: str = ""
    """The tag under which the store may hold an image of the user's own, which then runs in this one's place."""

    @property
    def digest(self) -> Optional[str]:
        """Its name, if that holds a digest."""
        return self.name if "@sha256:" in self.name else None


@dataclass(frozen=True)
class FoundImage:
    """What identifies the image that ran."""

    digest: Optional[str] = None
    id: Optional[str] = None
    file: Optional[str] = None
    bytes: Optional[int] = None
    modified: Optional[float] = None
    own_tag: Optional[str] = None
    """The tag under which the user built or loaded it, if it ran in place of the registry's image."""


@dataclass(frozen=True)
class Checkout:
    """What a mounted folder or file held."""

    commit: Optional[str] = None
    dirty: bool = False
    contents: Optional[str] = None
    """A digest of what differs from the commit, or of all of it if there is none. None for too many files."""

    @property
    def identity(self) -> Optional[str]:
        if self.commit and not self.dirty:
            return self.commit
        return self.contents and "+".join(filter(None, (self.commit, self.contents)))


@dataclass(frozen=True)
class AttachCommands:
    """What stands before a command that is to run beside a worker."""

    join_running: list[str] = field(default_factory=list)
    """Into its container, while that lives."""
    start_new: list[str] = field(default_factory=list)
    """Into a new one like it."""
    terminal_flag: Optional[str] = None
    """It is left out where there is no terminal."""
    remove_stale: list[str] = field(default_factory=list)
    """Removes the remains of its container before a new one, and does nothing to one that runs."""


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
    """For a step: the name under which Slurm lists it."""
    teardown: Optional[Teardown] = None
    env_prefix: str = ""
    """For a container: the prefix under which its runtime takes variables."""
    inherits: Optional[list[str]] = None
    """For a container: patterns of the job's variables that its runtime may see. None stands for all of them."""


@dataclass(frozen=True)
class Roster:
    """A router's page that lists its workers. It may serve with one, and the load must not begin on half of them."""

    url: str
    workers: int
    entries: str = "workers"
    """The key of the list."""
    identity: str = "url"
    """The key that tells one worker from another."""
    where: dict[str, str] = field(default_factory=dict)
    """Only such entries count."""
    mark: Optional[str] = "stats"
    """A page without this key is of a release that keeps no roster."""
    models: Optional[str] = None
    """A page that lists the model once the router has loaded its tokenizer."""
    routed: Optional[str] = None
    """A page, in some releases, whose counts of `workers` leave out those that registered and were turned away."""


@dataclass(frozen=True)
class Post:
    """A request that configures a process. Its body may hold the placeholder of the API key."""

    url: str
    body: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Readiness:
    """A process is ready once all that is given here holds. With nothing given, it is ready as it starts."""

    log_line: Optional[str] = None
    """A pattern that a line of its log matches."""
    tcp: Optional[str] = None
    """The host:port at which it listens."""
    http: list[str] = field(default_factory=list)
    """URLs, of which one answers 200. Each is asked only where the one before it does not exist."""
    roster: Optional[Roster] = None
    posts: list[Post] = field(default_factory=list)
    """They are sent in order once the rest holds, and each must succeed."""


@dataclass
class Process:
    name: str
    role: str
    node: int
    gpus: list[int]
    argv: list[str]
    env: dict[str, str]
    unset: list[str] = field(default_factory=list)
    ports: dict[str, int] = field(default_factory=dict)
    """How many consecutive ports it needs, by purpose."""
    needs: list[str] = field(default_factory=list)
    """The processes that must be ready before it starts."""
    ready: Readiness = Readiness()
    files: dict[str, str] = field(default_factory=dict)
    """Texts that are written into its own folder, which is `placeholders.OUT`, before it starts."""
    image: Optional[str] = None
    tool: Optional[Tool] = None
    wrappers: list[Wrapper] = field(default_factory=list)
    """At most one of each kind, in any order. `launcher` nests them."""
    graceful: bool = False
    """After healthy work it is asked to end, and not killed."""
    is_builtin_client: bool = False
    """It takes orders on its standard input, as the built-in client does."""
    url: Optional[str] = None
    routes: dict[str, Optional[str]] = field(default_factory=dict)
    """Its health, metrics, loads, version, flush and flush_offloaded paths. A service's are whole URLs."""
    mounted: list[str] = field(default_factory=list)
    """The recipe's mounts, by their paths on the node."""
    attach: Optional[AttachCommands] = None
    capture: Optional[Capture] = None
    spans: list[int] = field(default_factory=list)
    """The further nodes of a Slurm step with one task for each GPU. It has the same `gpus` on each."""

    @property
    def launcher(self) -> list[str]:
        """The words that stand before `argv` on the command line."""
        nested = sorted(self.wrappers, key=lambda wrapper: get_args(WrapperKind).index(wrapper.kind))
        return [word for wrapper in nested for word in wrapper.words]

    def wrapper(self, kind: WrapperKind) -> Optional[Wrapper]:
        return next((wrapper for wrapper in self.wrappers if wrapper.kind == kind), None)

    @property
    def nodes(self) -> list[int]:
        return [self.node, *self.spans]

    @property
    def held_gpus(self) -> list[tuple[int, int]]:
        """The GPUs that it works on, each with its node. A service may see those of the workers, and holds none."""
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
        return {found[0] for text in texts for found in placeholders.PATTERN.finditer(text)}
