"""Convert the files of earlier formats to the current one. No other module on the user's machine knows those formats.

The conversion happens in memory, and the files of a run are never rewritten. A migrated point reruns with the commands
that it had.
"""

import re
from collections.abc import Mapping
from typing import Any

from slurm_bench.common.masking import MASK
from slurm_bench.contract.results import PointResult
from slurm_bench.plan.labels import Outline, assign_labels
from slurm_bench.run.submitting.api_key import without_keys
from slurm_bench.spec.secrets import SecretCollector
from slurm_bench.stack.engines import ENGINES
from slurm_bench.stack.engines.base import EngineStack
from slurm_bench.stack.engines.sglang import INCREMENTAL

_FLAGS_ADDED_IN_FORMAT_2 = {"sglang": [INCREMENTAL]}
"""The flags that the planner adds for each engine, and that a run of format 1 did not have."""


def migrate_record(
    record: dict[str, Any], labels: Mapping[str, str], known_secrets: Mapping[str, str]
) -> tuple[dict[str, Any], dict[str, str]]:
    """Return manifest.json or a rerun's record in today's format, and the secrets that the run has stored so far.

    `labels` and `known_secrets` come from the run's earlier records.
    """
    if record.get("format", 1) < 2:
        _keep_flags_of_format_1(record)
        # Format 1 recorded no defaults. A test fails if one of the defaults that it had is ever changed.
        record["defaults"] = {"cluster": {}, "deployments": {}, "points": [{}]}
    if record.get("format", 1) < 6:
        _add_unit_to_time(record)
    secrets = dict(known_secrets)
    if "secrets" not in record:
        record, secrets = _without_secrets(record, known_secrets)
    _add_labels(record, labels)
    for point in record["points"]:
        point.setdefault("defaults", 0)
        point.setdefault("kind", "search" if point.get("search") else "point")
    cluster = record["cluster"]
    for job in record["jobs"]:
        job.setdefault("resource_key", f"{job['nodes']} {job['gpus']}")
        job.setdefault("sbatch_options", [*({"partition", "account"} & cluster.keys()), *cluster.get("options", ())])
    return record, secrets


def migrate_result(result: PointResult) -> PointResult:
    """Give codes to the warnings of a result from before format 6."""
    if result.warnings and not result.warning_codes:
        result.warning_codes = ["few_requests" if text.startswith("Too few") else "other" for text in result.warnings]
    return result


def fakes_in_plan(plan: dict[str, Any], point: str) -> list[str]:
    """Return the `fakes` of the session that measures a point or runs a search, from a plan.json of any format."""
    sessions = plan["task"].get("sessions", ()) if "task" in plan else plan.get("stages", ())
    for session in sessions:
        if any(item["id"] == point for item in (*session["points"], *session.get("searches", ()))):
            return list(session.get("fakes", ()))
    return []


def gpus_per_node_in_plan(plan: dict[str, Any]) -> int:
    """Return the GPUs that a job uses on its fullest node, from a plan.json of any format."""
    sessions = plan["task"].get("sessions", ()) if "task" in plan else plan.get("stages", ())
    positions = (gpu for session in sessions for server in session["servers"] for gpu in server["gpus"])
    return 1 + max(positions, default=-1)


def _add_labels(record: dict[str, Any], earlier: Mapping[str, str]) -> None:
    """Add the labels that records before format 4 lack. A rerun's point gets the label of the point it repeats."""
    points = [point for point in record["points"] if "label" not in point]
    outlines = [Outline(point["variant"], point["swept"], record["deployments"][point["servers"]]) for point in points]
    for point, label in zip(points, assign_labels(outlines), strict=True):
        point["label"] = earlier.get(point["id"]) or earlier.get(point["parent"], label.full or label.text)


def _without_secrets(record: dict[str, Any], known: Mapping[str, str]) -> tuple[dict[str, Any], dict[str, str]]:
    """Replace the secrets in a record of an earlier release with references.

    Returns the cleaned record, and the values of its secrets together with those in `known`.
    """
    collector = SecretCollector(known, reads_variables=False)
    collector.learn([record["deployments"], record])  # As in a new submission, the recipe's secrets are named first.
    cleaned = collector.extract(record)
    for before, after in zip(record["points"], cleaned["points"], strict=True):
        if before["swept"] != after["swept"]:  # Its label may hold a part of a secret.
            after.pop("label", None)
    if cleaned.get("arguments"):  # They were stored with a mask for each token, which no command could run with.
        masked = re.compile(rf'(\w+)(=|": )"{re.escape(MASK)}"')
        cleaned["arguments"] = [masked.sub(r'\1\2"<<secret:\1>>"', word) for word in cleaned["arguments"]]
    return cleaned, collector.values


def _add_unit_to_time(record: dict[str, Any]) -> None:
    """Add `s` to the cluster's `time`. Before format 6 it was a number of seconds, which would now mean minutes."""
    for cluster in (record["cluster"], record.get("defaults", {}).get("cluster", {})):
        if "time" in cluster:
            cluster["time"] = f"{cluster['time']}s"


def _keep_flags_of_format_1(record: dict[str, Any]) -> None:
    """Rewrite the engine flags in a record of format 1, so that they give the command lines that they gave then."""
    deployments = record["deployments"] = without_keys(record["deployments"], set())
    for deployment in deployments.values():
        engine = ENGINES[deployment["engine"]["kind"]]
        for part in ("engine", "workers", "prefill", "decode"):
            _replace_false_with_null(deployment.get(part, {}), engine)
        for flag in _FLAGS_ADDED_IN_FORMAT_2.get(deployment["engine"]["kind"], ()):
            deployment["engine"].setdefault("args", {}).setdefault(flag, None)
    for point in record["points"]:
        if override := (point["accuracy"] or {}).get("override"):
            _replace_false_with_null(override, ENGINES[deployments[point["servers"]]["engine"]["kind"]])


def _replace_false_with_null(part: dict[str, Any], engine: EngineStack) -> None:
    """Replace `false` with null in the flags where `false` now emits an argument. In format 1, it left the flag out."""
    for flag, value in part.get("args", {}).items():
        if value is False and engine.normalize_args({flag: False}):
            part["args"][flag] = None
