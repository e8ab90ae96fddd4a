"""Define the load on a deployment, the clients that can send it, and the accuracy check."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, WithJsonSchema

from slurm_bench.contract.ids import default_requests, default_warmup
from slurm_bench.spec import signatures
from slurm_bench.spec.base import Spec, canonical, one_of
from slurm_bench.spec.engines import Command, Program, Version
from slurm_bench.spec.parsing import quantities
from slurm_bench.spec.values import (
    EMPTY,
    Accepts,
    Args,
    Count,
    Env,
    Fraction,
    Json,
    Line,
    Location,
    Milliseconds,
    NonNegative,
    Positive,
    Rate,
    Seconds,
    Share,
    Tokens,
    TokensOrZero,
    require_number,
)

FILE_SETTINGS = ("load.prompts", "load.trace")
"""The settings whose value is the name of a file on this machine."""
LENGTH_SETTINGS = ("load.isl", "load.osl", "load.shared_prefix", "load.block_size", "accuracy.max_tokens")
"""The settings whose value is a length in tokens, which may be written as `8k`."""
_MIN_DEFAULT_CAP, _MAX_DEFAULT_CAP, _SECONDS_IN_FLIGHT = 1024, 65_536, 32
"""An open-loop load's default concurrency cap lies between these bounds, and holds this many seconds of arrivals."""


def default_concurrency_cap(rate: float | None) -> int:
    """Return the default cap on requests in flight for an open-loop load. For a trace, `rate` is None."""
    cap: int = 2 ** math.ceil(math.log2(max(_MIN_DEFAULT_CAP, _SECONDS_IN_FLIGHT * (rate or 0))))
    return min(cap, _MAX_DEFAULT_CAP)


def default_window(load: Mapping[str, Any]) -> str:
    """Return the measurement window of a load that does not set one. The load is plain data, as in a recipe."""
    client = load.get("client") or "builtin"
    kind = client.get("kind") if isinstance(client, Mapping) else client
    return "steady" if str(kind).lower() == "builtin" and not load.get("trace") else "whole"


class BuiltinClient(signatures.BuiltinClient, Spec, init=False):
    """The client that is built into slurm-bench. It is the default, and needs nothing installed.

    Example:
        sb.Load(isl=1024, osl=128, concurrency=4096, client=sb.BuiltinClient(processes=8))
    """

    kind: Literal["builtin"] = "builtin"
    """The name that selects this client in a recipe."""
    processes: Count | None = None
    """The number of client processes. The default is one for every 256 concurrent requests, up to half the cores."""


class AIPerf(signatures.AIPerf, Program, init=False):
    """NVIDIA's aiperf, with synthetic prompts or the AgentX traces.

    Example:
        sb.Load(concurrency=16, duration="30m", client=sb.AIPerf(scenario="agentx"))
    """

    kind: Literal["aiperf"] = "aiperf"
    """The name that selects this client in a recipe."""
    version: Version | None = None
    """The aiperf release to run, such as 0.13.0. By default an aiperf that the cluster already has is used, or else a
    release that slurm-bench pins is installed.
    """
    scenario: Literal["synthetic", "agentx"] = "synthetic"
    """`synthetic` sends generated prompts, and `agentx` replays recorded sessions of coding agents. See
    docs/topics/workloads.md.
    """
    tokenizer: Location | None = None
    """The tokenizer that aiperf uses. The default is the model's tokenizer."""


class VLLMBench(signatures.VLLMBench, Program, init=False):
    """`vllm bench serve`, by default from the engine's image.

    Example:
        sb.Load(isl=1024, osl=128, client=sb.VLLMBench())
    """

    kind: Literal["vllm-bench"] = "vllm-bench"
    """The name that selects this client in a recipe."""


class VLLMRustBench(signatures.VLLMRustBench, Program, init=False):
    """vLLM's Rust benchmark, `vllm-rs bench serve`, by default from the engine's image.

    Example:
        sb.Load(isl=1024, osl=128, client=sb.VLLMRustBench())
    """

    kind: Literal["vllm-rs"] = "vllm-rs"
    """The name that selects this client in a recipe."""


