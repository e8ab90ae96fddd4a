"""A benchmark's runs over time: each point's figure, where it changed for good, and what differed in that run."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from slurm_bench import markup
from slurm_bench.contract.results import DEFAULT_BETWEEN_STARTS, show
from slurm_bench.errors import InputError
from slurm_bench.metrics.table import METRICS
from slurm_bench.results.comparison import differences, judging
from slurm_bench.results.frontier import throughput_for
from slurm_bench.results.history import changepoints
from slurm_bench.results.history.time_series import RUNS_IN_A_TREND, ChangePoint, RunRef, TimeSeries, tracks_of
from slurm_bench.results.plotting import history_plot, plots
from slurm_bench.results.result import Result, timestamp
from slurm_bench.run.store.directory import RunDirectory
from slurm_bench.spec.conditions import find_metric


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
    runs: list[RunRef]
    series: list[TimeSeries]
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
        labels = ", ".join(METRICS[name].label for name in self.metrics)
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

    def _details_of(self, track: TimeSeries) -> list[str]:
        """The track's workload and metric, where other tracks have others."""
        details = [track.shape] if len({one.shape for one in self.series}) > 1 else []
        return details + ([METRICS[track.metric].words] if len(self.metrics) > 1 else [])

    @property
    def events(self) -> list[Event]:
        """Oldest first."""
        begun: dict[tuple[str, str, bool], list[tuple[str, ChangePoint]]] = {}
        for track in self.series:
            for shift in track.changes:
                details = ", ".join(self._details_of(track))
                name = f"{track.label} at {track.load}" + (f" ({details})" if details else "")
                begun.setdefault((shift.started, shift.run, shift.lasting), []).append((name, shift))
        return [_event(begun[key]) for key in sorted(begun)]

    @property
    def verdict(self) -> list[str]:
        """That nothing has changed, if so, and what must be borne in mind."""
        calm = (
            "No lasting change."
            if len(self.runs) > changepoints.LASTING
            else "It is too early to tell a lasting change."
        )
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
        shown = min(len(self.runs), RUNS_IN_A_TREND)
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


def _event(moved: Sequence[tuple[str, ChangePoint]]) -> Event:
    first = moved[0][1]
    kind = "A lasting change" if first.lasting else "A change that may not last"
    moves = [f"{name}: {shift}." for name, shift in moved]
    differs = dict.fromkeys(line for _, shift in moved for line in differences.in_words(shift.differs))
    nothing = "Nothing that is recorded differs from the run before."
    return Event(f"{kind} began with {first.run} ({first.started[:10]}).", moves, list(differs) or [nothing])


def _noise_in_words(tracks: Sequence[TimeSeries], runs: int) -> list[str]:
    if runs < 2 or not (sizes := [track.noise for track in tracks if "succeeded" in track.states]):
        return []
    size = " to ".join(dict.fromkeys(f"{value:.1%}" for value in (min(sizes), max(sizes))))
    default = f"a default of {DEFAULT_BETWEEN_STARTS:.0%} between server starts"
    return [f"Changes are judged against a deviation of {size} between runs, from their scatter and {default}."]


def history(name: str, runs: Sequence[tuple[RunDirectory, Sequence[Result]]], metric: str | None) -> History:
    """Rehearsals count only where there is no real run."""
    simulated = all(run.simulated for run, _ in runs)
    kept = sorted((pair for pair in runs if pair[0].simulated == simulated), key=lambda pair: pair[0].manifest.created)
    rows = [row for _, own in kept for row in own]
    chosen = metric or throughput_for(rows)
    find_metric(chosen)
    if any(row.is_trusted for row in rows) and (why := plots.why_nothing(rows, chosen)):
        raise InputError(why)
    nights = [RunRef(run.name, timestamp(run.manifest.created), str(run.path)) for run, _ in kept]
    tracks = tracks_of([own for _, own in kept], nights, chosen, is_default=metric is None)
    fakes = Counter(fake for _, own in kept for fake in {fake for row in own for fake in row.fakes})
    notes = [f"{fake} fakes the output in {markup.count(times, 'run')}." for fake, times in fakes.items()]
    if left_out := len(runs) - len(kept):
        notes.append(f"Left out: {markup.count(left_out, 'rehearsal')}.")
    if never := {(t.label, t.shape, t.load) for t in tracks if not {"succeeded", "overloaded"} & set(t.states)}:
        notes.append(f"Succeeded in no run: {markup.count(len(never), 'point')}.")
    if metric and judging.follows_the_offered_load(metric) and any(map(judging.is_paced, rows)):
        notes.append(f"At a rate or under a trace, {metric} only follows the offered load. Leave out --metric.")
    first = tracks[0].metric if tracks else chosen
    return History(name, first, simulated, nights, tracks, notes, _noise_in_words(tracks, len(nights)))
