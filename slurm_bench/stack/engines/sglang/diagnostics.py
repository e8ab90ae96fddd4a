"""This module lists SGLang's Prometheus metrics, and the log patterns that identify its failures."""

from slurm_bench.contract.diagnostics import (
    GPU_IS_TAKEN,
    KILLED,
    LARGER_CACHE,
    Diagnostics,
    LimitFlags,
    LoadReport,
    MetricNames,
    PrometheusSeries,
    Signature,
    StepTiming,
    stage_series,
)
from slurm_bench.contract.memory.logged import MemoryPatterns

_DISAGGREGATION_QUEUES = {
    "queued_bootstrap": "prefill_bootstrap_queue_reqs",
    "queued_sending": "prefill_inflight_queue_reqs",
    "queued_prealloc": "decode_prealloc_queue_reqs",
    "queued_receiving": "decode_transfer_queue_reqs",
}
_STAGES = "sglang:per_stage_req_latency_seconds"
_METRICS = MetricNames(
    gauges=[
        PrometheusSeries("running", "sglang:num_running_reqs"),
        PrometheusSeries("queued", "sglang:num_queue_reqs"),
        *(PrometheusSeries("queued", f"sglang:num_{queue}") for queue in _DISAGGREGATION_QUEUES.values()),
        *(PrometheusSeries(metric, f"sglang:num_{queue}") for metric, queue in _DISAGGREGATION_QUEUES.items()),
        PrometheusSeries("kv_use", "sglang:token_usage"),
        PrometheusSeries("kv_capacity", "sglang:max_total_num_tokens"),
        PrometheusSeries("draft_rate", "sglang:spec_accept_rate"),
        PrometheusSeries("logged_throughput", "sglang:gen_throughput"),
    ],
    counters=[
        PrometheusSeries("preemptions", "sglang:num_retracted_requests_total"),
        PrometheusSeries("prefix_hits", "sglang:cached_tokens_total"),
        PrometheusSeries("offload_hits", "sglang:cached_tokens_total", labels={"cache_source": "host"}),
        PrometheusSeries("offload_hits", "sglang:cached_tokens_total", labels={"cache_source": "storage"}),
        PrometheusSeries("input_tokens", "sglang:prompt_tokens_total"),
        PrometheusSeries("output_tokens", "sglang:generation_tokens_total"),
        PrometheusSeries("live_tokens", "sglang:realtime_tokens_total"),
        PrometheusSeries("computed_tokens", "sglang:realtime_tokens_total", labels={"mode": "prefill_compute"}),
        PrometheusSeries("requests", "sglang:num_requests_total"),
        PrometheusSeries("transfers", "sglang:kv_transfer_total_mb_count"),
        PrometheusSeries("transfer_bytes", "sglang:kv_transfer_total_mb_sum", scale=2**20),
        PrometheusSeries("transfer_time_s", "sglang:kv_transfer_latency_ms_sum", scale=1e-3),
        PrometheusSeries("transfer_failures", "sglang:num_transfer_failed_reqs_total"),
        PrometheusSeries("transfer_failures", "sglang:num_bootstrap_failed_reqs_total"),
        PrometheusSeries("decoded_tokens", "sglang:realtime_tokens_total", labels={"mode": "decode"}),
        *stage_series("queue", "sglang:queue_time_seconds"),
        *stage_series("prefill", _STAGES, stage="prefill_forward"),
        *stage_series("bootstrap", _STAGES, stage="prefill_bootstrap"),
        *stage_series("sending", _STAGES, stage="prefill_transfer_kv_cache"),
    ],
    rank_label="dp_rank",
    unlisted_zeros=["preemptions", "prefix_hits", "offload_hits", "transfer_failures", "input_tokens"],
    load_report=LoadReport(
        ranks="loads",
        running="num_running_reqs",
        queued=["num_waiting_reqs", "disaggregation.prefill_inflight_queue_reqs"],
        kv_use="token_usage",
        optional={
            "max_running_requests": "batch_limit",
            **{f"disaggregation.{queue}": metric for metric, queue in _DISAGGREGATION_QUEUES.items()},
        },
    ),
    flags=LimitFlags(
        batch_limit="max-running-requests",
        batch_limit_is_per_rank=False,
        token_budget="chunked-prefill-size",
        memory_share="mem-fraction-static",
        kv_dtype="kv-cache-dtype",
        fp8="fp8_e4m3",
        kv_sizes=["max-total-tokens"],
        speculation="speculative-algorithm",
    ),
)
_TRANSFER_FAILURES = (
    "KVTransferError",
    "Prefill transfer failed",
    "Decode transfer failed",
    "Prefill bootstrap failed",
    "Decode handshake failed",
)
_MEMORY = MemoryPatterns(
    weights_gib=r"Load weight end\. .*type=(?P<part>\w+).*mem usage=(?P<value>\d+\.?\d*) GB",
    kv_tokens=r"max_total_num_tokens=(?P<value>\d+), chunked_prefill_size",
)
DIAGNOSTICS = Diagnostics(
    signatures=[
        Signature("out_of_memory", r"Not enough memory\. Please|leave no GPU memory for the KV cache", LARGER_CACHE),
        Signature("out_of_memory", r"Not enough GPU memory for hybrid|alloc_req_slots runs out of memory"),
        Signature("out_of_memory", r"Prefill out of memory|Decode out of memory"),
        Signature("out_of_memory", r"The memory capacity is unbalanced", GPU_IS_TAKEN),
        Signature("out_of_memory", r"Not enough host memory available", "Make the offloaded cache smaller."),
        Signature("out_of_memory", r"Exit code: (-9)|crashed with exit code (-9)", KILLED, vague=True, ends=True),
        Signature("bad_argument", r"is greater than the derived context_length"),
        Signature(
            "bad_argument",
            r"was removed in SGLang",
            "Replace the setting. If the planner made it, say which release runs with deployment.engine.version.",
        ),
        Signature(
            "bad_argument", r"Page size mismatch|KV cache dtype mismatch", "Give prefill and decode the same value."
        ),
        Signature(
            "bad_argument",
            r"(CPU number \d+ is not eligible)",  # These are psutil's words.
            "SGLang pins its ranks to CPUs that the job lacks. Set SGLANG_SET_CPU_AFFINITY=0 in the engine's env.",
        ),
        Signature("model", r"Cannot find model module"),
        Signature("stall", r"watchdog timeout \(.*(soft=False)", ends=True),
        # A request that its client aborted ends in a KVTransferError too.
        *(
            Signature("fabric", rf"{words}(?!.*Aborted by AbortReq)", echo=True, transfer=True)
            for words in _TRANSFER_FAILURES
        ),
        Signature("server_crash", r"Capture cuda graph failed", vague=True),
        Signature("server_crash", r"hit an exception|scheduler is dead|crashed with exit code", echo=True, ends=True),
        Signature("server_crash", r"Received sigquit from a child|SIGQUIT received", echo=True, ends=True),
        Signature("server_crash", r"Initialization failed\. Please see", echo=True),
    ],
    fatal=["Scheduler hit an exception"],
    does_not_fit=["exceeds the maximum allowed length", "exceeds the maximum number of tokens"],
    metric_names=[_METRICS],
    memory=[_MEMORY],
    # SGLang compiles its kernels within these steps and its warm-up, and does not say for how long.
    timings=[
        StepTiming("weights", r"Load weight end\. elapsed=(\d+\.\d+) s"),
        StepTiming("graph_capture", r"Capture .*graph end\. .*elapsed(?:=|: )(\d+\.\d+) s"),
    ],
    compiling=["Try DeepGEMM JIT Compiling for", "to compile after serving started"],
)
