"""Which events are tokens, when an answer is whole, and which records can be true."""

import json
import sys

import pytest

import slurm_bench as sb
from slurm_bench.metrics import compute
from slurm_bench.metrics.records import record
from slurm_bench.metrics.tally import Tally
from slurm_bench.node.client import readers
from slurm_bench.node.client.stream import Stream
from slurm_bench.node.supervisor.measuring import caveats, validity
from tests.helpers.stand_ins.habits import event
from tests.helpers.support import STAND_INS, bench, cli, planned_load, rehearse

A, BLANK, LAST, DONE = event("a"), event(""), event("a", "length"), "data: [DONE]\n\n"
ERROR = 'data: {"error": {"message": "engine died"}}\n\n'


def usage(tokens):
    return {"prompt_tokens": 7, "completion_tokens": tokens}


def count(tokens):
    return f"data: {json.dumps({'choices': [], 'usage': usage(tokens)})}\n\n"


def native(text, tokens, finish=None):
    return f"data: {json.dumps({'text': text, 'meta_info': {'finish_reason': finish, **usage(tokens)}})}\n\n"


@pytest.fixture(params=["chunked", "until close"])
def read(request):
    """The nth event arrives at time n."""

    def read(events):
        stream, chunked = Stream(), request.param == "chunked"
        stream.feed(b"HTTP/1.1 200 OK\r\n" + b"Transfer-Encoding: chunked\r\n" * chunked + b"\r\n", 0)
        for at, data in enumerate(map(str.encode, events)):
            stream.feed(b"%x\r\n%s\r\n" % (len(data), data) if chunked else data, at)
        stream.conclude(99)
        return stream

    return read


@pytest.mark.parametrize(
    ("events", "times", "last"),
    [
        pytest.param([BLANK, BLANK, A, A, LAST, count(3)], [2, 3, 4], 4, id="empty events first"),
        pytest.param([BLANK, BLANK, A, A, LAST, count(5)], [0, 1, 2, 3, 4], 4, id="tokens without text first"),
        pytest.param([A, BLANK, A, BLANK, LAST, count(3)], [0, 2, 4], 4, id="empty events between"),
        pytest.param([A, count(4), A, count(8), LAST, count(9)], [0, 2, 4], 4, id="counts between"),
        pytest.param([A, ": ping\n\n", A, 'data: {"ping": 1}\n\n', LAST, count(3)], [0, 2, 4], 4, id="pings"),
        pytest.param([A, A, ": ping\n\n", event("", "length"), count(9)], [0, 1], 3, id="a silent tail"),
        pytest.param([A, A, ": ping\n\n", event("", "length"), count(2)], [0, 1], 1, id="a late finish"),
        pytest.param([event("", "length"), count(9)], [0], 0, id="no text at all"),
        pytest.param([event("", usage=usage(n)) for n in (0, 1, 1, 2)] + [LAST, count(3)], [1, 3, 4], 4, id="counted"),
        pytest.param(
            [native("a", 2), native("a", 6), native("", 6), native("", 7), native("a", 8, {"type": "length"})],
            [0, 1, 3, 4],
            4,
            id="generate",
        ),
        pytest.param([A, event('"error" "text": ""'), A + A, LAST, count(5)], [0, 1, 2, 2, 3], 3, id="marks as text"),
    ],
)
def test_only_events_with_tokens_are_timed(read, events, times, last):
    stream = read([*events, DONE])
    assert (list(stream.times), stream.last_token_at, stream.error) == (times, last, None)
    assert not stream.first_is_doubtful


def test_a_first_event_that_the_counts_do_not_settle_is_doubted(read):
    assert read([BLANK, A, LAST, count(9), DONE]).first_is_doubtful


@pytest.mark.parametrize(
    ("events", "said"),
    [
        ([A, A, count(2)], "neither a finish_reason nor [DONE]"),
        ([A, A, ERROR, *[A] * 9, LAST, count(12), DONE], "engine died"),
        ([A, A, event("a", error="engine died"), LAST, count(4), DONE], "engine died"),
        ([A, A, 'event: error\ndata: {"message": "engine died"}\n\n', LAST, count(3), DONE], "engine died"),
        ([A, A, event("a", "abort"), count(3), DONE], "aborted"),
        ([A, A, A[:-12] + "\n\n", LAST, count(4), DONE], "not JSON"),
        ([A, 'data: {"choices": "a"}\n\n', LAST, count(2), DONE], "not an event of this API"),
        ([A, LAST, count("2"), DONE], 'completion_tokens is "2", which is text'),
        ([A, LAST, count(-2), DONE], "completion_tokens is -2"),
    ],
)
def test_an_answer_with_an_error_anywhere_or_no_end_has_failed(read, events, said):
    assert said in read(events).error


@pytest.mark.slow
def test_a_servers_habits_reach_the_result():
    engine = {"kind": "custom", "command": [sys.executable, str(STAND_INS / "habits.py"), "{port}"]}
    habits = ("plain", "whole", "bunched", "text", "transfer", "comments", "blanks")
    recipe = bench(
        {"deployment": {"hardware": "cpu", "engine": engine}, "load": {"osl": 20, "warmup": 0}},
        timeouts={"stall": 1.5},
        variants={habit: {"load.extra_body.habit": habit} for habit in habits},
    )
    run = sb.Cluster.load("local").submit(recipe)
    run.wait(90, progress=False)
    rows = {row.variant: row for row in run.results()}
    assert [habit for habit in habits if "buffers" in " ".join(rows[habit].warnings)] == ["whole", "bunched"]
    assert rows["whole"].tpot_p50_ms is None and rows["plain"].tpot_p50_ms > 1
    kinds = [rows[habit].error["kind"] for habit in habits[3:]]
    assert kinds == ["request_errors", "fabric", "stall", "stall"]
    assert "text, not a number" in rows["text"].error["message"] and "KVTransferError" in rows["transfer"].error["line"]


