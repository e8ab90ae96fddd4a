"""Simulate the worker, router or service that ARGV would have started: `simulate DESCRIPTION ARGV...`.

DESCRIPTION is JSON from `plan/rehearsal.py`, which says what kind of program to simulate. Workers are in
`server.py`. This module has the stand-ins for programs that come only in images: the routers of TensorRT-LLM and ATOM,
and a recipe's services.
"""

import asyncio
import contextlib
import itertools
import json
import os
from pathlib import Path
from typing import Any

from slurm_bench.contract import secret_references
from slurm_bench.node.simulator import server
from slurm_bench.node.simulator.http_connection import HttpConnection


async def _run_service(host: str, ports: list[str]) -> None:
    """Respond with 200 to every request on each of the ports, for ever."""
    loop = asyncio.get_running_loop()
    for port in ports:
        await loop.create_server(lambda: HttpConnection(lambda caller, *_: caller.reply(200, {})), host, int(port))
    await asyncio.Event().wait()


async def _post(address: str, path: str, body: dict[str, Any]) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
    host, _, port = address.rpartition(":")
    reader, writer = await asyncio.open_connection(host, int(port))
    data = json.dumps(body).encode()
    writer.write(f"POST {path} HTTP/1.1\r\nContent-Length: {len(data)}\r\n\r\n".encode() + data)
    return reader, writer


async def _relay(worker: asyncio.StreamReader, caller: HttpConnection, start: bytes = b"") -> None:
    """Pass a worker's response on to the caller. `start` is the part of it that has been read already."""
    caller.send(start)
    while data := await worker.read(65536):
        caller.send(data)


class Proxy:
    """A round-robin router. Addresses are host:port. Without `prefills`, the `decodes` are aggregated workers.

    `handover` has the fields that tell decode that the prompt's KV cache comes from prefill.
    """

    def __init__(self, address: str, prefills: list[str], decodes: list[str], handover: dict[str, Any]) -> None:
        self._handover = handover
        self.host, _, self.port = address.rpartition(":")
        self._prefills = itertools.cycle(prefills)
        self._decodes = itertools.cycle(decodes)

    def handle(self, caller: HttpConnection, path: str, headers: dict[str, str], body: bytes) -> None:
        if not path.endswith("completions"):
            return caller.reply(200 if path in ("/health", "/v1/models") else 404, {})
        caller.on_lost()  # Closes the connection to the worker that served this client's previous request.
        caller.on_lost = asyncio.ensure_future(self._forward(caller, path, json.loads(body))).cancel

    async def _forward(self, caller: HttpConnection, path: str, body: dict[str, Any]) -> None:
        try:
            if prefill := next(self._prefills, None):
                reader, writer = await _post(prefill, path, {**body, "stream": False, "stream_options": None})
                with contextlib.closing(writer):
                    if b" 200 " not in (status := await reader.readline()):
                        return await _relay(reader, caller, status)
                body = {**body, **self._handover}
            reader, writer = await _post(next(self._decodes), path, body)
            with contextlib.closing(writer):
                await _relay(reader, caller)
        except OSError as error:
            caller.reply(502, {"error": {"message": str(error)}})


def _proxy_from_config(argv: list[str]) -> Proxy:
    config = json.loads(Path(argv[argv.index("--config_file") + 1]).read_bytes())
    address = f"{config['hostname']}:{config['port']}"
    handover = {"disaggregated_params": {"request_type": "generation_only"}}
    return Proxy(address, config["context_servers"]["urls"], config["generation_servers"]["urls"], handover)


def _proxy_from_flags(argv: list[str]) -> Proxy:
    address = ":".join(argv[argv.index(flag) + 1] for flag in ("--host", "--port"))
    urls = [(flag, word.removeprefix("http://")) for flag, word in zip(argv, argv[1:]) if word.startswith("http://")]
    prefills = [url for flag, url in urls if flag == "--prefill"]
    decodes = [url for flag, url in urls if flag != "--prefill"]
    return Proxy(address, prefills, decodes, {"kv_transfer_params": {"do_remote_prefill": True}})


async def _run_proxy(kind: str, argv: list[str]) -> None:
    """Stand in for the router that `argv` would have started, for ever."""
    proxy = _proxy_from_config(argv) if kind == "trtllm-router" else _proxy_from_flags(argv)
    loop = asyncio.get_running_loop()
    await loop.create_server(lambda: HttpConnection(proxy.handle), proxy.host, int(proxy.port), backlog=8192)
    await asyncio.Event().wait()


def main(argv: list[str]) -> int:
    description = json.loads(argv[0])
    print(f"Simulating: {' '.join(argv[1:])}", flush=True)
    argv = [secret_references.fill(word, os.environ) for word in argv]
    if "service" in description:
        asyncio.run(_run_service(description["host"], description["service"]))
    elif "proxy" in description:
        asyncio.run(_run_proxy(description["proxy"], argv[1:]))
    else:
        server.main(argv)
    return 0
