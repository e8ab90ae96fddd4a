"""The names in a recipe's expressions. Each is worked out when it is asked for, so any may use the others."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any

from slurm_bench.errors import FieldError, FieldPath
from slurm_bench.spec.deployment import Workers
from slurm_bench.spec.load import PointLoad
from slurm_bench.spec.parsing.expressions import NAMES, evaluate


class Names(Mapping[str, Any]):
    def __init__(self, data: Mapping[str, Any], concurrency: Any = None) -> None:
        """`data` is one variant of the recipe, with the sweep's values set."""
        self._load = {**data["load"], "concurrency": concurrency}
        deployment = data.get("deployment")
        self._deployment = deployment if isinstance(deployment, Mapping) else {}
        self._search = data.get("search") or {}
        self._known: dict[str, Any] = {}
        self._pending: list[str] = []

    def __iter__(self) -> Iterator[str]:
        return iter(NAMES)

    def __len__(self) -> int:
        return len(NAMES)

    def __getitem__(self, name: str) -> Any:
        if name in self._pending:
            raise FieldError(_path_of(name), f"depends on itself: {' -> '.join([*self._pending, name])}.")
        if name not in self._known:
            self._pending.append(name)
            self._known[name] = self._of_layout(*name.split(".")) if "." in name else self._of_load(name)
            self._pending.pop()
        return self._known[name]

    def _of_load(self, name: str) -> Any:
        value = evaluate(self._load.get(name), self, ("load", name))
        return None if value is None else getattr(PointLoad.parse({name: value}, ("load",)), name)

    def _of_layout(self, role: str, field: str) -> int | None:
        if (role == "workers") == ("prefill" in self._deployment):
            return None
        if field == "gpus":
            return math.prod(self[f"{role}.{width}"] for width in ("tp", "dp", "pp"))
        if field == "count" and self._search.get("gpus"):
            raise FieldError("search.gpus", f"chooses {role}.count, so no expression can use that. Sweep the counts.")
        workers = self._deployment.get(role)
        given = workers.get(field) if isinstance(workers, Mapping) else None
        value = evaluate(given, self, ("deployment", role, field))
        return int(getattr(Workers.parse({field: value}, ("deployment", role)), field))


def _path_of(name: str) -> FieldPath:
    return ("deployment" if "." in name else "load", *name.split("."))
