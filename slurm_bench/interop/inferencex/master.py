"""A master file's rows, and the files beside it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from slurm_bench.errors import InputError
from slurm_bench.interop.draft import Unsupported
from slurm_bench.spec.parsing import yamlio


@dataclass(frozen=True)
class Sources:
    models: dict[str, Any]
    atom_models: dict[str, Any]
    runners: dict[str, Any]
    roots: list[Path]

    @classmethod
    def read(cls, master: Path, models: Path | None, roots: list[Path], notes: list[str]) -> Sources:
        """ATOM's models file is beside the others', and runners.yaml beside the master file."""

        def mapping(path: Path | None, needed: bool = False) -> dict[str, Any]:
            data = yamlio.read(path, repeated_keys=notes)[0] if path and (needed or path.is_file()) else {}
            if needed and not isinstance(data, dict):
                raise InputError(f"{path}: expected a mapping from each model's name to its flags.")
            return data if isinstance(data, dict) else {}

        flags = mapping(models, needed=bool(models))
        of_atom = mapping(models and models.with_name("models_atom.yaml")) or flags
        return cls(flags, of_atom, mapping(master.with_name("runners.yaml")).get("hardware") or {}, roots)


def is_master(data: Any) -> bool:
    return isinstance(data, dict) and any(
        isinstance(e, dict) and e.keys() & {"scenarios", "seq-len-configs"} for e in data.values()
    )


def rows(entry: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any], dict[str, Any]]]:
    """Each row of each search space, with its scenario's kind and settings."""
    scenarios = entry.get("scenarios") or {"fixed-seq-len": entry.get("seq-len-configs") or []}
    for kind, listed in scenarios.items():
        for scenario in listed or ():
            for row in scenario["search-space"]:
                yield kind, scenario, row


def concurrencies(row: dict[str, Any]) -> list[int]:
    if row.get("conc-list"):
        return [int(level) for level in row["conc-list"]]
    levels, end = [int(row["conc-start"])], int(row["conc-end"])
    if not 0 < levels[0] <= end:
        raise Unsupported(f"conc-start {levels[0]} and conc-end {end} are not a range")
    while levels[-1] < end:
        levels.append(min(2 * levels[-1], end))
    return levels


def settings_of(row: dict[str, Any]) -> dict[str, str]:
    pairs = (
        pair
        for part in (row, row.get("prefill"), row.get("decode"))
        for pair in (part or {}).get("additional-settings") or ()
    )
    return dict(str(pair).partition("=")[::2] for pair in pairs)