class SGLangBench(signatures.SGLangBench, Program, init=False):
    """SGLang's serving benchmark, by default from the engine's image.

    Example:
        sb.Load(isl=1024, osl=128, client=sb.SGLangBench())
    """

    kind: Literal["sglang-bench"] = "sglang-bench"
    """The name that selects this client in a recipe."""
    module: Line | None = None
    """The Python module to run. The default is the benchmark module of the SGLang release in the image."""


class CustomClient(signatures.CustomClient, Program, init=False):
    """A command of your own that writes `records.jsonl` in `{out}`, one line per request.

    Example:
        sb.CustomClient(command="my-client --url {url} --streams {concurrency} --out {out}")
    """

    kind: Literal["custom"] = "custom"
    """The name that selects this client in a recipe."""
    command: Command
    """The client's command, as one string or as a list of arguments. No shell runs it.

    These variables are filled in: `{url}`, `{urls}` (the URLs of all front ends, joined by commas), `{host}`, `{port}`,
    `{model}`, `{concurrency}`, `{isl}`, `{osl}`, `{requests}`, `{warmup}`, `{rate}`, `{duration}`, `{seed}` and
    `{out}`. The command must write one JSON line for each measured request to `{out}/records.jsonl`, with the keys
    `start` (seconds since the epoch), `ttft_ms`, `e2e_ms`, `input_tokens`, `output_tokens` and `error`.
    """


Client = Annotated[
    BuiltinClient | AIPerf | VLLMBench | VLLMRustBench | SGLangBench | CustomClient,
    one_of(BuiltinClient, AIPerf, VLLMBench, VLLMRustBench, SGLangBench, CustomClient),
]


class Goodput(signatures.Goodput, Spec, init=False):
    """The SLOs that a request must meet to count towards goodput.

    Example:
        sb.Goodput(ttft_ms=200, tpot_ms=25)
    """

    ttft_ms: Milliseconds | None = None
    """The longest time to first token that a request may have, in milliseconds or with a unit, such as 2s. By default
    there is no limit.
    """
    tpot_ms: Milliseconds | None = None
    """The longest time per output token that a request may have, in milliseconds or with a unit, such as 25ms. By
    default there is no limit.
    """
    e2e_ms: Milliseconds | None = None
    """The longest end-to-end latency that a request may have, in milliseconds or with a unit, such as 30s. By default
    there is no limit.
    """


class Tolerance(signatures.Tolerance, Spec, init=False):
    """How far a measurement may deviate from the requested load before its point is invalid. All are fractions.

    Example:
        sb.Tolerance(output_tokens=0.5)  # for a server that cannot ignore the end of text
    """

    input_tokens: Fraction = 0.02
    """How far the input length that the server reports may deviate from the requested length, such as 0.02 or 2%."""
    output_tokens: Fraction = 0.02
    """How far the output length that the server reports may deviate from the requested length, such as 0.02 or 2%."""
    failed_requests: Fraction = 0.0
    """The share of the requests that may fail, such as 0.01 or 1%. By default none may."""
    decode_prefill: Fraction = 0.05
    """The share of the prompt tokens that decode workers may compute themselves, instead of receiving their KV cache
    from prefill, such as 0.05 or 5%.
    """


