"""The commands to check: those of every kind of layout, transfer, MoE backend, profiler, router and client."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import slurm_bench as sb
from slurm_bench import shipped

PROGRAMS = {
    "vllm serve": ("vllm", "vllm.entrypoints.cli.main", 1),
    "vllm bench": ("vllm", "vllm.entrypoints.cli.main", 1),
    "python3 -m sglang.launch_server": ("sglang", "sglang.launch_server", 3),
    "python3 -m sglang.bench_serving": ("sglang", "sglang.bench_serving", 3),
    "python3 -m sglang.benchmark.serving": ("sglang", "sglang.benchmark.serving", 3),
    "python3 -m sglang_router.launch_router": ("sglang-router", "sglang_router.launch_router", 3),
    "vllm-router": ("vllm-router", "vllm_router.launch_router", 1),
}
"""How a command starts; then its package, the module that parses it, and how many words that module does not see."""
_LAYOUTS = ({"tp": 2}, {"tp": 16}, {"tp": 8, "pp": 2}, {"dp": 8, "ep": 8}, {"dp": 16, "ep": 16})
_LOADS: tuple[dict[str, Any], ...] = (
    {},
    {"api": "chat", "rate": 2, "goodput": {"ttft_ms": 100}, "ignore_eos": False, "extra_body": {"top_k": 1}},
)
_PINS = {"vllm": ("revision", "tokenizer-revision"), "sglang": ("revision", "speculative-draft-model-revision")}
"""`submit` adds these flags once it knows the model's commit, so no plan has them by itself."""
_PLACEHOLDERS = {
    "host": "10.0.0.1",
    "port": "20000",
    "gpus": "0",
    "fabric": "rdma0",
    "node": "0",
    "path": "/tmp",
    "secret": "key",
    "file": "/tmp/traces",
}
ENV = {**os.environ, "HF_HUB_OFFLINE": "1", "VLLM_TARGET_DEVICE": "cpu", "SGLANG_USE_CPU_ENGINE": "1"}
"""For the makers' programs."""


class Command(NamedTuple):
    program: str
    argv: tuple[str, ...]
    env: tuple[tuple[str, str], ...]
    image: str | None
    """The command holds only for the release in this image. A router's holds for all."""


def _benchmarks(engine: str, version: str) -> Iterator[dict[str, Any]]:
    for hardware in ("mi355x", "b200"):
        base = {"model": "org/model", "hardware": hardware, "engine": {"kind": engine, "image": f"{engine}:v{version}"}}
        for layout, moe in itertools.product(_LAYOUTS, (None, "mori", "megamoe", "deepep")):
            workers = {**layout, "moe": moe}
            yield {"deployment": {**base, "workers": {**workers, "count": 2}}}
            for transfer in ("mori", "nixl", "mooncake"):
                yield {"deployment": {**base, "prefill": workers, "decode": workers, "transfer": transfer}}
        for kind in ("torch", "nsys", "rocprof"):
            yield {"deployment": {**base, "prefill": {}, "decode": {}}, "profile": kind}
        yield {"deployment": {**base, "workers": {"args": dict.fromkeys(_PINS[engine], "a" * 40)}}}
        for load in _LOADS:
            yield {"deployment": base, "load": {"isl": 64, "osl": 8, "client": f"{engine}-bench", **load}}


def _filled(text: str) -> str:
    return re.sub(r"<<(\w+):[^<>]*>>", lambda found: _PLACEHOLDERS[found[1]], text)


def _of(plan: sb.Plan) -> Iterator[Command]:
    for process in (process for job in plan.jobs for process in job.processes):
        argv = [_filled(word) for word in process["argv"]]
        env = tuple((name, _filled(value)) for name, value in process["env"].items())
        for start, (_, _, skipped) in PROGRAMS.items():
            if " ".join(argv).startswith(start + " "):
                image = None if process["role"] == "router" else plan.benchmark.deployment.engine.image
                yield Command(start, tuple(argv[skipped:]), env, image)


def collect(engines: list[list[str]]) -> list[Command]:
    cluster = sb.Cluster(models={"org/model": "/models/model"})
    found: list[Command] = []
    for fields in (fields for engine, version in engines for fields in _benchmarks(engine, version)):
        try:
            plan = cluster.plan(sb.Benchmark.parse({"name": "check", "load": {"isl": 64, "osl": 8}, **fields}))
        except sb.InputError:  # Such as MoRI on NVIDIA.
            continue
        found += _of(plan)
    for name in shipped.recipes():
        found += _of(cluster.plan(name))
    return list(dict.fromkeys(found))
