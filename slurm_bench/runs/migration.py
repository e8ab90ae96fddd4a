"""Read an earlier format's submission as today's, so that its points rerun with the commands that they had."""

from __future__ import annotations

from typing import Any

from slurm_bench.runs.api_key import without_keys
from slurm_bench.stack.engines import ENGINES
from slurm_bench.stack.engines.base import EngineStack


def migrate(record: dict[str, Any]) -> dict[str, Any]:
    """Only what is in memory changes. The files of a run are never rewritten."""
    if record.get("format", 1) < 2:
        _keep_flags_of_format_1(record)
    if record.get("format", 1) < 6:
        _give_time_its_unit(record)
    return record


def _give_time_its_unit(record: dict[str, Any]) -> None:
    """Before format 6 the cluster's `time` was stored as a number of seconds, which would now be read as minutes."""
    for cluster in (record["cluster"], record.get("defaults", {}).get("cluster", {})):
        if "time" in cluster:
            cluster["time"] = f"{cluster['time']}s"


def _keep_flags_of_format_1(record: dict[str, Any]) -> None:
    deployments = record["deployments"] = without_keys(record["deployments"], set())
    for deployment in deployments.values():
        engine = ENGINES[deployment["engine"]["kind"]]
        for part in ("engine", "workers", "prefill", "decode"):
            _leave_false_out(deployment.get(part, {}), engine)
        for flag in engine.added_in_format_2:
            deployment["engine"].setdefault("args", {}).setdefault(flag, None)
    for point in record["points"]:
        if override := (point["accuracy"] or {}).get("override"):
            _leave_false_out(override, ENGINES[deployments[point["servers"]]["engine"]["kind"]])


def _leave_false_out(part: dict[str, Any], engine: EngineStack) -> None:
    """In format 1, false left a flag out. Where it now does more, null says what it did."""
    for flag, value in part.get("args", {}).items():
        if value is False and engine.spelled({flag: False}):
            part["args"][flag] = None
