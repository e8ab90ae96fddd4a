"""Hold the log lines that we look for to the messages in an engine's source."""

from __future__ import annotations

import ast
import re
import warnings
from collections.abc import Iterator
from pathlib import Path

from slurm_bench.contract.diagnostics import Diagnostics
from slurm_bench.stack.engines import ENGINES

ONLY_IN = {
    "leave no GPU memory for the KV cache": "sglang==1.0.1",
    "Not enough GPU memory for hybrid": "sglang==1.0.1",
    "was removed in SGLang": "sglang==1.0.1",
    "to compile after serving started": "sglang==1.0.1",
    "Exit code:": "sglang==0.5.12",
    "scheduler is dead": "sglang==0.5.12",
}
"""Words that one supported release has and the other lacks."""
_SHORTEST = 8


def phrases(diagnostics: Diagnostics) -> list[str]:
    """The fixed words of each alternative of each pattern. What a message fills in goes in a group or a wildcard."""
    patterns = [
        *(signature.pattern for signature in diagnostics.signatures),
        *diagnostics.fatal,
        *diagnostics.does_not_fit,
        *diagnostics.compiling,
        *(timing.pattern for timing in diagnostics.timings),
    ]
    found = []
    for pattern in patterns:
        for piece in re.split(r"(?<!\\)\([^)]*\)|\||\.\*|\\[wd]\+", pattern):
            found.append(piece.replace("\\", "").strip())
    return [phrase for phrase in dict.fromkeys(found) if len(phrase) >= _SHORTEST]


def _messages(source: Path) -> str:
    """Every string but the docstrings. Comments are left out too: they outlive the message that they quote."""
    found = []
    for path in source.rglob("*.py"):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            try:
                nodes = list(ast.walk(ast.parse(path.read_bytes())))
            except SyntaxError:  # For a newer Python.
                continue
        unused = {node.value for node in nodes if isinstance(node, ast.Expr)}
        constants = [node.value for node in nodes if isinstance(node, ast.Constant) and node not in unused]
        found += [value for value in constants if isinstance(value, str)]
    return "\0".join(found)


def problems(release: str, source: Path) -> Iterator[str]:
    messages = _messages(source)
    for phrase in phrases(ENGINES[release.partition("==")[0]].diagnostics or Diagnostics()):
        if phrase not in messages and ONLY_IN.get(phrase, release) == release:
            yield f"no message has the words {phrase!r}"
