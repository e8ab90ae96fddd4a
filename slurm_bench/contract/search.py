"""The data of a search: its parameters, its orders to the client, and its trials and states in search.json.

`search/__init__.py` explains the method and its terms.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import Annotated, Any, Literal, Optional

from slurm_bench.contract.conditions import Condition, Excess
from slurm_bench.contract.wire import StoredAs

Axis = Literal["concurrency", "rate"]


class TrialKind(str, Enum):
    """When the client may end a trial. Overload, or too many failed requests, ends a trial of any kind.

    The values are only the names in search.json. Elsewhere, a "probe" is any trial that is not a search's answer.
    """

    COARSE = "scout"
    """It ends at the first rough estimate, which only guides the choice of the next load."""
    VERDICT = "probe"
    """It ends as soon as it is clear whether the load meets the SLO."""
    FULL = "answer"
    """It is aborted if it clearly breaks the SLO. Otherwise it is an ordinary point, and can be the answer."""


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
"""The standard error on the open side of an estimate that is only a lower or an upper bound."""
_HUGE = 1e10
"""The finite value that is used for the open side of such an estimate."""
VERDICT_SIGMAS = 1.6
"""A trial's verdict is clear once its estimates lie this many standard errors from the SLO's threshold."""
ANSWER_SIGMAS = 2.0
"""The stricter number of standard errors that it takes to abort a full trial, or to prune a layout."""


@dataclass(frozen=True)
class Estimate:
    """The value of one metric that a load of full length would measure.

    `down` and `up` are the standard errors of the value's logarithm, downward and upward.
    """

    value: float
    down: float = 0
    up: float = 0
    rough: bool = False
    """True for a guess from requests that had only begun. It guides the search, but never proves an SLO broken."""

    @property
    def is_two_sided(self) -> bool:
        """False for an estimate that is only a lower or an upper bound."""
        return max(self.down, self.up) < UNBOUNDED

    @property
    def is_reliable(self) -> bool:
        """True for an estimate that is neither rough nor only a bound."""
        return self.is_two_sided and not self.rough

    def low(self, sigmas: float) -> float:
        """Return the value that lies this many standard errors below the estimate."""
        return self.value * math.exp(-sigmas * self.down) if self.down < UNBOUNDED else 1 / _HUGE

    def high(self, sigmas: float) -> float:
        """Return the value that lies this many standard errors above the estimate."""
        return self.value * math.exp(sigmas * self.up) if self.up < UNBOUNDED else _HUGE


def estimated_excess(where: str, metrics: Mapping[str, Estimate], settings: Mapping[str, Any], sigmas: float) -> Excess:
    """Return by how much `where` is missed, if each metric is within `sigmas` standard errors of its estimate."""
    condition = Condition(where)
    low = {name: metrics[name].low(sigmas) for name in condition.names if name in metrics}
    high = {name: metrics[name].high(sigmas) for name in low}
    return condition.excess({**settings, **low}, {**settings, **high})


@dataclass(frozen=True)
class Drift:
    """How far a latency moves from one wave of requests to the next, beyond what the spread between requests explains.

    It is kept as a sum of squares and its degrees of freedom, so that the drift of several trials can be pooled.
    """

    squares: float = 0
    freedom: int = 0


@dataclass(frozen=True)
class WatchOrder:
    """What the built-in client needs to know to end a search's trial early."""

    where: str
    """The monotone clauses of the SLO."""
    kind: TrialKind
    settings: dict[str, Any]
    """The values of the names in `where` that are not metrics, such as `concurrency`."""
    gpus: int
    dollars_per_hour: Optional[float]
    can_close_streams: bool
    """Whether the client may close streams to end the trial. Otherwise they run to their end."""
    drift: dict[str, Drift]
    """The drift that earlier trials have shown, by latency."""


