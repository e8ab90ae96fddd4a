"""Wait until a process answers as its plan says."""

from __future__ import annotations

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

_NO_SUCH_PAGE = (404, 405, 501)


class Poll:
    """It runs in a thread of its own, until the process answers or `stopped` is set."""

    def __init__(self, fill: Placeholders, patience_s: float, refusal_pause_s: float, stopped: threading.Event) -> None:
        self._fill = fill
        self._patience_s = patience_s
        """For one answer. A server that compiles kernels on its first check may take minutes."""
        self._refusal_pause_s = refusal_pause_s
        self._stopped = stopped

    def wait(self, ready: Readiness) -> None:
        while ready.tcp and not _listens(self._fill.text(ready.tcp)):
            if self._stopped.wait(0.02):
                return
        if ready.http:
            self._wait_for_page([self._fill.text(url) for url in ready.http])
        while ready.roster and not (self._lists_all_workers(ready.roster) and self._routes_to_them(ready.roster)):
            if self._stopped.wait(0.05):
                return
        for post in ready.posts:
            self._send(post)

    def _send(self, post: Post) -> None:
        body = {name: os.environ[KEY_VARIABLE] if value == API_KEY else value for name, value in post.body.items()}
        url = self._fill.text(post.url)
        answer = web.request("POST", url, json.dumps(body).encode(), self._patience_s, with_key=False)
        if not answer.is_success and not self._stopped.is_set():
            raise ConnectionError(f"POST {url} was answered with {answer.status}: {masking.quoted(answer.text, 200)}")

    def _wait_for_page(self, urls: list[str]) -> None:
        at = 0
        while not self._stopped.is_set():
            status = web.request("GET", urls[at], timeout=self._patience_s).status
            if status == 200:
                return
            if status in _NO_SUCH_PAGE and len(urls) > 1:
                at += 1
                if at == len(urls):
                    return  # It answers, and has none of the pages. The first real request decides.
            else:
                # A closed port costs nothing to try, but each refusal from an open one is a line in its log.
                self._stopped.wait(self._refusal_pause_s if status else 0.02)

    def _lists_all_workers(self, roster: Roster) -> bool:
        listed = web.request("GET", self._fill.text(roster.url)).json()
        if roster.mark and roster.mark not in listed:
            return True
        entries = [entry for entry in listed.get(roster.entries, ()) if roster.where.items() <= entry.items()]
        healthy = {str(entry[roster.identity]).partition("@")[0] for entry in entries if entry.get("is_healthy", True)}
        return len(healthy) >= roster.workers

    def _routes_to_them(self, roster: Roster) -> bool:
        if roster.models and not web.request("GET", self._fill.text(roster.models)).json().get("data"):
            return False
        if not roster.routed:
            return True
        answer = web.request("GET", self._fill.text(roster.routed))
        counts = re.findall(r'"workers": ?(\d+)', answer.text)
        return answer.status in _NO_SUCH_PAGE or (answer.status == 200 and sum(map(int, counts)) >= roster.workers)


def _listens(address: str) -> bool:
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host, int(port)), 5).close()
    except OSError:
        return False
    return True
