"""A server that repeats a real engine's recorded events: `replayer.py PORT RECORDING STEP_MS`.

As an engine does, it gives every stream one token at each step.
"""

from __future__ import annotations

import asyncio
import json
import resource
import sys
from dataclasses import dataclass

from slurm_bench.node.simulator.http_connection import HttpConnection
from tests.helpers.engines import recordings


@dataclass
class Streaming:
    caller: HttpConnection
    left: int
    ending: bytes


def _frame(event: object) -> bytes:
    data = b"data: %s\n\n" % json.dumps(event, separators=(",", ":")).encode()
    return b"%x\r\n%s\r\n" % (len(data), data)


class Replayer:
    def __init__(self, recording: str) -> None:
        *events, self._last, self._usage = recordings.events_of(recordings.read(recording)["streams"]["completions"])
        self._frames = [_frame(event) for event in events]
        self._streams: list[Streaming] = []

    def answer(self, caller: HttpConnection, path: str, headers: dict[str, str], body: bytes) -> None:
        if path != "/v1/completions":
            return caller.reply(200 if path == "/health" else 404, "")
        asked = json.loads(body)
        prompt = asked["prompt"].split() if isinstance(asked["prompt"], str) else asked["prompt"]
        usage = {"prompt_tokens": len(prompt), "completion_tokens": asked["max_tokens"]}
        ending = _frame(self._last) + _frame({**self._usage, "usage": usage}) + caller.END
        caller.begin_events()
        self._streams.append(Streaming(caller, asked["max_tokens"], ending))

    def step(self) -> None:
        for stream in self._streams:
            stream.left -= 1
            stream.caller.send(self._frames[stream.left % len(self._frames)] if stream.left else stream.ending)
        self._streams = [stream for stream in self._streams if stream.left]


async def serve(port: int, recording: str, step_s: float) -> None:
    replayer, loop = Replayer(recording), asyncio.get_running_loop()
    await loop.create_server(lambda: HttpConnection(replayer.answer), "127.0.0.1", port, backlog=8192)
    while True:
        await asyncio.sleep(step_s - loop.time() % step_s)
        replayer.step()


if __name__ == "__main__":
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    asyncio.run(serve(int(sys.argv[1]), sys.argv[2], float(sys.argv[3]) / 1000))
