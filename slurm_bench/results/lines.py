"""Rows as the lines of a plot. A layout has one colour in all runs, and a run or an image has a line style."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from slurm_bench.plan import labels
from slurm_bench.results.result import Result, by_load, grouped
from slurm_bench.spec.merge import flatten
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


def short_run_names(rows: Sequence[Result]) -> dict[str, str]:
    names = list(dict.fromkeys(row["run"] for row in rows))
    return dict(zip(names, labels.shortened("run", names), strict=True)) if names else {}


def _layout_and_images(row: Result) -> tuple[Hashable, Hashable]:
    """What sets its series apart, as the swept images and all the rest."""
    swept = flatten(row["swept"]) if not row["changed"] else {}
    images = tuple(value for path, value in swept.items() if labels.is_image(path))
    if not images:
        return row["label"], ()
    rest = {path: value for path, value in swept.items() if not labels.is_image(path)}
    return (row["variant"], repr({path: rest[path] for path in rest if path not in ALONG_A_SERIES})), images


def _numbers(keys: Sequence[Hashable]) -> list[int]:
    order = {key: at for at, key in enumerate(dict.fromkeys(keys))}
    return [order[key] for key in keys]


def lines_of(rows: Sequence[Result], name_shapes: bool = True) -> list[Line]:
    """The last run or image is drawn solid, as it is usually the new one."""
    groups = list(grouped(rows, lambda row: (row.directory.path, row["label"], row.shape)).values())
    firsts = [min(group, key=lambda row: bool(row["changed"])) for group in groups]
    apart = [_layout_and_images(row) for row in firsts]
    name_shapes = name_shapes and len({row.shape for row in firsts}) > 1
    colours = _numbers([(layout, name_shapes and row.shape) for row, (layout, _) in zip(firsts, apart, strict=True)])
    styles = _numbers([(row.directory.path, images) for row, (_, images) in zip(firsts, apart, strict=True)])
    if not any(colours):
        colours = styles
    runs, is_mixed = short_run_names(firsts), len({row["simulated"] for row in firsts}) > 1
    lines = []
    for group, row, colour, style in zip(groups, firsts, colours, styles, strict=True):
        parts = [row["label"], runs[row["run"]] if len(runs) > 1 else "", row.shape if name_shapes else "", row.size]
        name = ", ".join(filter(None, parts)) + (" (simulated)" if is_mixed and row["simulated"] else "")
        age = max(styles) - style
        symbol = _SYMBOLS[(age + colour // len(PALETTE)) % len(_SYMBOLS)]
        lines.append(Line(name, PALETTE[colour % len(PALETTE)], _DASHES[age % len(_DASHES)], symbol, by_load(group)))
    return [line for _, line in sorted(zip(colours, lines, strict=True), key=lambda pair: pair[0])]
