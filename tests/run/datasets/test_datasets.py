"""The user's prompts and traces, from their files to what a server receives."""

import io
import json
import operator
import sys
import tracemalloc
from itertools import takewhile
from pathlib import Path

import pytest
from hypothesis import given, strategies as st

import slurm_bench as sb
from slurm_bench.common import files, json_arrays
from tests.helpers.support import STAND_INS, bench, plan, rehearse

TOOLS = [{"type": "function", "function": {"name": "f"}}]
NO_LENGTHS = {"load.isl": None, "load.osl": None, "load.requests": None}
TRACE = {**NO_LENGTHS, "load.concurrency": None, "load.trace": "data"}
BURSTGPT = (
    "Timestamp,Model,Request tokens,Response tokens,Total tokens,Log Type\n"
    "5,ChatGPT,40,3,43,API log\n5.5,GPT-4,30,0,30,API log\n6,GPT-4,20,4,24,Conversation log\n"
)


def lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


def request(at_ms, isl, osl, *hashes):
    return {"timestamp": at_ms, "input_length": isl, "output_length": osl, "hash_ids": hashes}


def received(text, *changes):
    """The result, and the measured requests as the server got them."""
    Path("data").write_text(text)
    command = [sys.executable, str(STAND_INS / "listener.py"), "{port}", str(Path("heard").absolute())]
    server = {"deployment": {"hardware": "cpu", "engine": {"kind": "custom", "command": command}}}
    run = sb.Cluster.load("local").submit(bench(server, *changes))
    run.wait(120, progress=False)
    (row,) = run.results()
    assert row.state == "succeeded", row.error
    return run, list(files.read_lines(Path("heard")))[-row.requests :]


def shared(first, second):
    """How many leading tokens two requests have in common."""
    return len(list(takewhile(bool, map(operator.eq, first["prompt"], second["prompt"]))))


def planned(text, *changes):
    Path("data").write_bytes(text if isinstance(text, bytes) else text.encode())
    return plan(*changes)


@pytest.mark.slow
def test_each_kind_of_prompt_reaches_the_server_with_its_own_length_and_tools():
    turns = [{"from": "gpt", "value": "Hello"}, {"from": "human", "value": "c"}, {"from": "gpt", "value": "x" * 25}]
    records = [
        {"text": "a", "output_length": 3},
        {"prompt": "b", "output_tokens": 4},
        {"conversations": turns},
        {"conversations": turns[:2]},
        {"messages": [{"role": "user", "content": "d"}], "max_tokens": 5, "tools": TOOLS},
    ]
    load = {"load.prompts": "data", "load.api": "chat", "load.concurrency": 1, "load.requests": 4}
    _, heard = received(json.dumps(records, indent=1), NO_LENGTHS, load)
    assert [(one["messages"][0]["content"], one["max_tokens"], one.get("tools")) for one in heard] == [
        ("a", 3, None),
        ("b", 4, None),
        ("c", 7, None),
        ("d", 5, TOOLS),
    ]


@pytest.mark.parametrize("processes", [1, 2])
@pytest.mark.slow
def test_a_trace_reaches_the_server_with_its_gaps_and_prefixes(processes):
    trace = [
        request(7000, 80, 9, 1, 2, 3),
        request(7200, 70, 3, 1, 2, 4),
        request(9000, 40, 4, 1, 5),
        request(9000, 30, 5, 6),
        request(11000, 75, 6, 1, 2, 3),
    ]
    load = {"load.speed": 2, "load.block_size": 32, "load.client": {"kind": "builtin", "processes": processes}}
    run, heard = received(lines(*trace), TRACE, load)
    by_length = {len(one["prompt"]): one for one in heard}
    first, *others = (by_length[line["input_length"]] for line in trace)
    assert [one["max_tokens"] for one in (first, *others)] == [9, 3, 4, 5, 6]
    assert [shared(first, one) for one in others] == [64, 32, 0, 75]
    due = sorted(run.results().requests().start)
    assert [at - due[0] for at in due] == pytest.approx([0, 0.1, 1, 1, 2], abs=1e-4)
    assert all(one["arrived"] >= at for one, at in zip((first, *others), due, strict=True))
    assert [one["arrived"] - due[0] for one in others] == pytest.approx([0.1, 1, 1, 2], abs=0.45)
    warmup = list(files.read_lines(Path("heard")))[-21:-5]
    assert not any(shared(first, one) for one in warmup)


@pytest.mark.slow
def test_burstgpt_is_replayed_without_its_failed_requests_and_reruns_without_its_file():
    run, heard = received(BURSTGPT, TRACE, {"load.speed": 4})
    assert [(len(one["prompt"]), one["max_tokens"]) for one in heard] == [(40, 3), (20, 4)]
    assert plan(TRACE).warnings[-2:] == [
        "data: these fields are not used: Model, Total tokens, Log Type.",
        "data: 1 of 3 records have no tokens, as they failed, and are left out.",
    ]
    Path("data").unlink()
    run.rerun("*", set={"load.speed": 8}).wait(120, progress=False)
    assert [row.input_tokens for row in run.results()] == [60, 60]
    assert sb.Cluster.load("local").plan(run.recipe(run.results()[0].id)).points[0].id == run.results()[0].id


