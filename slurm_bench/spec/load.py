"""Define the load on a deployment, the clients that can send it, and the accuracy check."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, WithJsonSchema

from slurm_bench.contract.ids import default_requests, default_warmup
from slurm_bench.spec.base import Spec, canonical, one_of
from slurm_bench.spec.engines import Command, Program, Version
from slurm_bench.spec.values import (
    EMPTY,
    Args,
    Count,
    Env,
    Fraction,
    Json,
    Line,
    NonNegative,
    Positive,
    Seconds,
    Share,
    require_number,
    wrap_in_list,
)

FILE_SETTINGS = ("load.prompts", "load.trace")
"""The settings whose value is the name of a file on this machine."""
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


class BuiltinClient(Spec):
    """The client that is built into slurm-bench. It is the default, and needs nothing installed.

    Example:
        sb.Load(isl=1024, osl=128, concurrency=4096, client=sb.BuiltinClient(processes=8))
    """

    kind: Literal["builtin"] = "builtin"
    processes: Count | None = None
    """The number of client processes. The default is one for every 256 concurrent requests, up to half the cores."""


class AIPerf(Program):
    """NVIDIA's aiperf, with synthetic prompts or the AgentX traces.

    Example:
        sb.Load(concurrency=16, duration="30m", client=sb.AIPerf(scenario="agentx"))
    """

    kind: Literal["aiperf"] = "aiperf"
    version: Version | None = None
    """The aiperf release to run."""
    scenario: Literal["synthetic", "agentx"] = "synthetic"
    """`synthetic` sends generated prompts, and `agentx` replays the AgentX traces."""
    tokenizer: Line | None = None
    """The tokenizer that aiperf uses. The default is the model's tokenizer."""


class VLLMBench(Program):
    """`vllm bench serve`, by default from the engine's image.

    Example:
        sb.Load(isl=1024, osl=128, client=sb.VLLMBench())
    """

    kind: Literal["vllm-bench"] = "vllm-bench"


class VLLMRustBench(Program):
    """vLLM's Rust benchmark, `vllm-rs bench serve`, by default from the engine's image.

    Example:
        sb.Load(isl=1024, osl=128, client=sb.VLLMRustBench())
    """

    kind: Literal["vllm-rs"] = "vllm-rs"


class SGLangBench(Program):
    """SGLang's serving benchmark, by default from the engine's image.

    Example:
        sb.Load(isl=1024, osl=128, client=sb.SGLangBench())
    """

    kind: Literal["sglang-bench"] = "sglang-bench"
    module: Line | None = None
    """The Python module to run. The default is the benchmark module of the SGLang release in the image."""


class CustomClient(Program):
    """A command of your own that writes `records.jsonl` in `{out}`, one line per request.

    Example:
        sb.CustomClient(command="my-client --url {url} --streams {concurrency} --out {out}")
    """

    kind: Literal["custom"] = "custom"
    command: Command
    """The client's command. Template variables such as `{url}`, `{concurrency}` and `{out}` are filled in."""


Client = Annotated[
    BuiltinClient | AIPerf | VLLMBench | VLLMRustBench | SGLangBench | CustomClient,
    one_of(BuiltinClient, AIPerf, VLLMBench, VLLMRustBench, SGLangBench, CustomClient),
]


class Goodput(Spec):
    """The SLOs that a request must meet to count towards goodput.

    Example:
        sb.Goodput(ttft_ms=200, tpot_ms=25)
    """

    ttft_ms: Positive | None = None
    """The maximum time to first token, in milliseconds."""
    tpot_ms: Positive | None = None
    """The maximum time per output token, in milliseconds."""
    e2e_ms: Positive | None = None
    """The maximum end-to-end latency, in milliseconds."""


class Tolerance(Spec):
    """How far a measurement may deviate from the requested load before its point is invalid. All are fractions.

    Example:
        sb.Tolerance(output_tokens=0.5)  # for a server that cannot ignore the end of text
    """

    input_tokens: Fraction = 0.02
    """How far the input length that the server reports may deviate from the requested length."""
    output_tokens: Fraction = 0.02
    """How far the output length that the server reports may deviate from the requested length."""
    failed_requests: Fraction = 0.0
    """The fraction of the requests that may fail."""
    decode_prefill: Fraction = 0.05
    """The fraction of the prompt tokens that decode workers may compute themselves, and not receive from prefill."""


