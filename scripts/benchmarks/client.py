"""The built-in client against its peers. All run as a job on the local cluster, with all checks and records on."""

from __future__ import annotations

import contextlib
import itertools
import os
import statistics
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil

import slurm_bench as sb
from slurm_bench.common import files
from slurm_bench.node.client.words import write_tokenizer
from tests.helpers import support

CLIENTS = ("builtin", "aiperf")


@dataclass
class Watched:
    result: sb.Result
    peak_mb: float
    """The summed PSS of all of the job but its server."""
    cpu: list[tuple[float, dict[str, float]]] = field(repr=False)

    def cores(self, part: str) -> float:
        """CPU seconds a second, from the first request to the last. So aiperf's start-up is not counted."""
        start = min(record["start"] for record in files.read_lines(self.result.folder / "requests.jsonl"))
        during = [sample for sample in self.cpu if start <= sample[0] <= start + self.result["duration_s"]]
        return (during[-1][1][part] - during[0][1][part]) / (during[-1][0] - during[0][0])


def _part(command: str) -> str:
    if any(name in command for name in (" simulate ", "firehose", "replayer")):
        return "server"
    return "harness" if command.endswith((" agent", " supervise")) else "client"


def watch(client: str, *changes: dict[str, Any], real: bool = False, **site: Any) -> Watched:
    site.setdefault("programs", {"aiperf": str(support.tool("aiperf/bin/aiperf"))})
    cluster = sb.Cluster.load("local").with_(**site)
    run = cluster.submit(
        support.bench({"load": {"client": client, "warmup": 0, "window": "whole"}}, *changes), rehearse=not real
    )
    found = support.eventually(lambda: [p for p, c in support.processes_in(run.path) if c.endswith("supervise ")])
    supervisor, peak, samples = psutil.Process(found[0]), 0, []
    spent: dict[int, tuple[str, float]] = {}
    with contextlib.suppress(psutil.NoSuchProcess):
        while supervisor.status() != psutil.STATUS_ZOMBIE:
            memory = 0
            for process in (supervisor, *supervisor.children(recursive=True)):
                with contextlib.suppress(psutil.Error):
                    part = _part(" ".join(process.cmdline()))
                    spent[process.pid] = part, sum(process.cpu_times()[:2])
                    memory += process.memory_full_info().pss if real and part != "server" else 0
            parts = {
                name: sum(s for part, s in spent.values() if part == name) for name in ("server", "harness", "client")
            }
            samples.append((time.time(), parts))
            peak = max(peak, memory)
            time.sleep(0.25)
    run.wait(progress=False)
    (result,) = run.results()
    # In `memory`, the server is meant to be faster than the client.
    is_client_bound = "client was the bottleneck" in " ".join(result.disturbances)
    if result.state != "succeeded" and not (is_client_bound and "firehose" in str(changes)):
        sys.exit(f"{client}: {result.notes[0]}")
    return Watched(result, peak / 1e6, samples)


def _timed(ttft_ms: int, tpot_ms: int, **load: int) -> list[dict[str, Any]]:
    return [support.simulate(f"ttft_ms={ttft_ms},tpot_ms={tpot_ms}"), {"load": {"isl": 128, **load}}]


def chunks() -> Iterator[str]:
    """Chunks per client CPU-second: 256 streams, a token every 50 ms, 1,024 requests of 200 tokens."""
    rates = []
    for client in CLIENTS:
        seen = watch(client, *_timed(200, 50, osl=200, concurrency=256, requests=1024))
        per_second = seen.result["chunks"] / seen.result["duration_s"]
        rates.append(per_second / seen.cores("client"))
        yield (
            f"{client}: {rates[-1]:,.0f}, at {per_second:,.0f} chunks/s; the client used {seen.cores('client'):.2f} "
            f"cores and the server {seen.cores('server'):.2f}"
        )
    yield f"{rates[0] / rates[1]:.1f}x"


