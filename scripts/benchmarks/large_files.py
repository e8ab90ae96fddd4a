"""Files of 1 GB, against a reader that loads them whole."""

from __future__ import annotations

import json
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from scripts.benchmarks.commands import cost
from slurm_bench.cluster import code
from tests.helpers import support

_BYTES = 10**9
_LOAD_WHOLE = "import json, sys; json.load(open(sys.argv[1]))"


def _write_array(path: Path, opening: str, item: Callable[[int], object], closing: str) -> None:
    with path.open("w") as file:
        file.write(opening + json.dumps(item(0)))
        size = number = 0
        while size < _BYTES:
            number += 1
            size += file.write(",\n" + json.dumps(item(number)))
        file.write(closing)


def _event(category: str) -> Callable[[int], object]:
    def event(number: int) -> object:
        where = {"pid": 1, "tid": 7, "ts": 5 * number + 0.125, "dur": 4.5}
        arguments = {"External id": number, "correlation": number, "grid": [132, 1, 1], "block": [384, 1, 1]}
        return {"ph": "X", "cat": category, "name": f"gemm_{number % 300}", **where, "args": arguments}

    return event


def _conversation(number: int) -> object:
    return {"conversations": [{"from": "human", "value": f"{number} " * 300}, {"from": "gpt", "value": "word " * 200}]}


def _beside_loading(what: str, path: Path, *command: object) -> str:
    ours, whole = cost(*command), cost(sys.executable, "-c", _LOAD_WHOLE, path)
    return f"{what}: {ours[1]:.0f} MB against {whole[1]:.0f} MB, in {ours[0]:.1f} s against {whole[0]:.1f} s"


def files() -> Iterator[str]:
    """Peak memory and time for a file of 1 GB, against Python's json.load."""
    path, archive = Path("large.json"), Path("node.pyz")
    archive.write_bytes(code.archive())
    for category in ("kernel", "cpu_op"):
        _write_array(path, '{"traceEvents": [', _event(category), "]}")
        yield _beside_loading(f"A trace of {category} events", path, sys.executable, archive, "reduce", "torch", path)
    _write_array(path, "[", _conversation, "]")
    support.bench({"load.isl": None, "load.prompts": str(path)}).to_yaml("recipe.yaml")
    yield _beside_loading("`plan` with ShareGPT", path, "slurm-bench", "plan", "recipe.yaml")
