"""Against a stand-in registry and model hub on loopback."""

import http.server
import json
import threading

import pytest

from slurm_bench.cluster import registries

PAGES = {
    "/token": {"token": "anonymous"},
    "/v2/org/engine/manifests/both": {"manifests": [{"platform": {"architecture": a}} for a in ("amd64", "arm64")]},
    "/v2/org/engine/manifests/one": {"config": {"digest": "sha256:1"}},
    "/v2/org/engine/blobs/sha256:1": {"architecture": "amd64"},
    "/api/models/org/model": {},
}


class Registry(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        path = self.path.partition("?")[0]
        locked = path.startswith("/v2") and self.headers["Authorization"] != "Bearer anonymous"
        self.send_response(401 if locked else 200 if path in PAGES else 404)
        self.send_header("WWW-Authenticate", f'Bearer realm="http://{self.headers["Host"]}/token",service="test"')
        self.end_headers()
        self.wfile.write(json.dumps(PAGES.get(path)).encode())


@pytest.fixture
def server(monkeypatch):
    with http.server.HTTPServer(("127.0.0.1", 0), Registry) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        server.address = f"127.0.0.1:{server.server_port}"
        monkeypatch.setenv("HF_ENDPOINT", f"http://{server.address}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        for name in ("HF_HUB_OFFLINE", "HF_TOKEN"):
            monkeypatch.delenv(name, raising=False)
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("tag", "cpu", "ok"),
    [("both", "arm64", True), ("one", "amd64", True), ("one", "arm64", False), ("x", "amd64", False)],
)
def test_an_image_must_exist_for_the_nodes_architecture(server, tag, cpu, ok):
    assert registries.check_image(f"{server.address}/org/engine:{tag}", cpu)[0] is ok


def test_a_model_must_exist_and_an_unreachable_host_is_not_checked(server):
    assert [registries.check_model(name)[0] for name in ("org/model", "org/modle")] == [True, False]
    server.shutdown()
    server.server_close()
    assert registries.check_model("org/model")[0] is None
    assert registries.check_image(f"{server.address}/org/engine:one", "amd64")[0] is None
