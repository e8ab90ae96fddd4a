"""The middleware that asks for the key in vLLM, and the relay that asks for it in front of a port."""

import asyncio
import http.client
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from slurm_bench.common.relay import Relay
from slurm_bench.node.access.guard import Admission, RequireKey

KEY = "open-sesame"


@pytest.fixture(autouse=True)
def key(monkeypatch):
    monkeypatch.setenv("SLURM_BENCH_API_KEY", KEY)


def answer_to(path, authorization=None, kind="http"):
    """The first message that the caller gets, where the application itself sends "served"."""
    sent = []

    async def send(message):
        sent.append(message.get("status") or message["type"])

    async def app(scope, receive, send):
        await send({"type": "served"})

    headers = [(b"authorization", authorization.encode())] if authorization else []
    asyncio.run(RequireKey(app)({"type": kind, "path": path, "headers": headers, "client": None}, None, send))
    return sent[0]


@pytest.mark.parametrize("path", ["/v1/completions", "/invocations", "/collective_rpc", "/health/../sleep", "/"])
def test_every_route_but_health_and_metrics_needs_the_whole_key(path):
    assert answer_to(path, f"Bearer {KEY}") == answer_to(path, f"bearer {KEY}") == "served"
    assert {answer_to(path, wrong) for wrong in (None, "Bearer ", f"Bearer {KEY[:-1]}", KEY, "Bearer é")} == {401}
    assert answer_to(path, kind="websocket") == "websocket.close"


def test_health_and_metrics_need_none():
    assert answer_to("/health") == answer_to("/metrics") == "served"


def test_a_keyless_router_is_let_in_only_for_inference_and_from_a_host_that_has_shown_the_key(monkeypatch, tmp_path):
    monkeypatch.setenv("SLURM_BENCH_KEYLESS_PATHS", "/v1/")
    one_process, another = Admission(tmp_path), Admission(tmp_path)
    assert not another.admits("/v1/completions", b"", "first-node")
    assert one_process.admits("/health", f"Bearer {KEY}".encode(), "first-node")
    assert another.admits("/v1/completions", b"", "first-node")
    assert not another.admits("/sleep", b"", "first-node") and not another.admits("/v1/completions", b"", "login")


class Echo(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(200)
        self.end_headers()
        self.wfile.write(body)


def post(port, body, key):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=30)
    connection.request("POST", "/", body, {"Authorization": f"Bearer {key}"} if key else {})
    with connection.getresponse() as answer:
        return answer.status, answer.read()


def test_a_relay_carries_a_whole_request_with_the_key_and_answers_any_other_itself():
    body = b"Authorization: Bearer open-sesame\r\n" * 30_000
    with ThreadingHTTPServer(("127.0.0.1", 0), Echo) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        relay = Relay("127.0.0.1", 0, lambda: socket.create_connection(server.server_address), KEY)
        assert post(relay.port, body, KEY) == (200, body)
        assert [post(relay.port, body, wrong)[0] for wrong in (None, "another")] == [401, 401]
        server.shutdown()
    assert post(relay.port, b"", KEY)[0] == 502
    relay.close()
