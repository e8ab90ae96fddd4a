"""Compute the values of the names that a recipe's expressions use, such as `isl` and `decode.count`."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any

from slurm_bench.errors import FieldError
from slurm_bench.spec.deployment import Workers
from slurm_bench.spec.load import PointLoad
from slurm_bench.spec.parsing.expressions import NAMES, evaluate


class ExpressionValues(Mapping[str, Any]):
    """The values of the names at one point. Each is computed on first use, so one may depend on the others.

    `data` is the recipe's plain data, with one variant and one combination of sweep values merged in.
    """

    def __init__(self, data: Mapping[str, Any], concurrency: Any = None) -> None:
        self._load = {**data["load"], "concurrency": concurrency}
        deployment = data.get("deployment")
        self._deployment = deployment if isinstance(deployment, Mapping) else {}
        self._search = data.get("search") or {}
        self._cache: dict[str, Any] = {}
        self._pending: list[str] = []

    def __iter__(self) -> Iterator[str]:
        return iter(NAMES)

    def __len__(self) -> int:
        return len(NAMES)

    def __getitem__(self, name: str) -> Any:
        if name in self._pending:
            path = f"deployment.{name}" if "." in name else f"load.{name}"
            raise FieldError(path, f"depends on itself: {' -> '.join([*self._pending, name])}.")
        if name not in self._cache:
            self._pending.append(name)
            self._cache[name] = self._layout_value(*name.split(".")) if "." in name else self._load_value(name)
            self._pending.pop()
        return self._cache[name]

    def _load_value(self, name: str) -> Any:
        value = evaluate(self._load.get(name), self, ("load", name))
        return None if value is None else getattr(PointLoad.parse({name: value}, ("load",)), name)

    def _layout_value(self, role: str, field: str) -> int | None:
        if role not in (("prefill", "decode") if "prefill" in self._deployment else ("workers",)):
            return None
        if field == "gpus":
            return math.prod(self[f"{role}.{width}"] for width in ("tp", "dp", "pp"))
        if field == "count" and self._search.get("gpus"):
            raise FieldError("search.gpus", f"chooses {role}.count, so no expression can use that. Sweep the counts.")
        workers = self._deployment.get(role)
        given = workers.get(field) if isinstance(workers, Mapping) else None
        value = evaluate(given, self, ("deployment", role, field))
        return int(getattr(Workers.parse({field: value}, ("deployment", role)), field))