class LoadFields(Spec):
    """The fields that a recipe's `Load` and a single point's `PointLoad` have in common."""

    _section: ClassVar[str] = "load"

    isl: Tokens | None = None
    """The input sequence length: the tokens in each prompt, as the server counts them. `8k` means 8,192.

    It is required, unless `prompts`, `trace` or aiperf's AgentX scenario supplies the prompts. To measure several
    lengths, list them under `load.isl` in the benchmark's `sweep`.
    """
    osl: Tokens | None = None
    """The output sequence length: the tokens in each response, as the server counts them. `1k` means 1,024.

    It is required, unless `prompts`, `trace` or aiperf's AgentX scenario supplies the lengths.
    """
    concurrency: Any
    window: Literal["steady", "whole"] | None = None
    """Which requests are measured: only those under a `steady` load, or the `whole` run with its ramp and drain.

    `steady` measures only while the full load is on the servers. `whole` starts all streams at once, and includes the
    drain at the end. The default is `steady` with the built-in client, and `whole` with any other client and for a
    trace.
    """
    requests: Count | None = None
    """The number of requests to measure at each point. The default is 10 × `concurrency`, or no limit with a
    `duration`.

    With a `rate`, the default is enough requests to reach a steady state. With a `rate`, a `whole` window and no
    `concurrency`, it is one minute of requests, and at least 100.
    """
    warmup: NonNegative | None = None
    """The number of requests that are sent first and are not measured. The default is the concurrency.

    With a `rate` and no `concurrency` the default is 4, and with a `trace` it is 16. A `steady` window sends more if it
    needs them to become steady.
    """
    duration: Seconds | None = None
    """The time after which no new measured request or session starts. By default only `requests` ends a point.

    Give seconds, or a time such as 90s, 20m, 2h or 1:30:00.
    """
    precision: Share | None = None
    """End a point early, once throughput and TPOT are known to ± this share, such as 2% or 0.02, with 95% confidence.

    `requests` or `duration` is then an upper bound. Only the built-in client supports it. By default every point runs
    to its end.
    """
    rate: Rate | None = None
    """The requests per second to send, whether or not earlier requests have ended (an open loop).

    Latency then counts from each request's scheduled send time. Without a rate, each of the `concurrency` streams sends
    its next request when its last one ends.
    """
    arrival: Literal["poisson", "constant"] = "poisson"
    """With a `rate`: whether the gaps between requests are random (`poisson`) or equal (`constant`)."""
    burstiness: Positive = 1.0
    """With a `rate`: the shape of the gamma distribution of the gaps between requests, as in `vllm bench serve`. 1
    gives Poisson arrivals, and a smaller value is burstier.
    """
    content: Literal["random", "tasks"] = "random"
    """What synthetic prompts contain: `random` tokens, or `tasks`.

    With `tasks`, each prompt is filler prose that ends in a real request, so that speculative decoding drafts real
    text. Use it with `api: chat`. Only the built-in client supports it.
    """
    range_ratio: Fraction = 1.0
    """Vary each request's lengths between this share of `isl` and `osl` and their full values, such as 0.8 or 80%.

    At 1, all requests have the same lengths. A `steady` window spreads the lengths evenly, and a `whole` window draws
    them at random.
    """
    shared_prefix: TokensOrZero = 0
    """The number of leading input tokens that all requests have in common, such as 512 or `4k` (4,096). Beyond these
    tokens, no two prompts share a prefix.
    """
    turns: Count = 1
    """The number of requests in each session. Each turn resends the conversation, with the server's own answers, and
    adds `isl` tokens. `requests` is rounded up to whole sessions.
    """
    session_header: Line = "X-Session-ID"
    """The HTTP header that carries a session's id, so that a router can keep the session on one worker."""
    prompts: Location | None = None
    """A file of real prompts on this machine, to send in place of synthetic prompts of `isl` tokens.

    The file holds ShareGPT conversations, JSON Lines or a JSON array. In a recipe, a relative path starts at the
    recipe's folder.
    """
    prompts_sha256: Line | None = None
    """The hash of the `prompts` file. The planner fills it in, to tie a point to the file's content."""
    trace: Location | None = None
    """A Mooncake, Bailian or BurstGPT trace file on this machine, to replay with its recorded times and lengths.

    It takes the place of `isl`, `osl` and `rate`. In a recipe, a relative path starts at the recipe's folder. Only the
    built-in client supports it.
    """
    trace_sha256: Line | None = None
    """The hash of the `trace` file. The planner fills it in, to tie a point to the file's content."""
    time_unit: Literal["s", "ms"] | None = None
    """The unit of the trace's timestamps. The default is `ms` for a Mooncake trace, and `s` for Bailian and BurstGPT.
    """
    speed: Positive = 1.0
    """How fast to replay the trace. At 2, the gaps between its requests are half as long."""
    block_size: Tokens = 512
    """The number of tokens that each of the trace's `hash_ids` stands for. The default is 512, or 16 for a Bailian
    trace.
    """
    api: Literal["completions", "chat"] = "completions"
    """The OpenAI-compatible API to call: `completions` is /v1/completions, and `chat` is /v1/chat/completions."""
    ignore_eos: bool = True
    """Ask the server to ignore the end-of-sequence token, so that every response has `osl` tokens."""
    extra_body: Json = EMPTY
    """Fields to add to the JSON body of every request, such as `{temperature: 0}`.

    `plan` refuses `n`, `stream: false`, a prompt and an output length here, because the load could not be measured.
    """
    seed: NonNegative = 0
    """The random seed of the prompts. Equal loads get equal prompts on every deployment, unless the servers' cache
    cannot be flushed and may still hold those prompts. The point then gets the next unused seed.
    """
    salt: Line | None = None
    """A value that a search fills in, so that a rerun of the search's answer is sent the same prompts."""
    repeats: Count = 1
    """How many times to measure each point on the same running servers. With several repeats, each metric is a mean
    with a 95% confidence interval.
    """
    starts: Count = 1
    """How many separate server starts to measure each point on. Several starts show how much one start differs from the
    next, which `repeats` cannot.
    """
    start: Count | None = None
    """Filled in by the planner: which of the `starts` this point measures, counting from 1."""
    goodput: Goodput | None = None
    """The SLOs that a request must meet to count towards goodput, such as `{ttft_ms: 2000, tpot_ms: 25}`. Without them,
    goodput is not reported.
    """
    tolerance: Tolerance = Tolerance()
    """How far the measurement may deviate from this load before the point is invalid."""
    client: Client = BuiltinClient()
    """The program that sends the load: `builtin` (the default), `aiperf`, `vllm-bench`, `vllm-rs`, `sglang-bench` or
    `custom`.

    Give its name, or a mapping with its `kind` and its settings. Only the built-in client supports `trace`,
    `precision`, `content`, `session_header` and `window: steady`.
    """

    @property
    def _first_concurrency(self) -> int:
        raise NotImplementedError

    @property
    def data_set_sha256(self) -> str | None:
        """The hash of the load's prompts file or trace file, if it has one."""
        return self.prompts_sha256 or self.trace_sha256

    @property
    def request_limit(self) -> int | None:
        """The number of measured requests of a point, or None if that is known only once the point runs."""
        require_number("turns", self.turns)
        return require_number("requests", self.requests) or default_requests(self._sizing_fields)

    @property
    def warmup_requests(self) -> int:
        """The minimum number of warm-up requests of a point."""
        return default_warmup(self._sizing_fields) if self.warmup is None else require_number("warmup", self.warmup)

    @property
    def _sizing_fields(self) -> dict[str, Any]:
        """The fields that determine the default numbers of requests, in the form that a manifest stores."""
        window = self.window or default_window({"client": self.client.kind, "trace": self.trace})
        given = {name: value for name in ("duration", "rate", "trace", "turns") if (value := getattr(self, name))}
        return {"concurrency": [self._first_concurrency], "window": window, **given}


