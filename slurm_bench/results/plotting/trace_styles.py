"""Rows as the lines of a plot. A layout has one colour in all runs, and a run or an image has a line style."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from pathlib import Path

from slurm_bench.plan import labels
from slurm_bench.results import workloads
from slurm_bench.results.result import Result, by_load, grouped
from slurm_bench.spec.parsing.merge import flatten
from slurm_bench.spec.workload import ALONG_A_SERIES

PALETTE = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#6a3d9a", "#8c564b", "#6b7280", "#9a9a00")
"""The first six can be told apart with the common kinds of colour blindness."""
_DASHES = ("solid", "dash", "dot", "dashdot", "longdash", "longdashdot")
_SYMBOLS = ("circle", "square", "triangle-up", "triangle-down", "pentagon", "hexagram", "cross")


@dataclass(frozen=True)
class Line:
    name: str
    colour: str
    dash: str
    symbol: str
    rows: list[Result]


class SeriesNames:
    """Names that tell the series of these rows apart. A label alone does that only within one run."""

    def __init__(self, rows: Sequence[Result]) -> None:
        runs = {row.directory.path: row.run for row in rows}
        names = list(runs.values())
        self._runs = runs if len(set(names)) == len(names) else {path: str(path) for path in runs}
        short = labels.shortened("run", names) if runs else []
        self._short_runs = dict(zip(runs, short, strict=True)) if len(set(short)) == len(runs) else self._runs
        self.several_runs = len(runs) > 1
        differing = [key for key in ("engine", "hardware") if len({row[key] for row in rows}) > 1]
        self._also_named = differing if self.several_runs else []

    def label(self, row: Result) -> str:
        """The row's label, with its engine and its hardware where the runs differ in those."""
        more = [row[key] for key in self._also_named if row[key] not in row.label.lower()]
        return " ".join([row.label, *more])

    def run(self, row: Result) -> str:
        """The shortest name that tells the row's run from the others."""
        return self._short_runs[row.directory.path]

    def full(self, row: Result) -> str:
        """The series' name within a sentence."""
        return f"{self.label(row)} in {self._runs[row.directory.path]}" if self.several_runs else self.label(row)


def series_key(row: Result) -> tuple[Path, str]:
    """Equal for the rows of one series of one run."""
    return row.directory.path, row.label


def _layout_and_images(row: Result) -> tuple[Hashable, Hashable]:
    """What sets its series apart, as the swept images and all the rest."""
    swept = flatten(row.swept) if not row.changed else {}
    images = tuple(value for path, value in swept.items() if labels.is_image(path))
    if not images:
        return row.label, ()
    rest = {path: value for path, value in swept.items() if not labels.is_image(path)}
    return (row.variant, repr({path: rest[path] for path in rest if path not in ALONG_A_SERIES})), images


def _numbers(keys: Sequence[Hashable]) -> list[int]:
    order = {key: at for at, key in enumerate(dict.fromkeys(keys))}
    return [order[key] for key in keys]


def lines_of(rows: Sequence[Result], name_workloads: bool = True, metrics: Sequence[str] = ()) -> list[Line]:
    """One line for each series and workload. The last run or image is drawn solid, as it is usually the new one.

    Without `name_workloads`, a series looks the same under each workload, for plots that show one at a time.
    """
    titles, names = workloads.titles(rows, metrics), SeriesNames(rows)
    groups = list(grouped(rows, lambda row: (series_key(row), titles[id(row)])).values())
    firsts = [min(group, key=lambda row: bool(row.changed)) for group in groups]
    name_workloads = name_workloads and len(set(titles.values())) > 1
    named = [titles[id(row)] if name_workloads else "" for row in firsts]
    apart = [_layout_and_images(row) for row in firsts]
    layouts = [(layout, row.engine, row.hardware) for row, (layout, _) in zip(firsts, apart, strict=True)]
    colours = _numbers(list(zip(layouts, named, strict=True)))
    styles = _numbers([(row.directory.path, images) for row, (_, images) in zip(firsts, apart, strict=True)])
    if not any(colours):
        colours = styles
    lines = []
    for group, row, workload, colour, style in zip(groups, firsts, named, colours, styles, strict=True):
        name = ", ".join(
            filter(None, [names.label(row), names.run(row) if names.several_runs else "", workload, row.gpus_label])
        )
        age = max(styles) - style
        symbol = _SYMBOLS[(age + colour // len(PALETTE)) % len(_SYMBOLS)]
        lines.append(Line(name, PALETTE[colour % len(PALETTE)], _DASHES[age % len(_DASHES)], symbol, by_load(group)))
    return [line for _, line in sorted(zip(colours, lines, strict=True), key=lambda pair: pair[0])]
