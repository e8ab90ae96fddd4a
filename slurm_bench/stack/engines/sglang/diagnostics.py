"""SGLang's log lines and metrics."""

from slurm_bench.contract.diagnostics import (
    GPU_IS_TAKEN,
    KILLED,
    LARGER_CACHE,
    LoadReport,
    MetricNames,
    Series,
    Signature,
    Signs,
)

_METRICS = MetricNames(
    gauges=[
        Series("running", "sglang:num_running_reqs"),
        Series("queued", "sglang:num_queue_reqs"),
        Series("queued", "sglang:num_prefill_bootstrap_queue_reqs"),
        Series("queued", "sglang:num_prefill_inflight_queue_reqs"),
        Series("queued", "sglang:num_decode_prealloc_queue_reqs"),
        Series("queued", "sglang:num_decode_transfer_queue_reqs"),
        Series("kv_use", "sglang:token_usage"),
        Series("kv_capacity", "sglang:max_total_num_tokens"),
        Series("draft_rate", "sglang:spec_accept_rate"),
        Series("logged_throughput", "sglang:gen_throughput"),
    ],
    counters=[
        Series("preemptions", "sglang:num_retracted_requests_total"),
        Series("prefix_hits", "sglang:cached_tokens_total"),
        Series("offload_hits", "sglang:cached_tokens_total", labels={"cache_source": "host"}),
        Series("offload_hits", "sglang:cached_tokens_total", labels={"cache_source": "storage"}),
        Series("input_tokens", "sglang:prompt_tokens_total"),
        Series("output_tokens", "sglang:generation_tokens_total"),
        Series("live_tokens", "sglang:realtime_tokens_total"),
        Series("computed_tokens", "sglang:realtime_tokens_total", labels={"mode": "prefill_compute"}),
        Series("requests", "sglang:num_requests_total"),
        Series("transfers", "sglang:kv_transfer_total_mb_count"),
        Series("transfer_bytes", "sglang:kv_transfer_total_mb_sum", scale=2**20),
        Series("transfer_time_s", "sglang:kv_transfer_latency_ms_sum", scale=1e-3),
        Series("transfer_failures", "sglang:num_transfer_failed_reqs_total"),
        Series("transfer_failures", "sglang:num_bootstrap_failed_reqs_total"),
    ],
    rank_label="dp_rank",
    unlisted_zeros=["preemptions", "prefix_hits", "offload_hits", "transfer_failures", "input_tokens"],
    load_report=LoadReport(
        ranks="loads",
        running="num_running_reqs",
        queued=["num_waiting_reqs", "disaggregation.prefill_inflight_queue_reqs"],
        kv_use="token_usage",
    ),
)
_TRANSFER_FAILURES = (
    "KVTransferError",
    "Prefill transfer failed",
    "Decode transfer failed",
    "Prefill bootstrap failed",
    "Decode handshake failed",
)
SIGNS = Signs(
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
        Signature("model", r"Cannot find model module"),
        Signature("stall", r"watchdog timeout \(.*(soft=False)", ends=True),
        # A request that its client gave up ends in a KVTransferError too.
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
    metrics=[_METRICS],
    compiling=["Try DeepGEMM JIT Compiling for", "to compile after serving started"],
)
