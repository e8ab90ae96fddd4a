"""A search: what the job is told, what it asks of the client, and search.json, which holds what it has found."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import Annotated, Any, Literal, Optional

from slurm_bench.contract.conditions import Condition, Excess
from slurm_bench.contract.wire import StoredAs

Axis = Literal["concurrency", "rate"]


class TrialKind(str, Enum):
    """When the client may end a trial. The values are those that search.json holds."""

    COARSE = "scout"
    """It ends at the first rough estimate, which only guides the choice of the next load."""
    VERDICT = "probe"
    """It ends as soon as it is clear whether the load meets the SLO."""
    FULL = "answer"
    """It ends early only if it clearly breaks the SLO. Otherwise it is an ordinary point, and can be the answer."""


class SearchOutcome(str, Enum):
    """Why the search for one SLO has ended. The values are those that `status` shows as `ending`."""

    AT_SLO = "limit"
    """A little more load than the answer's breaks the SLO."""
    AT_BOUND = "bound"
    """The upper bound of the search still meets the SLO."""
    AT_PEAK = "peak"
    """More load than the answer's gives less throughput."""
    PRUNED = "outdone"
    """Another layout is clearly better, so no answer was measured."""
    UNMET = "unmet"
    """No load meets the SLO."""
    UNSETTLED = "unsettled"
    """The search used up its trials."""


UNBOUNDED = 5.0
"""The error on the side of a figure of which nothing is known."""
_ANY = 1e10
VERDICT_ERRORS = 1.6
ANSWER_ERRORS = 2.0
"""How many standard errors make a verdict clear."""


@dataclass(frozen=True)
class Estimate:
    """What a load of full length would measure. `down` and `up` are standard errors of the logarithm."""

    value: float
    down: float = 0
    up: float = 0
    rough: bool = False
    """Guessed from requests that had only begun. It chooses the next load, and is never evidence."""

    @property
    def is_two_sided(self) -> bool:
        return max(self.down, self.up) < UNBOUNDED

    @property
    def is_solid(self) -> bool:
        return self.is_two_sided and not self.rough

    def low(self, errors: float) -> float:
        return self.value * math.exp(-errors * self.down) if self.down < UNBOUNDED else 1 / _ANY

    def high(self, errors: float) -> float:
        return self.value * math.exp(errors * self.up) if self.up < UNBOUNDED else _ANY


def excess(where: str, figures: Mapping[str, Estimate], settings: Mapping[str, Any], errors: float) -> Excess:
    """By how much the condition is missed, if each figure is within that many standard errors of its estimate."""
    condition = Condition(where)
    known = {name: figures[name] for name in condition.names if name in figures}
    low = {name: estimate.low(errors) for name, estimate in known.items()}
    high = {name: estimate.high(errors) for name, estimate in known.items()}
    return condition.excess({**settings, **low}, {**settings, **high})


@dataclass(frozen=True)
class Drift:
    """How far a latency moves from one wave of requests to the next, beyond what its requests' own spread explains."""

    squares: float = 0
    freedom: int = 0


@dataclass(frozen=True)
class WatchOrder:
    """When the built-in client may end a load early, for a search."""

    where: str
    kind: TrialKind
    settings: dict[str, Any]
    """The values of the condition's other names."""
    gpus: int
    dollars_per_hour: Optional[float]
    can_close_streams: bool
    """Whether streams may be closed. Else they run to their end."""
    drift: dict[str, Drift]
    """By latency, as earlier probes have shown it."""


@dataclass(frozen=True)
class LoadEstimates:
    """What the client made of a load that it watched."""

    metrics: Annotated[dict[str, Estimate], StoredAs("figures")] = field(default_factory=dict)
    drift: dict[str, Drift] = field(default_factory=dict)
    ran_to_end: Annotated[bool, StoredAs("is_whole")] = False
    """It ran to its end, or until it was precise, and so is an ordinary point."""
    falls_behind: bool = False
    """At a rate, requests came faster than they were served."""


@dataclass(frozen=True)
class Trial:
    """One load of a search."""

    level: float
    """Its concurrency or rate."""
    estimates: Annotated[LoadEstimates, StoredAs("reading")]
    kind: Annotated[TrialKind, StoredAs("purpose")] = TrialKind.VERDICT
    where: str = ""
    """The limit that it was watched for."""
    problem: Optional[str] = None
    """Why the servers did not stand it."""
    is_void: bool = False
    """The problem was not one of load, so the trial says nothing of the limit."""
    meets: list[str] = field(default_factory=list)
    """Of a whole and valid point: the conditions that its own figures meet."""
    id: str = ""
    digest: str = ""
    load: dict[str, Any] = field(default_factory=dict)
    """As a recipe holds it."""
    seconds: float = 0


@dataclass(frozen=True)
class SLO:
    where: str
    monotone: str
    """The clauses that more load can only break. Others, such as a least throughput, are asked of the answer alone."""


@dataclass(frozen=True)
class SearchParameters:
    axis: Axis
    min: float
    max: float
    precision: float
    slos: list[SLO]
    maximize: str
    series: str
    """It begins the ids of its points."""
    label: str
    deployment_digest: str
    """The deployment's digest."""
    load: dict[str, Any]
    """As a recipe holds it, at the upper bound."""
    sizes: dict[str, str]
    """The expressions of `requests` and `warmup`, where they follow the concurrency."""
    settings: dict[str, Any]
    workload_key: str
    """Searches with the same are rivals: they send one model the same requests."""
    sibling_levels: dict[str, float] = field(default_factory=dict)
    """The ordinary points of its job that lie on its curve, and the level of each."""
    hints: list[Trial] = field(default_factory=list)
    """From earlier points and runs. They choose where it starts, and are never evidence."""
    resumed_trials: list[Trial] = field(default_factory=list)
    """Those of the attempts that it goes on from."""
    prunable: bool = True
    """Whether it stops once a rival is clearly better."""


@dataclass(frozen=True)
class SearchState:
    """How the search for one limit stands."""

    where: str
    within: Optional[float] = None
    over: Optional[float] = None
    """The levels between which the limit lies."""
    guaranteed: Annotated[Optional[float], StoredAs("reaches")] = None
    """What is maximized is at least this, within the limit."""
    outcome: Annotated[Optional[SearchOutcome], StoredAs("ending")] = None
    answer: Optional[str] = None
    evidence: Optional[str] = None
    """The probe that shows why the answer is no higher."""
    message: str = ""


@dataclass(frozen=True)
class SearchRecord:
    """The content of search.json."""

    label: str
    axis: Axis
    maximize: str
    gpus: int
    trials: list[Trial]
    states: Annotated[list[SearchState], StoredAs("standings")]
    workload_key: Annotated[str, StoredAs("contest")]
