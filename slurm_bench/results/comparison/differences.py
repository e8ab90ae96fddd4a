"""What differs between two results, other than their figures."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from slurm_bench.results import frames
from slurm_bench.results.result import Result
from slurm_bench.run.store import fingerprint
from slurm_bench.spec.parsing.merge import flatten

_SET_BY_A_SEARCH = ("load.concurrency", "load.rate", "load.requests", "load.warmup", "load.duration", "load.precision")


def of_settings(a: Result, b: Result) -> dict[str, list[Any]]:
    """The recipe's and the cluster's settings, and each identity that both recorded, such as that of the weights."""
    around = fingerprint.comparable([fingerprint.of_attempt(r.directory, r.id, r.attempt) for r in (a, b)])
    found = frames.differing([a.settings | around[0], b.settings | around[1]])
    is_searched = a.slos and b.slos
    return {path: values for path, values in found.items() if not (is_searched and path in _SET_BY_A_SEARCH)}


def _versions(row: Result) -> dict[str, Any]:
    ran = row.provenance
    return flatten(
        {
            "driver": ", ".join(ran.get("drivers", ())),
            "engine.version": ran.get("engine"),
            "tools": ran.get("tools", {}),
            "slurm": ran.get("slurm"),
            "slurm-bench": ran.get("slurm_bench"),
        }
    )


def over_time(old: Result, new: Result) -> dict[str, list[Any]]:
    """Also the versions of what ran, as far as both recorded them."""
    versions = frames.differing([_versions(old), _versions(new)])
    return of_settings(old, new) | {path: values for path, values in versions.items() if all(values)}


def all_that_ran(row: Result) -> str:
    """Equal for results whose settings, identities and versions are all the same."""
    identities = fingerprint.of_attempt(row.directory, row.id, row.attempt)
    return json.dumps([(row.stored_search or row.point).digest, identities, _versions(row)], sort_keys=True)


def in_words(differs: Mapping[str, list[Any]]) -> list[str]:
    def one(value: Any) -> str:
        return "not set" if value is None else json.dumps(value, ensure_ascii=False)

    return [f"{path}: {one(old)} -> {one(new)}" for path, (old, new) in differs.items()]