@dataclass(frozen=True)
class LoadEstimates:
    """The estimates that the client made of a load while it watched it."""

    metrics: Annotated[dict[str, Estimate], StoredAs("figures")] = field(default_factory=dict)
    drift: dict[str, Drift] = field(default_factory=dict)
    ran_to_end: Annotated[bool, StoredAs("is_whole")] = False
    """True if the load ran to its end, or until it was precise, and so is an ordinary point."""
    falls_behind: bool = False
    """True if the load was at a rate, and requests came faster than they were served."""


@dataclass(frozen=True)
class Trial:
    """One load that a search has sent, and what came of it."""

    level: float
    """The concurrency or the rate."""
    estimates: Annotated[LoadEstimates, StoredAs("reading")]
    kind: Annotated[TrialKind, StoredAs("purpose")] = TrialKind.VERDICT
    where: str = ""
    """The monotone clauses of the SLO for which the trial was sent."""
    problem: Optional[str] = None
    """The first line of the error, if the trial failed."""
    is_void: bool = False
    """True if the load did not cause the problem, so that the trial says nothing about any SLO."""
    meets: list[str] = field(default_factory=list)
    """The SLOs, and their monotone parts, that the measured metrics meet. Only a valid, full trial has any."""
    id: str = ""
    """The id of the point as which the trial is stored."""
    digest: str = ""
    load: dict[str, Any] = field(default_factory=dict)
    """The load as a recipe holds it."""
    seconds: float = 0

    @property
    def is_coarse(self) -> bool:
        return self.kind == TrialKind.COARSE

    def estimate(self, metric: str) -> Optional[Estimate]:
        return self.estimates.metrics.get(metric)


@dataclass(frozen=True)
class SLO:
    """One condition of a search's `where`, such as `ttft_p90_ms <= 2000`."""

    where: str
    monotone: str
    """The clauses of `where` that more load can only break. They alone guide the search.

    The other clauses, such as a minimum throughput, are checked only on the answer.
    """


@dataclass(frozen=True)
class SearchParameters:
    """What the planner tells a job about one search. `spec/search.py` describes the fields that a recipe sets."""

    axis: Axis
    min: float
    max: float
    precision: float
    slos: list[SLO]
    maximize: str
    id_prefix: str
    """The name with which the ids of the trials begin."""
    label: str
    deployment_digest: str
    load: dict[str, Any]
    """The load at the upper bound, as a recipe holds it."""
    sizes: dict[str, str]
    """The expressions of `requests` and `warmup`, where they follow the concurrency."""
    settings: dict[str, Any]
    """The values of the names in the SLOs that are not metrics, such as `isl` or `gpus`."""
    workload_key: str
    """Searches with the same key compete: they send one model the same requests."""
    sibling_levels: dict[str, float] = field(default_factory=dict)
    """The levels of the ordinary points on the same servers and curve, by point id. Their results become hints."""
    hints: list[Trial] = field(default_factory=list)
    """Results of earlier points and runs. They choose where the search starts, and are never evidence."""
    resumed_trials: list[Trial] = field(default_factory=list)
    """The trials of the earlier attempts from which the search resumes."""
    prunable: bool = True
    """Whether the search stops once a competing layout is clearly better."""

    def settings_at(self, level: float) -> dict[str, Any]:
        """Return the `settings` of a trial at this level."""
        return {**self.settings, self.axis: level}


@dataclass(frozen=True)
class SearchState:
    """The progress of the search for one SLO, and its outcome once it has ended."""

    where: str
    within: Optional[float] = None
    """The highest level that clearly met the SLO."""
    over: Optional[float] = None
    """The lowest level above `within` that broke the SLO."""
    guaranteed: Annotated[Optional[float], StoredAs("reaches")] = None
    """A lower bound on the throughput that the layout reaches within the SLO. Competing searches read it."""
    outcome: Annotated[Optional[SearchOutcome], StoredAs("ending")] = None
    answer: Optional[str] = None
    """The id of the best full trial that met the SLO."""
    evidence: Optional[str] = None
    """The id of the trial that shows why the answer is no higher."""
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
