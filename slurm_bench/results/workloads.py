"""Group results by their workload, and say in words what sets each workload apart."""

import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

from slurm_bench.results import frames
from slurm_bench.results.result import Result, grouped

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
    rows: list[Result]


def _in_words(name: str, value: Any, row: Result) -> str:
    """Describe one part of a workload, such as its window, for a title. `row` is any row of that workload."""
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
        value = frames.default_setting(f"load.{name}", {})
    return f"{name}={value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)}"


def by_workload(
    rows: Sequence[Result], metrics: Collection[str] = (), ignoring: Collection[str] = ()
) -> list[WorkloadGroup]:
    """Group rows by their workload, in the order of each group's first row.

    `metrics` are the metrics that will be ranked, and `ignoring` names the parts of a workload that may differ.
    """
    # A point without a result has recorded no fakes, so it takes the fakes of other points of its deployment.
    fakes = {row.point.deployment_digest: row.fakes for row in rows if row.fakes}
    groups = grouped(rows, lambda row: row.workload(metrics, fakes.get(row.point.deployment_digest)).without(*ignoring))
    workloads = [workload.to_dict() for workload in groups]
    names = dict.fromkeys(name for workload in workloads for name in workload if name not in ("isl", "osl"))
    differing = [name for name in names if any(other.get(name) != workloads[0].get(name) for other in workloads)]
    titled = []
    for members, workload in zip(groups.values(), workloads, strict=True):
        words = [_in_words(name, workload.get(name), members[0]) for name in differing]
        titled.append(WorkloadGroup(", ".join([members[0].lengths_label, *words]), members))
    return titled


def titles(rows: Sequence[Result], metrics: Collection[str] = (), ignoring: Collection[str] = ()) -> dict[int, str]:
    """Return the title of each row's workload, by the row's `id()`. The arguments are those of `by_workload`."""
    return {id(row): group.title for group in by_workload(rows, metrics, ignoring) for row in group.rows}
