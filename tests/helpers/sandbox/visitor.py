"""What another user of the sandbox runs on its login node: `visitor.py MODEL HOST:PORT...`. It has no key.

It prints, for each port, "closed", "not http", or the status with which each of ROUTES was answered.
"""

import http.client
import json
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

PROMPT = {"prompt": "Hello", "max_tokens": 1}
ROUTES = {
    "POST /v1/completions": PROMPT,
    "POST /v1/chat/completions": {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1},
    "POST /generate": {"text": "Hello", "sampling_params": {"max_new_tokens": 1}},
    "POST /invocations": PROMPT,
    "POST /tokenize": {"prompt": "Hello"},
    "POST /reset_prefix_cache": {},
    "POST /flush_cache": {},
    "POST /engine/flush_cache": {},
    "POST /stop_profile": {},
    "POST /engine/control/stop_profile": {},
    "GET /is_sleeping": None,
    "GET /server_info": None,
    "GET /get_server_info": None,
    "GET /workers": None,
    "GET /busy_threshold": None,
    "POST /v3/kv/range": {"key": "AA==", "range_end": "AA=="},
    "POST /v3/kv/put": {"key": "dmlzaXRvcg==", "value": "AA=="},
}
SHORT_REQUEST = b"GET / HTTP/1.0\r\n\r\n"
"""It is shorter than the first message of ZMQ and of Mooncake, so a port that is not HTTP does not act on it."""


def status_of(address, route, model):
    body = None if ROUTES[route] is None else json.dumps({"model": model, **ROUTES[route]})
    connection = http.client.HTTPConnection(address, timeout=60)
    try:
        connection.request(*route.split(), body, {"Content-Type": "application/json"})
        return connection.getresponse().status
    except (OSError, http.client.HTTPException):
        return None
    finally:
        connection.close()


def visit(address, model):
    host, _, port = address.partition(":")
    try:
        connection = socket.create_connection((host, int(port)), timeout=3)
    except OSError:
        return "closed"
    with connection:
        try:
            connection.sendall(SHORT_REQUEST)
            is_http = connection.recv(4096).startswith(b"HTTP/")
        except OSError:
            is_http = False
    return {route: status_of(address, route, model) for route in ROUTES} if is_http else "not http"


if __name__ == "__main__":
    model, *addresses = sys.argv[1:]
    with ThreadPoolExecutor(len(addresses)) as threads:
        print(json.dumps(dict(zip(addresses, threads.map(lambda at: visit(at, model), addresses), strict=True))))
