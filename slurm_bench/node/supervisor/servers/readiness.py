"""Wait until a process passes the readiness checks in its plan."""

import json
import os
import re
import socket
import threading

from slurm_bench.common import masking, web
from slurm_bench.contract.environment import KEY_VARIABLE
from slurm_bench.contract.placeholders import API_KEY
from slurm_bench.contract.processes import Post, Readiness, Roster
from slurm_bench.node.supervisor.servers.placeholders import Placeholders

_NO_SUCH_ROUTE = (404, 405, 501)


class Poll:
    """Polls one process, from a background thread, until the process is ready or `stopped` is set."""

    def __init__(self, fill: Placeholders, timeout_s: float, refusal_pause_s: float, stopped: threading.Event) -> None:
        self._fill = fill
        self._timeout_s = timeout_s
        """The timeout of one request. A server that compiles kernels on its first health check may take minutes."""
        self._refusal_pause_s = refusal_pause_s
        """The pause before the next request, after the server has responded that it is not ready."""
        self._stopped = stopped

    def wait(self, ready: Readiness) -> None:
        while ready.tcp and not _is_listening(self._fill.text(ready.tcp)):
            if self._stopped.wait(0.02):
                return
        if ready.http:
            self._wait_for_http([self._fill.text(url) for url in ready.http])
        while ready.roster and not (self._lists_all_workers(ready.roster) and self._routes_to_them(ready.roster)):
            if self._stopped.wait(0.05):
                return
        for post in ready.posts:
            self._send(post)

    def _send(self, post: Post) -> None:
        body = {name: os.environ[KEY_VARIABLE] if value == API_KEY else value for name, value in post.body.items()}
        url = self._fill.text(post.url)
        response = web.request("POST", url, json.dumps(body).encode(), self._timeout_s, with_key=False)
        if not response.is_success and not self._stopped.is_set():
            text = masking.masked_excerpt(response.text, 200)
            raise ConnectionError(f"POST {url} was answered with {response.status}: {text}")

    def _wait_for_http(self, urls: list[str]) -> None:
        """Wait until one of the URLs responds with 200. The next is tried only if a route does not exist."""
        index = 0
        while not self._stopped.is_set():
            status = web.request("GET", urls[index], timeout=self._timeout_s).status
            if status == 200:
                return
            if status in _NO_SUCH_ROUTE and len(urls) > 1:
                index += 1
                if index == len(urls):
                    return  # The server responds, but has none of these routes. The first real request decides.
            else:
                # A closed port costs nothing to try, but each refusal from an open one is a line in the server's log.
                self._stopped.wait(self._refusal_pause_s if status else 0.02)

    def _lists_all_workers(self, roster: Roster) -> bool:
        """Return whether the router lists all workers as healthy, or is a release that has no such list."""
        listed = web.request("GET", self._fill.text(roster.url)).json()
        if roster.mark and roster.mark not in listed:
            return True
        entries = [entry for entry in listed.get(roster.entries, ()) if roster.where.items() <= entry.items()]
        healthy = {str(entry[roster.identity]).partition("@")[0] for entry in entries if entry.get("is_healthy", True)}
        return len(healthy) >= roster.workers

    def _routes_to_them(self, roster: Roster) -> bool:
        """Return whether the router has loaded the model and routes to all workers, as far as it reports."""
        if roster.models and not web.request("GET", self._fill.text(roster.models)).json().get("data"):
            return False
        if not roster.routed:
            return True
        response = web.request("GET", self._fill.text(roster.routed))
        counts = re.findall(r'"workers": ?(\d+)', response.text)
        return response.status in _NO_SUCH_ROUTE or (response.status == 200 and sum(map(int, counts)) >= roster.workers)


def _is_listening(address: str) -> bool:
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host, int(port)), 5).close()
    except OSError:
        return False
    return True
