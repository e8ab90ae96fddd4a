"""`listener.py PORT FILE`: a server that writes down each request with the time of its arrival."""

import json
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        self.send_response(200 if self.path == "/health" else 404)
        self.end_headers()

    def do_POST(self):
        arrived = time.time()
        asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with open(sys.argv[2], "a") as file:
            file.write(json.dumps({**asked, "arrived": arrived}) + "\n")
        self.send_response(200)
        self.end_headers()
        time.sleep(0.3 * (asked["max_tokens"] == 9))
        prompt = asked.get("prompt") or asked["messages"][0]["content"]
        usage = {"prompt_tokens": len(prompt if isinstance(prompt, list) else prompt.split())}
        last = {"choices": [{"text": "a", "finish_reason": "length"}], "usage": usage}
        usage["completion_tokens"] = asked["max_tokens"]
        self.wfile.write(f"data: {json.dumps(last)}\n\ndata: [DONE]\n\n".encode())


ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
