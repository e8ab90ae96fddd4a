"""A benchmark's runs over time: each point's figure, where it changed for good, and what differed in that run."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from statistics import median
from typing import Any

from slurm_bench import markup
from slurm_bench.contract.results import DEFAULT_BETWEEN_STARTS, show
from slurm_bench.errors import InputError
from slurm_bench.results import differences, history_plot, judging, noise, plots, steps, workloads
from slurm_bench.results.result import Result, timestamp
from slurm_bench.runs.directory import RunDirectory
from slurm_bench.spec import metrics
from slurm_bench.spec.workload import OF_THE_SERVERS, Workload, level_of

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
    overloaded: bool = False
    """Whether the point has no figure because its servers no longer keep up with its rate."""

    def __str__(self) -> str:
        if self.after is None:
            return "is overloaded" if self.overloaded else "fails"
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
    metric: str = ""
    noise: float = 0
    """The standard deviation between runs that a change was judged against, as a share of the figure."""

    @property
    def trend(self) -> str:
        values, states = self.values[-_RUNS_IN_A_TREND:], self.states[-_RUNS_IN_A_TREND:]
        known = [value for value in values if value is not None] or [0]
        span = max(max(known) - min(known), _FLATTEST * max(known)) or 1
        bottom = (max(known) + min(known) - span) / 2
        gaps = ["x" if state in ("failed", "invalid", "overloaded") else " " for state in states]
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
    noise_from: list[str] = field(default_factory=list)
    """The sentence that says what was taken for the noise between runs."""

    def to_dict(self) -> dict[str, Any]:
        """What `slurm-bench history --json` prints."""
        return asdict(self)

    @property
    def title(self) -> str:
        """The runs that it spans, and the metrics."""
        days = " to ".join(dict.fromkeys(night.started[:10] for night in (self.runs[0], self.runs[-1])))
        labels = ", ".join(metrics.METRICS[name].label for name in self.metrics)
        return f"{self.name}: {markup.count(len(self.runs), 'run')}, {days}. {labels}."

    @property
    def metrics(self) -> list[str]:
        """The metrics that its points are followed by."""
        return list(dict.fromkeys(track.metric for track in self.series)) or [self.metric]

    def of_metric(self, metric: str) -> History:
        """The part of it that follows one metric."""
        if metric not in self.metrics:
            raise InputError(f"This history follows {', '.join(self.metrics)}. Ask sb.history for metric={metric!r}.")
        return replace(self, metric=metric, series=[track for track in self.series if track.metric == metric])

    def _details_of(self, track: Track) -> list[str]:
        """The track's workload and metric, where other tracks have others."""
        details = [track.shape] if len({one.shape for one in self.series}) > 1 else []
        return details + ([metrics.METRICS[track.metric].words] if len(self.metrics) > 1 else [])

    @property
    def events(self) -> list[Event]:
        """Oldest first."""
        begun: dict[tuple[str, str, bool], list[tuple[str, Shift]]] = {}
        for track in self.series:
            for shift in track.changes:
                details = ", ".join(self._details_of(track))
                name = f"{track.label} at {track.load}" + (f" ({details})" if details else "")
                begun.setdefault((shift.started, shift.run, shift.lasting), []).append((name, shift))
        return [_event(begun[key]) for key in sorted(begun)]

    @property
    def verdict(self) -> list[str]:
        """That nothing has changed, if so, and what must be borne in mind."""
        calm = "No lasting change." if len(self.runs) > steps.LASTING else "It is too early to tell a lasting change."
        has_changed = any(shift.lasting for one in self.series for shift in one.changes)
        return [*([] if has_changed else [calm]), *self.notes, *self.noise_from]

    def table(self) -> tuple[list[str], list[list[str]]]:
        """A line for each point, with its first and its latest figure."""
        lines = []
        for track in self.series:
            first = next((value for value in track.values if value is not None), None)
            latest = track.values[-1]
            change = f"{latest / first - 1:+.1%}" if first and latest is not None else "-"
            now = show(latest) if track.states[-1] in (None, "succeeded") else str(track.states[-1])
            name = ", ".join([track.label, *self._details_of(track)])
            lines.append([name, track.load.removeprefix("concurrency "), track.trend, show(first), now, change])
        shown = min(len(self.runs), _RUNS_IN_A_TREND)
        return ["series", "load", f"last {shown}", "first", "latest", "change"], lines

    def plot(self, metric: str | None = None) -> Any:
        """A plotly figure over time, with each series at its highest load and the others to be picked in the legend.

        It shows one metric, by default the first that the history follows.

        Example:
            sb.history("nightly", metric="ttft_p90_ms").plot()
        """
        return plots.with_legend_below(history_plot.draw(self.of_metric(metric or self.metric)))

    def __repr__(self) -> str:
        lines = [line for event in self.events for line in (event.headline, *event.moves, *event.differs)]
        return "\n".join([*[markup.SIMULATED] * self.simulated, self.title, *lines, *self.verdict])

    def _repr_html_(self) -> str:
        parts = [markup.html_table(*self.table())]
        for event in self.events:
            parts += [markup.html_text(event.headline, "b"), *map(markup.html_text, [*event.moves, *event.differs])]
        return markup.html_card(self.title, *parts, *map(markup.html_text, self.verdict), simulated=self.simulated)