class Load(signatures.Load, LoadFields, init=False):
    """The requests that are sent to the deployment. Each value of `concurrency` is measured as one point.

    Example:
        sb.Load(isl=8192, osl=1024, concurrency=[64, 128, 256], requests="${{ 4 * concurrency }}")
    """

    concurrency: Annotated[
        tuple[Count, ...],
        Field(min_length=1),
        BeforeValidator(quantities.concurrencies),
        Accepts("int | str | Iterable[int | str]"),
        WithJsonSchema({"type": ["array", "integer", "string"], "items": {"type": ["integer", "string"]}}),
    ] = (1,)
    """The number of requests in flight, or a list of such numbers with one point for each: `[16, 32]` or `16,32`.

    With a `rate` or a `trace`, it is the most requests that may be in flight. The default is then 1,024, or above 32
    requests/s the next power of two that holds 32 seconds of requests.
    """

    @property
    def _first_concurrency(self) -> int:
        return require_number("concurrency", self.concurrency[0])


def _unwrap_single(levels: Any) -> Any:
    return levels[0] if isinstance(levels, list) and len(levels) == 1 else levels


class PointLoad(LoadFields):
    """The load of one point. It has a single concurrency, and its expressions have been evaluated."""

    concurrency: Annotated[Count, BeforeValidator(_unwrap_single)] = 1
    """The number of requests in flight. With a `rate` or a `trace`, it is the most that may be in flight."""
    window: Literal["steady", "whole"] = "whole"
    """Expanding a recipe always sets the window. A stored load without one was measured with a whole window."""

    @property
    def _first_concurrency(self) -> int:
        return self.concurrency

    def _dump_fields(self, names: list[str], convert: Callable[[Any], Any]) -> dict[str, Any]:
        """Write the concurrency as a list, as a recipe does."""
        data = super()._dump_fields(names, convert)
        if "concurrency" in data:
            data["concurrency"] = [self.concurrency]
        return data

    def as_recipe(self) -> dict[str, Any]:
        """Return the shortest `load` section of a recipe that reproduces this point."""
        data = canonical(self)
        data.pop("window", None)
        if self.rate or self.trace:
            data["concurrency"] = [self.concurrency]
        return data if self.window == default_window(data) else {**data, "window": self.window}


