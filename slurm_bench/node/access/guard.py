"""This ASGI middleware requires the job's API key on every route except health and metrics.

vLLM's own key covers only its OpenAI routes, and not /invocations, /tokenize or the development routes that a cache
flush needs. This file is copied beside each worker and imported by the engine, so it imports nothing of ours.
"""

from __future__ import annotations

import contextlib
import hmac
import os
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

_PUBLIC_PATHS = frozenset(("/health", "/ping", "/load", "/metrics", "/metrics/", "/version"))
_REFUSAL = b'{"error": "Unauthorized"}'


class Admission:
    """The rule that decides which requests are served.

    Some routers and custom clients send no key. They run on the job's first node, which also polls this worker with
    the key. So a host that has once presented the key may omit it for the paths under SLURM_BENCH_KEYLESS_PATHS.
    """

    def __init__(self, folder: Path | None = None) -> None:
        self._expected = f"Bearer {os.environ['SLURM_BENCH_API_KEY']}".encode()
        self._keyless_paths = os.environ.get("SLURM_BENCH_KEYLESS_PATHS")
        self._folder = folder
        """The folder of marker files through which a worker's API server processes share the hosts that they know."""
        self._known: set[str] = set()

    def admits(self, path: str, authorization: bytes, caller: str) -> bool:
        if hmac.compare_digest(authorization.replace(b"bearer ", b"Bearer ", 1), self._expected):
            if self._keyless_paths and caller not in self._known:
                self._remember(caller)
            return True
        if path in _PUBLIC_PATHS:
            return True
        return bool(self._keyless_paths and path.startswith(self._keyless_paths)) and self._knows(caller)

    def _marker_file(self, caller: str) -> Path | None:
        return self._folder / f"known-{caller.encode().hex()}" if self._folder else None

    def _remember(self, caller: str) -> None:
        with contextlib.suppress(OSError):  # The next poll tries again.
            if marker := self._marker_file(caller):
                marker.touch(0o644)
            self._known.add(caller)

    def _knows(self, caller: str) -> bool:
        if caller not in self._known and (marker := self._marker_file(caller)) and os.path.exists(marker):
            self._known.add(caller)
        return caller in self._known


class RequireKey:
    """The middleware. It passes `receive` and `send` on unwrapped, so it adds no cost to a streamed token."""

    def __init__(self, app: Callable[..., Awaitable[None]]) -> None:
        self._app = app
        self._admission = Admission(Path(__file__).parent)

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        if scope["type"] == "lifespan" or self._admits(scope):
            await self._app(scope, receive, send)
        else:
            await _refuse(scope, send)

    def _admits(self, scope: dict[str, Any]) -> bool:
        authorization = next((value for name, value in scope["headers"] if name == b"authorization"), b"")
        # The server's port differs from start to start, so a host of an earlier allocation is unknown to a later one.
        caller = f"{(scope.get('client') or ('',))[0]} to {scope.get('server')}"
        return self._admission.admits(scope["path"], authorization, caller)


async def _refuse(scope: dict[str, Any], send: Any) -> None:
    if scope["type"] == "websocket":
        await send({"type": "websocket.close", "code": 1008})
        return
    headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(_REFUSAL))]
    await send({"type": "http.response.start", "status": 401, "headers": headers})
    await send({"type": "http.response.body", "body": _REFUSAL})
