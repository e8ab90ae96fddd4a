"""Start a simulated worker, and route its HTTP requests."""

import asyncio
import contextlib
import json
import math
import socket
import time

from slurm_bench.node.access.guard import Admission
from slurm_bench.node.simulator import discovery, dynamo, injected_faults, pages, tracing
from slurm_bench.node.simulator.generation import Generator, token_ids
from slurm_bench.node.simulator.http_connection import HttpConnection
from slurm_bench.node.simulator.settings import Settings

_FLUSH_PATHS = {"sglang": "/flush_cache", "trtllm": None, "atom": None}
"""The route that flushes the prefix cache, for the engines that do not have vLLM's."""
_PROGRESS_EVERY_S = 30
_NOT_FOUND = {"error": {"message": "Not Found"}}
_NO_OP_PATHS = ("/health", "/health_generate", "/hicache/storage-backend/clear", "/engine/clear_hicache_storage")
"""The routes that only have to return 200."""


class Server:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.generator = Generator(settings)
        self._middleware = Admission() if settings.has_middleware else None

    def _admits(self, caller: HttpConnection, path: str, headers: dict[str, str]) -> bool:
        """Return whether a request passes our middleware, and then the engine's own check of the API key."""
        settings, authorization = self.settings, headers.get("authorization", "")
        if self._middleware and not self._middleware.admits(path, authorization.encode("latin-1"), caller.host):
            return False
        if not settings.key or authorization == f"Bearer {settings.key}":
            return True
        if settings.engine == "sglang":
            return path.startswith(("/health", "/metrics"))
        return not path.startswith("/v1")

    def handle(self, caller: HttpConnection, path: str, headers: dict[str, str], body: bytes) -> None:
        generator, sglang = self.generator, self.settings.engine == "sglang"
        path = path.removeprefix("/engine/control")
        if not self._admits(caller, path, headers):
            caller.reply(401, {"error": "Unauthorized"})
        elif path in ("/v1/completions", "/v1/chat/completions") or (sglang and path == "/generate"):
            try:
                generator.generate(caller, path, headers, json.loads(body))
            except (ValueError, TypeError, AttributeError, IndexError) as error:
                caller.reply(400, {"error": {"message": str(error)}})
        elif path == "/tokenize" and self.settings.engine == "vllm":
            tokens = token_ids(json.loads(body))
            caller.reply(200, {"tokens": tokens, "count": len(tokens)})
        elif path in _NO_OP_PATHS:
            caller.reply(200, "")
        elif path == self.settings.metrics_path:
            caller.reply(200, pages.metrics(self.settings, generator.ranks))
        elif path in (_FLUSH_PATHS.get(self.settings.engine, "/reset_prefix_cache"), "/engine/flush_cache"):
            for rank in generator.ranks:
                rank.prefixes.clear()
            caller.reply(200, "Cache flushed.\n" if sglang else {"success": True})
        elif sglang and path == "/v1/loads":
            caller.reply(200, pages.loads(generator.ranks))
        elif path in ("/start_profile", "/stop_profile"):
            caller.reply(200 if path == "/stop_profile" or tracing.write_trace(self.settings, body) else 404, "")
        elif page := pages.information(self.settings, path):
            caller.reply(200, page)
        else:
            caller.reply(404, _NOT_FOUND)

    def bootstrap(self, caller: HttpConnection, path: str, headers: dict[str, str], body: bytes) -> None:
        """Handle a request to a prefill worker's bootstrap server, which requires no key and serves no inference."""
        if path.startswith("/room/"):
            self.generator.spawn(self.generator.hand_over(caller, path.removeprefix("/room/")))
        elif path == "/query":
            caller.reply(200, pages.information(self.settings, path))
        else:
            caller.reply(404, _NOT_FOUND)

    async def listen(self) -> None:
        settings, loop = self.settings, asyncio.get_running_loop()
        if port := settings.bootstrap_port():
            await loop.create_server(
                lambda: HttpConnection(self.bootstrap), settings.bootstrap_host, port, backlog=8192
            )
        await loop.create_server(lambda: HttpConnection(self.handle), settings.host, settings.port, backlog=8192)
        if settings.transfer.get("kv_connector") == "MoRIIOConnector":
            self.generator.spawn(discovery.register(settings))
        print(f"Simulated {settings.engine} {settings.role} is ready on {settings.host}:{settings.port}", flush=True)
        tracing.write_at_launch(settings)
        if settings.dynamo:
            await dynamo.join(self.generator, **settings.dynamo)


def _rendezvous(settings: Settings) -> list[socket.socket]:
    """Block until all processes of a multi-node worker have connected to their leader, and return the connections."""
    if not (meeting := settings.rendezvous()):
        return []
    host, port, size = meeting
    if settings.serves:
        listener = socket.create_server((host, port))
        return [listener.accept()[0] for _ in range(size - 1)]
    while True:
        with contextlib.suppress(ConnectionRefusedError):
            return [socket.create_connection((host, port))]
        time.sleep(0.05)


def _load_weights(total_s: float) -> None:
    """Take this long to start. Report progress meanwhile, because a silent and idle start is ended as a hang."""
    for done_s in range(0, math.ceil(total_s), _PROGRESS_EVERY_S):
        if done_s:
            print(f"Loading weights: {done_s} of {total_s:.0f} s", flush=True)
        time.sleep(min(_PROGRESS_EVERY_S, total_s - done_s))


async def _serve(settings: Settings, hangs: bool) -> None:
    if settings.serves and not hangs:
        await Server(settings).listen()
    await asyncio.Event().wait()


def main(argv: list[str]) -> int:
    settings = Settings(json.loads(argv[0]), argv[1:])
    with contextlib.ExitStack() as held:
        for port in settings.side_ports():
            held.enter_context(socket.create_server((settings.address, port)))
        for peer in _rendezvous(settings):
            held.enter_context(peer)
        _load_weights(settings.option("startup_s"))
        asyncio.run(_serve(settings, injected_faults.inject_if_due(settings, 0)))
    return 0
