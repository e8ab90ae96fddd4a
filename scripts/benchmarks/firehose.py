"""A server that sends a whole answer at once, one chunk a token: `firehose.py PORT`. No simulator is that fast."""

from __future__ import annotations

import asyncio
import re
import sys

from slurm_bench.node.simulator.connection import Connection

_HEAD = {"object": "text_completion"}
_TOKEN = Connection.frame({**_HEAD, "choices": [{"index": 0, "text": " the", "finish_reason": None}]})


def answer(connection: Connection, path: str, headers: dict[str, str], body: bytes) -> None:
    prompt = re.search(rb'"prompt": ?(\[[^\]]*|"[^"]*)', body)
    wanted = re.search(rb'"max_tokens": ?(\d+)', body)
    if not (prompt and wanted):
        return connection.reply(200 if path == "/health" else 404, "")
    usage = {"prompt_tokens": prompt[1].count(b",") + prompt[1].count(b" ") + 1, "completion_tokens": int(wanted[1])}
    connection.begin_events()
    connection.send(
        _TOKEN * int(wanted[1]) + connection.frame({**_HEAD, "choices": [], "usage": usage}) + connection.END
    )


async def serve(port: int) -> None:
    server = await asyncio.get_running_loop().create_server(lambda: Connection(answer), "127.0.0.1", port)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(serve(int(sys.argv[1])))
