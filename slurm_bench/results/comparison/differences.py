"""Find what differs between two results besides their metrics: settings, environment and software versions."""

import json
from collections.abc import Mapping
from typing import Any

from slurm_bench.results import frames
from slurm_bench.results.result import Result
from slurm_bench.run.store import fingerprint
from slurm_bench.spec.parsing.merge import flatten

_SET_BY_A_SEARCH = ("load.concurrency", "load.rate", "load.requests", "load.warmup", "load.duration", "load.precision")
"""The settings that a search chooses, and that therefore do not count as a difference between two searches."""


def differing_settings(a: Result, b: Result) -> dict[str, list[Any]]:
    """Return the settings that differ, as {path: [in a, in b]}.

    These are the recipe's and the cluster's settings, and each identity that both recorded, such as the weights'.
    """
    environments = fingerprint.comparable(
        [fingerprint.attempt_fingerprint(r.directory, r.id, r.attempt) for r in (a, b)]
    )
    differing = frames.differing([a.settings | environments[0], b.settings | environments[1]])
    is_searched = a.slos and b.slos
    return {path: values for path, values in differing.items() if not (is_searched and path in _SET_BY_A_SEARCH)}


def _versions(row: Result) -> dict[str, Any]:
    provenance = row.provenance
    return flatten(
        {
            "driver": ", ".join(provenance.get("drivers", ())),
            "engine.version": provenance.get("engine"),
            "tools": provenance.get("tools", {}),
            "slurm": provenance.get("slurm"),
            "slurm-bench": provenance.get("slurm_bench"),
        }
    )


def over_time(old: Result, new: Result) -> dict[str, list[Any]]:
    """Return the settings that differ, and also the software versions that differ where both results recorded them."""
    versions = frames.differing([_versions(old), _versions(new)])
    return differing_settings(old, new) | {path: values for path, values in versions.items() if all(values)}


def setup_key(row: Result) -> str:
    """Return a key that is equal for results whose settings, environment fingerprint and versions are all the same."""
    identities = fingerprint.attempt_fingerprint(row.directory, row.id, row.attempt)
    return json.dumps([(row.stored_search or row.point).digest, identities, _versions(row)], sort_keys=True)


def in_words(differs: Mapping[str, list[Any]]) -> list[str]:
    """Return a line for each difference, as `path: old -> new`."""

    def text(value: Any) -> str:
        return "not set" if value is None else json.dumps(value, ensure_ascii=False)

    return [f"{path}: {text(old)} -> {text(new)}" for path, (old, new) in differs.items()]
