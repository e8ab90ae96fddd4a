"""Results: rows that filter, join, and turn into frames, plots and files."""

from __future__ import annotations

import csv
import io
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, overload

from slurm_bench import markup
from slurm_bench.errors import InputError, suggest
from slurm_bench.metrics.table import INTERACTIVITY, TTFT
from slurm_bench.results import choosing, frames, profiling
from slurm_bench.results.columns import Names, cell, chosen, records, title
from slurm_bench.results.frontier import pareto, throughput_for
from slurm_bench.results.plotting import plots, point_plot
from slurm_bench.results.result import Result

if TYPE_CHECKING:
    import pandas

_OF_NO_ROWS = ("id", "variant", "concurrency", "isl", "osl", "state", "simulated")


class Results(Sequence[Result]):
    """The rows of one run or several. Add two to join them.

    Example:
        results = run.results() + sb.Run.open("yesterday").results()
        results.filter(variant="dep*", isl=8192).frontier().to_pandas()
    """

    def __init__(self, rows: Iterable[Result] = (), why_empty: str = "") -> None:
        self._rows = list(rows)
        self.why_empty = "" if self._rows else why_empty
        """If a filter has left no row, the reason."""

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
        """The rows that `keep` accepts and whose keys match: a value, a list of values, or a glob.

        Example:
            results.filter(lambda result: result.concurrency >= 64, variant="tp*")
        """
        if not self:
            return self
        for key, want in wanted.items():
            choosing.check_filter(self, key, want)
        rows = self._rows
        for key, want in wanted.items():
            before, rows = rows, [row for row in rows if choosing.has(row, key, want)]
            if not rows:
                return Results((), choosing.why_none_has(before, key, want))
        return Results((row for row in rows if not keep or keep(row)), "The filter's function accepts no row.")

    def where(self, condition: str) -> Results:
        """The rows that meet a condition on their figures and settings. A figure that is empty meets none.

        Example:
            results.where("ttft_p90_ms <= 2000 and deployment.decode.count >= 2")
        """
        rows = choosing.meeting(self, condition)
        return Results(rows, choosing.why_none(self, condition) if self and not rows else self.why_empty)

    def best(self, where: str | None = None, maximize: str | None = None) -> Result | None:
        """The succeeded row with the most throughput per GPU, or of `maximize`, among those that meet `where`.

        For a search's rows, both are by default the search's own. Probes are never the best.
        Points of different workloads have no common best, and raise `InputError`: use `best_by_workload`.

        Example:
            results.best("ttft_p90_ms <= 2000", maximize="output_tokens_per_s_per_gpu")
        """
        ranked = self._rankings(where, maximize)
        if len(ranked) > 1:
            titles = markup.some([f'"{one.title}"' for one in ranked], 4)
            advice = "Use best_by_workload(), or choose one with filter() or in the condition."
            raise InputError(f"The results are of different workloads, so none is the best: {titles}. {advice}")
        return ranked[0].by_series[0] if ranked and ranked[0].by_series else None

    def best_by_workload(self, where: str | None = None, maximize: str | None = None) -> Results:
        """The same for each workload. One in which no point meets the condition has no row.

        Example:
            results.best_by_workload("ttft_p90_ms <= 2000").to_pandas()
        """
        return Results(row for one in self._rankings(where, maximize) for row in one.by_series[:1])

    def best_by_series(self, where: str | None = None, maximize: str | None = None) -> Results:
        """The same for each series. Within each workload, the best comes first.

        Example:
            results.best_by_series("tpot_p90_ms <= 25").to_pandas()
        """
        return Results(row for one in self._rankings(where, maximize) for row in one.by_series)

    def _rankings(self, where: str | None, maximize: str | None) -> list[choosing.Ranking]:
        where = next(iter(choosing.searched_for(self)), None) if where is None else choosing.read(where).text
        return choosing.rankings(self, where, choosing.objective(self, maximize))

    def succeeded(self, include_invalid: bool = False) -> Results:
        """The rows whose figures can be trusted. A profiled point's cannot.

        Example:
            run.results().succeeded()
        """
        states = ("succeeded", "invalid") if include_invalid else ("succeeded",)
        rows = [row for row in self if row.state in states and not row.profiled]
        return Results(rows, "" if rows else self.why_empty or plots.why_none_stands(self))

    def frontier(self, x: str = INTERACTIVITY, y: str | None = None, include_invalid: bool = False) -> Results:
        """The rows that no other beats on both figures, among those of the same workload.

        Example:
            results.frontier(x="ttft_p90_ms", y="output_tokens_per_s_per_gpu")
        """
        rows, y = self.succeeded(include_invalid), y or throughput_for(self)
        return Results(pareto(rows, x, y), rows.why_empty or plots.why_nothing(rows, x, y))

    def to_list(self, columns: Names | None = None, include_invalid: bool = False) -> list[dict[str, Any]]:
        """What `slurm-bench results --json` prints. Among chosen `columns`, a figure that cannot be trusted is None."""
        return [row.to_dict() for row in self] if columns is None else records(self, columns, include_invalid)

    def to_csv(self, columns: Names | None = None, include_invalid: bool = False) -> str:
        """One line per row, with these columns; by default all, and the settings that vary."""
        rows = frames.flat_rows(self) if columns is None else records(self, columns, include_invalid)
        text = io.StringIO()
        writer = csv.writer(text, lineterminator="\n", quoting=csv.QUOTE_MINIMAL)
        names = list(rows[0]) if rows else chosen(self, columns or _OF_NO_ROWS)
        writer.writerow(map(_cell, names))
        writer.writerows([_cell(row[name]) for name in names] for row in rows)
        return text.getvalue()

    def to_pandas(self, columns: Names | None = None) -> pandas.DataFrame:
        """One row per point, with these columns; by default all, and the settings that vary.

        Example:
            results.to_pandas().pivot(index="concurrency", columns="variant", values="output_tokens_per_s")
        """
        return (
            frames.points(self) if columns is None else frames.as_frame(records(self, columns), chosen(self, columns))
        )

    def requests(self) -> pandas.DataFrame:
        """One row per request.

        Example:
            results.requests().groupby("id").ttft_ms.max()
        """
        return frames.requests(self)

    def telemetry(self) -> pandas.DataFrame:
        """One row per sample of a worker or a GPU, and per figure.

        Example:
            results.telemetry().query("metric == 'kv_use'")
        """
        return frames.telemetry(self)

    def kernels(self) -> pandas.DataFrame:
        """One row per profile, role and kernel, with its calls and its time in the mean rank.

        Example:
            results.kernels().query("role == 'decode'").nlargest(20, "ms")
        """
        return frames.as_frame(list(profiling.records(self)), ["id", "role", "name", "calls", "ms", "share"])

    def plot(self, x: str = INTERACTIVITY, y: str | None = None, include_invalid: bool = False) -> Any:
        """A plotly figure of throughput per GPU against interactivity, with one line per series.

        Example:
            results.plot(y="output_tokens_per_s_per_gpu")
        """
        rows = self.succeeded(include_invalid)
        return plots.draw(rows, x, y or throughput_for(self), rows.why_empty)

    def plot_latency(self, metric: str = TTFT, include_invalid: bool = False) -> Any:
        """A plotly figure of a latency, or any other figure, against the load.

        Example:
            results.plot_latency("tpot_p99_ms")
        """
        rows = self.succeeded(include_invalid)
        return plots.draw(rows, plots.load_for(rows), metric, rows.why_empty)

    def plot_point(self, point: str | None = None) -> Any:
        """A plotly figure of one point over time: its requests, and the workers' batches and caches.

        Example:
            results.plot_point("dep8-c512")
        """
        found = self.filter(id=point + "-*") or self.filter(id=point + "*") if point else self
        if len(found) != 1:
            raise InputError(f"Name one point to plot. {suggest(point or '', [row.id for row in found or self])}")
        return point_plot.draw(found[0])

    def _cells(self) -> tuple[list[str], list[list[str]]]:
        names = ["id", "label", "state", "concurrency", "isl", "osl", "gpus", *chosen(self, None)]
        lines = [[*(cell(row, name) for name in names), " ".join(row.notes)] for row in self[:200]]
        return [*map(title, names), "Notes"], lines

    def __repr__(self) -> str:
        why = f": {self.why_empty}" if self.why_empty else ""
        return f"Results({markup.count(len(self), 'row')}{', simulated' if self.simulated else ''}){why}"

    def _repr_html_(self) -> str:
        heading = markup.count(len(self), "result") + (", of which the first 200" if len(self) > 200 else "")
        shown = markup.html_table(*self._cells()) if self else markup.html_text(self.why_empty)
        profiles = (table.as_html() for table in profiling.tables(self[:200]))
        return markup.html_card(heading, shown, *profiles, simulated=self.simulated)


def _cell(value: Any) -> Any:
    if isinstance(value, bool | dict | list):
        return json.dumps(value, ensure_ascii=False)
    # A spreadsheet would run such a cell as a formula.
    formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if formula else value
