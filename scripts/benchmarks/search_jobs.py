"""Whole search jobs in real time, on the simulator, beside bisecting and beside aiperf's search."""

from __future__ import annotations

import json
import os
import re
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import slurm_bench as sb
from slurm_bench.common import files, web
from slurm_bench.node.client.words import write_tokenizer
from tests.helpers import support
from tests.helpers.search import curves, virtual
from tests.helpers.search.cases import MOST, TPOT, TTFT, Case, Measured

SPEED = 20
"""The simulator runs this many times as fast as the curve."""
_AIPERF_NAMES = {TTFT: "time_to_first_token", TPOT: "inter_token_latency"}
_CASES = [
    Case(name, Measured(name, 128, 1024, curve), curve, figure, limit, seed=0)
    for name, curve, figure, limit in (
        ("MiniMax-M2.5", curves.MEASURED["MiniMax-M2.5, B200, vLLM, 1k/1k"], TPOT, 25),
        ("Qwen3.5", curves.MEASURED["Qwen3.5-397B, B300, SGLang, 8k/1k"], TTFT, 2000),
        ("A cliff", curves.tpot_cliff(150), TPOT, 40),
    )
]


def _sped_up(case: Case) -> str:
    return f"{case.figure} <= {case.limit / SPEED:g}"


def _recipe(case: Case) -> Any:
    options = f"curve={case.curve},noise=0.03,drift=0.01,speed={SPEED},tokens_per_chunk=16"
    return support.bench({"load": None}, {"load": {"isl": 128, "osl": 1024}}, support.simulate(options))


def _under_load_s(run: Path) -> list[float]:
    began, ended = (support.events(run, name) for name in ("point_started", "point_ended"))
    return [last["time"] - first["time"] for first, last in zip(began, ended, strict=False)]


def _ours(case: Case) -> tuple[int, float]:
    search = {"where": _sped_up(case), "concurrency": {"max": MOST}}
    run = sb.Cluster.load("local").submit(_recipe(case).with_(search=search), rehearse=True)
    run.wait(progress=False)
    answer = run.results().best()
    assert answer
    times = [event["time"] for name in ("point_started", "point_ended") for event in support.events(run.path, name)]
    return answer.concurrency, max(times) - min(times)


def _ladder(case: Case, endpoint: sb.Endpoint) -> tuple[int, float]:
    def is_within(level: int) -> bool:
        load = sb.Load(isl=128, osl=1024, concurrency=(level,))
        return bool(endpoint.measure(load).where(_sped_up(case)))

    return virtual.ladder(is_within, MOST), sum(_under_load_s(endpoint.run.path))


def _aiperf(case: Case, url: str) -> tuple[int, float, float]:
    """Its answer, the time in which the server had requests, and all its time. Its trials last two minutes."""
    out = files.make_folder(Path(f"aiperf-{_CASES.index(case)}").resolve())
    write_tokenizer(out)
    argv = f"""{support.tool("aiperf/bin/aiperf")} profile --model org/model --tokenizer {out} --url {url} --streaming
        --endpoint-type completions --isl 128 --osl 1024 --use-server-token-count --benchmark-duration {120 / SPEED}
        --search-recipe max-concurrency-under-sla --concurrency-max {MOST} --e2e-sla-ms 1000000
        --search-sla {_AIPERF_NAMES[case.figure]}:p90:le:{case.limit / SPEED}
        --ui-type none --no-gpu-telemetry --no-server-metrics --artifact-dir {out}""".split()
    warmups = {"FIRST_PROBE_WARMUP_FLOOR": 60, "REPLICATE_WARMUP_FLOOR": 15, "DEFAULT_WARMUP_SECONDS": 30}
    env = {f"AIPERF_SEARCH_PLANNER_{name}": str(seconds / SPEED) for name, seconds in warmups.items()}
    began, busy_s = time.monotonic(), 0.0
    with (out / "log").open("w") as log, subprocess.Popen(argv, env=os.environ | env, stdout=log, stderr=log) as aiperf:
        while aiperf.poll() is None:
            looked = time.monotonic()
            is_busy = re.search(r"num_requests_running\S* [1-9]", web.request("GET", f"{url}/metrics").text)
            time.sleep(0.05)
            busy_s += time.monotonic() - looked if is_busy else 0
    assert aiperf.returncode == 0, (out / "log").read_text()[-3000:]
    history = json.loads(next(out.rglob("search_history.json")).read_text())
    return int(history["boundary_summary"]["feasible_max"]["value"]), busy_s, time.monotonic() - began


def _in_real_time(case: Case) -> Iterator[str]:
    level, ours_s = _ours(case)
    with sb.Cluster.load("local").serve(_recipe(case), rehearse=True, idle="1h", progress=False) as endpoint:
        rung, ladder_s = _ladder(case, endpoint)
        yield (
            f"{case.kind}, {case.where}, true best {case.best()}: {level} in {ours_s:.1f} s; "
            f"the ladder {rung} in {ladder_s:.0f} s (1/{ladder_s / ours_s:.1f})"
        )
        theirs, busy_s, whole_s = _aiperf(case, support.events(endpoint.run.path, "ready")[0]["url"])
    yield f"  aiperf {theirs} in {busy_s:.0f} s under load (1/{busy_s / ours_s:.1f}), {whole_s:.0f} s in all"


def search_jobs() -> Iterator[str]:
    """Real time to the highest concurrency within a limit, beside bisecting and aiperf. It takes about 25 minutes."""
    for case in _CASES:
        yield from _in_real_time(case)
