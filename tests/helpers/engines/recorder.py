"""A custom client for the real engines: `recorder.py MODE URL MODEL OUT`. It runs inside the job.

`record` asks the questions in ASKED and keeps all that the servers send. `bypass` goes past the router, straight to
the decode worker, which then has to compute the prompts.
"""

import json
import os
import sys
import time
import urllib.error
import urllib.request
from pathlib import Path

TOKENS = 12
STORY = "The ferry left at dawn, and crossed the grey bay with forty passengers and a cargo of apples. " * 8
QUESTION = STORY + "What did the ferry carry?"
IDS = list(range(1000, 1200))
USAGE = {"stream": True, "stream_options": {"include_usage": True}, "max_tokens": TOKENS, "ignore_eos": True}
ASKED = {
    "completions": ("/v1/completions", {"prompt": QUESTION, "temperature": 0, **USAGE}),
    "chat": ("/v1/chat/completions", {"messages": [{"role": "user", "content": QUESTION}], "temperature": 0, **USAGE}),
    "generate": (
        "/generate",
        {
            "input_ids": IDS,
            "stream": True,
            "sampling_params": {"max_new_tokens": TOKENS, "ignore_eos": True, "temperature": 0},
        },
    ),
}
PAGES = {
    "vllm": {"health": "/health", "version": "/version"},
    "sglang": {"health": "/health", "loads": "/v1/loads?include=core,disagg"},
}
FLUSH = {"vllm": "/reset_prefix_cache?reset_external=true", "sglang": "/flush_cache"}


def ask(url, body=None, method=None):
    headers = {"Content-Type": "application/json"}
    if key := os.environ.get("OPENAI_API_KEY"):
        headers["Authorization"] = f"Bearer {key}"
    request = urllib.request.Request(url, body and json.dumps(body).encode(), headers, method=method)
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=120) as answer:
            return {"status": answer.status, "text": answer.read().decode()}
    except urllib.error.HTTPError as error:
        return {"status": error.code, "text": error.read().decode()}


def url_of(argv):
    return f"http://{argv[argv.index('--host') + 1]}:{argv[argv.index('--port') + 1]}"


def workers(out):
    """Each worker's URL, and their engine, from the newest `ready` event of the run."""
    events = [json.loads(line) for path in out.parents[3].glob("jobs/*/events.jsonl") for line in path.open()]
    ready = max((event for event in events if event["event"] == "ready"), key=lambda event: event["time"])
    roles = ("worker", "prefill", "decode")
    argvs = {command["name"]: command["argv"] for command in ready["commands"] if command["role"] in roles}
    urls = {name: url_of(argv) for name, argv in argvs.items()}
    return urls, "vllm" if next(iter(argvs.values()))[0] == "vllm" else "sglang"


def stream(url, model, name, out):
    path, body = ASKED[name]
    start = time.time()
    answer = ask(url + path, body if name == "generate" else {"model": model, **body})
    took = (time.time() - start) * 1000
    last = json.loads(answer["text"].split("data: ")[-2])
    counts = last.get("usage") or last["meta_info"]
    record = {"start": start, "ttft_ms": took, "e2e_ms": took}
    record |= {"input_tokens": counts["prompt_tokens"], "output_tokens": counts["completion_tokens"]}
    with open(out / "records.jsonl", "a") as file:
        print(json.dumps(record), file=file)
    return answer


def metrics(urls):
    time.sleep(1)  # A worker counts a request just after it has answered it.
    return {name: ask(url + "/metrics")["text"] for name, url in urls.items()}


def record(url, model, out):
    urls, engine = workers(out)
    before = metrics(urls)
    names = [name for name in ASKED if name != "generate" or engine == "sglang"]
    streams = {name: stream(url, model, name, out) for name in names}
    streams["again"] = stream(url, model, "completions", out)
    after = metrics(urls)
    first = next(iter(urls.values()))
    replies = {name: ask(first + path) for name, path in PAGES[engine].items()}
    replies["flush"] = ask(first + FLUSH[engine], method="POST")
    recording = {"streams": streams, "before": before, "after": after, "replies": replies}
    (out / "recording.json").write_text(json.dumps(recording))


def bypass(url, model, out):
    stream(workers(out)[0]["decode-0"], model, "completions", out)


if __name__ == "__main__":
    mode, url, model, out = sys.argv[1:5]
    {"record": record, "bypass": bypass}[mode](url, model, Path(out))
