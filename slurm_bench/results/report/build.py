"""Build the model of a report from runs and from what the user has asked for."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from slurm_bench import markup
from slurm_bench.results import choosing, columns, pricing, wording
from slurm_bench.results.comparison import iso
from slurm_bench.results.history.history import History, history
from slurm_bench.results.report import (
    bottlenecks,
    headlines,
    iso_ranking,
    over_time,
    problems,
    reproducing,
    searches,
    tables,
    verdicts,
)
from slurm_bench.results.report.model import Bullets, FrontierCharts, Part, Report, Section
from slurm_bench.results.report.pairings import pairings
from slurm_bench.results.report.scope import Runs, Scope, all_rows, narrowed
from slurm_bench.results.table import Results

_FEWEST_RUNS_FOR_A_HISTORY = 3
"""From this many runs of one benchmark, a report includes their history even without `--history`."""
_MOST_RUNS_IN_DETAIL = 4
"""With more runs than this, a report with a history covers only the last two in detail."""


@dataclass(frozen=True)
class ReportOptions:
    """The options of `sb.report`."""

    columns: columns.Names | None = None
    history: bool = False
    where: str | None = None
    at: iso.At = ()
    price: float | None = None


def _history(runs: Runs, is_asked_for: bool, where: str | None) -> History | None:
    names = {run.manifest.benchmark for run, _ in runs}
    if is_asked_for or (len(runs) >= _FEWEST_RUNS_FOR_A_HISTORY and len(names) == 1):
        return history(runs[0][0].manifest.benchmark, narrowed(runs, where), None)
    return None


def _in_detail(runs: Runs, timeline: History | None, is_asked_for: bool) -> Runs:
    """Return the runs that the report covers in detail. Of a long history, these are only the last two."""
    if not timeline or not (is_asked_for or len(runs) > _MOST_RUNS_IN_DETAIL):
        return runs
    by_path = {str(run.path): (run, rows) for run, rows in runs}
    return [by_path[ref.path] for ref in timeline.runs[-2:]]


def _about(scope: Scope, timeline: History | None, all_runs: int, price: float | None) -> list[str]:
    """Return the opening sentences: what was measured, and what the report leaves out."""
    setups = dict.fromkeys(f"{row.model} on {row.hardware} with {row.engine}" for row in scope.asked)
    states = Counter(row.state for row in scope.shown)
    sentences = [f"{'; '.join(setups)}."] if setups else []
    if timeline:
        sentences.append(timeline.title)
    if len(scope.runs) < all_runs:
        sentences.append(f"All but the history is about {' and '.join(run.name for run, _ in scope.runs)}.")
    sentences.append(f"Points: {', '.join(f'{number:,} {state}' for state, number in states.items()) or 'none'}.")
    if price is not None:
        sentences.append(f"Costs are at ${price:g} per GPU-hour, for all the GPUs that each job held.")
    return [*sentences, *scope.left_out]


def _frontier(scope: Scope, targets: Sequence[iso.Target], first: str | None) -> Section:
    """Return the section with the frontier charts. `first` is the title of the workload that they open with."""
    trusted = [replace(group, rows=[row for row in group.rows if row.is_trusted]) for group in scope.shown_workloads]
    trusted.sort(key=lambda group: group.title != first)
    groups = [group for group in trusted if group.rows]
    charts = FrontierCharts("results", groups, targets, scope.where, scope.ranked_by)
    return Section("frontier", "Frontier", [charts] if groups else [])


def _label_key(scope: Scope) -> Section:
    lines = wording.label_key(scope.asked)
    return Section("labels", "How to read the labels", [Bullets(lines)] if lines else [])


def build_report(runs: Runs, options: ReportOptions) -> Report:
    """Build the model of a report. Raise `InputError` for a column, condition, target or price that gives nothing."""
    where = None if options.where is None else choosing.parse_condition(options.where).text
    if (price := options.price) is not None:
        pricing.check(all_rows(runs), price)
        runs = [(run, Results(pricing.repriced(row, price) for row in rows)) for run, rows in runs]
    timeline = _history(runs, options.history, where)
    scope = Scope(_in_detail(runs, timeline, options.history), where)
    scope.check()
    targets = iso.parse_targets(options.at, scope.throughput)
    names = columns.chosen(scope.asked, options.columns)
    if options.price is not None and options.columns is None:
        names += pricing.COSTS
    at_targets = iso_ranking.part(scope, targets)
    compared = pairings(scope, options.at)
    parts = [
        over_time.part(timeline, scope.asked) if timeline else Part(),
        searches.part(scope),
        Part(at_targets.findings),
        headlines.part(scope),
        Part(sections=[_frontier(scope, targets, verdicts.worst_workload(compared)), *at_targets.sections]),
        problems.failures(scope),
        verdicts.part(compared, with_workloads=len(scope.workloads) > 1),
        Part(sections=[tables.results(scope, names), _label_key(scope), bottlenecks.section(scope)]),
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
        title=timeline.name if timeline else ", ".join(run.name for run, _ in runs),
        banner=markup.SIMULATED if any(run.simulated for run, _ in scope.runs) else "",
        about=_about(scope, timeline, len(runs), options.price),
        summary=sorted((finding for part in parts for finding in part.findings), key=lambda finding: finding.urgency),
        sections=[section for section in sections if section.blocks],
    )
