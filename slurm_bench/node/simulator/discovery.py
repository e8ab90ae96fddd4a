"""Register with vllm-router as vLLM's MoRIIO connector does: msgpack over a ZeroMQ DEALER socket."""

import asyncio
import contextlib
from typing import Any

from slurm_bench.node.simulator.settings import Settings

_GREETING = b"\xff" + bytes(8) + b"\x7f\x03\x00" + b"NULL".ljust(20, b"\0") + bytes(32)
_READY = b"\x05READY\x0bSocket-Type\0\0\0\x06DEALER"
"""With `_GREETING`, the ZMTP 3.0 handshake of a DEALER socket without security."""


def _pack(value: Any) -> bytes:
    """Encode a small dict, a 16-bit integer or a short string as msgpack."""
    if isinstance(value, dict):
        return bytes([0x80 | len(value)]) + b"".join(_pack(key) + _pack(item) for key, item in value.items())
    if isinstance(value, int):
        return b"\xcd" + value.to_bytes(2, "big")
    return b"\xd9" + bytes([len(value.encode())]) + str(value).encode()


async def register(settings: Settings) -> None:
    """Announce the worker to the router once a second for ever, and reconnect whenever the connection fails."""
    extra = settings.transfer["kv_connector_extra_config"]
    message = _pack(
        {
            "type": "P" if settings.transfer["kv_role"] == "kv_producer" else "D",
            "http_address": f"{settings.address}:{extra['http_port']}",
            "zmq_address": f"host:{settings.address},handshake:{extra['handshake_port']},notify:{extra['notify_port']}",
            "dp_size": settings.ranks,
            "tp_size": settings.gpus // settings.ranks,
            "transfer_mode": "READ" if extra.get("read_mode") else "WRITE",
        }
    )
    while True:
        with contextlib.suppress(OSError, asyncio.IncompleteReadError):
            reader, writer = await asyncio.open_connection(extra["proxy_ip"], int(extra["proxy_ping_port"]))
            writer.write(_GREETING)
            await reader.readexactly(len(_GREETING))
            writer.write(b"\x04" + bytes([len(_READY)]) + _READY)
            await reader.readexactly((await reader.readexactly(2))[1])
            while True:
                writer.write(b"\x02" + len(message).to_bytes(8, "big") + message)
                await writer.drain()
                await asyncio.sleep(1)
        await asyncio.sleep(0.05)
