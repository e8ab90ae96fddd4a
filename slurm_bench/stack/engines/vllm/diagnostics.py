"""This module lists vLLM's Prometheus metrics, and the log patterns that identify its failures."""

from slurm_bench.contract.diagnostics import (
    KILLED,
    LARGER_CACHE,
    CacheInfo,
    Diagnostics,
    LimitFlags,
    MetricNames,
    PrometheusSeries,
    Signature,
    StepTiming,
    stage_series,
)
from slurm_bench.contract.memory.logged import MemoryPatterns

_METRICS = MetricNames(
    gauges=[
        PrometheusSeries("running", "vllm:num_requests_running"),
        PrometheusSeries("queued", "vllm:num_requests_waiting"),
        PrometheusSeries("queued_receiving", "vllm:num_requests_waiting_by_reason", labels={"reason": "deferred"}),
        PrometheusSeries("kv_use", "vllm:kv_cache_usage_perc", old_name="vllm:gpu_cache_usage_perc"),
    ],
    counters=[
        PrometheusSeries("preemptions", "vllm:num_preemptions_total"),
        PrometheusSeries("prefix_hits", "vllm:prefix_cache_hits_total"),
        PrometheusSeries("prefix_queries", "vllm:prefix_cache_queries_total"),
        PrometheusSeries("external_hits", "vllm:external_prefix_cache_hits_total"),
        PrometheusSeries("input_tokens", "vllm:prompt_tokens_total"),
        PrometheusSeries("output_tokens", "vllm:generation_tokens_total"),
        PrometheusSeries("computed_tokens", "vllm:prompt_tokens_by_source_total", labels={"source": "local_compute"}),
        PrometheusSeries("requests", "vllm:request_success_total"),
        PrometheusSeries("draft_accepted", "vllm:spec_decode_num_accepted_tokens_total"),
        PrometheusSeries("draft_tokens", "vllm:spec_decode_num_draft_tokens_total"),
        PrometheusSeries("transfers", "vllm:nixl_bytes_transferred_count"),
        PrometheusSeries("transfer_bytes", "vllm:nixl_bytes_transferred_sum"),
        PrometheusSeries("transfer_time_s", "vllm:nixl_xfer_time_seconds_sum"),
        PrometheusSeries("transfer_failures", "vllm:nixl_num_failed_transfers_total"),
        *stage_series("queue", "vllm:request_queue_time_seconds"),
        *stage_series("prefill", "vllm:request_prefill_time_seconds"),
        *stage_series("first_token", "vllm:time_to_first_token_seconds"),
    ],
    rank_label="engine",
    cache_info=CacheInfo(
        "vllm:cache_config_info", tokens="kv_cache_size_tokens", blocks="num_gpu_blocks", block_size="block_size"
    ),
    flags=LimitFlags(
        batch_limit="max-num-seqs",
        token_budget="max-num-batched-tokens",
        memory_share="gpu-memory-utilization",
        kv_dtype="kv-cache-dtype",
        kv_sizes=["kv-cache-memory-bytes", "num-gpu-blocks-override"],
        speculation="speculative-config",
    ),
)
_MEMORY = MemoryPatterns(
    weights_gib=r"Model loading took (?P<value>\d+\.?\d*) ?Gi?B",
    kv_tokens=r"KV cache size: (?P<value>\d[\d,]*) tokens",
    pool_gib=r"Available KV cache memory: (?P<value>\d+\.?\d*) GiB",
    full_requests=r"Maximum concurrency for (?P<length>[1-9][\d,]*) tokens per request: (?P<value>\d+\.?\d*)x",
)
DIAGNOSTICS = Diagnostics(
    signatures=[
        Signature("out_of_memory", r"Free memory on device .* is less than desired GPU memory utilization"),
        Signature("out_of_memory", r"Error in memory profiling"),
        Signature(
            "out_of_memory",
            r"No available memory for the cache blocks|larger than the available KV cache",
            LARGER_CACHE,
        ),
        Signature("out_of_memory", r"died unexpectedly \(exit code: (-9)", KILLED, vague=True, ends=True),
        Signature("bad_argument", r"is greater than the derived max_model_len|is smaller than max_model_len"),
        Signature("bad_argument", r"is larger than the number of available GPUs|No valid attention backend found"),
        Signature("bad_argument", r"compatibility hash mismatch", "Give prefill and decode the same settings."),
        Signature("model", r"weights were not initialized from checkpoint|Cannot find the config file for"),
        Signature("model", r"Could not detect config format|There is no module or parameter named"),
        Signature("image", r"failed to be inspected", vague=True),
        Signature("image", r"Failed to infer device type", "The image does not see the GPUs, or is for other ones."),
        Signature("image", r"NIXL is not available|Mooncake is not available|MoRIIO is not available"),
        Signature(
            "startup_timeout",
            r"Timed out waiting for engine core processes",
            "vLLM's own limit ran out. Raise VLLM_ENGINE_READY_TIMEOUT_S in the engine's env.",
        ),
        Signature("startup_timeout", r"Did not receive response from front-end process", vague=True),
        Signature("stall", r"RPC call to \w+ timed out", vague=True),
        Signature("fabric", r"NIXL transfer failure|pulling kv_caches for .* failed", echo=True, transfer=True),
        Signature("fabric", r"due to KV load failure", echo=True, transfer=True),
        Signature("server_crash", r"EngineCore failed to start|EngineCore encountered a fatal", echo=True, ends=True),
        Signature("server_crash", r"WorkerProc failed to start|WorkerProc hit an exception", echo=True, ends=True),
        Signature("server_crash", r"EngineCore encountered an issue|Engine core initialization failed", echo=True),
        Signature("server_crash", r"WorkerProc initialization failed|Executor failed", echo=True),
    ],
    fatal=["EngineCore failed to start", "EngineCore encountered a fatal error", "WorkerProc failed to start"],
    metric_names=[_METRICS],
    memory=[_MEMORY],
    timings=[
        StepTiming("weights", r"Loading weights took (\d+\.\d+) seconds"),
        # This step holds the one above, and also creates and post-processes the layers. On a CPU it is not logged.
        StepTiming("weights", r"Model loading took .* and (\d+\.\d+) seconds"),
        StepTiming("compile", r"torch\.compile took (\d+\.\d+) s in total"),
        StepTiming("graph_capture", r"Graph capturing finished in (\d+) secs"),
    ],
    compiling=[r" during inference: .*This causes a latency spike"],
)
