"""Build the model of a report from runs and from what the user has asked for."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from slurm_bench import markup
from slurm_bench.results import choosing, columns
from slurm_bench.results.comparison import iso
from slurm_bench.results.history.history import History, history
from slurm_bench.results.report import (
    headlines,
    iso_ranking,
    over_time,
    pricing,
    problems,
    reproducing,
    searches,
    tables,
    verdicts,
)
from slurm_bench.results.report.model import FrontierCharts, Part, Report, Section
from slurm_bench.results.report.pairings import pairings
from slurm_bench.results.report.scope import Runs, Scope, narrowed, rows_of
from slurm_bench.results.table import Results

_RUNS_OF_A_HISTORY = 3
_MOST_RUNS_IN_DETAIL = 4


@dataclass(frozen=True)
class Request:
    """The options of `sb.report`."""

    columns: columns.Names | None = None
    history: bool = False
    where: str | None = None
    at: iso.At = ()
    price: float | None = None


def _priced(runs: Runs, price: float | None) -> Runs:
    if price is None:
        return runs
    pricing.check(price, rows_of(runs))
    return [(run, Results(pricing.repriced(row, price) for row in rows)) for run, rows in runs]


def _history(runs: Runs, is_asked_for: bool, where: str | None) -> History | None:
    names = {run.manifest.benchmark for run, _ in runs}
    if is_asked_for or (len(runs) >= _RUNS_OF_A_HISTORY and len(names) == 1):
        return history(runs[0][0].manifest.benchmark, narrowed(runs, where), None)
    return None


def _in_detail(runs: Runs, found: History | None, is_asked_for: bool) -> Runs:
    """Of a long history, only the last two runs are given in detail."""
    if not found or not (is_asked_for or len(runs) > _MOST_RUNS_IN_DETAIL):
        return runs
    by_path = {str(run.path): (run, rows) for run, rows in runs}
    return [by_path[night.path] for night in found.runs[-2:]]


def _about(scope: Scope, found: History | None, all_runs: int, price: float | None) -> list[str]:
    setups = dict.fromkeys(f"{row.model} on {row.hardware} with {row.engine}" for row in scope.asked)
    states = Counter(row.state for row in scope.shown)
    said = [f"{'; '.join(setups)}."] if setups else []
    if found:
        said.append(found.title)
    if len(scope.runs) < all_runs:
        said.append(f"All but the history is about {' and '.join(run.name for run, _ in scope.runs)}.")
    said.append(f"Points: {', '.join(f'{number:,} {state}' for state, number in states.items()) or 'none'}.")
    if price is not None:
        said.append(f"Costs are at ${price:g} per GPU-hour, for all the GPUs that each job held.")
    return [*said, *scope.left_out]


def _frontier(scope: Scope, targets: Sequence[iso.Target], first: str | None) -> Section:
    """`first` is the title of the workload that the charts open with."""
    trusted = [replace(group, rows=[row for row in group.rows if row.is_trusted]) for group in scope.shown_workloads]
    trusted.sort(key=lambda group: group.title != first)
    charts = FrontierCharts(
        "results", [group for group in trusted if group.rows], targets, scope.where, scope.ranked_by
    )
    return Section("frontier", "Frontier", [charts] if charts.workloads else [])


def _columns(scope: Scope, request: Request) -> list[str]:
    names = columns.chosen(scope.asked, request.columns)
    return [*names, *tables.COSTS] if request.price is not None and request.columns is None else names


def report_of(runs: Runs, request: Request) -> Report:
    """Raises `InputError` for a column, condition, level or price that can give nothing."""
    where = None if request.where is None else choosing.read(request.where).text
    runs = _priced(runs, request.price)
    found = _history(runs, request.history, where)
    scope = Scope(_in_detail(runs, found, request.history), where)
    scope.check()
    targets, names = iso.targets(request.at, scope.throughput), _columns(scope, request)
    levelled = iso_ranking.part(scope, targets)
    compared = pairings(scope, request.at)
    parts = [
        over_time.part(found, scope.asked) if found else Part(),
        searches.part(scope),
        Part(levelled.findings),
        headlines.part(scope),
        Part(sections=[_frontier(scope, targets, verdicts.worst_workload(compared)), *levelled.sections]),
        problems.failures(scope),
        verdicts.part(compared, with_workloads=len(scope.workloads) > 1),
        Part(sections=[tables.results(scope, names)]),
        problems.caveats(scope),
    ]
    sections = [
        *(section for part in parts for section in part.sections),
        tables.profiles(scope, compared),
        tables.accuracy(scope),
        tables.telemetry(scope, names),
        tables.gpu_time(scope),
        reproducing.section(scope),
    ]
    return Report(
        title=found.name if found else ", ".join(run.name for run, _ in runs),
        banner=markup.SIMULATED if any(run.simulated for run, _ in scope.runs) else "",
        about=_about(scope, found, len(runs), request.price),
        summary=sorted((one for part in parts for one in part.findings), key=lambda finding: finding.urgency),
        sections=[section for section in sections if section.blocks],
    )
