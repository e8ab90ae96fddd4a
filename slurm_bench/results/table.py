"""Define `Results`, a list of rows that can be filtered, ranked, and turned into data frames, plots and files."""

from __future__ import annotations

import csv
import io
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, cast, overload

from slurm_bench import markup
from slurm_bench.contract.ids import id_ending
from slurm_bench.errors import InputError, suggest
from slurm_bench.metrics.table import INTERACTIVITY, TTFT
from slurm_bench.results import choosing, frames, pricing, profiling, text, wording
from slurm_bench.results.columns import Names, cell, chosen, records, title
from slurm_bench.results.explaining.explanation import Explanations, explain
from slurm_bench.results.frontier import default_throughput, pareto_frontiers
from slurm_bench.results.plotting import plots, point_plot
from slurm_bench.results.result import Result

if TYPE_CHECKING:
    import pandas

    from slurm_bench.results.plotting.figure import Figure

_EMPTY_CSV_COLUMNS = ("id", "variant", "concurrency", "isl", "osl", "state", "simulated")
_MOST_ROWS_SHOWN = 200


class Results(Sequence[Result]):
    """The rows of one run or several. Join them with `+`, or many with `sum()`.

    Example:
        results = run.results() + sb.Run.open("yesterday").results()
        results.filter(variant="dep*", isl=8192).frontier().to_pandas()
    """

    def __init__(self, rows: Iterable[Result] = (), why_empty: str = "") -> None:
        self._rows = list(rows)
        self.why_empty = "" if self._rows else why_empty
        """If a filter has left no row, a sentence that explains why."""

    @overload
    def __getitem__(self, at: int) -> Result: ...
    @overload
    def __getitem__(self, at: slice) -> Results: ...
    def __getitem__(self, at: int | slice) -> Result | Results:
        return Results(self._rows[at]) if isinstance(at, slice) else self._rows[at]

    def __iter__(self) -> Iterator[Result]:
        return iter(self._rows)

    def __len__(self) -> int:
        return len(self._rows)

    def __add__(self, other: Results) -> Results:
        return Results([*self, *other])

    def __radd__(self, zero: int) -> Results:
        """Let `sum()` join results, although it starts from 0."""
        return self if zero == 0 else NotImplemented

    @property
    def simulated(self) -> bool:
        """Whether any row comes from a rehearsal."""
        return any(row.simulated for row in self)

    def filter(self, keep: Callable[[Result], object] | None = None, /, **wanted: Any) -> Results:
        """Return the rows that have the given values.

        Args:
            keep: A function that gets a row, and returns true to keep it.
            **wanted: For each key of a row or dotted path of a setting: a value, a list of values, or a glob.

        Returns:
            The matching rows. If there are none, `why_empty` says why.

        Raises:
            InputError: No row has one of the keys, or text is given for a number.

        Example:
            results.filter(lambda result: result.concurrency >= 64, variant="tp*")
        """
        if not self:
            return self
        for key, want in wanted.items():
            choosing.check_filter(self, key, want)
        rows = self._rows
        for key, want in wanted.items():
            before, rows = rows, [row for row in rows if choosing.matches_filter(row, key, want)]
            if not rows:
                return Results((), choosing.why_none_matches(before, key, want))
        return Results((row for row in rows if not keep or keep(row)), "The filter's function accepts no row.")

    def where(self, condition: str) -> Results:
        """Return the rows that meet a condition on their metrics and settings.

        Args:
            condition: Comparisons joined by `and`, `or` and `not`. A number may have a unit, as in `ttft_p90_ms <= 2s`
                or `isl == 8k`. A row that lacks a metric meets no comparison with it.

        Returns:
            The rows that meet it. If there are none, `why_empty` names the nearest miss.

        Raises:
            InputError: The condition is not valid, or names a setting that no row has.

        Example:
            results.where("ttft_p90_ms <= 2000 and deployment.decode.count >= 2")
        """
        rows = choosing.meeting(self, condition)
        return Results(rows, choosing.why_none_meets(self, condition) if self and not rows else self.why_empty)

    def best(self, where: str | None = None, maximize: str | None = None) -> Result | None:
        """Return the succeeded row that serves the most within a condition. A search's probe is never the best.

        Args:
            where: A condition that the row must meet, such as `"ttft_p90_ms <= 2s"`. For a search's rows, the default
                is the search's SLO.
            maximize: The metric to rank by. The default is the search's `maximize`, or else total throughput per GPU.

        Returns:
            The row, or None if no row meets the condition.

        Raises:
            InputError: The condition or the metric is not valid, or the rows are of different workloads and so have no
                common best. Use `best_by_workload` for those.

        Example:
            results.best("ttft_p90_ms <= 2000", maximize="output_tokens_per_s_per_gpu")
        """
        rankings = self._rankings(where, maximize)
        if len(rankings) > 1:
            titles = markup.join_first([f'"{ranking.title}"' for ranking in rankings], 4)
            advice = "Use best_by_workload(), or choose one with filter() or in the condition."
            raise InputError(f"The results are of different workloads, so none is the best: {titles}. {advice}")
        return rankings[0].by_series[0] if rankings and rankings[0].by_series else None

    def best_by_workload(self, where: str | None = None, maximize: str | None = None) -> Results:
        """Return the `best` row of each workload.

        Args:
            where: A condition that the row must meet, such as `"ttft_p90_ms <= 2s"`. For a search's rows, the default
                is the search's SLO.
            maximize: The metric to rank by. The default is the search's `maximize`, or else total throughput per GPU.

        Returns:
            One row for each workload in which a point meets the condition.

        Raises:
            InputError: The condition or the metric is not valid.

        Example:
            results.best_by_workload("ttft_p90_ms <= 2000").to_pandas()
        """
        return Results(row for ranking in self._rankings(where, maximize) for row in ranking.by_series[:1])

    def best_by_series(self, where: str | None = None, maximize: str | None = None) -> Results:
        """Return the `best` row of each series.

        Args:
            where: A condition that the row must meet, such as `"ttft_p90_ms <= 2s"`. For a search's rows, the default
                is the search's SLO.
            maximize: The metric to rank by. The default is the search's `maximize`, or else total throughput per GPU.

        Returns:
            One row for each series in which a point meets the condition. Within each workload, the best series comes
            first.

        Raises:
            InputError: The condition or the metric is not valid.

        Example:
            results.best_by_series("tpot_p90_ms <= 25").to_pandas()
        """
        return Results(row for ranking in self._rankings(where, maximize) for row in ranking.by_series)

    def _rankings(self, where: str | None, maximize: str | None) -> list[choosing.Ranking]:
        where = (
            next(iter(choosing.searched_slos(self)), None) if where is None else choosing.parse_condition(where).text
        )
        return choosing.rankings(self, where, choosing.objective(self, maximize))

    def succeeded(self, include_invalid: bool = False) -> Results:
        """Return the rows whose metrics can be trusted.

        Args:
            include_invalid: Whether to include the points that ran but failed a validity check.

        Returns:
            The rows that succeeded, without profiled points, because a profiler slows the servers.

        Example:
            run.results().succeeded()
        """
        states = ("succeeded", "invalid") if include_invalid else ("succeeded",)
        rows = [row for row in self if row.state in states and not row.profiled]
        return Results(rows, "" if rows else self.why_empty or wording.why_none_is_trusted(self))

    def frontier(self, x: str = INTERACTIVITY, y: str | None = None, include_invalid: bool = False) -> Results:
        """Return the Pareto frontier of each workload.

        Args:
            x: The metric on the x axis. The default is p90 interactivity.
            y: The metric on the y axis. The default is total throughput per GPU, or total throughput without GPUs.
            include_invalid: Whether to include the points that ran but failed a validity check.

        Returns:
            The rows that no other row of their workload beats on both `x` and `y`.

        Raises:
            InputError: `x` or `y` is not a metric.

        Example:
            results.frontier(x="ttft_p90_ms", y="output_tokens_per_s_per_gpu")
        """
        rows, y = self.succeeded(include_invalid), y or default_throughput(self)
        return Results(pareto_frontiers(rows, x, y), rows.why_empty or wording.why_none_has_all(rows, x, y))

    def with_price(self, price: float) -> Results:
        """Return the rows with their cost metrics at this price, in place of the cluster's `price_per_gpu_hour`.

        Args:
            price: The dollars that one GPU costs for one hour. Every GPU that a point's job held is paid for.

        Returns:
            Copies of the rows. Nothing in the run directory changes.

        Raises:
            InputError: `price` is not a number above 0, or no point has succeeded on GPUs.

        Example:
            results.with_price(2.5).best(maximize="total_tokens_per_dollar")
        """
        pricing.check(self, price)
        return Results(pricing.repriced(row, price) for row in self)

    def explain(self, point: str | None = None) -> Explanations:
        """Say what limits each point's throughput, with the evidence and the one change that should help most.

        Args:
            point: An id, a unique prefix, a label or a glob. By default, every row is explained.

        Returns:
            A list with one `Explanation` for each row.

        Raises:
            InputError: `point` selects no row.

        Example:
            for explanation in results.explain():
                print(explanation.bottleneck, explanation.remedy)
        """
        return explain(self._rows, point)

    def to_list(self, columns: Names | None = None, include_invalid: bool = False) -> list[dict[str, Any]]:
        """Return the rows as `slurm-bench results --json` prints them.

        Args:
            columns: The columns to give: metrics, keys such as `label`, or dotted paths of settings. By default each
                row has all its keys.
            include_invalid: With `columns`: whether to give the metrics of invalid points, which are otherwise None.

        Returns:
            One dict for each row.

        Raises:
            InputError: A column is no metric, key or setting.
        """
        return [row.to_dict() for row in self] if columns is None else records(self, columns, include_invalid)

    def to_csv(self, columns: Names | None = None, include_invalid: bool = False) -> str:
        """Return the rows as CSV.

        Args:
            columns: The columns to give: metrics, keys such as `label`, or dotted paths of settings. The default is all
                columns, and the settings that vary.
            include_invalid: With `columns`: whether to give the metrics of invalid points, which are otherwise empty.

        Returns:
            The text, with a header and one line for each row.

        Raises:
            InputError: A column is no metric, key or setting.
        """
        rows = frames.flat_rows(self) if columns is None else records(self, columns, include_invalid)
        text = io.StringIO()
        writer = csv.writer(text, lineterminator="\n", quoting=csv.QUOTE_MINIMAL)
        names = list(rows[0]) if rows else chosen(self, columns or _EMPTY_CSV_COLUMNS)
        writer.writerow(map(_csv_cell, names))
        writer.writerows([_csv_cell(row[name]) for name in names] for row in rows)
        return text.getvalue()

    def to_pandas(self, columns: Names | None = None) -> pandas.DataFrame:
        """Return the rows as a data frame.

        Args:
            columns: The columns to give: metrics, keys such as `label`, or dotted paths of settings. The default is all
                columns, and the settings that vary.

        Returns:
            A data frame with one row for each point.

        Raises:
            InputError: A column is no metric, key or setting.
            SlurmBenchError: pandas is not installed.

        Example:
            results.to_pandas().pivot(index="concurrency", columns="variant", values="output_tokens_per_s")
        """
        if columns is None:
            return frames.points(self)
        return frames.as_frame(records(self, columns), chosen(self, columns))

    def requests(self) -> pandas.DataFrame:
        """Return the timing and the lengths of every request.

        Returns:
            A data frame with one row for each request, and its point in the column `id`.

        Raises:
            SlurmBenchError: pandas is not installed.

        Example:
            results.requests().groupby("id").ttft_ms.max()
        """
        return frames.requests(self)

    def telemetry(self) -> pandas.DataFrame:
        """Return the samples that were taken of the workers and the GPUs during each point.

        Returns:
            A data frame with the columns `id`, `time`, `source`, `metric` and `value`.

        Raises:
            SlurmBenchError: pandas is not installed.

        Example:
            results.telemetry().query("metric == 'kv_use'")
        """
        return frames.as_frame(frames.samples(self), ["id", "time", "source", "metric", "value"])

    def kernels(self) -> pandas.DataFrame:
        """Return the kernels that the profiled points recorded. Calls and time are averaged over the ranks.

        Returns:
            A data frame with one row for each point, role and kernel, and the columns `id`, `role`, `name`, `calls`,
            `ms` and `share`.

        Raises:
            SlurmBenchError: pandas is not installed.

        Example:
            results.kernels().query("role == 'decode'").nlargest(20, "ms")
        """
        frame = frames.as_frame(list(profiling.records(self)), ["id", "role", "name", "calls", "ms", "share"])
        return frame.astype(dict.fromkeys(("calls", "ms", "share"), float))  # An empty frame needs its types too.

    def plot(self, x: str = INTERACTIVITY, y: str | None = None, include_invalid: bool = False) -> Figure:
        """Plot one metric against another, with one line for each series.

        Args:
            x: The metric on the x axis. The default is p90 interactivity.
            y: The metric on the y axis. The default is total throughput per GPU, or total throughput without GPUs.
            include_invalid: Whether to include the points that ran but failed a validity check.

        Returns:
            A plotly figure.

        Raises:
            InputError: `x` or `y` is not a metric.
            SlurmBenchError: plotly is not installed.

        Example:
            results.plot(y="output_tokens_per_s_per_gpu")
        """
        rows = self.succeeded(include_invalid)
        return cast("Figure", plots.draw(rows, x, y or default_throughput(self), rows.why_empty))

    def plot_latency(self, metric: str = TTFT, include_invalid: bool = False) -> Figure:
        """Plot a latency, or any other metric, against the concurrency or the rate.

        Args:
            metric: The metric on the y axis. The default is p90 TTFT.
            include_invalid: Whether to include the points that ran but failed a validity check.

        Returns:
            A plotly figure.

        Raises:
            InputError: `metric` is not a metric.
            SlurmBenchError: plotly is not installed.

        Example:
            results.plot_latency("tpot_p99_ms")
        """
        rows = self.succeeded(include_invalid)
        return cast("Figure", plots.draw(rows, plots.load_key(rows), metric, rows.why_empty))

    def plot_point(self, point: str | None = None) -> Figure:
        """Plot one point over time: its requests, the workers' queues, and its bottleneck.

        Args:
            point: The point's id, the start of it, or its label. It may be left out if there is only one row.

        Returns:
            A plotly figure.

        Raises:
            InputError: `point` does not select exactly one row.
            SlurmBenchError: plotly is not installed.

        Example:
            results.plot_point("dep8-c512")
        """
        matching = Results(choosing.with_label(self, point)) if point else self
        if point and not matching:
            matching = self.filter(id=point + "-*") or self.filter(id=point + "*")
        matching = matching or self.filter(lambda row: id_ending(row.id) == point)
        if len(matching) != 1:
            raise InputError(f"Name one point to plot. {suggest(point or '', [row.id for row in matching or self])}")
        return cast("Figure", point_plot.draw(matching[0]))

    def __repr__(self) -> str:
        why = f": {self.why_empty}" if self.why_empty else ""
        return f"Results({markup.count(len(self), 'row')}{', simulated' if self.simulated else ''}){why}"

    def __str__(self) -> str:
        return text.of_results(self[:_MOST_ROWS_SHOWN], repr(self), len(self))

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """Have IPython's prompt show what `print` does."""
        printer.text(str(self))

    def _repr_html_(self) -> str:
        rows = self[:_MOST_ROWS_SHOWN]
        heading = markup.count(len(self), "result")
        if len(rows) < len(self):
            heading += f", of which the first {len(rows)}"
        names = ["id", "label", "state", "concurrency", "isl", "osl", "gpus", *chosen(self, None)]
        lines = [[*(cell(row, name) for name in names), " ".join(row.notes)] for row in rows]
        body = markup.html_table([*map(title, names), "Notes"], lines) if self else markup.html_text(self.why_empty)
        body += "".join(map(markup.html_text, wording.label_key(rows)))
        profiles = (table.as_html() for table in profiling.tables(rows))
        return markup.html_card(heading, body, *profiles, simulated=self.simulated)


def _csv_cell(value: Any) -> Any:
    if isinstance(value, bool | dict | list):
        return json.dumps(value, ensure_ascii=False)
    # A spreadsheet would run such a cell as a formula.
    is_formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if is_formula else value
