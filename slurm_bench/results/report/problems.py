"""Report what went wrong: the points without a result, the failures that were later overcome, and the caveats."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from slurm_bench import markup
from slurm_bench.contract.results import ACTIVE_STATES, Error
from slurm_bench.results import reading
from slurm_bench.results.experiments import is_experiment
from slurm_bench.results.report.model import Block, Bullets, Code, Finding, Heading, Paragraph, Part, Section, Urgency
from slurm_bench.results.report.scope import Scope
from slurm_bench.results.result import Result, grouped
from slurm_bench.results.wording import at_rows, first_few, without_numbers
from slurm_bench.run.store.attempts import AttemptReader

_ID, _TITLE = "failures", "Points that did not succeed"
_MOST_IN_THE_SUMMARY = 5
"""How many problems of each urgency the summary lists."""
_OPENINGS = {
    Urgency.FAILURE: "{} failures:",
    Urgency.WARNING: "{} failures that a rerun superseded:",
    Urgency.NOTE: "{} failures of earlier attempts or of experiments:",
}


@dataclass(frozen=True)
class _Problem:
    """The attempts of one series that ended with the same kind of error."""

    urgency: Urgency
    text: str
    attempts: list[Result]

    def blocks(self) -> Iterator[Block]:
        """Yield the heading and the error messages. Messages that differ only in their numbers are quoted once."""
        yield Heading(self.text)
        for group in grouped(self.attempts, lambda row: without_numbers(_error(row).message)).values():
            yield Code(f"{group[0].id}: {_error(group[0]).message}")
            if others := [row.id for row in group[1:] if row.id != group[0].id]:
                yield Paragraph(f"Likewise {', '.join(dict.fromkeys(others))}.")


def _error(row: Result) -> Error:
    assert row.stored_attempt.error
    return row.stored_attempt.error


def _where(rows: Sequence[Result], scope: Scope) -> str:
    """Name the series and loads of these rows, and their lengths if the report has several workloads."""

    def name(row: Result) -> str:
        return f"{scope.names.full(row)} ({row.lengths_label})" if len(scope.workloads) > 1 else scope.names.full(row)

    return "; ".join(f"{series} {at_rows(group)}" for series, group in grouped(rows, name).items())


def _problems(attempts: Sequence[Result], scope: Scope, urgency: Urgency, template: str) -> list[_Problem]:
    """Group failed attempts into problems. `template` is a sentence in which {where} and {what} are filled in."""
    ended = [row for row in attempts if row.error]
    groups = grouped(ended, lambda row: (scope.names.full(row), row.state, _error(row).kind))
    return [
        _Problem(urgency, template.format(where=_where(group, scope), what=f"{state}, {kind}"), group)
        for (_, state, kind), group in groups.items()
    ]


def _overcome(scope: Scope) -> tuple[list[Result], list[Result]]:
    """Return the failed attempts that a changed copy has superseded, and those that were retried with success."""
    superseded, retried = [], []
    for run, rows in scope.runs:
        succeeded = [start for row in rows if row.state == "succeeded" for start in row.each_start]
        if not any(row.changed or row.attempt > 1 for row in succeeded):
            continue
        successful_attempt = {row.id: row.attempt for row in succeeded}
        successors = {*successful_attempt, *(row.search for row in succeeded if row.search)}
        for attempt in reading.read_rows(run, AttemptReader(run).read({}), attempts=True):
            if attempt.mended_by in successors:
                superseded.append(attempt)
            elif attempt.attempt < successful_attempt.get(attempt.id, 0):
                retried.append(attempt)
    return superseded, retried


def _all_problems(scope: Scope) -> list[_Problem]:
    rows = scope.asked
    planned = [row for row in rows if not is_experiment(row)]
    reruns = [Result(row.directory, row.rerun_that_failed, row.membership) for row in rows if row.rerun_that_failed]
    superseded, retried = _overcome(scope)
    kinds = [
        (planned, Urgency.FAILURE, "{where}: {what}."),
        (reruns, Urgency.FAILURE, "{where}: a rerun ended as {what}. The metrics are those of an earlier attempt."),
        (superseded, Urgency.WARNING, "{where}: {what}. A rerun with other settings superseded it, marked *."),
        (retried, Urgency.NOTE, "{where}: {what}. A later attempt succeeded."),
        (list(filter(is_experiment, rows)), Urgency.NOTE, "The experiment {where}: {what}."),
    ]
    return [problem for attempts, urgency, text in kinds for problem in _problems(attempts, scope, urgency, text)]


def failures(scope: Scope) -> Part:
    problems = _all_problems(scope)
    summary = []
    for urgency in Urgency:
        if texts := [problem.text for problem in problems if problem.urgency is urgency]:
            listed = first_few(texts, _MOST_IN_THE_SUMMARY, "failure", _TITLE)
            opening, details = (texts[0], []) if len(texts) == 1 else (_OPENINGS[urgency].format(len(texts)), listed)
            summary.append(Finding(urgency, opening, details, section=_ID))
    if active := sum(row.state in ACTIVE_STATES for row in scope.asked):
        points = markup.count(active, "point")
        summary.append(Finding(Urgency.WARNING, f"The report is not final: it waits for {points}."))
    return Part(summary, [Section(_ID, _TITLE, [block for problem in problems for block in problem.blocks()])])


def caveats(scope: Scope) -> Part:
    """List each remark on a point once. Of remarks that differ only in their numbers, the last is quoted."""
    rows = scope.asked
    remarks = [(remark, row) for row in rows for remark in row.remarks]
    sentences = []
    for group in grouped(remarks, lambda pair: without_numbers(pair[0])).values():
        concerned, (remark, last) = [row for _, row in group], group[-1]
        where = "Every point" if len(set(map(id, concerned))) == len(rows) > 1 else _where(concerned, scope)
        example = f" (as for {last.label} {at_rows([last])})" if len({text for text, _ in group}) > 1 else ""
        sentences.append(f"{where}{example}: {remark}")
    fakes = dict.fromkeys(fake for row in rows for fake in row.fakes)
    summary = [Finding(Urgency.WARNING, f"{fake} fakes the output of some of these points.") for fake in fakes]
    return Part(summary, [Section("caveats", "Caveats", [Bullets(sentences)] if sentences else [])])
