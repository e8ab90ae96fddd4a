"""Read srt-slurm's recipes and its cluster file."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from slurm_bench.interop.draft import Draft
from slurm_bench.interop.srt import load
from slurm_bench.interop.srt.deployment import deployment_of


def is_recipe(data: Any) -> bool:
    body = data.get("base", data) if isinstance(data, dict) else None
    return isinstance(body, dict) and bool(body.keys() & {"resources", "backend", "roles"})


def checkouts_of(recipe: Path, roots: Sequence[Path]) -> list[Path]:
    """Where its set-up script may be: in a folder above it, or in one that the user named."""
    return [*recipe.resolve().parents, *roots]


def servers(config: dict[str, Any], checkouts: Sequence[Path], draft: Draft) -> dict[str, Any]:
    return {"deployment": deployment_of(config, checkouts, draft), "timeouts": load.timeouts(config, draft)}


def variant(config: dict[str, Any], checkouts: Sequence[Path], draft: Draft) -> dict[str, Any]:
    made = {**servers(config, checkouts, draft), **load.load(config, draft)}
    if "accuracy" in made:
        load.fit_answers(made["accuracy"], made["deployment"], draft)
    return made
