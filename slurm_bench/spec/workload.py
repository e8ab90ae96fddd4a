"""The one definition of a workload. Only points of the same workload are ranked against each other.

Every field of a load belongs to its workload unless a list below says otherwise. So a field that is added to the load
keeps unlike points apart without any change here.
"""

from __future__ import annotations

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from slurm_bench.contract.ids import concurrency_of
from slurm_bench.spec.load import LoadFields

LEVEL = ("concurrency", "rate", "speed")
"""How hard the servers are driven. Points that differ only in these fields lie on one curve."""
SAMPLE_SIZE = ("requests", "warmup", "duration", "precision", "repeats", "starts", "start", "seed", "salt")
"""How much is measured, and on which random sample of the requests."""
_METHOD = ("client", "tolerance", "goodput", "session_header")
"""Who sends the requests, and how the responses are judged."""
_FILE_NAMES = ("prompts", "trace")
"""A data set counts by the hash of its content, wherever the file lies."""
FIELDS = tuple(name for name in LoadFields.model_fields if name not in (*LEVEL, *SAMPLE_SIZE, *_METHOD, *_FILE_NAMES))
OF_THE_SERVERS = ("model", "fakes", "simulated")
"""The parts of a workload that are not fields of the load."""
ALONG_A_SERIES = ("load.isl", "load.osl", "load.concurrency", "load.rate")
"""A series is the points that differ only in these settings. Tables and plots give them beside the series' label."""


@dataclass(frozen=True)
class Workload:
    """What the servers were asked to do, whatever the deployment and the level of the load."""

    parts: tuple[tuple[str, str], ...]
    """The name and the value, as JSON, of each part that does not have its default."""

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> Workload:
        return cls(tuple((name, json.dumps(values[name], sort_keys=True)) for name in sorted(values)))

    def to_dict(self) -> dict[str, Any]:
        return {name: json.loads(value) for name, value in self.parts}

    def without(self, *names: str) -> Workload:
        """The same workload for a comparison in which these parts may differ."""
        return Workload(tuple(part for part in self.parts if part[0] not in names))


def level_of(load: Mapping[str, Any]) -> tuple[float, float, int]:
    """The rate, the trace's speed and the concurrency of a stored load, in the order in which points are sorted."""
    return load.get("rate") or 0, load.get("speed", 1), concurrency_of(load)


def is_open_loop(load: Mapping[str, Any]) -> bool:
    """Whether a stored load sends its requests by the clock, however fast the servers answer."""
    return "rate" in load or "trace" in load


def _arrival_of(load: Mapping[str, Any]) -> str:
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
    """The workload of a load as a manifest stores it, which is without its defaults.

    `metrics` are those that will be ranked. Goodput under other limits is another metric, so its limits then count.
    """
    names = list(FIELDS)
    if "trace" in load:
        names += ["requests", "duration"]  # They choose the part of the trace that is replayed.
    if not any(name in load for name in ("isl", *_FILE_NAMES)):
        names.append("client")  # The client brings prompts of its own.
    if "goodput_requests_per_s" in metrics:
        names.append("goodput")
    values = {name: load[name] for name in names if name in load}
    values["window"] = load.get("window", "whole")
    values["arrival"] = _arrival_of(load)
    if "client" in values:
        values["client"] = {key: values["client"].get(key) for key in ("kind", "scenario", "command", "args")}
    return Workload.of({**values, "model": model, "fakes": sorted(fakes), "simulated": simulated})
