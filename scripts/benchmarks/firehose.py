"""A server that sends a whole answer at once, one chunk a token: `firehose.py PORT`. No simulator is that fast."""

from __future__ import annotations

import asyncio
import re
import sys

from slurm_bench.node.simulator.http_connection import HttpConnection

_HEAD = {"object": "text_completion"}
_TOKEN = HttpConnection.frame({**_HEAD, "choices": [{"index": 0, "text": " the", "finish_reason": None}]})


def answer(caller: HttpConnection, path: str, headers: dict[str, str], body: bytes) -> None:
    prompt = re.search(rb'"prompt": ?(\[[^\]]*|"[^"]*)', body)
    wanted = re.search(rb'"max_tokens": ?(\d+)', body)
    if not (prompt and wanted):
        return caller.reply(200 if path == "/health" else 404, "")
    usage = {"prompt_tokens": prompt[1].count(b",") + prompt[1].count(b" ") + 1, "completion_tokens": int(wanted[1])}
    caller.begin_events()
    caller.send(_TOKEN * int(wanted[1]) + caller.frame({**_HEAD, "choices": [], "usage": usage}) + caller.END)


async def serve(port: int) -> None:
    server = await asyncio.get_running_loop().create_server(lambda: HttpConnection(answer), "127.0.0.1", port)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(serve(int(sys.argv[1])))
