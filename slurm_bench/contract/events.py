"""events.jsonl: what happened in a job, one line at a time."""

import contextlib
import re
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Annotated, Any, Optional, TypeVar

from slurm_bench.contract import wire
from slurm_bench.contract.agents import Node
from slurm_bench.contract.processes import FoundImage
from slurm_bench.contract.results import Command, Error, ErrorKind, State
from slurm_bench.contract.wire import StoredAs


class Event:
    """On disk it is named as its class is, in snake case."""

    time: float = 0.0
    """When it was written. It is set as the line is read."""

    @classmethod
    def name(cls) -> str:
        return re.sub(r"(?<=.)([A-Z])", r"_\1", cls.__name__).lower()

    def to_line(self) -> dict[str, Any]:
        return {"time": time.time(), "event": self.name(), **wire.encode(self)}


@dataclass
class Started(Event):
    job_id: str
    restart: int = 0


@dataclass
class Nodes(Event):
    nodes: list[Node]


@dataclass
class Images(Event):
    images: dict[str, FoundImage]


@dataclass
class Revisions(Event):
    commits: dict[str, str]
    """The commit that the servers loaded of each Hugging Face repository for which the recipe gives no revision."""


@dataclass
class ServersStarting(Event):
    ports: dict[str, int]


@dataclass
class WorkerLaunched(Event):
    process: str
    node: str
    enter: list[str]
    """The command that leads into it, on its node."""


@dataclass
class PortTaken(Event):
    message: str


@dataclass
class WorkersReady(Event):
    pass


@dataclass
class Ready(Event):
    url: str
    commands: list[Command] = field(default_factory=list)


@dataclass
class AccuracyStarted(Event):
    pass


@dataclass
class AccuracyEnded(Event):
    score: Optional[float]


@dataclass
class PointStarted(Event):
    point: str


@dataclass
class PointDisturbed(Event):
    """The point is measured again."""

    point: str
    what: str


@dataclass
class TemporaryFolder(Event):
    """Every node of the job has it until the job ends."""

    path: str


@dataclass
class Outage(Event):
    """A node, the disk or Slurm's controller works again."""

    what: str
    seconds: float


@dataclass
class Retry(Event):
    """An outage has spoiled a start of the servers, an evaluation or a point, which is therefore repeated."""

    what: str
    point: Optional[str] = None


@dataclass
class PointEnded(Event):
    point: str
    state: State
    is_trial: Annotated[bool, StoredAs("probe")] = False


@dataclass
class Serving(Event):
    host: str
    port: int


@dataclass
class Idle(Event):
    pass


@dataclass
class Fault(Event):
    kind: ErrorKind
    message: str


@dataclass
class Terminated(Event):
    preempted: bool = False


@dataclass
class Ended(Event):
    error: Optional[Error] = None


E = TypeVar("E", bound=Event)
_KINDS = {kind.name(): kind for kind in Event.__subclasses__()}


def read(lines: Iterable[dict[str, Any]]) -> list[Event]:
    """A line that is damaged, or from a later release, is passed over."""
    found = []
    for line in lines:
        with contextlib.suppress(KeyError, ValueError):
            event = wire.decode(_KINDS[line["event"]], line)
            event.time = line["time"]
            found.append(event)
    return found


def every(kind: type[E], events: Iterable[Event]) -> list[E]:
    return [event for event in events if isinstance(event, kind)]


def last(kind: type[E], events: Iterable[Event]) -> Optional[E]:
    return next(reversed(every(kind, events)), None)


def since_last_start(events: list[Event]) -> list[Event]:
    """A requeue makes a job start again."""
    starts = [at for at, event in enumerate(events) if isinstance(event, Started)]
    return events[starts[-1] :] if starts else events
