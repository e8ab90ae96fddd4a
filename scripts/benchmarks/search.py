"""The search against a ladder and aiperf's search: a few in real time, and many in virtual time."""

from __future__ import annotations

import json
import os
import re
import statistics
import subprocess
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import slurm_bench as sb
from slurm_bench.contract.conditions import Condition
from slurm_bench.node.client.words import write_tokenizer
from slurm_bench.node.common import files, web
from tests import support
from tests.search import curves, virtual

MOST = 2048
SEEDS = 20
SPEED = 20
THROUGHPUT = "total_tokens_per_s"
_AIPERF_NAMES = {"ttft_p90_ms": "time_to_first_token", "tpot_p90_ms": "inter_token_latency"}


class Case(NamedTuple):
    group: str
    name: str
    curve: str | None
    """Without one, the model of an engine that batches."""
    figure: str
    limit: float
    peak: int | None = None

    def where(self, speed: float = 1) -> str:
        return f"{self.figure} <= {self.limit / speed:g}"

    def server(self, **settings: Any) -> Any:
        return virtual.Replayed(self.curve, **settings) if self.curve else virtual.Batching(capacity=120, **settings)

    @property
    def point(self) -> Any:
        return virtual.planned({"where": self.where(), "concurrency": {"max": MOST}})


_LIMITS = [(500, 25), (2000, 25), (2000, 25), (2000, 25), (2000, 25), (2000, 12.5)]
CASES = [
    *(
        Case(f"measured, {figure}", name, curve, figure, limit)
        for (name, curve), limits in zip(curves.MEASURED.items(), _LIMITS, strict=True)
        for figure, limit in zip(("ttft_p90_ms", "tpot_p90_ms"), limits, strict=True)
    ),
    *(Case("cliffs", f"TTFT cliff at {at}", curves.ttft_cliff(at), "ttft_p90_ms", 2000) for at in (150, 290)),
    *(Case("cliffs", f"TPOT cliff at {at}", curves.tpot_cliff(at), "tpot_p90_ms", 40) for at in (37, 150)),
    Case("a peak", "peak at 150", curves.peak(150), "ttft_p90_ms", 1300, peak=150),
    Case("a batching engine", "batching", None, "ttft_p90_ms", 2000),
    Case("a batching engine", "batching", None, "tpot_p90_ms", 22),
]
IN_REAL_TIME = [CASES[1], CASES[6], CASES[15]]


@cache
def _expected(case: Case, level: int) -> dict[str, float]:
    return dict(virtual.expected(case.point, case.server, level, [case.figure, THROUGHPUT]))


@cache
def _true_best(case: Case) -> int:
    """To the last request, by the means of many ordinary points."""
    return case.peak or int(virtual.ladder(lambda level: _expected(case, level)[case.figure] <= case.limit, MOST, 0))


class Outcome(NamedTuple):
    ours_s: float
    ladder_s: float
    share: float
    """Of the true best's throughput."""
    is_over: bool


def _outcome(case: Case, level: int, ours_s: float, ladder_s: float) -> Outcome:
    there, best = _expected(case, level), _expected(case, _true_best(case))
    return Outcome(ours_s, ladder_s, there[THROUGHPUT] / best[THROUGHPUT], there[case.figure] > case.limit)


def _in_virtual_time(case: Case) -> list[Outcome]:
    found = []
    for seed in range(SEEDS):
        job = virtual.Job(case.point, case.server(seed=seed), seed=seed).run()
        ladder_s = virtual.baseline_s(case.point, case.server(seed=seed), Condition(case.where()))
        found.append(_outcome(case, job.answer().level, job.seconds, ladder_s))
    return found


def _summary(title: str, outcomes: list[Outcome]) -> str:
    ratio = statistics.harmonic_mean([one.ladder_s / one.ours_s for one in outcomes])
    short, over = sum(one.share < 0.95 for one in outcomes), sum(one.is_over for one in outcomes)
    mean = statistics.fmean(one.share for one in outcomes)
    return f"{title}: 1/{ratio:.1f}; of {len(outcomes)}, {short} miss by 5% and {over} are over; {mean:.1%} of the best"


