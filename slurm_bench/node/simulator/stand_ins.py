"""Stand-ins for what comes only in an engine's image: its own router, and a recipe's services."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import json
from pathlib import Path
from typing import Any, NamedTuple

from slurm_bench.node.simulator.caller import Caller


async def service(host: str, ports: list[str]) -> None:
    """It answers 200 to anything, at each of its ports."""
    loop = asyncio.get_running_loop()
    for port in ports:
        await loop.create_server(lambda: Caller(lambda caller, *_: caller.reply(200, {})), host, int(port))
    await asyncio.Event().wait()


class Addresses(NamedTuple):
    """Each is host:port."""

    own: str
    prefills: list[str]
    writers: list[str]


def _of_file(argv: list[str]) -> Addresses:
    config = json.loads(Path(argv[argv.index("--config_file") + 1]).read_bytes())
    own = f"{config['hostname']}:{config['port']}"
    return Addresses(own, config["context_servers"]["urls"], config["generation_servers"]["urls"])


def _of_flags(argv: list[str]) -> Addresses:
    own = ":".join(argv[argv.index(flag) + 1] for flag in ("--host", "--port"))
    urls = [(flag, word.removeprefix("http://")) for flag, word in zip(argv, argv[1:]) if word.startswith("http://")]
    prefills = [url for flag, url in urls if flag == "--prefill"]
    return Addresses(own, prefills, [url for flag, url in urls if flag != "--prefill"])


async def _post(address: str, path: str, body: dict[str, Any]) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
    host, _, port = address.rpartition(":")
    reader, writer = await asyncio.open_connection(host, int(port))
    data = json.dumps(body).encode()
    writer.write(f"POST {path} HTTP/1.1\r\nContent-Length: {len(data)}\r\n\r\n".encode() + data)
    return reader, writer


class Proxy:
    """It takes the workers of each role in turn."""

    def __init__(self, addresses: Addresses) -> None:
        self._prefills = itertools.cycle(addresses.prefills)
        self._writers = itertools.cycle(addresses.writers)

    def handle(self, caller: Caller, path: str, headers: dict[str, str], body: bytes) -> None:
        if not path.endswith("completions"):
            return caller.reply(200 if path in ("/health", "/v1/models") else 404, {})
        caller.on_lost()  # The connection that carried the answer before.
        caller.on_lost = asyncio.ensure_future(self._forward(caller, path, json.loads(body))).cancel

    async def _forward(self, caller: Caller, path: str, body: dict[str, Any]) -> None:
        try:
            if prefill := next(self._prefills, None):
                reader, writer = await _post(prefill, path, {**body, "stream": False})
                with contextlib.closing(writer):
                    await reader.readline()
                body = {**body, "kv_transfer_params": {"do_remote_prefill": True}}
            reader, writer = await _post(next(self._writers), path, body)
            with contextlib.closing(writer):
                while data := await reader.read(65536):
                    caller.send(data)
        except OSError as error:
            caller.reply(502, {"error": {"message": str(error)}})


async def proxy(kind: str, argv: list[str]) -> None:
    addresses = _of_file(argv) if kind == "trtllm-router" else _of_flags(argv)
    host, _, port = addresses.own.rpartition(":")
    forwarder = Proxy(addresses)
    await asyncio.get_running_loop().create_server(lambda: Caller(forwarder.handle), host, int(port), backlog=8192)
    await asyncio.Event().wait()
