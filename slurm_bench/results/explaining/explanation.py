"""Define `Explanation`, which says what limits one point, and `Explanations`, the list that `explain` returns."""

from __future__ import annotations

import json
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from slurm_bench import markup
from slurm_bench.common import files
from slurm_bench.contract import wire
from slurm_bench.contract.evidence import Bottleneck, Evidence, Judgement, RankEvidence, WorkerEvidence
from slurm_bench.contract.paths import RESULT
from slurm_bench.contract.results import show
from slurm_bench.errors import InputError
from slurm_bench.results import choosing
from slurm_bench.results.explaining import facts, remedies, times
from slurm_bench.results.result import Result

_RARER_QUEUES = ("bootstrap", "sending", "prealloc", "receiving")
"""The fields of `RankEvidence` that get a column only if some rank has requests there."""
_MOST_IN_HTML = 200


@dataclass(frozen=True, repr=False)
class Explanation:
    """What limits one point's throughput, the evidence for that, and the one change that should help most.

    Example:
        (explanation,) = run.results().explain("dep8-c512")
        explanation.bottleneck, explanation.summary, explanation.remedy
    """

    result: Result
    """The point's row."""
    bottleneck: Bottleneck
    """The verdict, which is the same as the row's `bottleneck`."""
    summary: str
    """The verdict and its evidence, in a sentence or two."""
    remedy: str = ""
    """The change that should raise throughput most. For `unknown`, what would give a verdict, if anything."""
    notes: list[str] = field(default_factory=list)
    """What else the evidence shows, such as a slow worker that is not the bottleneck."""
    ttft_ms: dict[str, float] = field(default_factory=dict)
    """The parts of the mean TTFT: `queue`, `prefill`, `transfer`, `decode_queue` and `other`. Empty if not known."""
    worker: str | None = None
    """The worker at which the bottleneck shows most."""
    evidence: Evidence | None = None
    """The numbers from which the point was judged, for each worker and DP rank."""
    settings: dict[str, Any] = field(default_factory=dict)
    """The remedy as `run.rerun(id, set=...)` takes it. Empty if it is no setting, or the evidence gives no value."""

    @property
    def command(self) -> str:
        """The `slurm-bench rerun` command that tries the remedy, or an empty string if there are no `settings`."""
        if not self.settings:
            return ""
        run, here = self.result.directory.path, Path.cwd()
        where = run.relative_to(here) if run.is_relative_to(here) else run
        words = ["slurm-bench", "rerun", str(where), self.result.id]
        for path, value in self.settings.items():
            words += ["--set", f"{path}={value if isinstance(value, str) else json.dumps(value)}"]
        return shlex.join(words)

    @property
    def title(self) -> str:
        """The point's id, series and load."""
        row = self.result
        return f"{row.id}: {row.label}" + ("" if row.is_search else f" at {row.load_label}")

    @property
    def details(self) -> list[str]:
        """The sentences that follow the summary and the remedy: the parts of TTFT, and the notes."""
        whole_ms = sum(self.ttft_ms.values())
        parts = [f"{show(ms)} ms {times.PARTS[name]}" for name, ms in self.ttft_ms.items() if ms >= 0.005 * whole_ms]
        return [f"Mean TTFT is {show(whole_ms)} ms: {', '.join(parts)}.", *self.notes] if parts else self.notes

    def queues(self) -> tuple[list[str], list[list[str]]]:
        """Return the header and the rows of a table with each DP rank's mean batch, queues and KV cache use."""
        workers = self.evidence.workers if self.evidence else []
        shown = ["running", "waiting", *(name for name in _RARER_QUEUES if any(each.total(name) for each in workers))]

        def cells(worker: WorkerEvidence, number: str, rank: RankEvidence) -> list[str]:
            name = f"{worker.name} rank {number}" if len(worker.ranks) > 1 else worker.name
            requests = [facts.amount(getattr(rank, queue)) for queue in shown]
            return [name, *requests, show(rank.batch_limit), f"{rank.kv_use:.0%}"]

        rows = [cells(worker, *rank) for worker in workers for rank in worker.ranks.items()]
        return ["worker", *shown, "limit", "KV use"], rows

    def to_dict(self) -> dict[str, Any]:
        """Return one entry of `slurm-bench explain --json`.

        Returns:
            Plain dicts, lists and scalars, which `json.dumps` accepts.
        """
        own = {name: wire.encode(value) for name, value in vars(self).items() if name != "result"}
        return (
            {key: self.result[key] for key in ("id", "label", "state", "simulated")} | own | {"command": self.command}
        )

    def _lines(self) -> list[str]:
        return [line for line in (self.summary, self.remedy, self.command, *self.details) if line]

    def __repr__(self) -> str:
        simulated = " (simulated)" if self.result.simulated else ""
        return "\n  ".join([self.title + simulated, *self._lines()])

    def _repr_html_(self) -> str:
        header, rows = self.queues()
        table = markup.html_table(header, rows) if rows else ""
        return markup.html_card(
            self.title, *map(markup.html_text, self._lines()), table, simulated=self.result.simulated
        )


