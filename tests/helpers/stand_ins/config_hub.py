"""A stand-in for Hugging Face that lists one model's files with their sizes, and serves the small ones."""

import contextlib
import http.server
import json
import threading


class Hub(http.server.BaseHTTPRequestHandler):
    """The server's `files` have a size or a content. With a `status`, files are refused. `answering` can hold it up."""

    def log_message(self, *_):
        pass

    def do_GET(self):
        self.server.asked.append(self.path)
        files, status = self.server.files, 200
        if self.path.startswith("/api/"):
            sizes = {name: file if isinstance(file, int) else len(file) for name, file in files.items()}
            body = json.dumps({"sha": "c" * 40, "siblings": [{"rfilename": n, "size": s} for n, s in sizes.items()]})
        else:
            self.server.answering.wait()
            status, body = self.server.status, files[self.path.rpartition("/")[2]]
        with contextlib.suppress(OSError):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(body.encode())


@contextlib.contextmanager
def on_loopback(files):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files, server.status, server.asked, server.answering = files, 200, [], threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.answering.set()
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.answering.set()
        server.shutdown()
