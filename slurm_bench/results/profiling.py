"""Tabulate the kernels of a profile, and compare the kernels of two profiles."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from slurm_bench import markup
from slurm_bench.contract.profiling import Kernel, ProfileSummary, RoleProfile
from slurm_bench.contract.results import show
from slurm_bench.results.result import Result

SHOWN = 10
"""How many kernels a table shows."""


class Table(NamedTuple):
    """A titled table of text, which the terminal, a notebook and the report each lay out in their own way."""

    title: str
    header: list[str]
    rows: list[list[str]]

    def as_text(self, notes: Sequence[str] = ()) -> str:
        return "\n".join([self.title, markup.text_table(self.header, self.rows), *notes])

    def as_html(self, notes: Sequence[str] = ()) -> str:
        table = markup.html_table(self.header, self.rows)
        return "".join([markup.html_text(self.title), table, *map(markup.html_text, notes)])


def _summary(row: Result) -> ProfileSummary | None:
    return row.stored_attempt.result.profile if row.stored_attempt.result else None


def _us_per_call(kernel: Kernel) -> float:
    return 1000 * kernel.ms / kernel.calls


def _table(row: Result, summary: ProfileSummary, role: RoleProfile) -> Table:
    noun = "kernel" if role.on_gpu else "CPU operator"
    ranks = f", the mean of {role.ranks} ranks" if role.ranks > 1 else ""
    window = f"about {markup.count(summary.steps, 'request' if role.by_requests else 'step')}"
    title = f"{row.id}, {role.worker}: {show(role.total_ms)} ms in {noun}s over {window}{ranks}"
    lines = []
    for kernel in role.kernels[:SHOWN]:
        share = kernel.ms / (role.total_ms or 1)
        lines.append([kernel.name, f"{share:.1%}", show(kernel.ms), show(kernel.calls), show(_us_per_call(kernel))])
    return Table(title, [noun, "share", "ms", "calls", "µs each"], lines)


def tables(rows: Sequence[Result]) -> list[Table]:
    """Return a table of the most time-consuming kernels for each profile and role."""
    return [_table(row, summary, role) for row in rows if (summary := _summary(row)) for role in summary.roles]


def records(rows: Sequence[Result]) -> Iterator[dict[str, Any]]:
    """Yield a record for each profile, role and kernel."""
    for row in rows:
        if summary := _summary(row):
            point = {key: row[key] for key in ("run", "id", "variant", "simulated")}
            for role in summary.roles:
                for kernel in role.kernels:
                    yield {**point, "role": role.role, **vars(kernel), "share": kernel.ms / (role.total_ms or 1)}


@dataclass(frozen=True)
class KernelChange:
    name: str
    a: Kernel | None
    b: Kernel | None
    """The kernel in each profile, or None where it is not among the kernels that the profile has kept."""

    @property
    def added_ms(self) -> float:
        return (self.b.ms if self.b else 0) - (self.a.ms if self.a else 0)

    def cells(self) -> list[str]:
        a, b = self.a, self.b
        per_call = "only in A" if a else "only in B"
        if a and b:
            per_call = f"{_us_per_call(b) / _us_per_call(a) - 1:+.0%}" if a.ms else "-"
        return [self.name, show(a and a.ms), show(b and b.ms), show(a and a.calls), show(b and b.calls), per_call]


@dataclass(frozen=True)
class ProfileComparison:
    """The kernels of one role in two profiles, which `a` and `b` name."""

    a: str
    b: str
    role: str
    total_ms: list[float]
    kernels: list[KernelChange]
    """The changes, with the kernels whose total time moved most first."""
    caveats: list[str]

    def table(self) -> Table:
        before, after = map(show, self.total_ms)
        title = f"Kernels of {self.role}. A: {self.a} ({before} ms). B: {self.b} ({after} ms)."
        header = ["kernel", "A ms", "B ms", "A calls", "B calls", "time a call"]
        return Table(title, header, [change.cells() for change in self.kernels[:SHOWN]])


def _changes(a: RoleProfile, b: RoleProfile) -> list[KernelChange]:
    in_a, in_b = ({kernel.name: kernel for kernel in role.kernels} for role in (a, b))
    changes = [KernelChange(name, in_a.get(name), in_b.get(name)) for name in in_a | in_b]
    return sorted(changes, key=lambda change: -abs(change.added_ms))


def compare_profiles(a: Result, b: Result, names: tuple[str, str]) -> list[ProfileComparison]:
    """Compare each role that two profiled points share. `names` are the names of the points' series."""
    first, second = _summary(a), _summary(b)
    if not (first and second):
        return []
    caveats = ["Each is one window, whose batches may differ, so a small change may be noise."]
    if (first.kind, first.steps) != (second.kind, second.steps):
        caveats.append(
            f"A has {first.steps} steps of {first.kind}, and B {second.steps} of {second.kind}. Go by the time a call."
        )
    labels = [f"{name} at concurrency {row.concurrency}" for name, row in zip(names, (a, b), strict=True)]
    return [
        ProfileComparison(labels[0], labels[1], old.role, [old.total_ms, new.total_ms], _changes(old, new), caveats)
        for old in first.roles
        for new in second.roles
        if (old.role, old.on_gpu) == (new.role, new.on_gpu)
    ]
