"""The simulator refuses the flags and the requests that the engine would, so that a rehearsal fails there too."""

import asyncio
import json

import pytest

from slurm_bench.node.simulator import lengths
from slurm_bench.node.simulator.server import Server
from slurm_bench.node.simulator.settings import Settings
from tests.helpers.support import rehearse

COMMANDS = {
    "vllm": "vllm serve org/model --port 1",
    "sglang": "launch_server --model-path org/model --port 1",
    "atom": "openai_server --model org/model --server-port 1",
    "trtllm": "trtllm-serve org/model --port 1 --extra-llm-api-options options.json",
}
MTP = "--speculative-algorithm EAGLE --speculative-num-steps 1"


@pytest.fixture(autouse=True)
def trtllm_options(tmp_path, monkeypatch):
    (tmp_path / "options.json").write_text("{}")
    monkeypatch.chdir(tmp_path)
    for variable in ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"):
        monkeypatch.delenv(variable, raising=False)


def settings(engine, flags=""):
    planned = {"engine": engine, "role": "worker", "gpus": 1, "user_flags": flags.split()}
    return Settings(planned, f"{COMMANDS[engine]} --host 127.0.0.1 {flags}".split())


class Caller:
    host, arrived, refusal = "127.0.0.1", 0.0, None

    def reply(self, status, content):
        self.content = content
        self.refusal = content["error"]["message"] if status >= 400 else None


def refusal(engine, flags="", **fields):
    """Return the message with which the simulator refuses a completion, or None."""

    async def send():
        body = json.dumps({"model": "org/model", "prompt": "a b", **fields}).encode()
        Server(settings(engine, flags)).handle(caller, "/v1/completions", {}, body)

    caller = Caller()
    asyncio.run(send())
    return caller.refusal


@pytest.mark.parametrize(
    ("engine", "fields", "message"),
    [
        ("trtllm", {"no_stop_trim": False}, "no_stop_trim: Extra inputs are not permitted"),
        ("trtllm", {"return_token_ids": True}, "return_token_ids: Extra inputs are not permitted"),
        ("atom", {"prompt": [1, 2]}, "prompt: Input should be a valid string"),
        ("atom", {"model": "alias"}, "The model `alias` does not exist."),
        ("vllm", {"top_p": 2}, "top_p: Input should be in [0, 1] and not 0, got 2"),
        ("vllm", {"stream_options": {"include_usage": True}}, "stream_options: Only a streamed request may have them"),
        ("sglang", {"top_k": 0}, "top_k: Input should be in [-1, inf] and not 0, got 0"),
    ],
)
def test_a_request_that_the_engines_model_rejects_is_refused(engine, fields, message):
    assert refusal(engine, **fields) == message


@pytest.mark.parametrize("engine", ["vllm", "sglang", "atom"])
def test_most_engines_ignore_the_fields_that_a_router_adds(engine):
    assert refusal(engine, no_stop_trim=False, return_hidden_states=False) is None


def test_a_request_may_name_an_adapter():
    assert refusal("vllm", "--lora-modules sql=/adapters/sql", model="sql") is None


@pytest.mark.parametrize(
    ("engine", "flags", "generated"),
    [
        ("vllm", "--max-model-len 9216", 1024),
        ("vllm", "--max-model-len 9K", 1024),
        ("sglang", "--context-length 9216", 1024),
        ("sglang", f"--context-length 9218 {MTP}", 1024),
        ("trtllm", "--max-seq-len 9000", 808),
    ],
)
def test_an_answer_is_cut_where_the_engine_cuts_it(engine, flags, generated):
    assert lengths.output_length(settings(engine, flags), 10**6, 8192, 1024) == generated


@pytest.mark.parametrize(
    ("engine", "flags", "message"),
    [
        ("vllm", "--max-model-len 9k", "is 9000 tokens"),
        ("atom", "--max-model-len 9215", "you requested 9216"),
        ("sglang", f"--context-length 9217 {MTP}", "you requested 9218"),
        ("trtllm", "--max-num-tokens 4096", "should not exceed max_num_tokens"),
    ],
)
def test_a_request_that_is_too_long_for_the_engine_is_refused(engine, flags, message):
    assert message in refusal(engine, flags, prompt="a " * 8192, max_tokens=1024)


@pytest.mark.parametrize(
    ("engine", "flags", "message"),
    [
        ("vllm", "--max-num-seqs 0.5", "argument --max-num-seqs: invalid int value"),
        ("vllm", "--mem-fraction-static 0.8", "unrecognized arguments: --mem-fraction-static"),
        ("sglang", "--disable-radix-cache true", "argument --disable-radix-cache: takes no value"),
    ],
)
def test_a_flag_that_the_engines_parser_rejects_ends_the_worker(engine, flags, message, capsys):
    with pytest.raises(SystemExit):
        settings(engine, flags)
    assert message in capsys.readouterr().err


def test_lenient_takes_what_a_newer_release_may_take(monkeypatch):
    monkeypatch.setenv("SLURM_BENCH_SIMULATE", "lenient")
    assert refusal("trtllm", a_new_field=1) is None


def test_vllm_tokenizes_a_prompt_for_a_router_that_routes_by_tokens():
    async def tokens(prompt):
        Server(settings("vllm")).handle(caller := Caller(), "/tokenize", {}, json.dumps({"prompt": prompt}).encode())
        return caller.content["tokens"]

    first, second = asyncio.run(tokens("the old man")), asyncio.run(tokens("the old sea"))
    assert [one == other for one, other in zip(first, second, strict=True)] == [True, True, False]


@pytest.mark.slow
def test_a_rehearsal_fails_on_an_extra_body_that_the_engine_would_refuse():
    deployment = {"hardware": "b200", "engine": {"kind": "trtllm"}}
    (row,) = rehearse({"deployment": deployment, "load.extra_body": {"min_new_tokens": 4}}).results()
    assert "min_new_tokens: Extra inputs are not permitted" in row.error["message"]
