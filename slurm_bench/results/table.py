"""Define `Results`, a list of rows that can be filtered, ranked, and turned into data frames, plots and files."""

from __future__ import annotations

import csv
import io
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, overload

from slurm_bench import markup
from slurm_bench.errors import InputError, suggest
from slurm_bench.metrics.table import INTERACTIVITY, TTFT
from slurm_bench.results import choosing, frames, pricing, profiling, wording
from slurm_bench.results.columns import Names, cell, chosen, records, title
from slurm_bench.results.frontier import default_throughput, pareto_frontiers
from slurm_bench.results.plotting import plots, point_plot
from slurm_bench.results.result import Result

if TYPE_CHECKING:
    import pandas

_EMPTY_CSV_COLUMNS = ("id", "variant", "concurrency", "isl", "osl", "state", "simulated")
_MOST_ROWS_IN_HTML = 200


class Results(Sequence[Result]):
    """The rows of one run or several. Add two to join them.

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

    @property
    def simulated(self) -> bool:
        """Whether any row comes from a rehearsal."""
        return any(row.simulated for row in self)

    def filter(self, keep: Callable[[Result], object] | None = None, /, **wanted: Any) -> Results:
        """Return the rows that `keep` accepts, and whose keys match `wanted`: each a value, a list of values or a glob.

        Raises `InputError` for a key that no row has.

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
        """Return the rows that meet a condition on their metrics and settings. A missing metric meets no comparison.

        Example:
            results.where("ttft_p90_ms <= 2000 and deployment.decode.count >= 2")
        """
        rows = choosing.meeting(self, condition)
        return Results(rows, choosing.why_none_meets(self, condition) if self and not rows else self.why_empty)

    def best(self, where: str | None = None, maximize: str | None = None) -> Result | None:
        """Return the succeeded row with the most throughput per GPU, or the most `maximize`, that meets `where`.

        For a search's rows, `where` and `maximize` default to the search's. A probe is never the best. Points of
        different workloads have no common best, and raise `InputError`: use `best_by_workload`.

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
        """Return the `best` row of each workload. A workload in which no point meets the condition has no row.

        Example:
            results.best_by_workload("ttft_p90_ms <= 2000").to_pandas()
        """
        return Results(row for ranking in self._rankings(where, maximize) for row in ranking.by_series[:1])

    def best_by_series(self, where: str | None = None, maximize: str | None = None) -> Results:
        """Return the `best` row of each series. Within each workload, the best series comes first.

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
        """Return the rows whose metrics can be trusted. Profiled points are left out, as a profiler slows the servers.

        Example:
            run.results().succeeded()
        """
        states = ("succeeded", "invalid") if include_invalid else ("succeeded",)
        rows = [row for row in self if row.state in states and not row.profiled]
        return Results(rows, "" if rows else self.why_empty or wording.why_none_is_trusted(self))

    def frontier(self, x: str = INTERACTIVITY, y: str | None = None, include_invalid: bool = False) -> Results:
        """Return the Pareto frontier of each workload: the rows that no other row beats on both `x` and `y`.

        Example:
            results.frontier(x="ttft_p90_ms", y="output_tokens_per_s_per_gpu")
        """
        rows, y = self.succeeded(include_invalid), y or default_throughput(self)
        return Results(pareto_frontiers(rows, x, y), rows.why_empty or wording.why_none_has_all(rows, x, y))

    def with_price(self, price: float) -> Results:
        """Return the rows with their cost metrics at this price, in place of the cluster's `price_per_gpu_hour`.

        Args:
            price: The dollars that one GPU costs for one hour. Every GPU that a point's job held is paid for.

        Raises:
            InputError: `price` is not a number above 0, or no point has succeeded on GPUs.

        Example:
            results.with_price(2.5).best(maximize="total_tokens_per_dollar")
        """
        pricing.check(self, price)
        return Results(pricing.repriced(row, price) for row in self)

    def to_list(self, columns: Names | None = None, include_invalid: bool = False) -> list[dict[str, Any]]:
        """Return what `slurm-bench results --json` prints. With `columns`, a metric that cannot be trusted is None."""
        return [row.to_dict() for row in self] if columns is None else records(self, columns, include_invalid)

    def to_csv(self, columns: Names | None = None, include_invalid: bool = False) -> str:
        """Return CSV with one line per row. By default it has all columns, and the settings that vary."""
        rows = frames.flat_rows(self) if columns is None else records(self, columns, include_invalid)
        text = io.StringIO()
        writer = csv.writer(text, lineterminator="\n", quoting=csv.QUOTE_MINIMAL)
        names = list(rows[0]) if rows else chosen(self, columns or _EMPTY_CSV_COLUMNS)
        writer.writerow(map(_csv_cell, names))
        writer.writerows([_csv_cell(row[name]) for name in names] for row in rows)
        return text.getvalue()

    def to_pandas(self, columns: Names | None = None) -> pandas.DataFrame:
        """Return a data frame with one row per point. By default it has all columns, and the settings that vary.

        Example:
            results.to_pandas().pivot(index="concurrency", columns="variant", values="output_tokens_per_s")
        """
        if columns is None:
            return frames.points(self)
        return frames.as_frame(records(self, columns), chosen(self, columns))

    def requests(self) -> pandas.DataFrame:
        """Return a data frame with one row per request.

        Example:
            results.requests().groupby("id").ttft_ms.max()
        """
        return frames.requests(self)

    def telemetry(self) -> pandas.DataFrame:
        """Return a data frame with one row per metric of each sample of a worker or a GPU.

        Example:
            results.telemetry().query("metric == 'kv_use'")
        """
        return frames.as_frame(frames.samples(self), ["id", "time", "source", "metric", "value"])

    def kernels(self) -> pandas.DataFrame:
        """Return a data frame with one row per profile, role and kernel, with its calls and time averaged over ranks.

        Example:
            results.kernels().query("role == 'decode'").nlargest(20, "ms")
        """
        frame = frames.as_frame(list(profiling.records(self)), ["id", "role", "name", "calls", "ms", "share"])
        return frame.astype(dict.fromkeys(("calls", "ms", "share"), float))  # An empty frame needs its types too.

    def plot(self, x: str = INTERACTIVITY, y: str | None = None, include_invalid: bool = False) -> Any:
        """Return a plotly figure of `y` against `x`, with one line per series. By default, `y` is throughput per GPU.

        Example:
            results.plot(y="output_tokens_per_s_per_gpu")
        """
        rows = self.succeeded(include_invalid)
        return plots.draw(rows, x, y or default_throughput(self), rows.why_empty)

    def plot_latency(self, metric: str = TTFT, include_invalid: bool = False) -> Any:
        """Return a plotly figure of a latency, or of any other metric, against the load.

        Example:
            results.plot_latency("tpot_p99_ms")
        """
        rows = self.succeeded(include_invalid)
        return plots.draw(rows, plots.load_key(rows), metric, rows.why_empty)

    def plot_point(self, point: str | None = None) -> Any:
        """Return a plotly figure of one point over time: its requests, and the workers' batches and KV caches.

        `point` is an id or the start of one. It may be left out if there is only one row.

        Example:
            results.plot_point("dep8-c512")
        """
        matching = self.filter(id=point + "-*") or self.filter(id=point + "*") if point else self
        if len(matching) != 1:
            raise InputError(f"Name one point to plot. {suggest(point or '', [row.id for row in matching or self])}")
        return point_plot.draw(matching[0])

    def __repr__(self) -> str:
        why = f": {self.why_empty}" if self.why_empty else ""
        return f"Results({markup.count(len(self), 'row')}{', simulated' if self.simulated else ''}){why}"

    def _repr_html_(self) -> str:
        rows = self[:_MOST_ROWS_IN_HTML]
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
