"""Flatten results, their requests and their telemetry into records and pandas data frames."""

from __future__ import annotations

import importlib
import json
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, cast

from slurm_bench.common import files
from slurm_bench.contract.paths import REQUESTS
from slurm_bench.errors import SlurmBenchError
from slurm_bench.metrics.table import METRICS
from slurm_bench.results.result import LEADING_KEYS, Result
from slurm_bench.spec.base import to_plain
from slurm_bench.spec.deployment import Workers
from slurm_bench.spec.load import Load

if TYPE_CHECKING:
    import pandas

_NESTED = (
    "ci95",
    "accuracy",
    "fakes",
    "warnings",
    "warning_codes",
    "error",
    "requests_by_rank",
    "swept",
    "profile",
    "changed",
    "disturbances",
    "failed_rerun",
)
"""The keys of a row whose values are not scalars. A flat row leaves them out, or has a summary in their place."""
_ALREADY_KEYS = ("load.concurrency", "load.isl", "load.osl", "load.requests")
"""The settings that every row already has as a key."""


class MissingExtra(SlurmBenchError, ImportError):
    exit_code = 2


def import_extra(module: str) -> Any:
    """Import a module of the `analysis` extra. Raise `MissingExtra` if it is not installed."""
    try:
        return importlib.import_module(module)
    except ImportError:
        raise MissingExtra(
            f"This needs {module.partition('.')[0]}. Install it with: pip install 'slurm-bench[analysis]'"
        ) from None


def default_setting(path: str, settings: dict[str, Any]) -> Any:
    """Return the default of a setting that the recipe left out, or None. `settings` are the point's other settings."""
    parts = path.split(".")
    if path == "load.window":
        return "whole"  # A stored load names its window only if it is steady.
    if parts[0] == "load" and len(parts) == 2 and parts[1] in Load.model_fields:
        default = to_plain(Load.model_fields[parts[1]].default)
    elif len(parts) == 3 and parts[1] in ("workers", "prefill", "decode") and parts[2] in Workers.model_fields:
        is_disaggregated = any(key.startswith("deployment.transfer.") for key in settings)
        roles = ("prefill", "decode") if is_disaggregated else ("workers",)
        default = Workers.model_fields[parts[2]].default if parts[1] in roles else None
    else:
        default = "builtin" if path == "load.client.kind" else None
    return None if isinstance(default, dict) else default


def differing(settings: Sequence[dict[str, Any]]) -> dict[str, list[Any]]:
    """Return the settings that are not the same in all these mappings, each with its value in every mapping."""
    paths = dict.fromkeys(path for side in settings for path in side)
    values = {
        path: [side[path] if path in side else default_setting(path, side) for side in settings] for path in paths
    }
    return {path: column for path, column in values.items() if any(value != column[0] for value in column)}


def flat_rows(rows: Sequence[Result]) -> list[dict[str, Any]]:
    """Return each row as a record of scalars, with a column for each setting that varies and for each interval."""
    varying = differing([row.settings for row in rows])
    intervals = list(dict.fromkeys(name for row in rows for name in row.ci95))
    records = []
    for index, row in enumerate(rows):
        error, accuracy = row.error or {}, row.accuracy or {}
        record = {key: row[key] for key in LEADING_KEYS}
        for path, column in varying.items():
            if path not in _ALREADY_KEYS:
                record[path] = json.dumps(column[index]) if isinstance(column[index], list) else column[index]
        record |= {key: value for key, value in row.to_dict().items() if key not in _NESTED}
        record |= {f"{name}_ci95": row.ci95.get(name) for name in intervals}
        record |= {
            "accuracy": accuracy.get("score"),
            "error_kind": error.get("kind"),
            "error_message": error.get("message"),
            "changed": row.change,
            "fakes": "; ".join(row.fakes),
            "warnings": " ".join(row.warnings),
        }
        records.append(record)
    return records


def as_frame(rows: list[dict[str, Any]], columns: Sequence[str]) -> pandas.DataFrame:
    """Return a data frame of these records. `columns` is used only if there are none."""
    return cast("pandas.DataFrame", import_extra("pandas").DataFrame(rows, columns=None if rows else list(columns)))


def points(rows: Sequence[Result]) -> pandas.DataFrame:
    frame = as_frame(flat_rows(rows), [*LEADING_KEYS, *METRICS])
    return frame.astype({name: float for name in METRICS if frame[name].isna().all()})


def _identifying_keys(row: Result) -> dict[str, Any]:
    return {key: row[key] for key in ("run", "id", "attempt", "variant", "label", "concurrency", "simulated")}


def request_records(row: Result) -> list[dict[str, Any]]:
    return list(map(row.directory.masked, files.read_lines(row.folder / REQUESTS)))


def requests(rows: Sequence[Result]) -> pandas.DataFrame:
    starts = [start for row in rows for start in row.each_start]
    records = [{**_identifying_keys(row), **record} for row in starts for record in request_records(row)]
    return as_frame(records, ["id", "start", "ttft_ms", "tpot_ms", "e2e_ms"])


def samples(rows: Sequence[Result]) -> list[dict[str, Any]]:
    """Return a record for each metric of each telemetry sample that was taken while one of these points ran."""
    by_file: dict[Any, dict[str, Result]] = {}
    for row in (start for point in rows for start in point.each_start):
        if row.job:
            by_file.setdefault(row.directory.paths.job(row.job).telemetry, {})[row.id] = row
    return [
        {
            **_identifying_keys(by_id[sample["point"]]),
            "time": sample["time"],
            "source": sample["source"],
            "metric": name,
            "value": value,
        }
        for path, by_id in by_file.items()
        for sample in files.read_lines(path)
        if sample.get("point") in by_id
        for name, value in sample.items()
        if name not in ("point", "time", "source") and value is not None
    ]
