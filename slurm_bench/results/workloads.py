"""Group results by their workload, and say in words what sets each workload apart."""

from __future__ import annotations

import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

from slurm_bench.results import frames
from slurm_bench.results.result import Result, grouped
from slurm_bench.spec.workload import Workload

_ARRIVALS = {
    "closed": "fixed concurrency",
    "poisson": "Poisson arrivals",
    "constant": "constant arrivals",
    "trace": "a trace's arrivals",
}


@dataclass(frozen=True)
class WorkloadGroup:
    """Results that may be ranked against each other."""

    title: str
    """The lengths, and whatever else sets this workload apart from the others."""
    workload: Workload
    rows: list[Result]


def _in_words(name: str, value: Any, row: Result) -> str:
    if name == "fakes":
        return f"faked by {' and '.join(value)}" if value else "real output"
    if name == "simulated":
        return "simulated" if value else "real servers"
    if name == "model":
        return str(value)
    if name == "window":
        return f"{value} window"
    if name == "arrival":
        return _ARRIVALS[value]
    if name.endswith("_sha256"):
        kind = name.removesuffix("_sha256")
        return f"{PurePath(row.point.load[kind]).name} ({value[:7]})" if value else f"no {kind} file"
    if value is None:
        value = frames.default_of(f"load.{name}", {})
    return f"{name}={value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)}"


def by_workload(
    rows: Sequence[Result], metrics: Collection[str] = (), ignoring: Collection[str] = ()
) -> list[WorkloadGroup]:
    """The rows of each workload, in the order of their first rows.

    `metrics` are those that will be ranked, and `ignoring` names the parts of a workload that may differ.
    """
    # A point without a result has recorded no fakes, so it takes those of the other points of its servers.
    fakes = {row.point.deployment_digest: row.fakes for row in rows if row.fakes}
    groups = grouped(rows, lambda row: row.workload(metrics, fakes.get(row.point.deployment_digest)).without(*ignoring))
    parts = [workload.to_dict() for workload in groups]
    names = dict.fromkeys(name for own in parts for name in own if name not in ("isl", "osl"))
    differing = [name for name in names if any(own.get(name) != parts[0].get(name) for own in parts)]
    found = []
    for (workload, members), own in zip(groups.items(), parts, strict=True):
        words = [_in_words(name, own.get(name), members[0]) for name in differing]
        found.append(WorkloadGroup(", ".join([members[0].lengths_label, *words]), workload, members))
    return found


def titles(rows: Sequence[Result], metrics: Collection[str] = (), ignoring: Collection[str] = ()) -> dict[int, str]:
    """The title of each row's workload, by the row's `id()`."""
    return {id(row): group.title for group in by_workload(rows, metrics, ignoring) for row in group.rows}