def _event(moved: Sequence[tuple[str, Shift]]) -> Event:
    first = moved[0][1]
    kind = "A lasting change" if first.lasting else "A change that may not last"
    moves = [f"{name}: {shift}." for name, shift in moved]
    differs = dict.fromkeys(line for _, shift in moved for line in differences.in_words(shift.differs))
    nothing = "Nothing that is recorded differs from the run before."
    return Event(f"{kind} began with {first.run} ({first.started[:10]}).", moves, list(differs) or [nothing])


def _shift(night: Night, old: Result, new: Result, before: float, after: float | None, lasting: bool) -> Shift:
    change = after / before - 1 if before and after is not None else None
    overloaded = after is None and new.is_trusted
    return Shift(night.run, night.started, before, after, change, lasting, differences.over_time(old, new), overloaded)


@dataclass(frozen=True)
class _Followed:
    """One point and one of its metrics, with the point's row in each run that has it."""

    rows: Mapping[int, Result]
    load: str
    metric: str

    def state_of(self, row: Result) -> str:
        has_no_latency = row.is_trusted and row["overloaded"] and self.metric in metrics.LATENCY_METRICS
        return "overloaded" if has_no_latency else str(row["state"])

    def value_of(self, row: Result) -> float | None:
        return row.judged(self.metric) if row.is_trusted else None

    @cached_property
    def measured(self) -> list[tuple[int, Result]]:
        """A reused result is a copy, which would make the noise look small."""
        return [(at, row) for at, row in self.rows.items() if self.value_of(row) is not None and not row["reused"]]

    @cached_property
    def scatter(self) -> noise.StartNoise:
        """Until the runs show their own scatter, it is taken from the default and the points' intervals."""
        rows, metric = [row for _, row in self.measured], self.metric
        widths = [row["ci95"][metric] / row[metric] for row in rows if row[metric] and metric in row["ci95"]]
        within = median(widths or [0]) / noise.deviations(noise.ONE_SIDE)
        assumed = math.hypot(DEFAULT_BETWEEN_STARTS, within)
        return noise.from_gaps(noise.gaps_of([row[metric] for row in rows]), assumed)

    def shifts(self, nights: Sequence[Night], tracks: int) -> Iterator[Shift]:
        values = [row[self.metric] for _, row in self.measured]
        precision = max((row.search_precision for _, row in self.measured), default=0)
        for step in steps.find(values, self.scatter, tracks, precision):
            (_, old), (at, new) = self.measured[step.at - 1 : step.at + 1]
            yield _shift(nights[at], old, new, step.before, step.after, step.is_lasting)

    def breakdowns(self, nights: Sequence[Night]) -> Iterator[Shift]:
        """Where a point that had a figure fails or is overloaded for some runs in a row, or up to the latest."""
        ended = [(at, row) for at, row in self.rows.items() if row["state"] in ("succeeded", "failed", "invalid")]
        by_outcome = itertools.groupby(ended, key=lambda pair: self.state_of(pair[1]) == "succeeded")
        streaks = [list(streak) for _, streak in by_outcome]
        for before, streak in itertools.pairwise(streaks):
            (_, old), (at, new) = before[-1], streak[0]
            is_lasting, value = len(streak) >= steps.LASTING, self.value_of(old)
            if value is not None and (is_lasting or streak is streaks[-1]):
                yield _shift(nights[at], old, new, value, None, is_lasting)

    def track(self, label: str, shape: str, nights: Sequence[Night], tracks: int) -> Track:
        latest = self.rows[max(self.rows)]
        each = [self.rows.get(at) for at in range(len(nights))]
        return Track(
            label=label,
            shape=shape,
            load=self.load,
            concurrency=None if latest["search"] else latest["concurrency"],
            values=[self.value_of(row) if row else None for row in each],
            states=[self.state_of(row) if row else None for row in each],
            changes=sorted([*self.shifts(nights, tracks), *self.breakdowns(nights)], key=lambda shift: shift.started),
            metric=self.metric,
            noise=self.scatter.deviation,
        )


