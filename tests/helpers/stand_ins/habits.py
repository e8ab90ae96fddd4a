"""`habits.py PORT`: a server of the habit that a request's `habit` field names. A probe gets a plain answer."""

import json
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

TRANSFER = "Decode transfer failed for request rank=0 with exception KVTransferError(bootstrap_room=5)"


def event(text, finish=None, **more):
    return f"data: {json.dumps({'choices': [{'text': text, 'finish_reason': finish}], **more})}\n\n"


def pieces(habit, prompt, tokens):
    if habit in ("comments", "blanks"):
        while True:
            yield ": keep-alive\n\n" if habit == "comments" else event("")
    if habit == "transfer":
        print(TRANSFER, "[2026-01-01 10:00:01 TP0] Decode batch, #running-req: 0", sep="\n", flush=True)
        yield 'data: {"error": "aborted"}\n\n'
    usage = {"prompt_tokens": prompt, "completion_tokens": str(tokens) if habit == "text" else tokens}
    events = [*[event("a")] * (tokens - 1), event("a", "length", usage=usage), "data: [DONE]\n\n"]
    size = {"whole": len(events), "bunched": 5}.get(habit, 1)
    yield from ("".join(events[at : at + size]) for at in range(0, len(events), size))


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        self.send_response(200 if self.path == "/health" else 404)
        self.end_headers()

    def do_POST(self):
        asked = json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)) or "{}")
        if "prompt" not in asked:
            return self.do_GET()
        self.send_response(200)
        self.end_headers()
        tokens = asked["max_tokens"]
        for piece in pieces(asked.get("habit") if tokens > 2 else None, len(asked["prompt"]), tokens):
            time.sleep(0.01)
            self.wfile.write(piece.encode())


if __name__ == "__main__":
    ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
