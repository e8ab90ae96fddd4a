"""Results as flat rows, and as pandas frames."""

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
from slurm_bench.spec.base import plain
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
_OWN_COLUMNS = ("load.concurrency", "load.isl", "load.osl", "load.requests")


class MissingExtra(SlurmBenchError, ImportError):
    exit_code = 2


def optional(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise MissingExtra(
            f"This needs {module.partition('.')[0]}. Install it with: pip install 'slurm-bench[analysis]'"
        ) from None


def default_of(path: str, settings: dict[str, Any]) -> Any:
    """The value of a setting that the recipe left out, where it has one."""
    parts = path.split(".")
    if path == "load.window":
        return "whole"  # A stored load names its window only if it is steady.
    if parts[0] == "load" and len(parts) == 2 and parts[1] in Load.model_fields:
        default = plain(Load.model_fields[parts[1]].default)
    elif len(parts) == 3 and parts[1] in ("workers", "prefill", "decode") and parts[2] in Workers.model_fields:
        split = any(key.startswith("deployment.transfer.") for key in settings)
        default = Workers.model_fields[parts[2]].default if split == (parts[1] != "workers") else None
    else:
        default = "builtin" if path == "load.client.kind" else None
    return None if isinstance(default, dict) else default


def differing(settings: Sequence[dict[str, Any]]) -> dict[str, list[Any]]:
    """The settings that are not the same everywhere, with each one's value."""
    paths = dict.fromkeys(path for own in settings for path in own)
    values = {path: [own[path] if path in own else default_of(path, own) for own in settings] for path in paths}
    return {path: column for path, column in values.items() if any(value != column[0] for value in column)}


def flat_rows(rows: Sequence[Result]) -> list[dict[str, Any]]:
    varying = {
        path: column for path, column in differing([row.settings for row in rows]).items() if path not in _OWN_COLUMNS
    }
    intervals = list(dict.fromkeys(name for row in rows for name in row.ci95))
    flat = []
    for at, row in enumerate(rows):
        error, accuracy = row.error or {}, row.accuracy or {}
        own = row.to_dict()
        head = {key: own.pop(key) for key in LEADING_KEYS}
        flat.append(
            {
                **head,
                **{
                    path: json.dumps(column[at]) if isinstance(column[at], list) else column[at]
                    for path, column in varying.items()
                },
                **{key: value for key, value in own.items() if key not in _NESTED},
                **{f"{name}_ci95": row.ci95.get(name) for name in intervals},
                "accuracy": accuracy.get("score"),
                "error_kind": error.get("kind"),
                "error_message": error.get("message"),
                "changed": row.change,
                "fakes": "; ".join(row.fakes),
                "warnings": " ".join(row.warnings),
            }
        )
    return flat


def as_frame(rows: list[dict[str, Any]], columns: Sequence[str]) -> pandas.DataFrame:
    return cast("pandas.DataFrame", optional("pandas").DataFrame(rows, columns=None if rows else list(columns)))


def points(rows: Sequence[Result]) -> pandas.DataFrame:
    frame = as_frame(flat_rows(rows), [*LEADING_KEYS, *METRICS])
    return frame.astype({name: float for name in METRICS if frame[name].isna().all()})


def _about(row: Result) -> dict[str, Any]:
    return {key: row[key] for key in ("run", "id", "attempt", "variant", "label", "concurrency", "simulated")}


def request_records(row: Result) -> list[dict[str, Any]]:
    return list(map(row.directory.masked, files.read_lines(row.folder / REQUESTS)))


def requests(rows: Sequence[Result]) -> pandas.DataFrame:
    starts = [start for row in rows for start in row.each_start]
    records = [{**_about(row), **record} for row in starts for record in request_records(row)]
    return as_frame(records, ["id", "start", "ttft_ms", "tpot_ms", "e2e_ms"])


def samples(rows: Sequence[Result]) -> list[dict[str, Any]]:
    by_file: dict[Any, dict[str, Result]] = {}
    for row in (start for point in rows for start in point.each_start):
        if row.job:
            by_file.setdefault(row.directory.paths.job(row.job).telemetry, {})[row.id] = row
    return [
        {
            **_about(wanted[sample["point"]]),
            "time": sample["time"],
            "source": sample["source"],
            "metric": name,
            "value": value,
        }
        for path, wanted in by_file.items()
        for sample in files.read_lines(path)
        if sample.get("point") in wanted
        for name, value in sample.items()
        if name not in ("point", "time", "source") and value is not None
    ]


def telemetry(rows: Sequence[Result]) -> pandas.DataFrame:
    return as_frame(samples(rows), ["id", "time", "source", "metric", "value"])
