"""A profile's kernels as tables, and which of them changed between two profiles."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from slurm_bench import markup
from slurm_bench.contract import wire
from slurm_bench.contract.profiling import Kernel, ProfileSummary, RoleProfile
from slurm_bench.contract.results import show
from slurm_bench.results.result import Result

SHOWN = 10


class Table(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]

    def as_html(self) -> str:
        return markup.html_text(self.title) + markup.html_table(self.header, self.rows)


def _summary(row: Result) -> ProfileSummary | None:
    return wire.decode(ProfileSummary, row.profile) if row.profile else None


def _noun(role: RoleProfile) -> str:
    return "kernel" if role.on_gpu else "CPU operator"


def _us_each(kernel: Kernel) -> float:
    return 1000 * kernel.ms / kernel.calls


def _table(row: Result, summary: ProfileSummary, role: RoleProfile) -> Table:
    ranks = f", the mean of {role.ranks} ranks" if role.ranks > 1 else ""
    window = f"about {markup.count(summary.steps, 'request' if role.by_requests else 'step')}"
    title = f"{row.id}, {role.worker}: {show(role.total_ms)} ms in {_noun(role)}s over {window}{ranks}"
    lines = [
        [one.name, f"{one.ms / (role.total_ms or 1):.1%}", show(one.ms), show(one.calls), show(_us_each(one))]
        for one in role.kernels[:SHOWN]
    ]
    return Table(title, [_noun(role), "share", "ms", "calls", "µs each"], lines)


def tables(rows: Sequence[Result]) -> list[Table]:
    """The top kernels of each profile and role."""
    return [_table(row, summary, role) for row in rows if (summary := _summary(row)) for role in summary.roles]


def records(rows: Sequence[Result]) -> Iterator[dict[str, Any]]:
    for row in rows:
        summary = _summary(row)
        for role in summary.roles if summary else ():
            about = {**{key: row[key] for key in ("run", "id", "variant", "simulated")}, "role": role.role}
            yield from ({**about, **vars(one), "share": one.ms / (role.total_ms or 1)} for one in role.kernels)


@dataclass(frozen=True)
class KernelChange:
    name: str
    a: Kernel | None
    b: Kernel | None
    """None where it is not among that profile's longest."""

    @property
    def added_ms(self) -> float:
        return (self.b.ms if self.b else 0) - (self.a.ms if self.a else 0)

    def cells(self) -> list[str]:
        each = "only in A" if self.a else "only in B"
        if self.a and self.b:
            each = f"{_us_each(self.b) / _us_each(self.a) - 1:+.0%}" if self.a.ms else "-"
        sides = (self.a, self.b)
        return [self.name, *(show(one and one.ms) for one in sides), *(show(one and one.calls) for one in sides), each]


@dataclass(frozen=True)
class ProfileContest:
    """One role in two profiles."""

    a: str
    b: str
    role: str
    total_ms: list[float]
    kernels: list[KernelChange]
    """Those whose time moved most come first."""
    caveats: list[str]

    def table(self) -> Table:
        before, after = map(show, self.total_ms)
        title = f"Kernels of {self.role}. A: {self.a} ({before} ms). B: {self.b} ({after} ms)."
        header = ["kernel", "A ms", "B ms", "A calls", "B calls", "time a call"]
        return Table(title, header, [change.cells() for change in self.kernels[:SHOWN]])


def _changes(a: RoleProfile, b: RoleProfile) -> list[KernelChange]:
    ours, theirs = ({kernel.name: kernel for kernel in role.kernels} for role in (a, b))
    changes = [KernelChange(name, ours.get(name), theirs.get(name)) for name in ours | theirs]
    return sorted(changes, key=lambda change: -abs(change.added_ms))


def contests(a: Result, b: Result, names: tuple[str, str]) -> list[ProfileContest]:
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
        ProfileContest(labels[0], labels[1], one.role, [one.total_ms, other.total_ms], _changes(one, other), caveats)
        for one in first.roles
        for other in second.roles
        if (one.role, one.on_gpu) == (other.role, other.on_gpu)
    ]