def read_custom(folder, **changes):
    good = {"start": 1000, "ttft_ms": 100, "e2e_ms": 500, "input_tokens": 64, "output_tokens": 8}
    (folder / "records.jsonl").write_text("".join(json.dumps(line) + "\n" for line in (good, good | changes)))
    asked = planned_load(client={"kind": "custom", "command": "client {out}"}, requests=2)
    return validity.check_request_counts(
        readers.read_client_output(folder, asked, 0, 0, folder / "requests.jsonl", (1000, 1001)), asked
    )


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"ttft_ms": -1}, "ttft_ms is -1"),
        ({"e2e_ms": float("nan")}, "e2e_ms is nan"),
        ({"start": float("inf")}, "start is inf"),
        ({"ttft_ms": 600}, "ttft_ms (600) is above e2e_ms (500)"),
        ({"start": 3}, "the client ran from 1000 to 1001"),
        ({"start": 1_000_000}, "the client ran from 1000 to 1001"),
    ],
)
def test_a_record_that_cannot_be_true_makes_the_point_invalid(tmp_path, changes, said):
    assert read_custom(tmp_path) is None
    headline = read_custom(tmp_path, **changes).headline
    assert "Record 2" in headline and said in headline
    assert "NaN" not in (tmp_path / "requests.jsonl").read_text()


@pytest.mark.parametrize("name", ["output_tokens", "e2e_ms"])
def test_a_clients_number_that_is_text_is_named(tmp_path, name):
    with pytest.raises(readers.Unreadable, match=f'record 2: {name} is "8"'):
        read_custom(tmp_path, **{name: "8"})


@pytest.mark.slow
def test_a_stored_nan_is_printed_as_null():
    run = rehearse()
    path = run.results()[0].folder / "result.json"
    stored = json.loads(path.read_text())
    stored["metrics"]["ttft_p50_ms"] = float("nan")
    path.write_text(json.dumps(stored))
    assert cli("results", run.path, "--json").json[0]["ttft_p50_ms"] is None


def measure(starts, **asked):
    """Requests of half a second and 40 tokens."""
    tally, asked = Tally(), planned_load(**asked)
    for start in starts:
        tally.add(record(start, 0.1, 0.5, 60, 40))
    found = compute.compute_metrics(tally, asked.concurrency, asked.rate)
    return found, " ".join(caveat.message for caveat in caveats.metric_caveats(found, asked))


@pytest.mark.parametrize("requests", [9, 80])
def test_a_whole_loads_steady_throughput_leaves_out_the_drain(requests):
    found, _ = measure([n // 8 / 2 for n in range(requests)], concurrency=8)
    steady = [found[f"steady_{kind}_tokens_per_s"] for kind in ("output", "total")]
    assert steady == pytest.approx([640, 1600], rel=1e-3)


def test_a_load_that_is_mostly_its_drain_says_so():
    _, said = measure([n // 8 / 2 for n in range(9)], concurrency=8, window="whole")
    assert "Concurrency 8 was not held: 4.5 requests" in said and "9 requests are less than two waves of 8" in said
    assert measure([n // 8 / 2 for n in range(16)], concurrency=8, window="whole")[1] == ""


def test_one_wave_is_no_steady_state():
    found, _ = measure([0] * 8, concurrency=8)
    assert found["steady_output_tokens_per_s"] is None


def test_steady_throughput_at_a_rate_is_the_offered_one():
    found, _ = measure([n / 10 for n in range(21)], concurrency=64, rate=10)
    assert (found["output_tokens_per_s"], found["steady_output_tokens_per_s"]) == pytest.approx((336, 400))


def test_a_duration_that_is_too_short_for_one_request_says_so():
    assert (
        "load.duration (0.2 s) was too short"
        in validity.check_request_counts(Tally(), planned_load(duration=0.2, requests=None)).headline
    )


def test_a_deeply_nested_prompts_line_is_refused_by_its_number(tmp_path):
    (tmp_path / "p.jsonl").write_text('{"prompt": "a"}\n{"prompt": ' + "[" * 100_000 + "]" * 100_000 + "}\n")
    with pytest.raises(sb.InputError, match=r"p\.jsonl:2: the line is nested too deeply"):
        rehearse({"load.prompts": "p.jsonl", "load.isl": None})


@pytest.mark.parametrize("has_counts", [True, False])
@pytest.mark.parametrize("before", [0, 4])
def test_withheld_reasoning_is_timed_where_it_was_made(before, has_counts):
    """One token is made each second, and 20 of the 40 are not streamed."""
    stream, shown = Stream(is_grouped=True), [*range(1, before + 1), *range(before + 21, 41)]
    stream.feed(b"HTTP/1.0 200 OK\r\n\r\n", 0)
    for made in shown:
        running = {"usage": usage(made)} if has_counts else {}
        stream.feed(event("a", "length" if made == 40 else None, **running).encode(), made)
    total = {"choices": [], "usage": {**usage(40), "completion_tokens_details": {"reasoning_tokens": 20}}}
    stream.feed(f"data: {json.dumps(total)}\n\n{DONE}".encode(), 40)
    stream.conclude(40)
    assert stream.timing.first_tokens == shown[0]
    assert list(stream.timing.gaps_s) == list(stream.timing.tokens or [1] * 19)
