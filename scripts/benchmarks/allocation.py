"""What an allocation costs beyond its work, on the sandbox's Slurm."""

from __future__ import annotations

import os
import re
import shlex
import shutil
import statistics
import time
from collections.abc import Iterator
from datetime import datetime
from itertools import pairwise
from pathlib import Path
from typing import Any

from slurm_bench.common import files
from slurm_bench.contract import placeholders
from slurm_bench.contract.agents import Node
from slurm_bench.contract.plan import BenchmarkPlan, JobPlan
from slurm_bench.node.client.readers import READERS
from slurm_bench.node.client.words import write_tokenizer
from slurm_bench.node.supervisor.servers.placeholders import Placeholders
from tests.helpers import support
from tests.helpers.sandbox import rig

STARTUP_S = 7.5
"""Half-way between two of the baseline's health checks, which is its average luck."""
LEVELS = [1, 2, 4, 8, 12, 16, 24, 32]


def _account(host: str, user: str, **settings: Any) -> Any:
    rig.publish_checkout()
    account = rig.Account(host, user, rig.STATE / "home" / user / f"benchmark-{os.urandom(3).hex()}")
    account.cluster(**settings)
    return account


def _freed(job: str, after: str) -> float:
    """When Slurm stopped listing the job, even as completing. Polling starts once the shell line `after` is done."""
    script = f'{after}; while [ -n "$(squeue --noheader --jobs={job})" ]; do sleep 0.005; done; date +%s.%N'
    return float(rig.slurm("bash", "-c", script).split()[-1])


def _allocated(job: str) -> float:
    log = (rig.STATE / "log/controller.log").read_text()
    return datetime.fromisoformat(re.findall(rf"\[(\S+)\] .*(?:Allocate|Started) JobId={job} ", log)[-1]).timestamp()


def _plain_script(login: Any, run: Path) -> str:
    """The same servers with the same arguments but for the API key, as a launch script would start them."""
    plan = files.read(JobPlan, run / "jobs/small/plan.json")
    assert plan and isinstance(plan.task, BenchmarkPlan)
    (session,) = plan.task.sessions
    fill = Placeholders(
        nodes=[Node(f"n{n}", address=f"n{n}") for n in (1, 2, 3)],
        ports=support.events(run, "servers_starting")[0]["ports"],
        values={placeholders.PYTHON: "/usr/bin/python3", placeholders.CODE: next(run.glob("code/*"))},
    )
    write_tokenizer(files.make_folder(login.home / "tokenizer"))
    starts, waits = [], []
    for server in map(fill.process, session.servers):
        keyless = [word for word in server.launcher + server.argv if word not in ("--api-key", placeholders.API_KEY)]
        starts.append(f"srun --overlap -N1 -n1 -w n{server.node + 1} {shlex.join(keyless)} &")
        waits.append(f"until curl -sf {fill.text(server.ready.http[0])}; do sleep 5; done")
    aiperf = (
        f"{support.tool('aiperf/bin/aiperf')} profile --model org/model --tokenizer $PWD/tokenizer --streaming "
        f"--isl 512 --url {fill.text(session.url)} --endpoint-type completions --osl 64 "
        "--concurrency $c --ui-type none --request-count $((4 * c)) "
        "--no-gpu-telemetry --no-server-metrics --artifact-dir aiperf-$c"
    )
    points = f"for c in {' '.join(map(str, LEVELS))}; do {aiperf}; done"
    head = ["#!/bin/bash", "#SBATCH --nodelist=n[1-3] --nodes=3", f"export SLURM_BENCH_SIMULATE=startup_s={STARTUP_S}"]
    return "\n".join([*head, *starts[:-1], *waits[:-1], starts[-1], waits[-1], points, "touch done", ""])


def _span(records: list[dict[str, Any]]) -> tuple[float, float]:
    return min(r["start"] for r in records), max(r["start"] + r["e2e_ms"] / 1000 for r in records)


