"""Run an engine's own benchmark against the simulator, and hold our reading of its file to its own summary."""

from __future__ import annotations

import json
import math
import sys
from collections.abc import Iterator
from pathlib import Path

import slurm_bench as sb
from slurm_bench.node.client.words import write_tokenizer

_THEIR_NAMES = {
    "output_tokens": "total_output_tokens",
    "input_tokens": "total_input_tokens",
    "ttft_p50_ms": "median_ttft_ms",
    "tpot_p50_ms": "median_tpot_ms",
    "output_tokens_per_s": "output_throughput",
}
_CLIENTS = {"vllm": ("vllm-bench", "vllm-rs"), "sglang": ("sglang-bench",)}


def problems(engine: str, image: str | None, home: Path, folder: Path) -> Iterator[str]:
    write_tokenizer(folder)
    for kind in _CLIENTS[engine]:
        yield from (f"{kind}: {problem}" for problem in _problems(kind, engine, image, home, folder))


def _problems(kind: str, engine: str, image: str | None, home: Path, folder: Path) -> Iterator[str]:
    about = {"engine": engine, "role": "worker", "gpus": 1, "user_flags": []}
    program = ["vllm", "serve", "org/model"] if engine == "vllm" else ["--served-model-name", "org/model"]
    command = [sys.executable, "-m", "slurm_bench.node.main", "simulate", json.dumps(about), *program]
    server = sb.CustomEngine(
        command=(*command, "--host", "{host}", "--port", "{port}"),
        env={"SLURM_BENCH_SIMULATE": "ttft_ms=500,tpot_ms=50"},
    )
    client = {"kind": kind, "image": image, "env": {"PATH": f"{home}/bin:/usr/bin:/bin"}}
    load = sb.Load.parse({"isl": 64, "osl": 16, "concurrency": 4, "requests": 16, "client": client})
    cluster = sb.Cluster.load("local").with_(models={"org/model": str(folder)}, workdir=str(folder))
    bench = sb.Benchmark(name="check", deployment=sb.Aggregated(model="org/model", engine=server), load=load)
    run = cluster.submit(bench, out=folder / kind)
    run.wait(progress=False)
    (ours,) = run.results()
    if ours.state != "succeeded":
        yield ours.notes[0]
        return
    theirs = json.loads(next(ours.folder.glob(f"{kind}/*-bench.json*")).read_text())
    for name, their_name in _THEIR_NAMES.items():
        if not math.isclose(ours[name], theirs[their_name], rel_tol=0.01):
            yield f"{name} is {ours[name]}, and its {their_name} is {theirs[their_name]}"
