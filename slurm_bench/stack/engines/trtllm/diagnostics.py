"""This module lists TensorRT-LLM's Prometheus metrics, and the log patterns that identify its failures."""

from slurm_bench.contract.diagnostics import Diagnostics, LimitFlags, MetricNames, PrometheusSeries, Signature

SERVER_EXITED = "slurm-bench: the server exited with code"
REPORT_EXIT = f'"$@"\ncode=$?\necho "{SERVER_EXITED} $code" >&2\nexit $code\n'
"""A shell script that runs the server and logs its exit, which older releases of trtllm-llmapi-launch outlive."""
_METRICS = MetricNames(
    gauges=[
        PrometheusSeries("running", "trtllm_num_requests_running"),
        PrometheusSeries("queued", "trtllm_num_requests_waiting"),
        PrometheusSeries("kv_use", "trtllm_kv_cache_utilization"),
    ],
    counters=[
        PrometheusSeries("prefix_hits", "trtllm_prompt_cached_tokens_total"),
        PrometheusSeries("input_tokens", "trtllm_prompt_tokens_total"),
        PrometheusSeries("output_tokens", "trtllm_generation_tokens_total"),
        PrometheusSeries("requests", "trtllm_request_success_total"),
        PrometheusSeries("draft_accepted", "trtllm_spec_decode_num_accepted_tokens_total"),
        PrometheusSeries("draft_tokens", "trtllm_spec_decode_num_draft_tokens_total"),
        PrometheusSeries("onboarded_bytes", "trtllm_kv_cache_onboard_bytes_total"),
    ],
    rank_label="dp_rank",
    flags=LimitFlags(
        batch_limit="max_batch_size",
        token_budget="max_num_tokens",
        memory_share="kv_cache_config.free_gpu_memory_fraction",
        kv_dtype="kv_cache_config.dtype",
        kv_sizes=["kv_cache_config.max_tokens"],
        speculation="speculative_config",
    ),
)
DIAGNOSTICS = Diagnostics(
    signatures=[
        Signature(
            "out_of_memory",
            r"Executor creation failed due to insufficient GPU memory",
            "Lower kv_cache_config.free_gpu_memory_fraction, max_num_tokens or max_batch_size, or use more GPUs.",
        ),
        Signature("bad_argument", r"LLM got invalid argument", "This release has no such option. Remove it from args."),
        Signature(
            "bad_argument",
            r"Invalid MPI type 'pmix'|can not load PMIx library",
            "This Slurm cannot start PMIx tasks: see `srun --mpi=list`. Keep each worker within one node.",
        ),
        Signature("server_crash", r"Failed to initialize executor on rank", vague=True, ends=True),
        Signature("server_crash", r"Executor worker returned error|MPI_ABORT was invoked", echo=True, ends=True),
        Signature("server_crash", SERVER_EXITED, echo=True, ends=True),
    ],
    # The launcher's MPI ranks outlive the server, so only the log shows that it has failed.
    fatal=[
        SERVER_EXITED,
        "LLM got invalid argument",
        "Failed to initialize executor on rank",
        "Executor worker returned error",
    ],
    metric_names=[_METRICS],
)
