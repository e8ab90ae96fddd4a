"""Default loads against a real server of known timing: a first token after 100 ms, and then one every 10 ms.

Exact timing is held in virtual time, in test_steady.py. The margins here allow for a busy machine.
"""

import json
import os
import signal
import statistics
import sys
from collections import Counter
from pathlib import Path

import pytest

import slurm_bench as sb
from slurm_bench.common import files
from tests.helpers.support import STAND_INS, bench, cli, eventually, let_the_fault_last, processes_in

pytestmark = pytest.mark.slow
ENGINE = {"kind": "custom", "command": [sys.executable, str(STAND_INS / "timed_server.py"), "{port}"]}


def submit(**loads):
    """One start of the server, with a variant for each load."""
    variants = {name: {"load": {"replace": True, "isl": 64, "osl": 41, **load}} for name, load in loads.items()}
    recipe = bench({"deployment": {"hardware": "cpu", "engine": ENGINE}}, variants=variants)
    return sb.Cluster.load("local").submit(recipe)


def rows_of(run):
    run.wait(240, progress=False)
    return {row.variant: row for row in run.results()}


def measure(**loads):
    return rows_of(submit(**loads))


def records(row, name="requests.jsonl"):
    return list(files.read_lines(row.folder / name))


def write_prompts(name, lengths):
    lines = ({"prompt": f"{number} " + "word " * (isl - 1), "osl": osl} for number, (isl, osl) in enumerate(lengths))
    Path(name).write_text("".join(json.dumps(line) + "\n" for line in lines))
    return {"prompts": name, "isl": None, "osl": None}


def test_a_rate_alone_is_sent_at_that_rate_for_long_enough_to_be_steady():
    row = measure(rate={"rate": 20})["rate"]
    assert (row.state, row.window, row.concurrency, row.requests) == ("succeeded", "steady", 1024, 200)
    assert row.requests_per_s == pytest.approx(20, rel=0.001)
    assert 100 <= row.ttft_p50_ms < 130
    assert not row.overloaded


def test_the_opening_burst_is_only_in_a_whole_loads_ttft():
    load = {"concurrency": 16, "osl": 101, "requests": 48, "extra_body": {"prefill_s": 0.05}}
    rows = measure(steady=load, whole={**load, "window": "whole"})
    assert rows["steady"].ttft_p99_ms < 400 < 750 < rows["whole"].ttft_p99_ms
    assert (rows["steady"].window, rows["whole"].window) == ("steady", "whole")


@pytest.mark.parametrize("processes", [1, 3])
def test_the_drain_of_unequal_answers_is_only_in_a_whole_loads_throughput(processes):
    """The answers have 41 tokens on average, which one stream gets in 0.5 s."""
    prompts = write_prompts("p.jsonl", [(16, 251), *[(16, 11)] * 7])
    load = {**prompts, "concurrency": 16, "requests": 48, "client": {"kind": "builtin", "processes": processes}}
    rows = measure(steady=load, whole={**load, "window": "whole"})
    assert rows["steady"].output_tokens_per_s == pytest.approx(16 * 41 / 0.5, rel=0.1)
    assert rows["whole"].output_tokens_per_s < 0.6 * rows["steady"].output_tokens_per_s
    assert sorted(record["session"] for record in records(rows["steady"])) == list(range(48))


def test_several_processes_share_one_rate():
    load = {"rate": 40, "requests": 80, "burstiness": 0.5, "client": {"kind": "builtin", "processes": 3}}
    row = measure(rate=load)["rate"]
    assert (row.requests, row.requests_per_s) == (80, pytest.approx(40, rel=0.001))


def test_prompts_that_run_out_or_come_again_in_the_next_point_find_only_what_the_file_shares():
    own = {**write_prompts("own.jsonl", [(64, 4)] * 4), "requests": 20}
    shared = "".join(json.dumps({"prompt": "common " * 400 + f"{n} " * 400}) + "\n" for n in range(4))
    Path("shared.jsonl").write_text(shared)
    rows = measure(
        first={**own, "concurrency": 2},
        second={**own, "concurrency": 4, "repeats": 2},
        shared={"prompts": "shared.jsonl", "isl": None, "osl": 4, "requests": 20, "window": "whole", "warmup": 0},
    )
    assert (rows["first"].prefix_hit_rate, rows["second"].prefix_hit_rate) == (0, 0)
    assert rows["shared"].prefix_hit_rate == pytest.approx(3 / 4 * 1 / 2, abs=0.01)


