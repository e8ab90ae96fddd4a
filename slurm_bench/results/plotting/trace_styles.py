"""Name and style the series of a plot. A layout has one colour in all runs, and a run or an image has a line style."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from operator import itemgetter

from slurm_bench.plan import labels
from slurm_bench.results import workloads
from slurm_bench.results.result import Result, grouped, series_key, sorted_by_load
from slurm_bench.spec.parsing.merge import flatten
from slurm_bench.spec.workload import SERIES_AXES

PALETTE = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#6a3d9a", "#8c564b", "#6b7280", "#9a9a00")
"""The colours of series. The first six can be distinguished with the common kinds of colour blindness."""
_DASHES = ("solid", "dash", "dot", "dashdot", "longdash", "longdashdot")
_SYMBOLS = ("circle", "square", "triangle-up", "triangle-down", "pentagon", "hexagram", "cross")


@dataclass(frozen=True)
class StyledSeries:
    """The rows of one series and workload, with their name in the legend and their style."""

    name: str
    colour: str
    dash: str
    symbol: str
    rows: list[Result]


class SeriesNames:
    """Names that distinguish the series of these rows. A label alone does that only within one run."""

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
        """Return the row's label, with its engine and its hardware if the runs differ in those."""
        more = [row[key] for key in self._also_named if row[key] not in row.label.lower()]
        return " ".join([row.label, *more])

    def run(self, row: Result) -> str:
        """Return the shortest name that distinguishes the row's run from the others."""
        return self._short_runs[row.directory.path]

    def full(self, row: Result) -> str:
        """Return the name of the row's series for use in a sentence, with its run if there are several."""
        return f"{self.label(row)} in {self._runs[row.directory.path]}" if self.several_runs else self.label(row)


def _layout_and_images(row: Result) -> tuple[Hashable, Hashable]:
    """Split what distinguishes a row's series into its swept images, which come second, and everything else."""
    swept = flatten(row.swept) if not row.changed else {}
    images = tuple(value for path, value in swept.items() if labels.is_image(path))
    if not images:
        return row.label, ()
    rest = {path: value for path, value in swept.items() if not labels.is_image(path)}
    return (row.variant, repr({path: rest[path] for path in rest if path not in SERIES_AXES})), images


def _numbers(keys: Sequence[Hashable]) -> list[int]:
    """Number the distinct keys in the order in which they first appear, and return each key's number."""
    order = {key: number for number, key in enumerate(dict.fromkeys(keys))}
    return [order[key] for key in keys]


def style_series(
    rows: Sequence[Result], name_workloads: bool = True, metrics: Sequence[str] = ()
) -> list[StyledSeries]:
    """Name and style each series and workload. The last run or image is drawn solid, as it is usually the new one.

    Without `name_workloads`, a series looks the same under each workload, for plots that show one at a time.
    `metrics` are the metrics that will be drawn, which can affect what counts as one workload.
    """
    titles, names = workloads.titles(rows, metrics), SeriesNames(rows)
    groups = list(grouped(rows, lambda row: (series_key(row), titles[id(row)])).values())
    name_workloads = name_workloads and len(set(titles.values())) > 1
    legends, colour_keys, style_keys = [], [], []
    for group in groups:
        row = min(group, key=lambda row: bool(row.changed))
        workload = titles[id(row)] if name_workloads else ""
        layout, images = _layout_and_images(row)
        run = names.run(row) if names.several_runs else ""
        legends.append(", ".join(filter(None, [names.label(row), run, workload, row.gpus_label])))
        colour_keys.append((layout, row.engine, row.hardware, workload))
        style_keys.append((row.directory.path, images))
    colours, styles = _numbers(colour_keys), _numbers(style_keys)
    if not any(colours):  # With only one layout, colour is free to distinguish the runs or images too.
        colours = styles
    styled = []
    for colour, style, name, group in sorted(zip(colours, styles, legends, groups, strict=True), key=itemgetter(0)):
        age = max(styles) - style
        symbol = _SYMBOLS[(age + colour // len(PALETTE)) % len(_SYMBOLS)]
        styled.append(
            StyledSeries(
                name, PALETTE[colour % len(PALETTE)], _DASHES[age % len(_DASHES)], symbol, sorted_by_load(group)
            )
        )
    return styled
