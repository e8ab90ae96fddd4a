"""These settings make a program require the job's API key, or send it."""

from collections.abc import Iterable
from functools import cache

from slurm_bench import shipped
from slurm_bench.contract.environment import KEY_VARIABLE
from slurm_bench.contract.placeholders import API_KEY
from slurm_bench.stack.base import KeyUse, Launch, read_template

MIDDLEWARE = "slurm_bench_guard.RequireKey"
"""The import path of the middleware that guards the routes that vLLM's own key leaves open."""
FOLDER = "guard/"
"""The folder, among a process's files, that holds the Python modules that slurm-bench injects."""
SCRIPT = f"{FOLDER}with-modules.sh"
"""The script that puts `FOLDER` on PYTHONPATH. A process that has it among its files is started through it."""
_KEYLESS_PATHS = {KeyUse.NOT_BY_SERVERS: "/v1/", KeyUse.NOT_BY_CLIENT: "/"}
"""The URL prefix that the job's first node may request without the key."""


def _with_module(name: str, source: str) -> Launch:
    files = {
        SCRIPT: read_template("with-modules.sh"),
        f"{FOLDER}{name}.py": source,
        f"{FOLDER}__pycache__": "",  # A file here stops a container's root from making a folder that we cannot remove.
    }
    return Launch(env={KEY_VARIABLE: API_KEY}, files=files)


def as_flags(flags: Iterable[str]) -> Launch:
    """Pass the key in these flags. The program's own Python fills in the value, so `ps` does not show it."""
    return Launch(args=dict.fromkeys(flags, API_KEY))


def patches() -> Launch:
    """Inject `key-sitecustomize.py`, which patches programs that have no setting to require or to send the key."""
    return _with_module("sitecustomize", read_template("key-sitecustomize.py"))


@cache
def _middleware_source() -> str:
    return (shipped.PACKAGE / "node/access/guard.py").read_text(encoding="utf-8")


def middleware(use: KeyUse) -> Launch:
    """Make `MIDDLEWARE` importable, and tell it which paths the job's first node may request without the key."""
    keyless = {"SLURM_BENCH_KEYLESS_PATHS": _KEYLESS_PATHS[use]} if use in _KEYLESS_PATHS else {}
    return _with_module("slurm_bench_guard", _middleware_source()) | Launch(env=keyless)
