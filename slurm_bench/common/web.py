"""This module sends the HTTP requests that are not timed. It uses no proxy: the servers are in the same cluster."""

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
    """The HTTP status, or 0 if no response came. `text` then holds the error."""
    text: str

    @property
    def is_success(self) -> bool:
        """True for a 2xx status, unless the body reports an error, which is how some servers report a failure."""
        return 200 <= self.status < 300 and self.json().get("status") != "error"

    def json(self) -> dict[str, Any]:
        """Return the body as a JSON object, or an empty one if the body is anything else."""
        try:
            data = json.loads(self.text)
        except ValueError:
            return {}
        return data if isinstance(data, dict) else {}


def authorization() -> dict[str, str]:
    """Return the header that carries the run's API key, if the run has a key."""
    key = os.environ.get(KEY_VARIABLE)
    return {"Authorization": f"Bearer {key}"} if key else {}


def request(method: str, url: str, body: bytes | None = None, timeout: float = 5, with_key: bool = True) -> Response:
    """Send one request, with the run's API key unless `with_key` is False. A network error gives status 0."""
    parts = urlsplit(url)
    target = url[url.index(parts.netloc) + len(parts.netloc) :]
    headers = authorization() if with_key else {}
    if body:
        headers["Content-Type"] = "application/json"
    connection = http.client.HTTPConnection(parts.netloc, timeout=timeout)
    try:
        connection.request(method, target, body, headers)
        response = connection.getresponse()
        return Response(response.status, response.read().decode(errors="replace"))
    except (OSError, http.client.HTTPException) as error:
        return Response(0, str(error) or type(error).__name__)
    finally:
        connection.close()


def is_refused(url: str) -> bool:
    """Return whether nothing listens at the URL's address. A server that is only slow does not count."""
    parts = urlsplit(url)
    try:
        socket.create_connection((parts.hostname, parts.port or 80), 1).close()
    except OSError as error:
        return isinstance(error, ConnectionRefusedError)
    return False
