"""Work out which setting a user means by a path that lacks its prefix, such as `isl` for `load.isl`."""

from __future__ import annotations

from collections.abc import Collection

from slurm_bench.spec.deployment import Aggregated, Disaggregated, Workers
from slurm_bench.spec.load import Load


def _full_paths(path: str, deployment: Aggregated | Disaggregated) -> list[str]:
    head, dot, rest = path.partition(".")
    name, engine_fields = head.replace("-", "_"), type(deployment.engine).model_fields
    if rest and (head == "engine" or head in deployment.roles):
        key = rest.partition(".")[0]
        is_field = key in (engine_fields if head == "engine" else Workers.model_fields)
        section = "env" if key.isupper() else "args"
        return [f"deployment.{path}" if is_field else f"deployment.{head}.{section}.{rest}"]
    owners = [
        (Load.model_fields, ["load"]),
        (type(deployment).model_fields, ["deployment"]),
        (engine_fields, ["deployment.engine"]),
        (Workers.model_fields, [f"deployment.{role}" for role in deployment.roles]),
    ]
    for fields, prefixes in owners:
        if name in fields:
            return [f"{prefix}.{name}{dot}{rest}" for prefix in prefixes]
    return [f"deployment.engine.args.{path}"] if "-" in head else []


def suggestion(path: str, deployment: Aggregated | Disaggregated, top_level: Collection[str]) -> str:
    """Return the sentence that suggests the whole path, or "" if the path starts at `top_level` or has no match."""
    if path.partition(".")[0].replace("-", "_") in top_level:
        return ""
    choices = " or ".join(f'"{each}"' for each in _full_paths(path, deployment))
    return choices and f"Did you mean {choices}?"