@pytest.mark.parametrize("api", ["completions", "chat"])
def test_a_turn_resends_the_servers_own_answer_and_sessions_are_whole(api):
    rows = measure(
        two={"turns": 2, "osl": 32, "concurrency": 2, "requests": 8, "api": api},
        long={"turns": 12, "isl": 8, "osl": 2, "concurrency": 2, "api": api},
    )
    assert rows["two"].prefix_hit_rate == pytest.approx((64 + 32) / (64 + 160), abs=0.01)
    assert Counter(record["turn"] for record in records(rows["long"])) == dict.fromkeys(range(12), 2)


def test_tpot_and_itl_do_not_depend_on_how_tokens_are_grouped_or_withheld():
    load = {"concurrency": 4, "requests": 4}
    rows = measure(
        grouped={**load, "osl": 128, "extra_body": {"chunk": 100}},
        first={**load, "osl": 200, "extra_body": {"chunk": 100, "first_chunk": 100}},
        reasoning={**load, "api": "chat", "extra_body": {"hidden": 30}},
    )
    assert {name: row.tpot_p50_ms for name, row in rows.items()} == dict.fromkeys(rows, pytest.approx(10, rel=0.15))
    assert rows["grouped"].itl_p90_ms == pytest.approx(10, rel=0.15)


def test_an_overloaded_point_meets_no_limit_on_latency():
    server = {"duration": 3, "extra_body": {"prefill_s": 0.125}}
    run = submit(calm={**server, "rate": 4}, over={**server, "rate": 12})
    rows = rows_of(run)
    assert (rows["calm"].overloaded, rows["over"].overloaded) == (False, True)
    assert rows["over"].requests_per_s == pytest.approx(8, rel=0.15)
    assert cli("best", run.path, "--where", "ttft_p90_ms <= 60000", "--json").json["best"]["rate"] == 4
    assert [row.rate for row in run.results().frontier()] == [4]
    assert run.results().best().rate == 12
    assert "Lowest TTFT p90 at 4 requests/s: calm" in sb.report(run, format="md").read_text()


def troubled(case, at, **trouble):
    """A load of about 50 requests, with its warm-up and its filler."""
    return {"concurrency": 4, "osl": 11, "extra_body": {"case": case, "at": at, **trouble}}


def test_a_disturbed_point_is_measured_again_once():
    rows = measure(
        calm=troubled("calm", []),
        stranger=troubled("stranger", [25], strangers=24),
        strangers=troubled("strangers", [25, 75], strangers=24),
        kernel=troubled("kernel", [25], compiles=True, stall_s=2),
        kernels=troubled("kernels", [25, 75], compiles=True, stall_s=2),
        stall=troubled("stall", [25], stall_s=2),
        slow=troubled("slow", [25, 75], stall_s=2),
    )
    assert [name for name, row in rows.items() if row.state != "succeeded"] == ["strangers", "kernels"]
    assert {rows[name].error["kind"] for name in ("strangers", "kernels")} == {"disturbed"}
    assert rows["calm"].disturbances == rows["calm"].warnings == []
    for name, cause in (("stranger", "someone else sent"), ("kernel", "compiled a kernel"), ("stall", "waited 2.")):
        (warning,) = rows[name].warnings
        assert warning.startswith("Measured again") and cause in warning
        assert rows[name].e2e_p99_ms < 1500
        assert len(records(rows[name])) == len(records(rows[name], "requests-disturbed.jsonl")) == 40
    assert rows["slow"].e2e_p99_ms > 2000 and "servers' own latency" in rows["slow"].warnings[0]


@pytest.mark.parametrize("program", [" load ", " agent "])
def test_a_pause_of_the_client_or_of_the_node_is_never_the_servers_latency(program):
    run = submit(paused={"concurrency": 2, "osl": 21, "requests": 30})
    eventually(lambda: any(path.stat().st_size for path in run.path.glob("points/*/*/.requests.jsonl.partial")))
    paused = max(pid for pid, command in processes_in(run.path) if command.endswith(program))
    os.kill(paused, signal.SIGSTOP)
    let_the_fault_last(2)
    os.kill(paused, signal.SIGCONT)
    row = rows_of(run)["paused"]
    assert row.state == "succeeded" and "did not run for" in row.disturbances[0]
    assert max(record["e2e_ms"] for record in records(row)) < 1500


def test_tasks_have_the_length_that_was_asked_for():
    row = measure(tasks={"content": "tasks", "api": "chat", "isl": 300, "osl": 4, "concurrency": 4})["tasks"]
    assert row.state == "succeeded" and row.prefix_hit_rate == 0
    assert statistics.fmean(record["input_tokens"] for record in records(row)) == 300