def test_the_form_of_a_file_changes_no_id_and_an_unused_field_is_named_once():
    asks = [{"prompt": "é", "osl": 3}, {"prompt": "b", "osl": 4}]
    others = [{"text": ask["prompt"], "output_length": float(ask["osl"]), "id": 1} for ask in asks]
    forms = [
        lines(*asks),
        json.dumps(asks, indent=2).encode("utf-16"),
        "\ufeff\r\n" + lines(*others).replace("\n", "\r\n"),
    ]
    plans = [planned(form, NO_LENGTHS, {"load.prompts": "data", "load.concurrency": [1, 2]}) for form in forms]
    assert len({made.points[0].id for made in plans}) == 1
    assert plans[2].warnings == ["data: these fields are not used: id."]


@pytest.mark.parametrize(
    ("text", "changes", "said"),
    [
        (lines(request(0, 9, 1)) + "{oops\n", TRACE, "data:2: the line is not JSON"),
        (lines(request(5, 9, 1), request(4, 9, 1)), TRACE, "data:2: it is earlier than"),
        (lines(request(0, 100, 1, 1, 2)), TRACE, "data:1: its 2 hashes of 512 tokens .* load.block_size"),
        (BURSTGPT.replace("20,4", "20,x"), TRACE, 'data:4: "Response tokens" is "x"'),
        (BURSTGPT.replace(",", ";"), TRACE, "data:2: a request needs Mooncake's fields"),
        (lines(request(0, 9, 1), request(10**8, 9, 1)), TRACE, "takes 27 h 46 min 40 s to replay"),
        (lines(request(0, 99, 9)), {**TRACE, "deployment.engine.args.max-model-len": 100}, "data:1: .* 108 tokens"),
        (lines(request(0, 9, 1)), {**TRACE, "load.rate": 1}, "load.rate cannot be combined with a trace"),
        (lines(request(0, 9, 1)), {**TRACE, "load.client": "aiperf"}, "load.trace cannot be given to aiperf"),
        (lines(request(0, 9, 1)), {"load.isl": None, "load.prompts": "data"}, "Name the file in load.trace"),
        ('[\n"a",\n{"prompt": 1}]', {"load.isl": None, "load.prompts": "data"}, 'data:3: "prompt" must be one text'),
        (lines({"text": ""}), {"load.isl": None, "load.prompts": "data"}, 'data:1: "text" must be .* not empty'),
        ('[\n"a",\n{"prompt": ', {"load.isl": None, "load.prompts": "data"}, "data:3: not a JSON array"),
        (lines({"prompt": "a", "tools": TOOLS}), {"load.isl": None, "load.prompts": "data"}, "needs load.api: chat"),
    ],
)
def test_a_data_set_that_cannot_be_sent_is_refused_with_its_line(text, changes, said):
    with pytest.raises(sb.InputError, match=said):
        planned(text, changes)


@pytest.mark.parametrize("form", [lines, lambda *records: json.dumps(records)])
def test_a_data_set_is_never_held_whole(form):
    Path("data").write_text(form(*[{"prompt": "word " * 4000}] * 2000))
    plan()
    tracemalloc.start()
    plan({"load.isl": None, "load.prompts": "data"})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < Path("data").stat().st_size / 4


_ITEMS = st.recursive(st.text(), lambda inner: st.dictionaries(st.text(), inner | st.floats(-9, 9) | st.booleans()))


@given(st.lists(_ITEMS, max_size=5), st.integers(1, 9), st.sampled_from([None, 1]))
@pytest.mark.slow
def test_an_array_gives_the_same_items_wherever_its_chunks_end(items, chunk, indent):
    class Trickle(io.StringIO):
        def read(self, size):
            return super().read(chunk)

    reader = json_arrays.ArrayReader(Trickle(json.dumps({"a": 1, "traceEvents": items}, indent=indent)))
    reader.skip_past(r'"traceEvents"\s*:\s*\[')
    assert [item for _, item in reader.items()] == items


def write_times(times, **more):
    lines = ({"timestamp": at, "input_length": 64, "output_length": 2, **more} for at in times)
    Path("t.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    return {"load": sb.Load(trace="t.jsonl")}


def test_a_trace_in_seconds_is_the_same_point_as_in_milliseconds():
    hashes = {"hash_ids": [0, 1, 2, 3]}
    expected = plan(write_times([0, 2500, 5000], **hashes), {"load.block_size": 16}).points[0].id
    assert plan(write_times([0.0, 2.5, 5.0], chat_id=0, parent_chat_id=-1, **hashes)).points[0].id == expected
    for times, unit in (([0, 2.5, 5], "s"), ([1.8e9, 1.8e9 + 2.5, 1.8e9 + 5], None)):
        assert (
            plan(write_times(times, **hashes), {"load": {"block_size": 16, "time_unit": unit}}).points[0].id == expected
        )


@pytest.mark.parametrize("times", [[0, 2.5, 5], [0, 2, 5], range(0, 600, 5), [n // 3 for n in range(3000)]], ids=len)
def test_a_trace_whose_unit_is_in_doubt_is_refused(times):
    with pytest.raises(sb.InputError, match=r"If they are seconds, set `load.time_unit: s`"):
        plan(write_times(times))
    assert plan(write_times(times), {"load.time_unit": "ms"}).points


@pytest.mark.slow
def test_a_trace_in_seconds_is_replayed_and_rerun_at_its_own_times():
    run = rehearse(write_times([0, 0.5, 1]), {"load.time_unit": "s"})
    run.rerun("*").wait(120, progress=False)
    (row,) = run.results()
    starts = sorted(run.results().requests().start)
    assert (row.attempt, row.window) == (2, "whole")
    assert [start - starts[0] for start in starts] == pytest.approx([0, 0.5, 1], abs=1e-4)
