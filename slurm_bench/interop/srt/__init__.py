"""Import srt-slurm's recipes and its cluster file. In this package, `config` is one expanded srt-slurm recipe."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from slurm_bench.interop.draft import Draft
from slurm_bench.interop.srt import load
from slurm_bench.interop.srt.deployment import DeploymentReader


def is_recipe(data: Any) -> bool:
    body = data.get("base", data) if isinstance(data, dict) else None
    return isinstance(body, dict) and bool(body.keys() & {"resources", "backend", "roles"})


def candidate_checkouts(recipe: Path, roots: Sequence[Path]) -> list[Path]:
    """Return the folders that may hold a recipe's set-up script: those above the recipe, and those from `--root`."""
    return [*recipe.resolve().parents, *roots]


def server_sections(config: dict[str, Any], checkouts: Sequence[Path], draft: Draft) -> dict[str, Any]:
    """Return the `deployment` and `timeouts` sections for an srt-slurm recipe."""
    deployment = DeploymentReader(config, checkouts, draft).read()
    return {"deployment": deployment, "timeouts": load.read_timeouts(config, draft)}


def variant(config: dict[str, Any], checkouts: Sequence[Path], draft: Draft) -> dict[str, Any]:
    """Return a complete variant for an srt-slurm recipe, with its load and any accuracy check."""
    sections = {**server_sections(config, checkouts, draft), **load.read_load(config, draft)}
    if "accuracy" in sections:
        load.fit_max_tokens(sections["accuracy"], sections["deployment"], draft)
    return sections
