"""A benchmark's runs over time: each point's figure, where it changed for good, and what differed in that run."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from slurm_bench import markup
from slurm_bench.contract.results import show
from slurm_bench.errors import InputError
from slurm_bench.results import differences, history_plot, plots, steps
from slurm_bench.results.result import Result, timestamp
from slurm_bench.runs.directory import RunDirectory
from slurm_bench.runs.lineage import work_of
from slurm_bench.spec import metrics

_BARS = "▁▂▃▄▅▆▇█"
_RUNS_IN_A_TREND = 30
_FLATTEST = 0.1
"""A trend's bars span at least this share of its figure, or noise would look like a cliff."""


@dataclass(frozen=True)
class Night:
    run: str
    started: str
    path: str


@dataclass(frozen=True)
class Shift:
    """`run` is the first with the new level, or the first that failed."""

    run: str
    started: str
    before: float
    after: float | None
    """None where the point stopped succeeding."""
    change: float | None
    lasting: bool
    differs: dict[str, list[Any]]
    """From the run before it, as [old, new]."""

    def __str__(self) -> str:
        if self.after is None:
            return "fails"
        share = "" if self.change is None else f"{self.change:+.1%}, "
        return f"{share}from {show(self.before)} to {show(self.after)}"


@dataclass(frozen=True)
class Track:
    """One point, or one search's answer. Its lists have an item for each run."""

    label: str
    shape: str
    load: str
    concurrency: int | None
    values: list[float | None]
    states: list[str | None]
    changes: list[Shift]

    @property
    def trend(self) -> str:
        values, states = self.values[-_RUNS_IN_A_TREND:], self.states[-_RUNS_IN_A_TREND:]
        known = [value for value in values if value is not None] or [0]
        span = max(max(known) - min(known), _FLATTEST * max(known)) or 1
        bottom = (max(known) + min(known) - span) / 2
        gaps = ["x" if state in ("failed", "invalid") else " " for state in states]
        return "".join(
            gap if value is None else _BARS[round((value - bottom) / span * (len(_BARS) - 1))]
            for value, gap in zip(values, gaps, strict=True)
        )


@dataclass(frozen=True)
class Event:
    """The changes that began in one run."""

    headline: str
    moves: list[str]
    differs: list[str]


@dataclass(frozen=True, repr=False)
class History:
    """What `sb.history` finds.

    Example:
        [change.run for track in sb.history("nightly").series for change in track.changes if change.lasting]
    """

    name: str
    metric: str
    simulated: bool
    runs: list[Night]
    series: list[Track]
    notes: list[str] = field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        """What `slurm-bench history --json` prints."""
        return asdict(self)

    @property
    def title(self) -> str:
        """The runs that it spans, and the figure."""
        days = " to ".join(dict.fromkeys(night.started[:10] for night in (self.runs[0], self.runs[-1])))
        return f"{self.name}: {markup.count(len(self.runs), 'run')}, {days}. {metrics.METRICS[self.metric].label}."

    @property
    def events(self) -> list[Event]:
        """Oldest first."""
        begun: dict[tuple[str, str, bool], list[tuple[Track, Shift]]] = {}
        for track in self.series:
            for shift in track.changes:
                begun.setdefault((shift.started, shift.run, shift.lasting), []).append((track, shift))
        several_shapes = len({track.shape for track in self.series}) > 1
        return [_event(begun[key], several_shapes) for key in sorted(begun)]

    @property
    def verdict(self) -> list[str]:
        """That nothing has changed, if so, and what must be borne in mind."""
        calm = "No lasting change." if len(self.runs) > steps.LASTING else "It is too early to tell a lasting change."
        return [*([] if any(shift.lasting for one in self.series for shift in one.changes) else [calm]), *self.notes]

    def table(self) -> tuple[list[str], list[list[str]]]:
        """A line for each point, with its first and its latest figure."""
        several_shapes = len({track.shape for track in self.series}) > 1
        lines = []
        for track in self.series:
            first = next((value for value in track.values if value is not None), None)
            latest = track.values[-1]
            change = f"{latest / first - 1:+.1%}" if first and latest is not None else "-"
            now = show(latest) if track.states[-1] in (None, "succeeded") else str(track.states[-1])
            name = f"{track.label}, {track.shape}" if several_shapes else track.label
            lines.append([name, track.load.removeprefix("concurrency "), track.trend, show(first), now, change])
        shown = min(len(self.runs), _RUNS_IN_A_TREND)
        return ["series", "load", f"last {shown}", "first", "latest", "change"], lines

    def plot(self) -> Any:
        """A plotly figure over time, with each series at its highest load and the others to be picked in the legend.

        Example:
            sb.history("nightly", metric="ttft_p90_ms").plot()
        """
        return plots.with_legend_below(history_plot.draw(self))

    def __repr__(self) -> str:
        lines = [line for event in self.events for line in (event.headline, *event.moves, *event.differs)]
        return "\n".join([*[markup.SIMULATED] * self.simulated, self.title, *lines, *self.verdict])

    def _repr_html_(self) -> str:
        parts = [markup.html_table(*self.table())]
        for event in self.events:
            parts += [markup.html_text(event.headline, "b"), *map(markup.html_text, [*event.moves, *event.differs])]
        return markup.html_card(self.title, *parts, *map(markup.html_text, self.verdict), simulated=self.simulated)


def _event(moved: Sequence[tuple[Track, Shift]], with_shapes: bool) -> Event:
    first = moved[0][1]
    kind = "A lasting change" if first.lasting else "A change that may not last"
    moves = [f"{t.label} at {t.load}{f' ({t.shape})' if with_shapes else ''}: {shift}." for t, shift in moved]
    differs = dict.fromkeys(line for _, shift in moved for line in differences.in_words(shift.differs))
    nothing = "Nothing that is recorded differs from the run before."
    return Event(f"{kind} began with {first.run} ({first.started[:10]}).", moves, list(differs) or [nothing])


