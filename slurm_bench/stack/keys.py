"""How the job's API key reaches a program without being on its command line or in a file."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cache

from slurm_bench import shipped
from slurm_bench.contract.environment import KEY_VARIABLE
from slurm_bench.contract.placeholders import API_KEY, KEY_ARGUMENT, OUT
from slurm_bench.stack.base import KeyUse, Launch

MIDDLEWARE = "slurm_bench_guard.RequireKey"
SCRIPT = "guard/with-key.sh"
"""A process that has this among its files is started through it."""
_KEYLESS_PATHS = {KeyUse.NOT_BY_SERVERS: "/v1/", KeyUse.NOT_BY_CLIENT: "/"}
_template = cache(shipped.template)


def launcher(is_known_program: bool) -> list[str]:
    """The programs that we know are written in Python, even where a shell script starts them."""
    return ["/bin/sh", f"{OUT}/{SCRIPT}", "python" if is_known_program else "unknown"]


def _with_module(name: str, source: str) -> Launch:
    files = {
        SCRIPT: _template("with-key.sh"),
        f"guard/{name}.py": source,
        "guard/__pycache__": "",  # As a file, it keeps a container's root from making a folder that we cannot remove.
    }
    return Launch(env={KEY_VARIABLE: API_KEY}, files=files)


def as_flags(flags: Iterable[str]) -> Launch:
    """For a program that takes the key only as a flag. The key replaces `KEY_ARGUMENT` inside the process."""
    hook = _with_module("sitecustomize", _template("key-sitecustomize.py"))
    return hook | Launch(args=dict.fromkeys(flags, KEY_ARGUMENT))


@cache
def _middleware_source() -> str:
    return (shipped.PACKAGE / "node/common/guard.py").read_text(encoding="utf-8")


def middleware(use: KeyUse) -> Launch:
    """Makes `MIDDLEWARE` importable, and tells it what the job's first node may ask for without the key."""
    keyless = {"SLURM_BENCH_KEYLESS_PATHS": _KEYLESS_PATHS[use]} if use in _KEYLESS_PATHS else {}
    return _with_module("slurm_bench_guard", _middleware_source()) | Launch(env=keyless)
