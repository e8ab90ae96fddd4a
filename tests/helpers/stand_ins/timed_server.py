"""`timed_server.py PORT`: a server of known timing, with a first token after 100 ms and then one every 10 ms.

Fields in a request's body change its habits. It has a prefix cache that cannot be flushed, and vLLM's counters.
"""

import asyncio
import json
import sys
import time
from collections import Counter

TTFT_S, TPOT_S, BLOCK = 0.1, 0.01, 8
COMPILING = "WARNING Triton kernel JIT compilation during inference: fused_moe. This causes a latency spike."
counts, seen, cached = Counter(), Counter(), set()
state = {"prefill_until": 0, "stalled_until": 0}


def words_of(body):
    prompt = body.get("prompt") or " ".join(message["content"] for message in body["messages"])
    return prompt if isinstance(prompt, list) else prompt.split()


def prefixes(words):
    return [hash(tuple(words[:end])) for end in range(BLOCK, len(words) + 1, BLOCK)]


def first_token_at(body):
    """With `prefill_s`, prompts are computed one after another."""
    now, prefill_s = time.monotonic(), body.get("prefill_s", 0)
    state["prefill_until"] = max(state["prefill_until"], now) + prefill_s
    return state["prefill_until"] + max(0, TTFT_S - prefill_s)


def suffer(body):
    """`at` lists which requests of the load called `case` meet its trouble."""
    seen[body.get("case")] += 1
    if seen[body.get("case")] not in body.get("at", ()):
        return
    if body.get("compiles"):
        print(COMPILING, flush=True)
    state["stalled_until"] = time.monotonic() + body.get("stall_s", 0)
    counts.update({name: size * body.get("strangers", 0) for name, size in (("requests", 1), ("input", 64))})


def chunk_sizes(body, tokens):
    first, size = body.get("first_chunk", 1) + body.get("hidden", 0), body.get("chunk", 1)
    ends = sorted({*range(min(first, tokens), tokens, size), tokens})
    return zip([0, *ends], ends, strict=False)


def event(body, text, reason=None, **more):
    content = {"delta": {"content": text}} if "messages" in body else {"text": text}
    return f"data: {json.dumps({'choices': [{**content, 'finish_reason': reason}], **more})}\n\n".encode()


async def generate(body, writer):
    words, tokens = words_of(body), body["max_tokens"]
    suffer(body)
    answer = [f"w{abs(hash((tuple(words), at))) % 9000 + 1000}" for at in range(tokens)]
    counts.update(input=len(words), hits=BLOCK * sum(prefix in cached for prefix in prefixes(words)))
    cached.update(prefixes([*words, *answer]))
    first_at, hidden = first_token_at(body), min(body.get("hidden", 0), tokens - 1)
    for start, end in chunk_sizes(body, tokens):
        await asyncio.sleep(first_at + (end - 1) * TPOT_S - time.monotonic())
        if (left_s := state["stalled_until"] - time.monotonic()) > 0:
            first_at += left_s
            await asyncio.sleep(left_s)
        text = "".join(f" {word}" for word in answer[max(start, hidden) : end])
        writer.write(event(body, text, "length" if end == tokens else None))
    counts.update(requests=1, output=tokens)
    usage = {"prompt_tokens": len(words), "completion_tokens": tokens}
    usage["completion_tokens_details"] = {"reasoning_tokens": hidden}
    writer.write(f"data: {json.dumps({'choices': [], 'usage': usage})}\n\ndata: [DONE]\n\n".encode())


def metrics():
    names = {
        "request_success_total": "requests",
        "prompt_tokens_total": "input",
        "generation_tokens_total": "output",
        "prefix_cache_hits_total": "hits",
    }
    return "".join(f"vllm:{name} {counts[own]}\n" for name, own in names.items()).encode()


async def serve(reader, writer):
    try:
        head = (await reader.readuntil(b"\r\n\r\n")).lower()
        length = int(head.partition(b"content-length:")[2].split(b"\r\n")[0] or 0)
        body = json.loads(await reader.readexactly(length) or "{}")
        writer.write(b"HTTP/1.0 200 OK\r\n\r\n")
        if body:
            await generate(body, writer)
        elif b"/metrics" in head:
            writer.write(metrics())
    except asyncio.IncompleteReadError:
        pass
    writer.close()


async def main():
    await (await asyncio.start_server(serve, "127.0.0.1", int(sys.argv[1]), backlog=1024)).serve_forever()


if __name__ == "__main__":
    asyncio.run(main())
