"""Read an earlier format's submission as today's, so that its points rerun with the commands that they had."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from slurm_bench.common.masking import MASK
from slurm_bench.run.submitting.api_key import without_keys
from slurm_bench.spec.secrets import SecretCollector
from slurm_bench.stack.engines import ENGINES
from slurm_bench.stack.engines.base import EngineStack


def migrate(record: dict[str, Any]) -> dict[str, Any]:
    """Only what is in memory changes. The files of a run are never rewritten."""
    if record.get("format", 1) < 2:
        _keep_flags_of_format_1(record)
    if record.get("format", 1) < 6:
        _give_time_its_unit(record)
    return record


def without_secrets(record: dict[str, Any], known: Mapping[str, str]) -> tuple[dict[str, Any], dict[str, str]]:
    """Return a record of an earlier release with references in the place of its secrets, and those beside `known`."""
    collector = SecretCollector(known, reads_variables=False)
    collector.learn([record["deployments"], record])  # As in a new submission, the recipe's secrets are named first.
    cleaned = collector.withdraw(record)
    for before, after in zip(record["points"], cleaned["points"], strict=True):
        if before["swept"] != after["swept"]:  # Its label may hold a part of a secret.
            after.pop("label", None)
    if cleaned.get("arguments"):  # They were stored with a mask for each token, which no command could run with.
        masked = re.compile(rf'(\w+)(=|": )"{re.escape(MASK)}"')
        cleaned["arguments"] = [masked.sub(r'\1\2"<<secret:\1>>"', word) for word in cleaned["arguments"]]
    return cleaned, collector.values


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