class ServerOverride(signatures.ServerOverride, Spec, init=False):
    """Engine settings that apply only during the accuracy check."""

    args: Args = EMPTY
    """Engine flags to change for the accuracy check. They are merged over the deployment's `args`."""
    env: Env = EMPTY
    """The engine's environment variables to change for the accuracy check."""


class Accuracy(signatures.Accuracy, Spec, init=False):
    """An accuracy check: an lm-eval task that runs against the servers that are then timed.

    Example:
        sb.Accuracy(task="gsm8k_reasoning", min=0.91, max_tokens=16384, override={"args": {"context-length": 20480}})
    """

    _section: ClassVar[str] = "accuracy"

    task: Line
    """The name of the task: one of lm-eval's, one in `include_path`, or `gsm8k_reasoning`, which is slurm-bench's GSM8K
    task for reasoning models.
    """
    min: Fraction | None = None
    """The lowest acceptable score, such as 0.91 or 91%. A lower score, or no score, makes the deployment's points
    invalid. Without `min`, the score is only shown.
    """
    metric: Line | None = None
    """The metric to score, such as exact_match,strict-match. The default is the first that the task reports."""
    limit: Count | None = None
    """The maximum number of questions to ask. The default is all of the task's questions."""
    fewshot: NonNegative | None = None
    """The number of few-shot examples in each prompt. The default is set by the task."""
    concurrency: Count = 32
    """The number of questions in flight."""
    max_tokens: Tokens = 2048
    """The most tokens that one response may have. `16k` means 16,384."""
    tries: Count = 1
    """How many times a question is sent before its failure ends the evaluation."""
    api: Literal["completions", "chat"] = "chat"
    """The OpenAI-compatible API to call: `completions` is /v1/completions, and `chat` is /v1/chat/completions."""
    include_path: Location | None = None
    """A folder on the cluster that holds lm-eval tasks of your own."""
    override: ServerOverride | None = None
    """Engine `args` and `env` that apply only to the accuracy check, such as a longer context.

    The check then gets a server start of its own, and the override is shown beside the score.
    """
    image: Location | None = None
    """The container image in which lm-eval runs. Without one, lm-eval is found on the cluster or installed there."""
    args: Args = EMPTY
    """Extra flags for lm-eval, in the same forms as an engine's `args`."""
    env: Env = EMPTY
    """Environment variables for lm-eval."""