class Explanations(list[Explanation]):
    """A list with the `Explanation` of each point, which prints as text and shows as a table in a notebook.

    Example:
        print(run.results().explain())
    """

    def __repr__(self) -> str:
        return "\n\n".join(map(repr, self)) or "There are no points to explain."

    def _repr_html_(self) -> str:
        if len(self) == 1:
            return self[0]._repr_html_()
        rows = [(each.title, " ".join([each.summary, *each.details]), each.remedy) for each in self[:_MOST_IN_HTML]]
        first = f", of which the first {len(rows)}" if len(rows) < len(self) else ""
        return markup.html_card(
            f"What limits {markup.count(len(self), 'point')}{first}",
            markup.html_table(("Point", "Bottleneck", "What to change"), rows),
            simulated=any(each.result.simulated for each in self),
        )


def _recorded(row: Result) -> Judgement | None:
    """Return the judgement in the row's result.json, which `Result` does not keep because it is large."""
    stored = files.read_json(row.folder / RESULT)
    try:
        return wire.decode(Judgement, stored["judgement"])
    except (ValueError, KeyError, TypeError):
        return None


def _without_verdict(row: Result) -> Explanation:
    """Return the explanation of a row that has no recorded judgement."""
    remedy, result = "", row.stored_attempt.result
    verdicts = [start.bottleneck for start in row.each_start]
    if row.state != "succeeded":
        why = f"the point has no valid result, as its state is {row.state}. {' '.join(row.notes[:1])}".strip()
    elif row.profiled:
        why = "the profiler slowed the servers."
    elif row.stored_attempt.is_estimate:
        why = "the search ended this probe early."
    elif len(set(verdicts)) > 1:
        why = f"the server starts disagree, with {', '.join(verdicts)}. `results --attempts` lists each start."
    elif result and result.repeats:
        why = "the repeats disagree, or were measured by a release that recorded no evidence."
    else:
        why, remedy = "the release that measured this point recorded no evidence.", "Rerun the point."
    return Explanation(row, "unknown", f"{facts.TITLES['unknown']}: {why}", remedy)


def explain_row(row: Result) -> Explanation:
    """Return a row's explanation. A row of several server starts has that of the first start with the row's verdict."""
    agreeing = [start for start in row.each_start if start.bottleneck == row.bottleneck]
    is_agreed = 2 * len(agreeing) > len(row.each_start)
    if not is_agreed or not (judgement := _recorded(agreeing[0])):
        return _without_verdict(row)
    verdict, notes = judgement.verdict, list(facts.side_notes(judgement))
    if verdict.bottleneck == "kv_cache" and row["preemptions"]:  # The tables' count, and not the samples' smaller one.
        notes.insert(0, f"The point had {markup.count(round(row['preemptions']), 'preemption')}.")
    if row.overloaded:
        notes.append("The servers fell behind the rate, so the queues grew for as long as the point ran.")
    if row.starts > 1:
        notes.append(f"{len(agreeing)} of {row.starts} server starts have this verdict, and these figures are of one.")
    remedy = remedies.remedy(agreeing[0], judgement)
    return Explanation(
        row,
        verdict.bottleneck,
        f"{facts.TITLES[verdict.bottleneck]}: {facts.reason(judgement)}",
        remedy.text,
        notes,
        times.ttft_parts_ms(judgement.evidence),
        verdict.worker,
        judgement.evidence,
        {} if row.probe else remedy.settings,
    )


def _selected(rows: Sequence[Result], pattern: str) -> list[Result]:
    if labelled := choosing.with_label(rows, pattern):
        return labelled
    ids: set[str] = set()
    problem = InputError(f'No row is the point "{pattern}". `results --attempts` lists superseded points too.')
    for directory in {row.directory.path: row.directory for row in rows}.values():
        try:
            ids.update(directory.find_points(pattern))
        except InputError as error:
            problem = error
    if selected := [row for row in rows if any(start.id in ids or start.search in ids for start in row.each_start)]:
        return [row for row in selected if not row.probe or row.id in ids] or selected
    raise problem


def explain(rows: Sequence[Result], pattern: str | None = None) -> Explanations:
    """Explain the rows that a pattern selects, or all. Raise `InputError` if it selects none."""
    return Explanations(map(explain_row, rows if pattern is None else _selected(rows, pattern)))
