"""What the job's API key costs. Measurements with and without it alternate, so that a busy machine slows both alike."""

from __future__ import annotations

import contextlib
import http.client
import json
import os
import random
import socket
import statistics
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

import slurm_bench as sb
from tests.helpers import support

PAIRS = 1000
TTFT_MS = 10
NO_KEY = {"deployment.engine.args.api-key": False}


class _Caller:
    """One connection to an endpoint's router, past the relays of `serve`, as a job's own client has."""

    def __init__(self, endpoint: sb.Endpoint) -> None:
        port = support.flag(support.commands_of(endpoint.run.path)["router-0"], "--port")
        listeners = (one for one in psutil.net_connections("tcp") if one.status == psutil.CONN_LISTEN)
        (self._router,) = (one.pid for one in listeners if one.laddr and one.laddr.port == int(port))
        self._connection = http.client.HTTPConnection("127.0.0.1", int(port))
        key = {"Authorization": f"Bearer {endpoint.api_key}"} if endpoint.api_key else {}
        self._headers = {"Content-Type": "application/json", **key}
        self._body = json.dumps({"model": endpoint.model, "prompt": "the " * 128, "max_tokens": 4, "stream": True})

    def ttft_ms(self) -> float:
        start = time.perf_counter()
        self._connection.request("POST", "/v1/completions", self._body.encode(), self._headers)
        # As in the built-in client. A delayed acknowledgement would hold the first token back for 40 ms.
        self._connection.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)
        answer = self._connection.getresponse()
        first, end = answer.readline(), time.perf_counter()
        assert answer.status == 200 and first.startswith(b"data:"), first
        answer.read()
        return (end - start) * 1000

    def routers_cpu_us(self) -> float:
        threads = Path(f"/proc/{self._router}/task").glob("*/schedstat")
        return sum(int(thread.read_text().split()[0]) for thread in threads) / 1000


def _through_a_router(engine: str) -> str:
    changes = [{"deployment.engine.kind": engine, "deployment.workers.count": 2}]
    timing = support.simulate(f"ttft_ms={TTFT_MS},tpot_ms=1")
    with contextlib.ExitStack() as endpoints:
        callers = []
        for key in ({}, NO_KEY):
            deployment = support.bench(*changes, timing, key).deployment
            endpoint = sb.Cluster.load("local").serve(deployment, rehearse=True, progress=False)
            callers.append(_Caller(endpoints.enter_context(endpoint)))
        for caller in callers * 20:
            caller.ttft_ms()
        before, chance = [caller.routers_cpu_us() for caller in callers], random.Random(0)
        pairs = [{caller: caller.ttft_ms() for caller in chance.sample(callers, 2)} for _ in range(PAIRS)]
        cpu = [(caller.routers_cpu_us() - spent) / PAIRS for caller, spent in zip(callers, before, strict=True)]
    keyed, keyless = callers
    added = sorted((pair[keyed] - pair[keyless]) * 1000 for pair in pairs)
    reach = round(0.98 * PAIRS**0.5)  # The 95% interval of a median, from the order of the values.
    low, median, high = (added[PAIRS // 2 + offset] for offset in (-reach, 0, reach))
    ttft_ms = statistics.median(pair[keyless] for pair in pairs)
    return (
        f"{engine}'s router: TTFT {median:+.0f} µs ({low:+.0f} to {high:+.0f}) on {ttft_ms:.1f} ms, which is "
        f"{median / ttft_ms / 1000:+.2%}; the router's CPU is {cpu[0]:.0f} µs a request, and {cpu[1]:.0f} without a key"
    )


def _throughput(engine: str) -> str:
    load = {"isl": 128, "osl": 32, "concurrency": 32, "requests": 1280}
    changes = [{"deployment.engine.kind": engine, "deployment.workers.count": 2, "load": load}]
    changes.append(support.simulate(f"ttft_ms={TTFT_MS},tpot_ms=5"))

    def measure(key: dict[str, bool]) -> float:
        (result,) = support.rehearse(*changes, key).results()
        return float(result["output_tokens_per_s"])

    ratios = sorted(measure({}) / measure(NO_KEY) for _ in range(3))
    return f"{engine}'s router: throughput {ratios[1]:.4f} × ({ratios[0]:.4f} to {ratios[2]:.4f})"


def key() -> Iterator[str]:
    """The default key against `api-key: false`: through each real router, and in each engine's own check."""
    yield f"the load average is {os.getloadavg()[0]:.1f}"
    yield from map(_through_a_router, ("vllm", "sglang"))
    yield from map(_throughput, ("vllm", "sglang"))
    program = [str(support.tool("sglang/bin/python")), str(Path(__file__).with_name("key_checks.py"))]
    yield from subprocess.check_output(program, text=True).splitlines()
