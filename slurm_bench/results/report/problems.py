"""What went wrong: the points without a result, the failures that another attempt covers, and each caveat once."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from slurm_bench import markup
from slurm_bench.contract.results import ACTIVE_STATES, Error
from slurm_bench.results import reading
from slurm_bench.results.comparison import findings
from slurm_bench.results.report.model import Block, Bullets, Code, Finding, Heading, Paragraph, Part, Section, Urgency
from slurm_bench.results.report.scope import Scope, is_experiment
from slurm_bench.results.report.wording import at_loads, first_of
from slurm_bench.results.result import Result, grouped
from slurm_bench.run.store.attempts import AttemptReader

_ID, _TITLE = "failures", "Points that did not succeed"
_MOST_IN_THE_SUMMARY = 5


@dataclass(frozen=True)
class _Problem:
    """The attempts of one series that ended with the same kind of error."""

    urgency: Urgency
    text: str
    attempts: list[Result]

    def blocks(self) -> Iterator[Block]:
        """Messages that differ only in their numbers are quoted once."""
        yield Heading(self.text)
        for own in grouped(self.attempts, lambda row: findings.kind_of(_error(row).message)).values():
            yield Code(f"{own[0].id}: {_error(own[0]).message}")
            if others := [row.id for row in own[1:] if row.id != own[0].id]:
                yield Paragraph(f"Likewise {', '.join(dict.fromkeys(others))}.")


def _error(row: Result) -> Error:
    assert row.stored_attempt.error
    return row.stored_attempt.error


def _where(rows: Sequence[Result], scope: Scope) -> str:
    """The series and loads of these rows, and their lengths if the report has several workloads."""

    def name(row: Result) -> str:
        return f"{scope.names.full(row)} ({row.lengths_label})" if len(scope.workloads) > 1 else scope.names.full(row)

    return "; ".join(f"{series} {at_loads(own)}" for series, own in grouped(rows, name).items())


def _problems(attempts: Sequence[Result], scope: Scope, urgency: Urgency, wording: str) -> list[_Problem]:
    """`wording` is a sentence in which {where} and {what} are filled in."""
    ended = [row for row in attempts if row.error]
    groups = grouped(ended, lambda row: (scope.names.full(row), row.state, _error(row).kind))
    return [
        _Problem(urgency, wording.format(where=_where(own, scope), what=f"{state}, {kind}"), own)
        for (_, state, kind), own in groups.items()
    ]


def _failed_reruns(rows: Sequence[Result]) -> list[Result]:
    return [Result(row.directory, row.rerun_that_failed, row.membership) for row in rows if row.rerun_that_failed]


def _overcome(scope: Scope) -> tuple[list[Result], list[Result]]:
    """The failed attempts that a changed copy has mended, and those that a later attempt has made good."""
    mended, retried = [], []
    for run, rows in scope.runs:
        succeeded = [start for row in rows if row.state == "succeeded" for start in row.each_start]
        if not any(row.changed or row.attempt > 1 for row in succeeded):
            continue
        standing = {row.id: row.attempt for row in succeeded}
        menders = {*standing, *(row.search for row in succeeded if row.search)}
        for attempt in reading.rows_of(run, AttemptReader(run).read({}), attempts=True):
            if attempt.mended_by in menders:
                mended.append(attempt)
            elif attempt.attempt < standing.get(attempt.id, 0):
                retried.append(attempt)
    return mended, retried


def _all_problems(scope: Scope) -> list[_Problem]:
    planned = [row for row in scope.asked if not is_experiment(row)]
    experiments = [row for row in scope.asked if is_experiment(row)]
    mended, retried = _overcome(scope)
    kept = "{where}: a rerun ended as {what}. The metrics are those of an earlier attempt."
    return [
        *_problems(planned, scope, Urgency.FAILURE, "{where}: {what}."),
        *_problems(_failed_reruns(scope.asked), scope, Urgency.FAILURE, kept),
        *_problems(
            mended, scope, Urgency.WARNING, "{where}: {what}. A rerun with other settings superseded it, marked *."
        ),
        *_problems(retried, scope, Urgency.NOTE, "{where}: {what}. A later attempt succeeded."),
        *_problems(experiments, scope, Urgency.NOTE, "The experiment {where}: {what}."),
    ]


def failures(scope: Scope) -> Part:
    problems = _all_problems(scope)
    summary = []
    for urgency in Urgency:
        if texts := [problem.text for problem in problems if problem.urgency is urgency]:
            first, *others = first_of(texts, _MOST_IN_THE_SUMMARY, "failure", _TITLE)
            summary.append(Finding(urgency, first, others, section=_ID))
    if active := sum(row.state in ACTIVE_STATES for row in scope.asked):
        summary.append(
            Finding(Urgency.WARNING, f"The report is not final: it waits for {markup.count(active, 'point')}.")
        )
    return Part(summary, [Section(_ID, _TITLE, [block for problem in problems for block in problem.blocks()])])


def caveats(scope: Scope) -> Part:
    """Each remark on a point once. Of remarks that differ only in their numbers, the last is quoted."""
    rows = scope.asked
    kinds: dict[str, list[tuple[str, Result]]] = {}
    for row in rows:
        for remark in row.remarks:
            kinds.setdefault(findings.kind_of(remark), []).append((remark, row))
    said = []
    for own in kinds.values():
        concerned, (remark, last) = [row for _, row in own], own[-1]
        where = "Every point" if len(set(map(id, concerned))) == len(rows) > 1 else _where(concerned, scope)
        example = f" (as for {last.label} {at_loads([last])})" if len({text for text, _ in own}) > 1 else ""
        said.append(f"{where}{example}: {remark}")
    fakes = dict.fromkeys(fake for row in rows for fake in row.fakes)
    summary = [Finding(Urgency.WARNING, f"{fake} fakes the output of some of these points.") for fake in fakes]
    return Part(summary, [Section("caveats", "Caveats", [Bullets(said)] if said else [])])
