"""A stand-in for Hugging Face with one model. As a script it serves on the address given, and prints its URL."""

import contextlib
import hashlib
import http.server
import json
import os
import re
import sys
import threading
import time

COMMIT = "c0ffee" + "0" * 34
WANTED = {"config.json": b"{}", "model.safetensors": bytes(range(256)) * 4000}
FILES = {**WANTED, "pytorch_model.bin": b"the same weights", "original/consolidated.pth": b"and again"}


class Hub(http.server.BaseHTTPRequestHandler):
    """Large files lie under another host name, as there. The server's `trouble` spoils that many of them.

    Its `refusals` hold, for a path, the status and headers of the first answers.
    """

    def log_message(self, *_):
        pass

    def do_GET(self):
        self.server.asked.append((self.command, self.path, dict(self.headers)))
        if refusals := self.server.refusals.get(self.path):
            status, headers = refusals.pop(0)
            return self.answer(status, b"", headers)
        name = re.sub(r"^/org/model/resolve/\w+/", "", self.path)
        commits = {"main": self.server.main, COMMIT: COMMIT}
        if commit := commits.get(self.path.removeprefix("/api/models/org/model/revision/")):
            self.answer(200, json.dumps({"sha": commit, "siblings": [{"rfilename": n} for n in FILES]}).encode())
        elif self.path == "/large":
            self.large(FILES["model.safetensors"])
        elif name == "model.safetensors":
            linked = {
                "X-Linked-Etag": f'"{hashlib.sha256(FILES[name]).hexdigest()}"',
                "X-Linked-Size": len(FILES[name]),
            }
            self.answer(302, b"", {"Location": f"{self.server.other_host}/large", **linked})
        elif name in FILES:
            self.answer(200, FILES[name], {"ETag": f'W/"{hashlib.sha1(FILES[name]).hexdigest()}"'})
        else:
            self.answer(404, b"")

    do_HEAD = do_GET

    def large(self, content):
        while os.path.exists("hold"):
            time.sleep(0.1)
        first, _, last = self.headers.get("Range", "bytes=0-")[6:].partition("-")
        body = content[int(first) : int(last) + 1 if last else None]
        if len(body) > self.server.most_bytes:
            return self.answer(400, b"")
        trouble = self.server.trouble.pop(0) if self.server.trouble else None
        body = body[::-1] if trouble == "garble" else body
        self.answer(206 if "Range" in self.headers else 200, body, sent=len(body) // 2 if trouble == "cut" else None)

    def answer(self, status, body, headers=(), sent=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[:sent])


def make(address, other_name):
    server = http.server.ThreadingHTTPServer((address, 0), Hub)
    server.url, server.other_host = (f"http://{host}:{server.server_port}" for host in (address, other_name))
    server.asked, server.trouble, server.main = [], [], COMMIT
    server.refusals, server.most_bytes = {}, float("inf")
    return server


@contextlib.contextmanager
def on_loopback():
    with make("127.0.0.1", "localhost") as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


if __name__ == "__main__":
    serving = make(sys.argv[1], "login")
    print(serving.url, flush=True)
    serving.serve_forever()
