"""Define the `search` of a recipe, which finds the most load that a deployment serves within an SLO."""

from __future__ import annotations

from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, WithJsonSchema, model_validator

from slurm_bench.contract.search import Axis
from slurm_bench.errors import FieldError, InputError
from slurm_bench.metrics.table import METRICS, RISE_WITH_LOAD, THROUGHPUT
from slurm_bench.spec import conditions, signatures
from slurm_bench.spec.base import Spec
from slurm_bench.spec.conditions import find_metric
from slurm_bench.spec.parsing import quantities
from slurm_bench.spec.parsing.quantities import MAX_CONCURRENCY
from slurm_bench.spec.values import Line, Share, wrap_in_list

_DEFAULT_MAX_CONCURRENCY = 1024
_Plain = BeforeValidator(quantities.number)
_Concurrency = Annotated[int, Field(ge=1, le=MAX_CONCURRENCY), _Plain]
_Rate = Annotated[float, Field(ge=0.001, le=10**6), _Plain, BeforeValidator(quantities.rate)]


class _Bounds(Spec):
    min: Any
    max: Any

    @model_validator(mode="after")
    def _in_order(self) -> _Bounds:
        if self.min > self.max:
            raise FieldError("min", f"is {self.min:g}, which is above max, {self.max:g}.")
        return self


class ConcurrencyBounds(signatures.ConcurrencyBounds, _Bounds, init=False):
    """The range of concurrencies that a search may try."""

    min: _Concurrency = 1
    """The lowest concurrency to try."""
    max: _Concurrency
    """The highest concurrency to try, up to 100,000. The servers are sized for it."""


class RateBounds(signatures.RateBounds, _Bounds, init=False):
    """The range of request rates that a search may try."""

    min: _Rate = 0.1
    """The lowest rate to try, in requests per second."""
    max: _Rate
    """The highest rate to try, in requests per second."""


def _validate_slo(text: str) -> str:
    condition = conditions.parse_condition(text)
    if labels := [name for name in condition.names if name in conditions.LABELS]:
        raise ValueError(f"names {labels[0]}, which no load changes. Choose the variants with --only.")
    if not conditions.monotone_clauses(condition):
        raise ValueError(f"is {text}, which more load cannot break. Give a limit, such as ttft_p90_ms <= 2000.")
    return condition.text


def _validate_maximize(name: str) -> str:
    try:
        find_metric(name)
    except InputError as error:
        raise ValueError(f"cannot be used: {error}") from None
    if name not in RISE_WITH_LOAD or METRICS[name].needs == "power":
        raise ValueError(f"is {name}. A search maximizes a throughput, goodput or tokens per dollar.")
    return name


class Search(signatures.Search, Spec, init=False):
    """A search, inside the job, for the most load that meets an SLO. By default it tries concurrencies of 1 to 1,024.

    Example:
        sb.Search(where="ttft_p90_ms <= 2000", concurrency={"min": 1, "max": 2048})
    """

    where: Annotated[
        tuple[Annotated[Line, AfterValidator(_validate_slo)], ...],
        Field(min_length=1, max_length=32),
        BeforeValidator(wrap_in_list),
        WithJsonSchema({"type": ["array", "string"], "items": {"type": "string"}}),
    ]
    """The SLO, as a condition on metrics, such as `ttft_p90_ms <= 2000` or `ttft_p90_ms <= 2s and tpot_p90_ms <= 25`.

    With a list of up to 32 conditions, the search finds an answer for each, and they share their probes.
    """
    maximize: Annotated[Line, AfterValidator(_validate_maximize)] = THROUGHPUT
    """The metric whose highest value within the SLO is the answer: a throughput, goodput, or tokens per dollar."""
    concurrency: ConcurrencyBounds | None = None
    """The bounds of the concurrencies to try. The default is `{min: 1, max: 1024}`."""
    rate: RateBounds | None = None
    """Search over request rates instead of concurrencies, within these bounds in requests per second, such as `{max:
    50}`.

    `load.concurrency` is then the most requests that may be in flight, by default 1,024 or more.
    """
    precision: Share = 0.05
    """How close the answer must be to the SLO's limit, such as 5% or 0.05. The search ends once a load that is at most
    this much higher than the answer's has broken the SLO. Unless the load has its own `precision`, `requests` or
    `duration`, an answer at a concurrency is also measured until its throughput and TPOT are known to ± this share.
    """
    gpus: Annotated[int, Field(ge=1, le=4096), _Plain] | None = None
    """Search every count of workers, or every prefill:decode split, that uses exactly this many GPUs, up to 4,096. By
    default only the deployment's own counts are searched.
    """

    @model_validator(mode="after")
    def _one_axis(self) -> Search:
        if self.concurrency and self.rate:
            raise FieldError("rate", "cannot be combined with search.concurrency. Search over one of them.")
        return self

    @property
    def axis(self) -> Axis:
        """The setting of the load that the search varies: `concurrency` or `rate`."""
        return "rate" if self.rate else "concurrency"

    @property
    def bounds(self) -> ConcurrencyBounds | RateBounds:
        """The lowest and the highest concurrency or rate that the search may try."""
        return self.rate or self.concurrency or ConcurrencyBounds(max=_DEFAULT_MAX_CONCURRENCY)
