"""Run in the engines' Python: the CPU time that their own checks of the key, and ours, add to one request."""

from __future__ import annotations

import asyncio
import importlib.util
import os
import runpy
import time
from pathlib import Path
from typing import Any

from slurm_bench.node.access.guard import RequireKey

REQUESTS = 50_000
KEY = os.environ["SLURM_BENCH_API_KEY"] = os.urandom(16).hex()
_HEADERS = [(b"host", b"n1"), (b"content-type", b"application/json"), (b"authorization", f"Bearer {KEY}".encode())]
_SCOPE = {"type": "http", "method": "POST", "path": "/v1/completions", "headers": _HEADERS, "client": ("10.0.0.1", 1)}


def _names_in(package: str, path: str) -> dict[str, Any]:
    """One file of a package, without the minute that importing the package takes."""
    spec = importlib.util.find_spec(package)
    assert spec and spec.origin
    return runpy.run_path(str(Path(spec.origin).parent / path))


async def _microseconds(app: Any) -> float:
    start = time.process_time()
    for _ in range(REQUESTS):
        await app(dict(_SCOPE), None, None)
    return (time.process_time() - start) / REQUESTS * 1e6


async def _engine(scope: Any, receive: Any, send: Any) -> None:
    assert send is None  # Nothing wraps it, so a streamed token costs nothing more.


async def main() -> None:
    theirs = _names_in("vllm", "entrypoints/serve/middleware/authenticate.py")["AuthenticationMiddleware"]
    added = await _microseconds(RequireKey(theirs(_engine, [KEY]))) - await _microseconds(_engine)
    print(f"vLLM's check and ours: {added:.1f} µs of CPU a request")
    decide = _names_in("sglang", "srt/utils/auth.py")
    request = {"method": "POST", "path": "/generate", "authorization_header": f"Bearer {KEY}", "admin_api_key": None}

    def check(key: str | None) -> Any:
        async def app(*_: Any) -> None:
            assert decide["decide_request_auth"](**request, api_key=key, auth_level=decide["AuthLevel"].NORMAL).allowed

        return app

    added = await _microseconds(check(KEY)) - await _microseconds(check(None))
    print(f"SGLang's check, which runs without a key too: {added:.1f} µs of CPU a request more")


if __name__ == "__main__":
    asyncio.run(main())