def _layouts(figure: str, limit: float, seed: int) -> tuple[float, float, float, bool]:
    """Eight layouts, from 0.3 to 1 times the best one's concurrency: alone, side by side, and one after another."""
    point = virtual.planned({"where": f"{figure} <= {limit}", "concurrency": {"max": MOST}})
    shares = [0.3 + 0.1 * ((3 * at + seed) % 8) for at in range(8)]

    def jobs() -> list[Any]:
        scaled = [curves.scaled(CASES[2].curve, share) for share in shares]
        return [virtual.Job(point, virtual.Replayed(curve, seed=seed + at)) for at, curve in enumerate(scaled)]

    alone, together, in_turn = [job.run() for job in jobs()], virtual.race(jobs()), jobs()
    for at, job in enumerate(in_turn):
        job.run([earlier.published() for earlier in in_turn[:at]])
    is_found = all(each[shares.index(max(shares))].answer() for each in (together, in_turn))
    alone_s, together_s, in_turn_s = (sum(job.seconds for job in each) for each in (alone, together, in_turn))
    return alone_s, together_s, in_turn_s, is_found


def _virtual() -> Iterator[str]:
    with ProcessPoolExecutor() as pool:
        outcomes = dict(zip(CASES, pool.map(_in_virtual_time, CASES), strict=True))
        for group in dict.fromkeys(case.group for case in CASES):
            yield _summary(group, [one for case in CASES if case.group == group for one in outcomes[case]])
        yield _summary("all, in virtual time", [one for each in outcomes.values() for one in each])
        for figure, limit in (("ttft_p90_ms", 2000), ("tpot_p90_ms", 25)):
            *seconds, found = map(sum, zip(*pool.map(partial(_layouts, figure, limit), range(8)), strict=True))
            yield (
                f"8 layouts, {figure}: {seconds[1] / seconds[0]:.2f} of the cost of each alone side by side, and "
                f"{seconds[2] / seconds[0]:.2f} in turn; the best was found in {found} of 8"
            )


def _recipe(case: Case) -> Any:
    options = f"curve={case.curve},noise=0.03,drift=0.01,speed={SPEED},tokens_per_chunk=16"
    return support.bench({"load": None}, {"load": {"isl": 128, "osl": 1024}}, support.simulate(options))


def _under_load_s(run: Path) -> list[float]:
    began, ended = (support.events(run, name) for name in ("point_started", "point_ended"))
    return [last["time"] - first["time"] for first, last in zip(began, ended, strict=False)]


def _ours(case: Case) -> tuple[int, float]:
    search = {"where": case.where(SPEED), "concurrency": {"max": MOST}}
    run = sb.Cluster.load("local").submit(_recipe(case).with_(search=search), rehearse=True)
    run.wait(progress=False)
    answer = run.results().best()
    assert answer
    times = [event["time"] for name in ("point_started", "point_ended") for event in support.events(run.path, name)]
    return answer["concurrency"], max(times) - min(times)


def _ladder(case: Case, endpoint: sb.Endpoint) -> tuple[int, float]:
    def is_within(level: int) -> bool:
        load = sb.Load(isl=128, osl=1024, concurrency=(level,))
        return bool(endpoint.measure(load).where(case.where(SPEED)))

    return virtual.ladder(is_within, MOST), sum(_under_load_s(endpoint.run.path))


def _aiperf(case: Case, url: str) -> tuple[int, float, float]:
    """Its answer, the time in which the server had requests, and all its time. Its trials last two minutes."""
    out = files.make_folder(Path(f"aiperf-{CASES.index(case)}").resolve())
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
            f"{case.name}, {case.where()}, true best {_true_best(case)}: {level} in {ours_s:.1f} s; "
            f"the ladder {rung} in {ladder_s:.0f} s (1/{ladder_s / ours_s:.1f})"
        )
        theirs, busy_s, whole_s = _aiperf(case, support.events(endpoint.run.path, "ready")[0]["url"])
    yield f"  aiperf {theirs} in {busy_s:.0f} s under load (1/{busy_s / ours_s:.1f}), {whole_s:.0f} s in all"


def search() -> Iterator[str]:
    """Time to the highest concurrency within a limit, against doubling from 1 and bisecting to 5%."""
    for case in IN_REAL_TIME:
        yield from _in_real_time(case)
    yield from _virtual()
