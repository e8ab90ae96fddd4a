"""This module defines events.jsonl, in which a job records what happened, one event on each line."""

import contextlib
import re
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Annotated, Any, Optional, TypeVar

from slurm_bench.contract import wire
from slurm_bench.contract.agents import Node
from slurm_bench.contract.diagnostics import StartupStep
from slurm_bench.contract.memory.logged import LoggedMemory
from slurm_bench.contract.processes import FoundImage
from slurm_bench.contract.read_ahead import Outcome
from slurm_bench.contract.results import Error, ErrorKind, LaunchedProcess, State
from slurm_bench.contract.wire import StoredAs


class Event:
    """The base of all events. A subclass's name is written to the file in snake case, so it must never change."""

    time: float = 0.0
    """When the event was written. `read` sets this attribute."""

    @classmethod
    def name(cls) -> str:
        return re.sub(r"(?<=.)([A-Z])", r"_\1", cls.__name__).lower()

    def to_line(self) -> dict[str, Any]:
        return {"time": time.time(), "event": self.name(), **wire.encode(self)}


@dataclass
class Started(Event):
    """The job's supervisor has started. `restart` counts the job's requeues."""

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
    """The commit that the servers loaded, for each Hugging Face repository whose revision the recipe leaves open."""


@dataclass
class ServersStarting(Event):
    ports: dict[str, int]


@dataclass
class WorkerLaunched(Event):
    process: str
    node: str
    enter: list[str]
    """The command that attaches to the worker, to be run on the worker's node."""


@dataclass
class PortTaken(Event):
    """Another process has taken a server's port, so the servers start again on other ports."""

    message: str


@dataclass
class WeightsReadAhead(Event):
    """A node has stopped reading the weights into its page cache, or has found that it should not read them."""

    node: str
    outcome: Outcome


@dataclass
class StepTimed(Event):
    """A worker's process has logged that a step of its start took `seconds`. `ended` is when it logged that."""

    process: str
    step: StartupStep
    seconds: float
    ended: float


@dataclass
class WorkersReady(Event):
    """All workers are ready. The router may still be starting."""

    last: Optional[str] = None
    """The process that was ready last."""


@dataclass
class WorkerMemory(Event):
    """What the workers stated of their weights and their KV caches as they started, by worker."""

    workers: dict[str, LoggedMemory]


@dataclass
class Ready(Event):
    """All servers are ready, and take requests at `url`."""

    url: str
    commands: list[LaunchedProcess] = field(default_factory=list)


@dataclass
class AccuracyStarted(Event):
    """The accuracy evaluation has started."""


@dataclass
class AccuracyEnded(Event):
    score: Optional[float]


@dataclass
class PointStarted(Event):
    point: str


@dataclass
class PointDisturbed(Event):
    """A measurement was disturbed by `what`, so the point is measured again."""

    point: str
    what: str


@dataclass
class TemporaryFolder(Event):
    """The job's temporary folder has been created. It exists on every node until the job ends."""

    path: str


@dataclass
class Outage(Event):
    """A node, the disk or Slurm's controller works again, after an outage of this length."""

    what: str
    seconds: float


@dataclass
class Retry(Event):
    """A server start, an accuracy evaluation or a point failed because of an outage, and is repeated."""

    what: str
    point: Optional[str] = None


@dataclass
class PointEnded(Event):
    point: str
    state: State
    is_trial: Annotated[bool, StoredAs("probe")] = False


@dataclass
class Serving(Event):
    """A `serve` job accepts connections at this address."""

    host: str
    port: int


@dataclass
class Idle(Event):
    """A `serve` job is ending because it has been idle for too long."""


@dataclass
class Fault(Event):
    """A fault has ended a server session."""

    kind: ErrorKind
    message: str


@dataclass
class Terminated(Event):
    """The job was told to end by a signal, as on a cancel, a time limit or a preemption."""

    preempted: bool = False


@dataclass
class Ended(Event):
    """The supervisor has finished."""

    error: Optional[Error] = None


E = TypeVar("E", bound=Event)
_KINDS = {kind.name(): kind for kind in Event.__subclasses__()}


def read(lines: Iterable[dict[str, Any]]) -> list[Event]:
    """Decode the lines of events.jsonl. A line that is damaged, or that a later release wrote, is skipped."""
    events = []
    for line in lines:
        with contextlib.suppress(KeyError, ValueError):
            event = wire.decode(_KINDS[line["event"]], line)
            event.time = line["time"]
            events.append(event)
    return events


def every(kind: type[E], events: Iterable[Event]) -> list[E]:
    """Return the events of one class."""
    return [event for event in events if isinstance(event, kind)]


def last(kind: type[E], events: Iterable[Event]) -> Optional[E]:
    """Return the last event of one class, if there is one."""
    return next(reversed(every(kind, events)), None)


def since_last_start(events: list[Event]) -> list[Event]:
    """Return the events since the job's latest start. A job that is requeued starts more than once."""
    starts = [index for index, event in enumerate(events) if isinstance(event, Started)]
    return events[starts[-1] :] if starts else events
