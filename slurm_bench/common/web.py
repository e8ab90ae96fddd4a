"""Plain HTTP requests, for all that is not timed. No proxy is ever used: the servers are next door."""

from __future__ import annotations

import http.client
import json
import os
import socket
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from slurm_bench.contract.environment import KEY_VARIABLE


class Response(NamedTuple):
    status: int
    """0 if there was no answer."""
    text: str

    @property
    def is_success(self) -> bool:
        """Some servers tell of a failure only in the body."""
        return 200 <= self.status < 300 and self.json().get("status") != "error"

    def json(self) -> dict[str, Any]:
        try:
            data = json.loads(self.text)
        except ValueError:
            return {}
        return data if isinstance(data, dict) else {}


def authorization() -> dict[str, str]:
    key = os.environ.get(KEY_VARIABLE)
    return {"Authorization": f"Bearer {key}"} if key else {}


def request(method: str, url: str, body: bytes | None = None, timeout: float = 5, with_key: bool = True) -> Response:
    parts = urlsplit(url)
    connection = http.client.HTTPConnection(parts.netloc, timeout=timeout)
    try:
        connection.request(
            method,
            url[url.index(parts.netloc) + len(parts.netloc) :],
            body,
            (authorization() if with_key else {}) | ({"Content-Type": "application/json"} if body else {}),
        )
        response = connection.getresponse()
        return Response(response.status, response.read().decode(errors="replace"))
    except (OSError, http.client.HTTPException) as error:
        return Response(0, str(error) or type(error).__name__)
    finally:
        connection.close()


def is_refused(url: str) -> bool:
    """Whether nothing listens there. A server that is only slow does not count."""
    parts = urlsplit(url)
    try:
        socket.create_connection((parts.hostname, parts.port or 80), 1).close()
    except OSError as error:
        return isinstance(error, ConnectionRefusedError)
    return False
