"""The load on a deployment, the client that sends it, and the accuracy that it must keep."""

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
    Positive,
    Seconds,
    Share,
    Whole,
    known,
    listed,
)

FILE_SETTINGS = ("load.prompts", "load.trace")
"""They name a file on this machine."""
_LEAST_STREAMS, _MOST_STREAMS, _SECONDS_IN_FLIGHT = 1024, 65_536, 32


def streams_for_rate(rate: float | None) -> int:
    """The default cap on requests in flight, for a load that is sent by the clock. A trace has no `rate`."""
    wanted: int = 2 ** math.ceil(math.log2(max(_LEAST_STREAMS, _SECONDS_IN_FLIGHT * (rate or 0))))
    return min(wanted, _MOST_STREAMS)


def default_window(load: Mapping[str, Any]) -> str:
    """The window of a load, as a recipe holds it, that names none."""
    client = load.get("client") or "builtin"
    kind = client.get("kind") if isinstance(client, Mapping) else client
    return "steady" if str(kind).lower() == "builtin" and not load.get("trace") else "whole"


def with_window(load: Any) -> Any:
    return {"window": default_window(load), **load} if isinstance(load, dict) else load


class BuiltinClient(Spec):
    """slurm-bench's own client, the default. It needs nothing installed.

    Example:
        sb.Load(isl=1024, osl=128, concurrency=4096, client=sb.BuiltinClient(processes=8))
    """

    kind: Literal["builtin"] = "builtin"
    processes: Count | None = None
    """By default one for every 256 streams, up to half the cores."""


class AIPerf(Program):
    """NVIDIA's aiperf, with synthetic prompts or the AgentX traces.

    Example:
        sb.Load(concurrency=16, duration="30m", client=sb.AIPerf(scenario="agentx"))
    """

    kind: Literal["aiperf"] = "aiperf"
    version: Version | None = None
    scenario: Literal["synthetic", "agentx"] = "synthetic"
    tokenizer: Line | None = None
    """By default the model's."""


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
    """By default the one that the image's release has."""


class CustomClient(Program):
    """A command of your own that writes `records.jsonl` in `{out}`, one line per request.

    Example:
        sb.CustomClient(command="my-client --url {url} --streams {concurrency} --out {out}")
    """

    kind: Literal["custom"] = "custom"
    command: Command


Client = Annotated[
    BuiltinClient | AIPerf | VLLMBench | VLLMRustBench | SGLangBench | CustomClient,
    one_of(BuiltinClient, AIPerf, VLLMBench, VLLMRustBench, SGLangBench, CustomClient),
]


class Goodput(Spec):
    """The limits that a request must meet to count towards goodput.

    Example:
        sb.Goodput(ttft_ms=200, tpot_ms=25)
    """

    ttft_ms: Positive | None = None
    tpot_ms: Positive | None = None
    e2e_ms: Positive | None = None


class Tolerance(Spec):
    """How far a point may be from what was asked, as fractions, before it is invalid.

    Example:
        sb.Tolerance(output_tokens=0.5)  # for a server that cannot ignore the end of text
    """

    input_tokens: Fraction = 0.02
    output_tokens: Fraction = 0.02
    failed_requests: Fraction = 0.0
    decode_prefill: Fraction = 0.05
    """The share of the prompts' tokens that decode workers may compute themselves."""