def idle() -> Iterator[str]:
    """Time in the allocation that is neither engine start-up nor load: 8 points, 1P2D on 3 nodes."""
    login = _account("login", "sbench")
    load = {"isl": 512, "osl": 64, "concurrency": LEVELS, "requests": "${{ 4 * concurrency }}", "warmup": 0}
    load["window"] = "whole"  # As the baseline's aiperf sends it.
    run = login.submit(support.SPLIT, support.simulate(f"startup_s={STARTUP_S}"), {"load": load})
    job = files.read_json(run / "jobs/small/submitted.json")["id"]
    end = _freed(job, f"until grep -qs '\"ended\"' {run}/jobs/small/events.jsonl; do sleep 0.05; done")
    assert len(login.results(run)) == len(LEVELS)
    spans = sorted(_span(list(files.read_lines(path))) for path in run.glob("points/*/*/requests.jsonl"))
    ours = end - _allocated(job) - STARTUP_S - sum(stop - start for start, stop in spans)
    gaps = [later[0] - earlier[1] for earlier, later in pairwise(spans)]
    ready = support.events(run, "workers_ready")[0]["time"]
    yield (
        f"slurm-bench: {ours:.2f} s; workers ready to first request "
        f"{spans[0][0] - ready:.2f} s, between points up to {max(gaps):.3f} s, "
        f"last token to release {end - spans[-1][1]:.2f} s"
    )
    job = login.run("sbatch", "--parsable", login.write("plain.sh", _plain_script(login, run))).ok().out.strip()
    end = _freed(job, f"until [ -e {login.home}/done ]; do sleep 0.05; done")
    loads = [[record for record, _ in READERS["aiperf"](login.home / f"aiperf-{level}", (0, end))] for level in LEVELS]
    assert not any(record["error"] for records in loads for record in records)
    theirs = end - _allocated(job) - STARTUP_S - sum(stop - start for start, stop in map(_span, loads))
    yield f"plain script with aiperf: {theirs:.1f} s"
    yield f"1/{theirs / ours:.0f}"


def crash() -> Iterator[str]:
    """From killing a decode worker under load to free nodes, against scancel of the same job; the median of 7."""
    login = _account("login", "sbench")
    took: dict[str, list[float]] = {"crash": [], "scancel": []}
    for how in list(took) * 7:
        run = login.submit(support.SPLIT, {"load": {"duration": 600, "requests": None, "osl": 256}})
        support.eventually(lambda: support.events(run, "point_started"))  # noqa: B023
        time.sleep(1)
        job = support.events(run, "started")[0]["job_id"]
        worker = next(pid for pid, command in rig.on_nodes() if "--disaggregation-mode decode" in command)
        strike = f"kill -9 {worker}" if how == "crash" else f"scancel {job}"
        took[how].append(
            _freed(job, f"date +%s.%N >{login.home}/struck; {strike}") - float((login.home / "struck").read_text())
        )
    ours, theirs = map(statistics.median, took.values())
    yield f"{ours:.2f} s against {theirs:.2f} s ({ours / theirs:.1f}x)"


def submit() -> Iterator[str]:
    """Submitting 100 held jobs over SSH, against a loop of `ssh host sbatch`."""
    laptop = _account("laptop", "sbench-laptop", ssh={"host": "login", "user": "sbench"}, options={"hold": True})
    shutil.copytree(laptop.home.parent / ".ssh", laptop.home / ".ssh")
    recipe = laptop.recipe(sweep={"deployment.engine.args.seed": list(range(100))})
    loop = f"for n in {{1..100}}; do ssh sbench@login SLURM_CONF={rig.STATE}/slurm.conf sbatch --hold --wrap=true; done"
    took = []
    for argv in (["slurm-bench", "submit", recipe, "--cluster=site"], ["bash", "-c", loop]):
        began = time.perf_counter()
        laptop.run(*argv).ok()
        took.append(time.perf_counter() - began)
        jobs = rig.slurm("squeue", "--noheader", "--format=%i").split()
        assert len(jobs) == 100
        rig.slurm("scancel", *jobs)
    yield f"{took[0]:.2f} s against {took[1]:.1f} s (1/{took[1] / took[0]:.1f})"
