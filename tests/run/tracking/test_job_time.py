"""Where a job's time went, from its events and from the engines' own log lines."""

import re

import pytest

import slurm_bench as sb
from slurm_bench.contract import events
from slurm_bench.contract.results import Error
from slurm_bench.run.tracking import job_time
from slurm_bench.stack.engines import ENGINES
from tests.helpers.support import cli, rehearse


def at(time, event):
    event.time = time
    return event


def step(process, kind, began, ended):
    return at(ended, events.StepTimed(process, kind, ended - began, ended))


def job(*steps, last="decode-0"):
    return [
        at(1000, events.Started("1")),
        at(1002, events.TemporaryFolder("/tmp/job")),
        at(1030, events.Images({})),
        at(1031, events.ServersStarting({})),
        *steps,
        at(1400, events.WorkersReady(last)),
        at(1401, events.Ready("url")),
        at(1401, events.AccuracyStarted()),
        at(1500, events.AccuracyEnded(0.9)),
        at(1501, events.PointStarted("p")),
        at(1601, events.PointEnded("p", "succeeded")),
        at(1603, events.Ended()),
    ]


def start_up(*steps, **settings):
    time = job_time.from_events(job(*steps, **settings), 400)
    assert sum(filter(None, time.values())) == 1203
    return [time[part] for part in ("weights", "compile", "graph_capture", "other_startup")]


def test_the_parts_add_up_to_the_time_in_the_queue_and_on_the_nodes():
    steps = [("weights", 1060, 1160), ("compile", 1170, 1260), ("graph_capture", 1300, 1315)]
    time = job_time.from_events(job(*(step("decode-0", *each) for each in steps)), 400)
    assert list(time.values()) == [600, 28, 100, 90, 15, 165, 99, 100, 6]
    assert job_time.describe(time) == (
        "queue 10 min, image 28 s, weights 1 min 40 s, compiling 1 min 30 s, graph capture 15 s, "
        "other start-up 2 min 45 s, accuracy 1 min 39 s, load 1 min 40 s, other 6 s"
    )


def test_a_step_that_the_engine_does_not_time_is_unknown_and_not_zero():
    assert start_up() == [None, None, None, 370]
    assert ", start-up 6 min 10 s," in job_time.describe(job_time.from_events(job(), 400))


def test_ranks_and_nested_lines_count_once_and_a_draft_that_follows_adds_its_time():
    ranks = [step("decode-0", "weights", 1060, 1100), step("decode-0", "weights", 1058, 1101)]
    others = [step("decode-0.1", "weights", 1060, 1110), step("decode-0", "weights", 1120, 1125)]
    assert start_up(*ranks, *others) == [57, None, None, 313]


def test_only_the_worker_that_the_job_waited_for_counts():
    steps = [step("prefill-0", "compile", 1100, 1200), step("decode-0", "weights", 1060, 1300)]
    assert start_up(*steps) == [240, None, None, 130]


def test_a_moment_in_two_kinds_of_step_counts_for_neither():
    steps = [step("prefill-0", "compile", 1100, 1200), step("decode-0", "weights", 1060, 1300)]
    assert start_up(*steps, last=None) == [140, 0, None, 230]


def test_the_time_on_the_nodes_before_the_first_event_is_not_taken_for_the_queue():
    time = job_time.from_events(job(), 400, unlogged_s=60)
    assert (time["queue"], time["other"]) == (540, 66)


def test_a_job_that_was_killed_and_requeued_counts_both_starts_and_both_waits():
    first = [at(500, events.Started("1")), at(501, events.ServersStarting({})), step("decode-0", "weights", 510, 550)]
    time = job_time.from_events([*first, *job()], 400)
    assert (time["queue"], time["weights"], sum(filter(None, time.values()))) == (550, 40, 1203)


def test_a_failed_pull_counts_for_the_image_and_a_job_that_never_started_has_no_time():
    failed = [*job()[:2], at(1302, events.Ended(Error("image", "The pull failed.")))]
    assert job_time.from_events(failed, None) == dict.fromkeys(job_time.PARTS) | {
        **{"image": 300, "other": 2},
        **dict.fromkeys(("other_startup", "accuracy", "load"), 0),
    }
    assert job_time.from_events([], 400) is None


@pytest.mark.slow
def test_status_explain_and_the_report_show_where_the_time_went(tmp_path):
    run = rehearse()
    status = run.status()
    assert cli("status", run.path, "--json").json["time_s"] == status.jobs[0].time_s
    assert status.jobs[0].time_s["load"] > 0
    assert "Where the time went: " in cli("status", run.path).out
    assert "Where the time went: " in cli("explain", run.path).out
    assert "Start-up (s)" in sb.report(run, out=tmp_path / "report.md").read_text()


@pytest.mark.parametrize(
    ("kind", "line", "found"),
    [
        ("vllm", "INFO [default_loader.py:484] Loading weights took 41.07 seconds", ("weights", 41.07)),
        ("vllm", "Model loading took 79.52 GiB memory and 45.123456 seconds", ("weights", 45.123456)),
        ("vllm", "Model loading took 79.52 GiB and 45.123456 seconds", ("weights", 45.123456)),
        ("vllm", "INFO [monitor.py:53] torch.compile took 96.20 s in total", ("compile", 96.2)),
        ("vllm", "torch.compile and initial profiling/warmup run together took 96.20 s in total", None),
        ("vllm", "Graph capturing finished in 14 secs, took 1.20 GiB", ("graph_capture", 14)),
        ("sglang", "[TP0] Load weight end. elapsed=62.10 s, type=DeepseekV3ForCausalLM", ("weights", 62.1)),
        ("sglang", "Capture target decode CUDA graph end. elapsed=15.30 s, mem usage=1 GB", ("graph_capture", 15.3)),
        ("sglang", "Capture draft cuda graph end. Time elapsed: 3.50 s. mem usage=0.20 GB.", ("graph_capture", 3.5)),
        ("sglang", "Capture draft extend CUDA graph end. step=1, elapsed=2.00 s, mem usage", ("graph_capture", 2)),
        ("atom", "[TP0] Model load done: org/model (weights loaded in 30.25s)", ("weights", 30.25)),
        ("atom", "Engine Core: cudagraph capture[1, 2] cost: 9.75 seconds, pool: 1.00GB", ("graph_capture", 9.75)),
    ],
)
def test_each_engines_lines_give_their_step_and_its_seconds(kind, line, found):
    timings = ENGINES[kind].diagnostics.timings
    read = [(timing.step, float(seconds)) for timing in timings for seconds in re.findall(timing.pattern, line)]
    assert read == ([found] if found else [])