class LoadFields(Spec):
    """What a recipe's load and a point's have in common."""

    isl: Count | None = None
    """Input tokens per request, as the server counts them."""
    osl: Count | None = None
    """Output tokens per request."""
    concurrency: Any
    window: Literal["steady", "whole"] | None = None
    """`steady` measures only while the load is fully on. `whole` starts all streams at once, and counts the drain.

    The default is `steady` with the built-in client, and `whole` with any other client and for a trace.
    """
    requests: Count | None = None
    """The measured requests. By default 10 × concurrency; at a rate, enough for a steady state."""
    warmup: Whole | None = None
    """Requests that are sent first and are not measured. By default one per stream."""
    duration: Seconds | None = None
    """Send nothing new after this long."""
    precision: Share | None = None
    """End once throughput and TPOT are known this well. `requests` or `duration` is then the most."""
    rate: Positive | None = None
    """Requests per second. Latency then counts from the scheduled send."""
    arrival: Literal["poisson", "constant"] = "poisson"
    burstiness: Positive = 1.0
    """The shape of the gamma distribution of the gaps between requests. 1 is Poisson, and less is burstier."""
    content: Literal["random", "tasks"] = "random"
    """What synthetic prompts hold. `tasks` end in a real request, so that speculative decoding drafts real text."""
    range_ratio: Fraction = 1.0
    """Lengths are drawn evenly between this fraction of isl and osl, and the whole."""
    shared_prefix: Whole = 0
    """How many of the input tokens all requests have in common."""
    turns: Count = 1
    """Requests per session. Each turn resends the conversation and adds isl tokens."""
    session_header: Line = "X-Session-ID"
    prompts: Line | None = None
    """A file on this machine, in place of synthetic prompts: ShareGPT, JSON Lines or a JSON array."""
    prompts_sha256: Line | None = None
    """Filled in by the planner, so that a point is tied to the file's content."""
    trace: Line | None = None
    """A Mooncake or BurstGPT trace on this machine, which is replayed by its own times and lengths."""
    trace_sha256: Line | None = None
    time_unit: Literal["s", "ms"] | None = None
    """The unit of the trace's timestamps. By default that of its format."""
    speed: Positive = 1.0
    """At 2, the trace's gaps are half as long."""
    block_size: Count = 512
    """The tokens that each of the trace's hashes stands for."""
    api: Literal["completions", "chat"] = "completions"
    ignore_eos: bool = True
    extra_body: Json = EMPTY
    """Added to every request."""
    seed: Whole = 0
    salt: Line | None = None
    """Filled in by a search, so that its answer is sent the same prompts again."""
    repeats: Count = 1
    """Measure the point this many times on the same running servers."""
    starts: Count = 1
    """Measure the point on this many server starts, which shows how far one start differs from the next."""
    start: Count | None = None
    """Filled in by the planner: which of those starts a point is."""
    goodput: Goodput | None = None
    tolerance: Tolerance = Tolerance()
    client: Client = BuiltinClient()

    @property
    def _streams(self) -> int:
        raise NotImplementedError

    @property
    def data_set_sha256(self) -> str | None:
        """Of its prompts, or its trace."""
        return self.prompts_sha256 or self.trace_sha256

    @property
    def request_limit(self) -> int | None:
        """The number of measured requests of a point, or None where that is known only once it runs."""
        known("turns", self.turns)
        return known("requests", self.requests) or default_requests(self._outline)

    @property
    def warmup_requests(self) -> int:
        """The least number of warm-up requests of a point."""
        return default_warmup(self._outline) if self.warmup is None else known("warmup", self.warmup)

    @property
    def _outline(self) -> dict[str, Any]:
        """The fields that decide the default length, as a manifest holds them."""
        window = self.window or default_window({"client": self.client.kind, "trace": self.trace})
        given = {name: getattr(self, name) for name in ("duration", "rate", "trace", "turns")}
        return {"concurrency": [self._streams], "window": window, **{k: v for k, v in given.items() if v}}


class Load(LoadFields):
    """What is sent to the deployment. Each concurrency is one point.

    Example:
        sb.Load(isl=8192, osl=1024, concurrency=[64, 128, 256], requests="${{ 4 * concurrency }}")
    """

    concurrency: Annotated[
        tuple[Count, ...],
        Field(min_length=1),
        BeforeValidator(listed),
        WithJsonSchema({"type": ["array", "integer", "string"], "items": {"type": ["integer", "string"]}}),
    ] = (1,)
    """Requests in flight. With a rate or a trace it is the most that may be, and by default 1,024 or more."""

    @property
    def _streams(self) -> int:
        return known("concurrency", self.concurrency[0])


def _only(levels: Any) -> Any:
    return levels[0] if isinstance(levels, list) and len(levels) == 1 else levels


class PointLoad(LoadFields):
    """The load of one point: one concurrency, and no expression."""

    concurrency: Annotated[Count, BeforeValidator(_only)] = 1
    window: Literal["steady", "whole"] = "whole"
    """A recipe's default has been filled in. A stored load that names no window was measured whole."""

    @property
    def _streams(self) -> int:
        return self.concurrency

    def _written(self, names: list[str], convert: Callable[[Any], Any]) -> dict[str, Any]:
        """A recipe holds the concurrency as a list."""
        data = super()._written(names, convert)
        if "concurrency" in data:
            data["concurrency"] = [self.concurrency]
        return data

    def as_recipe(self) -> dict[str, Any]:
        """The shortest load of a recipe that gives this point again."""
        data = canonical(self)
        data.pop("window", None)
        if self.rate or self.trace:
            data["concurrency"] = [self.concurrency]
        return data if self.window == default_window(data) else {**data, "window": self.window}


class ServerOverride(Spec):
    args: Args = EMPTY
    env: Env = EMPTY


class Accuracy(Spec):
    """An lm-eval task that the timed servers must pass.

    Example:
        sb.Accuracy(task="gsm8k_reasoning", min=0.91, max_tokens=16384, override={"args": {"context-length": 20480}})
    """

    task: Line
    """One of lm-eval's, one in `include_path`, or ours: gsm8k_reasoning."""
    min: Fraction | None = None
    """A lower score makes the deployment's points invalid."""
    metric: Line | None = None
    """By default the first that the task reports, such as exact_match,strict-match."""
    limit: Count | None = None
    fewshot: Whole | None = None
    concurrency: Count = 32
    max_tokens: Count = 2048
    tries: Count = 1
    """How often a question is sent before its failure ends the evaluation."""
    api: Literal["completions", "chat"] = "chat"
    include_path: Line | None = None
    """A folder on the cluster with tasks of your own."""
    override: ServerOverride | None = None
    """Server settings for the evaluation alone. It then gets a start of its own, and the score says so."""
    image: Line | None = None
    args: Args = EMPTY
    env: Env = EMPTY