class LoadFields(Spec):
    """The fields that a recipe's `Load` and a single point's `PointLoad` have in common."""

    isl: Count | None = None
    """The input sequence length: tokens per prompt, as the server counts them."""
    osl: Count | None = None
    """The output sequence length: tokens per response."""
    concurrency: Any
    window: Literal["steady", "whole"] | None = None
    """Which requests are measured.

    `steady` measures only while the full load is on the servers. `whole` starts all streams at once, and includes the
    drain at the end. The default is `steady` with the built-in client, and `whole` with any other client and for a
    trace.
    """
    requests: Count | None = None
    """The number of requests to measure. The default is 10 × concurrency, or at a rate enough for a steady state."""
    warmup: NonNegative | None = None
    """The number of requests that are sent first and are not measured. The default is the concurrency."""
    duration: Seconds | None = None
    """Start no new measured request or session after this time."""
    precision: Share | None = None
    """Stop once the 95% confidence intervals of throughput and TPOT are this narrow, such as 2%.

    `requests` or `duration` is then an upper bound.
    """
    rate: Positive | None = None
    """Send this many requests per second, as an open loop. Latency then counts from the scheduled send time."""
    arrival: Literal["poisson", "constant"] = "poisson"
    """With a `rate`: whether the gaps between requests are random (`poisson`) or equal (`constant`)."""
    burstiness: Positive = 1.0
    """With a `rate`: the shape of the gamma distribution of the gaps. 1 is Poisson, and less is burstier."""
    content: Literal["random", "tasks"] = "random"
    """What synthetic prompts contain.

    With `tasks`, each prompt ends in a real request, so that speculative decoding drafts real text.
    """
    range_ratio: Fraction = 1.0
    """Vary the lengths uniformly between this fraction of `isl` and `osl` and their full values."""
    shared_prefix: NonNegative = 0
    """The number of leading input tokens that all requests have in common."""
    turns: Count = 1
    """The number of requests per session. Each turn resends the conversation and adds `isl` tokens."""
    session_header: Line = "X-Session-ID"
    """The HTTP header that carries a session's id."""
    prompts: Line | None = None
    """A file of prompts on this machine, to send instead of synthetic ones: ShareGPT, JSON Lines or a JSON array."""
    prompts_sha256: Line | None = None
    """The hash of the `prompts` file. The planner fills it in, to tie a point to the file's content."""
    trace: Line | None = None
    """A Mooncake, Bailian or BurstGPT trace on this machine, to replay with its recorded times and lengths."""
    trace_sha256: Line | None = None
    """The hash of the `trace` file. The planner fills it in, to tie a point to the file's content."""
    time_unit: Literal["s", "ms"] | None = None
    """The unit of the trace's timestamps. The default depends on the trace's format."""
    speed: Positive = 1.0
    """How fast to replay the trace. At 2, the gaps between its requests are half as long."""
    block_size: Count = 512
    """The number of tokens that each of the trace's `hash_ids` represents."""
    api: Literal["completions", "chat"] = "completions"
    """The OpenAI-compatible API to call."""
    ignore_eos: bool = True
    """Ask the server to ignore the end-of-sequence token, so that every response has `osl` tokens."""
    extra_body: Json = EMPTY
    """Fields to add to the JSON body of every request."""
    seed: NonNegative = 0
    """The random seed of the prompts. Equal loads get equal prompts on every deployment."""
    salt: Line | None = None
    """Filled in by a search, so that a rerun of its answer is sent the same prompts."""
    repeats: Count = 1
    """Measure each point this many times on the same running servers."""
    starts: Count = 1
    """Measure each point on this many separate server starts, to show the variation between starts."""
    start: Count | None = None
    """Filled in by the planner: which of the `starts` this point measures, counting from 1."""
    goodput: Goodput | None = None
    """The SLOs that a request must meet to count towards goodput."""
    tolerance: Tolerance = Tolerance()
    """How far the measurement may deviate from this load before the point is invalid."""
    client: Client = BuiltinClient()
    """The program that sends the load. `aiperf` is short for `{kind: aiperf}`."""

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


class Load(LoadFields):
    """The requests that are sent to the deployment. Each value of `concurrency` is measured as one point.

    Example:
        sb.Load(isl=8192, osl=1024, concurrency=[64, 128, 256], requests="${{ 4 * concurrency }}")
    """

    concurrency: Annotated[
        tuple[Count, ...],
        Field(min_length=1),
        BeforeValidator(wrap_in_list),
        WithJsonSchema({"type": ["array", "integer", "string"], "items": {"type": ["integer", "string"]}}),
    ] = (1,)
    """The number of requests in flight, or a list of such numbers with one point for each.

    With a `rate` or a `trace` it is a cap on the requests in flight, and its default is 1,024 or more.
    """

    @property
    def _first_concurrency(self) -> int:
        return require_number("concurrency", self.concurrency[0])


def _unwrap_single(levels: Any) -> Any:
    return levels[0] if isinstance(levels, list) and len(levels) == 1 else levels


class PointLoad(LoadFields):
    """The load of one point. It has a single concurrency, and its expressions have been evaluated."""

    concurrency: Annotated[Count, BeforeValidator(_unwrap_single)] = 1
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


class ServerOverride(Spec):
    """Engine settings that apply only during the accuracy check."""

    args: Args = EMPTY
    """Engine flags to change for the accuracy check."""
    env: Env = EMPTY
    """The engine's environment variables to change for the accuracy check."""


class Accuracy(Spec):
    """An accuracy check: an lm-eval task that runs against the servers that are then timed.

    Example:
        sb.Accuracy(task="gsm8k_reasoning", min=0.91, max_tokens=16384, override={"args": {"context-length": 20480}})
    """

    task: Line
    """The name of a task: one of lm-eval's, one in `include_path`, or slurm-bench's gsm8k_reasoning."""
    min: Fraction | None = None
    """The minimum score. A lower score makes the deployment's points invalid. Without it, the score is only shown."""
    metric: Line | None = None
    """The metric to score, such as exact_match,strict-match. The default is the first that the task reports."""
    limit: Count | None = None
    """The maximum number of questions to ask. The default is all of the task's questions."""
    fewshot: NonNegative | None = None
    """The number of few-shot examples in each prompt. The default is set by the task."""
    concurrency: Count = 32
    """The number of requests in flight."""
    max_tokens: Count = 2048
    """The maximum number of tokens in one response."""
    tries: Count = 1
    """How many times a question is sent before its failure ends the evaluation."""
    api: Literal["completions", "chat"] = "chat"
    """The OpenAI-compatible API to call."""
    include_path: Line | None = None
    """A folder on the cluster with tasks of your own."""
    override: ServerOverride | None = None
    """Engine settings for the evaluation only.

    The evaluation then gets a separate server start, and the override is shown with the score.
    """
    image: Line | None = None
    """The container image in which lm-eval runs."""
    args: Args = EMPTY
    """Extra flags for lm-eval."""
    env: Env = EMPTY
    """Environment variables for lm-eval."""
