"""Define what a workload is. Only points with the same workload are ranked against each other.

Every field of a load belongs to its workload unless a tuple below excludes it. So a new field of the load separates
points that differ in it, without any change here.
"""

from __future__ import annotations

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from slurm_bench.contract.ids import stored_concurrency
from slurm_bench.metrics.table import METRICS
from slurm_bench.spec.load import LoadFields

LEVEL_FIELDS = ("concurrency", "rate", "speed")
"""The fields that set the load level. Points that differ only in these fields lie on one curve."""
SAMPLE_FIELDS = ("requests", "warmup", "duration", "precision", "repeats", "starts", "start", "seed", "salt")
"""The fields that set how many requests are measured, and which random sample of requests is sent."""
_METHOD = ("client", "tolerance", "goodput", "session_header")
"""The fields that set which client sends the requests, and how the responses are judged."""
_FILE_NAMES = ("prompts", "trace")
"""The names of data set files. A workload includes the hash of the file's content instead."""
FIELDS = tuple(
    name for name in LoadFields.model_fields if name not in (*LEVEL_FIELDS, *SAMPLE_FIELDS, *_METHOD, *_FILE_NAMES)
)
"""The fields of a load that belong to its workload."""
SERVER_PARTS = ("model", "fakes", "simulated")
"""The parts of a workload that describe the servers, and so are not fields of the load."""
SERIES_AXES = ("load.isl", "load.osl", "load.concurrency", "load.rate")
"""The settings that vary within one series. Tables and plots show them next to the series' label."""
_to_json = json.JSONEncoder(sort_keys=True).encode


@dataclass(frozen=True)
class Workload:
    """What the servers were asked to do, independent of the deployment and of the load level."""

    parts: tuple[tuple[str, str], ...]
    """The name and the JSON-encoded value of each part. Most load fields are omitted if they have their default."""

    def to_dict(self) -> dict[str, Any]:
        return {name: json.loads(value) for name, value in self.parts}

    def without(self, *names: str) -> Workload:
        """Return the workload without the named parts, for a comparison in which those parts may differ."""
        return Workload(tuple(part for part in self.parts if part[0] not in names))


def level_of(load: Mapping[str, Any]) -> tuple[float, float, int]:
    """Return a stored load's rate, trace speed and concurrency. Points are sorted by this tuple."""
    return load.get("rate") or 0, load.get("speed", 1), stored_concurrency(load)


def is_open_loop(load: Mapping[str, Any]) -> bool:
    """Return whether a stored load sends its requests on a schedule, however fast the servers respond."""
    return "rate" in load or "trace" in load


def _arrival_process(load: Mapping[str, Any]) -> str:
    if "rate" in load:
        return str(load.get("arrival", "poisson"))
    return "trace" if "trace" in load else "closed"


def workload_of(
    load: Mapping[str, Any],
    model: str | None = None,
    fakes: Collection[str] = (),
    simulated: bool = False,
    metrics: Collection[str] = (),
) -> Workload:
    """Return the workload of a load as a manifest stores it, that is, without its default values.

    `fakes` are the settings that make a measurement unreal, such as dummy weights. `metrics` are the metrics that will
    be ranked. If goodput is among them, the goodput SLOs become part of the workload, because goodput under other SLOs
    is a different metric.
    """
    names = list(FIELDS)
    if "trace" in load:
        names += ["requests", "duration"]  # They choose the part of the trace that is replayed.
    if not any(name in load for name in ("isl", *_FILE_NAMES)):
        names.append("client")  # The client supplies the prompts.
    if any(name in METRICS and METRICS[name].needs == "goodput" for name in metrics):
        names.append("goodput")
    values = {name: load[name] for name in names if name in load}
    values["window"] = load.get("window", "whole")
    values["arrival"] = _arrival_process(load)
    if "client" in values:
        values["client"] = {key: values["client"].get(key) for key in ("kind", "scenario", "command", "args")}
    values |= {"model": model, "fakes": sorted(fakes), "simulated": simulated}
    return Workload(tuple((name, _to_json(values[name])) for name in sorted(values)))
