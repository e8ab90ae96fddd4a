"""This module summarises a plan in about one screen, for the terminal, `print(plan)` and notebooks."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from slurm_bench import markup
from slurm_bench.contract.results import show
from slurm_bench.plan import labels, nodemap
from slurm_bench.plan.jobs import Job
from slurm_bench.plan.points import PlannedSearch, WorkItem
from slurm_bench.plan.sessions import ServerSession

if TYPE_CHECKING:
    from slurm_bench.plan.planner import Plan

_MOST_ROWS = 12
"""A plan with more points than this is listed by series, and only this many series are listed."""
_MOST_LAYOUTS = 4
_MOST_NODES = 4
_MOST_NOTES = 4
_MOST_LOADS = 6
_WINDOWS = {
    "steady": "Steady window: requests are measured only while the load is fully on.",
    "whole": "Whole window: the opening burst and the drain are measured too.",
}


class Table(NamedTuple):
    header: Sequence[str]
    rows: list[tuple[str, ...]]
    notes: list[str]
    """The sentences below the table: what it leaves out, the key to its labels, and how the points are measured."""


class Layout(NamedTuple):
    """The jobs whose processes are placed on their nodes in the same way."""

    title: str
    session: ServerSession


def title(plan: Plan) -> str:
    return repr(plan) + (", rehearsed with simulated engines" if plan.site.rehearse else "")


def _load(item: WorkItem) -> str:
    if isinstance(item, PlannedSearch):
        return f"{item.search.bounds.min:g} to {item.search.bounds.max:g}{'/s' if item.search.rate else ''}"
    return f"{item.load.rate:g}/s, up to {item.concurrency}" if item.load.rate else str(item.concurrency)


def _name(item: WorkItem) -> str:
    if start := item.load.start:
        return f"{item.id} (start {start})"
    return f"{item.id} (profiled)" if item.profile else item.id


def _listed(texts: Iterable[str], most: int) -> str:
    """Join the distinct texts. Of more than `most`, only the first two and the last are kept."""
    distinct = list(dict.fromkeys(texts))
    return ", ".join(distinct if len(distinct) <= most else [*distinct[:2], "...", distinct[-1]])


def _series_row(items: Sequence[WorkItem]) -> tuple[str, ...]:
    loads = (f"{p.load.rate:g}/s" if p.load.rate and not isinstance(p, PlannedSearch) else _load(p) for p in items)
    # Commas separate the lengths, so they get none between their thousands.
    isl, osl = (_listed((str(getattr(p.load, name) or "-") for p in items), 3) for name in ("isl", "osl"))
    return items[0].label, show(len(items)), _listed(loads, _MOST_LOADS), isl, osl


def _measuring_notes(items: Sequence[WorkItem]) -> list[str]:
    searches = [item.search for item in items if isinstance(item, PlannedSearch)]
    goals = dict.fromkeys(f"It searches for the most {s.maximize} where {slo}." for s in searches for slo in s.where)
    windows = [_WINDOWS[window] for window in sorted({item.load.window for item in items})]
    return [*windows, *list(goals)[:_MOST_NOTES]]


def points(plan: Plan, whole: bool = False) -> Table:
    """Return a row for each point. Unless `whole`, a large plan gets a row for each of its first series instead."""
    items = [item for job in plan.jobs for item in job.points]
    if whole or len(items) <= _MOST_ROWS:
        rows: list[tuple[str, ...]] = [(_name(p), p.label, _load(p), show(p.load.isl), show(p.load.osl)) for p in items]
        notes = [*labels.key_lines(item.label_key for item in items), *_measuring_notes(items)]
        return Table(("point", "series", "conc", "ISL", "OSL"), rows, notes)
    by_series: dict[str, list[WorkItem]] = {}
    for item in items:
        by_series.setdefault(item.label, []).append(item)
    shown = list(by_series.values())[:_MOST_ROWS]
    notes = [f"... and {len(by_series) - len(shown):,} more series."] if len(by_series) > len(shown) else []
    notes += [*labels.key_lines(series[0].label_key for series in shown), *_measuring_notes(items)]
    return Table(("series", "points", "conc", "ISL", "OSL"), list(map(_series_row, shown)), notes)


def _layout_title(jobs: Sequence[Job]) -> str:
    job, names = jobs[0], [job.name for job in jobs]
    limits = [job.resources.time_limit_s for job in jobs]
    size = f"{markup.count(job.nodes, 'node')}, {markup.count(job.gpus, 'GPU')}"
    time = f"up to {markup.duration(max(limits))}" if math.isfinite(max(limits)) else "no time limit"
    if len(jobs) == 1:
        return f"Job {job.name}: {size}, {time}"
    return f"{len(jobs):,} jobs ({markup.join_first(names, 3)}), each: {size}, {time}"


def layouts(plan: Plan, whole: bool = False) -> tuple[list[Layout], str]:
    """Return the plan's distinct layouts, and a sentence that counts those left out. With `whole`, none is."""
    groups: dict[tuple[str, ...], tuple[ServerSession, dict[str, Job]]] = {}
    for job in plan.jobs:
        for session in job.sessions:
            groups.setdefault(tuple(nodemap.as_lines(session)), (session, {}))[1][job.name] = job
    shown = list(groups.values())[: None if whole else _MOST_LAYOUTS]
    largest = markup.count(max((job.nodes for job in plan.jobs), default=0), "node")
    more = f"... and {markup.count(len(groups) - len(shown), 'more layout')}. The largest job has {largest}."
    described = [Layout(_layout_title(list(jobs.values())), session) for session, jobs in shown]
    return described, more if len(shown) < len(groups) else ""


def node_lines(plan: Plan, whole: bool = False) -> list[str]:
    """Return each layout's title and its nodes. Unless `whole`, a large job shows its first nodes and its last."""
    shown, more = layouts(plan, whole)
    lines = []
    for layout in shown:
        nodes = nodemap.as_lines(layout.session)
        if not whole and len(nodes) > _MOST_NODES:
            nodes = [*nodes[: _MOST_NODES - 2], "...", nodes[-1]]
        lines += [layout.title, *(f"  {line}" for line in nodes)]
    return [*lines, more] if more else lines


def _closing_lines(plan: Plan) -> list[str]:
    return list(filter(None, [plan.cost_line, *(f"Warning: {warning}" for warning in plan.warnings)]))


def as_text(plan: Plan) -> str:
    table = points(plan)
    listing = [markup.text_table(table.header, table.rows), *table.notes]
    parts = ([title(plan)], listing, node_lines(plan), _closing_lines(plan))
    return markup.printable("\n\n".join("\n".join(lines) for lines in parts if lines))


def as_html(plan: Plan) -> str:
    table, (shown, more) = points(plan), layouts(plan)
    maps = (markup.html_text(layout.title) + nodemap.as_html(layout.session, 32) for layout in shown)
    return markup.html_card(
        repr(plan),
        markup.html_table(table.header, table.rows),
        *map(markup.html_text, table.notes),
        *maps,
        *map(markup.html_text, filter(None, [more, *_closing_lines(plan)])),
        simulated=plan.site.rehearse,
    )
