"""vLLM's log lines and metrics."""

from slurm_bench.contract.signs import LARGER_CACHE, CacheInfo, MetricNames, Series, Signature, Signs

_METRICS = MetricNames(
    gauges=[
        Series("running", "vllm:num_requests_running"),
        Series("queued", "vllm:num_requests_waiting"),
        Series("kv_use", "vllm:kv_cache_usage_perc", old_name="vllm:gpu_cache_usage_perc"),
    ],
    counters=[
        Series("preemptions", "vllm:num_preemptions_total"),
        Series("prefix_hits", "vllm:prefix_cache_hits_total"),
        Series("prefix_queries", "vllm:prefix_cache_queries_total"),
        Series("external_hits", "vllm:external_prefix_cache_hits_total"),
        Series("input_tokens", "vllm:prompt_tokens_total"),
        Series("output_tokens", "vllm:generation_tokens_total"),
        Series("computed_tokens", "vllm:prompt_tokens_by_source_total", labels={"source": "local_compute"}),
        Series("requests", "vllm:request_success_total"),
        Series("draft_accepted", "vllm:spec_decode_num_accepted_tokens_total"),
        Series("draft_tokens", "vllm:spec_decode_num_draft_tokens_total"),
        Series("transfers", "vllm:nixl_bytes_transferred_count"),
        Series("transfer_bytes", "vllm:nixl_bytes_transferred_sum"),
        Series("transfer_time_s", "vllm:nixl_xfer_time_seconds_sum"),
        Series("transfer_failures", "vllm:nixl_num_failed_transfers_total"),
    ],
    rank_label="engine",
    cache_info=CacheInfo(
        "vllm:cache_config_info", tokens="kv_cache_size_tokens", blocks="num_gpu_blocks", block_size="block_size"
    ),
)
SIGNS = Signs(
    signatures=[
        Signature("out_of_memory", r"Free memory on device .* is less than desired GPU memory utilization"),
        Signature(
            "out_of_memory",
            r"No available memory for the cache blocks|larger than the available KV cache",
            LARGER_CACHE,
        ),
        Signature("bad_argument", r"is greater than the derived max_model_len"),
        Signature("image", r"No module named '?vllm"),
        Signature("server_crash", r"EngineDeadError|Engine core initialization failed", echo=True),
    ],
    fatal=["EngineCore (failed to start|encountered a fatal error)", "WorkerProc failed to start"],
    metrics=[_METRICS],
)