def _loads(row: Result) -> list[str]:
    """An answer's load differs from run to run, so it goes by its limits. A search that failed stands for all."""
    if not row["search"]:
        return [row.load]
    limits = row.point["search"]["where"] if row["search"] == row["id"] else row.limits
    return [f"the best within {where}" for where in limits]


def _metrics_of(rows: Mapping[int, Result], default: str) -> list[str]:
    """At a rate, throughput is only the offered load, so the point is followed by its latencies."""
    paced = [row for row in rows.values() if judging.is_paced(row)]
    succeeded = [row for row in rows.values() if row.is_trusted]
    kept_up = [row for row in paced if row.is_trusted] if succeeded else paced
    return judging.latencies_of(kept_up[0]) if kept_up else [default]


def _tracks(runs: Sequence[Sequence[Result]], nights: Sequence[Night], metric: str, is_default: bool) -> list[Track]:
    found: dict[tuple[str, str, Workload, str], dict[int, Result]] = {}
    for at, rows in enumerate(runs):
        # Of two rows for one point, the one that succeeded is taken.
        for row in sorted((row for row in rows if not row["profiled"]), key=lambda row: row.is_trusted):
            workload = row.workload([metric]).without(*OF_THE_SERVERS)
            for load in _loads(row):
                found.setdefault((row.place.series, row["hardware"], workload, load), {})[at] = row
    latest = {key: rows[max(rows)] for key, rows in found.items()}
    titles = workloads.titles(list(latest.values()), [metric], ignoring=OF_THE_SERVERS)
    order = {label: at for at, label in enumerate(dict.fromkeys(r["label"] for rows in runs[::-1] for r in rows))}
    several_kinds = len({row["hardware"] for row in latest.values()}) > 1

    def rank(key: tuple[str, str, Workload, str]) -> tuple[object, ...]:
        row = latest[key]
        level = () if row["search"] else level_of(row.point["load"])
        return order[row["label"]], row["hardware"], row["isl"] or 0, row["osl"] or 0, titles[id(row)], level

    followed = [
        (latest[key], _Followed(found[key], key[3], name))
        for key in sorted(found, key=rank)
        for name in (_metrics_of(found[key], metric) if is_default else [metric])
    ]
    tracks = []
    for row, one in followed:
        label = f"{row['label']} {row['hardware']}" if several_kinds else row["label"]
        tracks.append(one.track(label, titles[id(row)], nights, len(followed)))
    return tracks


def _noise_in_words(tracks: Sequence[Track], runs: int) -> list[str]:
    if runs < 2 or not (sizes := [track.noise for track in tracks if "succeeded" in track.states]):
        return []
    size = " to ".join(dict.fromkeys(f"{value:.1%}" for value in (min(sizes), max(sizes))))
    default = f"a default of {DEFAULT_BETWEEN_STARTS:.0%} between server starts"
    return [f"Changes are judged against a deviation of {size} between runs, from their scatter and {default}."]


def history(name: str, runs: Sequence[tuple[RunDirectory, Sequence[Result]]], metric: str | None) -> History:
    """Rehearsals count only where there is no real run."""
    simulated = all(run.simulated for run, _ in runs)
    kept = sorted(
        (pair for pair in runs if pair[0].simulated == simulated), key=lambda pair: pair[0].manifest["created"]
    )
    rows = [row for _, own in kept for row in own]
    chosen = metric or plots.throughput_for(rows)
    metrics.metric(chosen)
    if any(row.is_trusted for row in rows) and (why := plots.why_nothing(rows, chosen)):
        raise InputError(why)
    nights = [Night(run.name, timestamp(run.manifest["created"]), str(run.path)) for run, _ in kept]
    tracks = _tracks([own for _, own in kept], nights, chosen, is_default=metric is None)
    fakes = Counter(fake for _, own in kept for fake in {fake for row in own for fake in row["fakes"]})
    notes = [f"{fake} fakes the output in {markup.count(times, 'run')}." for fake, times in fakes.items()]
    if left_out := len(runs) - len(kept):
        notes.append(f"Left out: {markup.count(left_out, 'rehearsal')}.")
    if never := {(t.label, t.shape, t.load) for t in tracks if not {"succeeded", "overloaded"} & set(t.states)}:
        notes.append(f"Succeeded in no run: {markup.count(len(never), 'point')}.")
    if metric and judging.follows_the_offered_load(metric) and any(map(judging.is_paced, rows)):
        notes.append(f"At a rate or under a trace, {metric} only follows the offered load. Leave out --metric.")
    first = tracks[0].metric if tracks else chosen
    return History(name, first, simulated, nights, tracks, notes, _noise_in_words(tracks, len(nights)))