def streams() -> Iterator[str]:
    """Chunks per client CPU-second against vllm-rs, on real engines' events: 10,240 chunks/s; the median of 3."""
    write_tokenizer(tokenizer := files.make_folder(Path("tokenizer").resolve()))
    binary = next(support.tool("vllm-rs").glob("lib/*/site-packages/vllm/vllm-rs"))
    script = f'ulimit -Sn "$(ulimit -Hn)"; exec {binary} "$@"'
    programs = {"vllm": str(support.program(Path("bin").resolve(), "vllm", script))}
    for recording, count in itertools.product(("vllm-dp2", "sglang-mooncake"), (256, 1024, 4096)):
        command = [sys.executable, "-m", "scripts.benchmarks.replayer", "{port}", recording, str(count / 10.24)]
        load = {"isl": 128, "osl": max(64, 65_536 // count), "concurrency": count, "requests": 2 * count}
        changes = {"deployment.engine": {"kind": "custom", "command": command}, "load": load}
        rates: dict[str, list[float]] = {"builtin": [], "vllm-rs": []}
        memory = {}
        for client in [*rates] * 3:
            seen = watch(client, changes, real=True, models={"org/model": str(tokenizer)}, programs=programs)
            rates[client].append(seen.result["output_tokens_per_s"] / seen.cores("client"))
            memory[client] = seen.peak_mb
        ours, theirs = map(statistics.median, rates.values())
        yield (
            f"{recording.partition('-')[0]}'s events, {count} streams: "
            f"builtin {ours:,.0f} in {memory['builtin']:.0f} MB, "
            f"vllm-rs {theirs:,.0f} in {memory['vllm-rs']:.0f} MB; {ours / theirs:.2f}x"
        )


def accuracy() -> Iterator[str]:
    """The error in median TTFT and TPOT against known timing, under a soft limit of 1,024 open files."""
    for workers, streams, ttft, tpot, osl, requests in (
        (1, 1, 200, 20, 32, 30),
        (1, 256, 500, 50, 100, 1024),
        (1, 4096, 2000, 1000, 20, 12288),
        (2, 1, 10, 5, 32, 30),
    ):
        for client in CLIENTS:
            load = _timed(ttft, tpot, osl=osl, concurrency=streams, requests=requests)
            row = watch(client, *load, {"deployment.workers.count": workers}).result
            running = sb.Results([row]).telemetry().query("metric == 'running'")["value"].max()
            yield (
                f"{streams} streams{' through vllm-router' if workers > 1 else ''}, "
                f"{client}: TTFT {row['ttft_p50_ms'] - ttft:+.3f} ms on {ttft}, "
                f"TPOT {row['tpot_p50_ms'] - tpot:+.4f} ms on {tpot}; {row['output_tokens_per_s']:,.1f} output "
                f"tokens/s; the server held up to {running:.0f} streams"
            )


def memory() -> Iterator[str]:
    """Peak memory of the client with its supervisor and agent: ISL 8,192, OSL 1,024, 64 streams."""
    write_tokenizer(tokenizer := files.make_folder(Path("tokenizer").resolve()))
    engine = {"kind": "custom", "command": [sys.executable, "-m", "scripts.benchmarks.firehose", "{port}"]}
    peaks = []
    for client, requests in zip(CLIENTS, (100_000, 2000), strict=True):
        load = {"isl": 8192, "osl": 1024, "concurrency": 64, "requests": requests}
        one_process = {"load.client.processes": 1} if client == "builtin" else {}
        seen = watch(
            client,
            {"deployment.engine": engine, "load": load},
            one_process,
            real=True,
            models={"org/model": str(tokenizer)},
        )
        peaks.append(seen.peak_mb)
        yield f"{client}: {seen.peak_mb:,.0f} MB for {requests:,} requests, in {seen.result['duration_s']:.0f} s"
    yield f"1/{peaks[1] / peaks[0]:.1f}"


def telemetry() -> Iterator[str]:
    """The supervisor and its agent under load: 8 DP ranks, and a stand-in nvidia-smi that reports 8 GPUs a second."""
    readings = "".join(f"{n}, GPU-{n}, 500.0, 512, 80\\n" for n in range(8))
    script = f'while :; do printf "{readings}"; case "$*" in *loop*) sleep 1;; *) exit;; esac; done'
    smi = support.program(Path("bin").resolve(), "nvidia-smi", script)
    changes = {"deployment": {"hardware": "h100", "workers": {"dp": 8}}, "load": {"duration": 60, "requests": None}}
    path = f"{smi.parent}:{os.environ['PATH']}"
    seen = watch("builtin", *_timed(200, 50, osl=100, concurrency=64), changes, env={"PATH": path})
    yield f"{seen.cores('harness'):.2%} of a core, with {seen.result['gpu_power_w']:.0f} W read"
