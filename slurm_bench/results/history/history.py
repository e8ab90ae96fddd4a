"""Build a benchmark's history: each point's values over the runs, its change points, and what differed at each."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import TYPE_CHECKING, Any, cast

from slurm_bench import markup
from slurm_bench.contract.results import DEFAULT_BETWEEN_STARTS, show
from slurm_bench.errors import InputError
from slurm_bench.metrics.table import METRICS
from slurm_bench.results import wording
from slurm_bench.results.comparison import differences, judging
from slurm_bench.results.frontier import default_throughput
from slurm_bench.results.history import changepoints
from slurm_bench.results.history.time_series import RUNS_IN_A_TREND, ChangePoint, RunRef, TimeSeries, follow_points
from slurm_bench.results.plotting import history_plot, plots
from slurm_bench.results.result import Result, grouped, timestamp
from slurm_bench.run.store.directory import RunDirectory
from slurm_bench.spec.conditions import find_metric

if TYPE_CHECKING:
    from slurm_bench.results.plotting.figure import Figure


@dataclass(frozen=True)
class ChangeEvent:
    """The change points that began in one run, in words."""

    headline: str
    moves: list[str]
    """A sentence for each point that changed."""
    differs: list[str]
    """A line for each setting or version that differs from the run before."""


@dataclass(frozen=True, repr=False)
class History:
    """The result of `sb.history`.

    Example:
        [change.run for track in sb.history("nightly").series for change in track.changes if change.lasting]
    """

    name: str
    """The benchmark's name."""
    metric: str
    """The first metric that the history follows."""
    simulated: bool
    """Whether the runs are rehearsals."""
    runs: list[RunRef]
    """The runs, oldest first."""
    series: list[TimeSeries]
    """Each point's values over the runs, with the changes that were found in them."""
    notes: list[str] = field(default_factory=list)
    """Remarks on the history, such as why a run was left out."""
    noise_from: list[str] = field(default_factory=list)
    """A sentence that says which estimate was used for the noise between runs, if there is one."""

    def to_dict(self) -> dict[str, Any]:
        """Return the data that `slurm-bench history --json` prints.

        Returns:
            Plain dicts, lists and scalars, which `json.dumps` accepts.
        """
        return asdict(self)

    @property
    def title(self) -> str:
        """A sentence that names the benchmark, the dates of its runs, and the metrics."""
        days = " to ".join(dict.fromkeys(ref.started[:10] for ref in (self.runs[0], self.runs[-1])))
        labels = ", ".join(METRICS[name].label for name in self.metrics)
        return f"{self.name}: {markup.count(len(self.runs), 'run')}, {days}. {labels}."

    @property
    def metrics(self) -> list[str]:
        """The metrics by which the history follows its points."""
        return list(dict.fromkeys(series.metric for series in self.series)) or [self.metric]

    def only_metric(self, metric: str) -> History:
        """Return the part of the history that follows one metric. Raise `InputError` if there is no such part."""
        if metric not in self.metrics:
            raise InputError(f"This history follows {', '.join(self.metrics)}. Ask sb.history for metric={metric!r}.")
        return replace(self, metric=metric, series=[series for series in self.series if series.metric == metric])

    def _qualifiers(self, series: TimeSeries) -> list[str]:
        """Return the workload and the metric of a time series, each only if the history has several."""
        details = [series.shape] if len({other.shape for other in self.series}) > 1 else []
        return details + ([METRICS[series.metric].words] if len(self.metrics) > 1 else [])

    @property
    def events(self) -> list[ChangeEvent]:
        """The change points grouped by the run in which they began, oldest first."""
        changes = [(series, change) for series in self.series for change in series.changes]
        by_onset = grouped(changes, lambda pair: pair[1].onset)
        return [self._event(by_onset[onset]) for onset in sorted(by_onset)]

    def _event(self, changes: Sequence[tuple[TimeSeries, ChangePoint]]) -> ChangeEvent:
        moves = []
        for series, change in changes:
            qualifiers = ", ".join(self._qualifiers(series))
            name = f"{series.label} at {series.load}" + (f" ({qualifiers})" if qualifiers else "")
            moves.append(f"{name}: {change}.")
        started, run, is_lasting = changes[0][1].onset
        kind = "A lasting change" if is_lasting else "A change that may not last"
        differs = dict.fromkeys(line for _, change in changes for line in differences.in_words(change.differs))
        nothing = "Nothing that is recorded differs from the run before."
        return ChangeEvent(f"{kind} began with {run} ({started[:10]}).", moves, list(differs) or [nothing])

    @property
    def verdict(self) -> list[str]:
        """The closing sentences: that there is no lasting change, if so, and then the notes and the noise."""
        notes = [*self.notes, *self.noise_from]
        if any(change.lasting for series in self.series for change in series.changes):
            return notes
        has_enough_runs = len(self.runs) > changepoints.LASTING
        return ["No lasting change." if has_enough_runs else "It is too early to tell a lasting change.", *notes]

    def table(self) -> tuple[list[str], list[list[str]]]:
        """Return a header, and a row for each time series with its trend, its first value and its latest value."""
        lines = []
        for series in self.series:
            first = next((value for value in series.values if value is not None), None)
            latest = series.values[-1]
            change = f"{latest / first - 1:+.1%}" if first and latest is not None else "-"
            now = show(latest) if series.states[-1] in (None, "succeeded") else str(series.states[-1])
            name = ", ".join([series.label, *self._qualifiers(series)])
            lines.append([name, series.load.removeprefix("concurrency "), series.trend, show(first), now, change])
        shown = min(len(self.runs), RUNS_IN_A_TREND)
        return ["series", "load", f"last {shown}", "first", "latest", "change"], lines

    def plot(self, metric: str | None = None) -> Figure:
        """Plot one metric over time. Each series is shown at its highest load, and the legend has its other loads.

        Args:
            metric: The metric to show. The default is the first that the history follows.

        Returns:
            A plotly figure.

        Raises:
            InputError: The history does not follow this metric.
            SlurmBenchError: plotly is not installed.

        Example:
            sb.history("nightly", metric="ttft_p90_ms").plot()
        """
        return cast("Figure", plots.with_legend_below(history_plot.draw(self.only_metric(metric or self.metric))))

    def __repr__(self) -> str:
        banner = [markup.SIMULATED] if self.simulated else []
        lines = [line for event in self.events for line in (event.headline, *event.moves, *event.differs)]
        return "\n".join([*banner, self.title, *lines, *self.verdict])

    def _repr_html_(self) -> str:
        parts = [markup.html_table(*self.table())]
        for event in self.events:
            parts += [markup.html_text(event.headline, "b"), *map(markup.html_text, [*event.moves, *event.differs])]
        return markup.html_card(self.title, *parts, *map(markup.html_text, self.verdict), simulated=self.simulated)


