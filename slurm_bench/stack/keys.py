"""What makes a program ask for the job's API key, or send it."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cache

from slurm_bench import shipped
from slurm_bench.contract.environment import KEY_VARIABLE
from slurm_bench.contract.placeholders import API_KEY
from slurm_bench.stack.base import KeyUse, Launch

MIDDLEWARE = "slurm_bench_guard.RequireKey"
FOLDER = "guard/"
"""Where a process's files hold our Python modules."""
SCRIPT = f"{FOLDER}with-modules.sh"
"""A process that has this among its files is started through it."""
_KEYLESS_PATHS = {KeyUse.NOT_BY_SERVERS: "/v1/", KeyUse.NOT_BY_CLIENT: "/"}
_template = cache(shipped.template)


def _with_module(name: str, source: str) -> Launch:
    files = {
        SCRIPT: _template("with-modules.sh"),
        f"{FOLDER}{name}.py": source,
        f"{FOLDER}__pycache__": "",  # As a file, it stops a container's root making a folder that we cannot remove.
    }
    return Launch(env={KEY_VARIABLE: API_KEY}, files=files)


def as_flags(flags: Iterable[str]) -> Launch:
    """For a program that takes the key only as a flag. Its own Python fills it in, so `ps` does not show it."""
    return Launch(args=dict.fromkeys(flags, API_KEY))


def patches() -> Launch:
    """For the programs that `key-sitecustomize.py` names, which have no setting to ask for the key or to send it."""
    return _with_module("sitecustomize", _template("key-sitecustomize.py"))


@cache
def _middleware_source() -> str:
    return (shipped.PACKAGE / "node/access/guard.py").read_text(encoding="utf-8")


def middleware(use: KeyUse) -> Launch:
    """Makes `MIDDLEWARE` importable, and tells it what the job's first node may ask for without the key."""
    keyless = {"SLURM_BENCH_KEYLESS_PATHS": _KEYLESS_PATHS[use]} if use in _KEYLESS_PATHS else {}
    return _with_module("slurm_bench_guard", _middleware_source()) | Launch(env=keyless)