def _shift(night: Night, old: Result, new: Result, before: float, after: float | None, lasting: bool) -> Shift:
    change = after / before - 1 if before and after is not None else None
    return Shift(night.run, night.started, before, after, change, lasting, differences.over_time(old, new))


def _steps(rows: Mapping[int, Result], nights: Sequence[Night], metric: str) -> Iterator[Shift]:
    measured = [(at, row) for at, row in rows.items() if row.is_trusted and row[metric] is not None]
    measured = [(at, row) for at, row in measured if not row["reused"]]  # A copy would make the noise look small.
    values = [row[metric] for _, row in measured]
    widths = [row["ci95"][metric] / row[metric] for _, row in measured if row[metric] and metric in row["ci95"]]
    floor = max((row.search_precision for _, row in measured), default=0)
    for step in steps.find(values, max(floor, steps.threshold(values, widths))):
        (_, old), (at, new) = measured[step.at - 1 : step.at + 1]
        yield _shift(nights[at], old, new, step.before, step.after, step.is_lasting)


def _breakdowns(rows: Mapping[int, Result], nights: Sequence[Night], metric: str) -> Iterator[Shift]:
    """Where a point that had succeeded fails for some runs in a row, or up to the latest."""
    ended = [(at, row) for at, row in rows.items() if row["state"] in ("succeeded", "failed", "invalid")]
    streaks = [list(streak) for _, streak in itertools.groupby(ended, key=lambda pair: pair[1].is_trusted)]
    for before, streak in itertools.pairwise(streaks):
        (_, old), (at, new) = before[-1], streak[0]
        is_lasting = len(streak) >= steps.LASTING
        if old.is_trusted and old[metric] is not None and (is_lasting or streak is streaks[-1]):
            yield _shift(nights[at], old, new, old[metric], None, is_lasting)


def _track(rows: Mapping[int, Result], load: str, nights: Sequence[Night], metric: str) -> Track:
    latest = rows[max(rows)]
    each = [rows.get(at) for at in range(len(nights))]
    shifts = [*_steps(rows, nights, metric), *_breakdowns(rows, nights, metric)]
    return Track(
        label=latest["label"],
        shape=latest.shape,
        load=load,
        concurrency=None if latest["search"] else latest["concurrency"],
        values=[row[metric] if row and row.is_trusted else None for row in each],
        states=[row["state"] if row else None for row in each],
        changes=sorted(shifts, key=lambda shift: shift.started),
    )


def _loads(row: Result) -> list[str]:
    """An answer's load differs from run to run, so it goes by its limits. A search that failed stands for all."""
    if not row["search"]:
        return [row.load]
    limits = row.point["search"]["where"] if row["search"] == row["id"] else row.limits
    return [f"the best within {where}" for where in limits]


def _tracks(runs: Sequence[Sequence[Result]], nights: Sequence[Night], metric: str) -> list[Track]:
    found: dict[tuple[str, str, str, str], dict[int, Result]] = {}
    for at, rows in enumerate(runs):
        # Of two rows for one point, the one that succeeded is taken.
        for row in sorted((row for row in rows if not row["profiled"]), key=lambda row: row.is_trusted):
            work = work_of(row.point["load"], but=["rate"])
            for load in _loads(row):
                found.setdefault((row.place.series, row["hardware"], work, load), {})[at] = row
    order = {label: at for at, label in enumerate(dict.fromkeys(r["label"] for rows in runs[::-1] for r in rows))}

    def rank(key: tuple[str, str, str, str]) -> tuple[int, str, str, float]:
        row = found[key][max(found[key])]
        return order[row["label"]], key[1], key[2], 0 if row["search"] else row["rate"] or row["concurrency"]

    several_kinds = len({hardware for _, hardware, _, _ in found}) > 1
    several_windows = len({row["window"] for rows in runs for row in rows if not row.point["load"].get("trace")}) > 1
    tracks = []
    for key in sorted(found, key=rank):
        track, row = _track(found[key], key[3], nights, metric), found[key][max(found[key])]
        words = [track.label, key[1] if several_kinds else "", f"({row['window']})" if several_windows else ""]
        tracks.append(replace(track, label=" ".join(filter(None, words))))
    return tracks


def history(name: str, runs: Sequence[tuple[RunDirectory, Sequence[Result]]], metric: str | None) -> History:
    """Rehearsals count only where there is no real run."""
    simulated = all(run.simulated for run, _ in runs)
    kept = sorted(
        (pair for pair in runs if pair[0].simulated == simulated), key=lambda pair: pair[0].manifest["created"]
    )
    rows = [row for _, own in kept for row in own]
    metric = metric or plots.throughput_for(rows)
    metrics.metric(metric)
    if any(row.is_trusted for row in rows) and (why := plots.why_nothing(rows, metric)):
        raise InputError(why)
    nights = [Night(run.name, timestamp(run.manifest["created"]), str(run.path)) for run, _ in kept]
    fakes = Counter(fake for _, own in kept for fake in {fake for row in own for fake in row["fakes"]})
    notes = [f"{fake} fakes the output in {markup.count(times, 'run')}." for fake, times in fakes.items()]
    if left_out := len(runs) - len(kept):
        notes.append(f"Left out: {markup.count(left_out, 'rehearsal')}.")
    tracks = _tracks([own for _, own in kept], nights, metric)
    if never := sum("succeeded" not in track.states for track in tracks):
        notes.append(f"Succeeded in no run: {markup.count(never, 'point')}.")
    return History(name, metric, simulated, nights, tracks, notes)