def _describe_noise(all_series: Sequence[TimeSeries], runs: int) -> list[str]:
    deviations = [series.noise for series in all_series if "succeeded" in series.states]
    if runs < 2 or not deviations:
        return []
    size = wording.percent_range(deviations)
    default = f"a default of {DEFAULT_BETWEEN_STARTS:.0%} between server starts"
    return [f"Changes are judged against a deviation of {size} between runs, from their scatter and {default}."]


def history(name: str, runs: Sequence[tuple[RunDirectory, Sequence[Result]]], metric: str | None) -> History:
    """Build the history of the benchmark `name` from its runs. Rehearsals count only if there is no real run.

    Raises `InputError` if `metric` is unknown, or was not measured.
    """
    simulated = all(run.simulated for run, _ in runs)
    kept = sorted((pair for pair in runs if pair[0].simulated == simulated), key=lambda pair: pair[0].manifest.created)
    rows = [row for _, run_rows in kept for row in run_rows]
    chosen = metric or default_throughput(rows)
    find_metric(chosen)
    if any(row.is_trusted for row in rows) and (why := wording.why_none_has_all(rows, chosen)):
        raise InputError(why)
    refs = [RunRef(run.name, timestamp(run.manifest.created), str(run.path)) for run, _ in kept]
    series = follow_points([run_rows for _, run_rows in kept], refs, chosen, is_default=metric is None)
    fakes = Counter(fake for _, run_rows in kept for fake in {fake for row in run_rows for fake in row.fakes})
    notes = [f"{fake} fakes the output in {markup.count(times, 'run')}." for fake, times in fakes.items()]
    if left_out := len(runs) - len(kept):
        notes.append(f"Left out: {markup.count(left_out, 'rehearsal')}.")
    if never := {(s.label, s.shape, s.load) for s in series if {"succeeded", "overloaded"}.isdisjoint(s.states)}:
        notes.append(f"Succeeded in no run: {markup.count(len(never), 'point')}.")
    if metric and judging.follows_the_offered_load(metric) and any(map(judging.is_paced, rows)):
        notes.append(f"At a rate or under a trace, {metric} only follows the offered load. Leave out --metric.")
    notes += wording.label_key(rows)
    first = series[0].metric if series else chosen
    return History(name, first, simulated, refs, series, notes, _describe_noise(series, len(refs)))
