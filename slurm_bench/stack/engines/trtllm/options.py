"""This module sorts TensorRT-LLM's `args` into the few command-line flags and the options of its YAML file."""

import contextlib
import json
from collections.abc import Mapping
from typing import Any

from slurm_bench.spec.parsing import merge
from slurm_bench.stack.base import as_mapping

FILE = "options.yaml"
GRAPHS = "cuda-graph-config"
_FLAGS = """
    agent_percentage agent_types allow_request_chat_template chat_template custom_module_dirs disagg_cluster_uri grpc
    input-processor-workers log_level media-load-workers media_io_kwargs metadata_server_config_file middleware
    no-telemetry server_role telemetry tool_parser video_pruning_rate
"""
FLAGS = {flag.replace("_", "-"): flag for flag in _FLAGS.split()}
"""The flags of `trtllm-serve` that have no equivalent in the options file, keyed by their names in `args`."""
SHORTHANDS = {
    "free_gpu_memory_fraction": "kv_cache_config.free_gpu_memory_fraction",
    "kv_cache_free_gpu_memory_fraction": "kv_cache_config.free_gpu_memory_fraction",
    "kv_cache_dtype": "kv_cache_config.dtype",
    "hf_revision": "revision",
}
"""The flags that set an option of another name."""
_OPTIONS = """
    allreduce_strategy attention_dp_config attn_backend backend batch_wait_max_tokens_ratio batch_wait_timeout_iters
    batch_wait_timeout_ms cache_transceiver_config checkpoint_format context_parallel_size cp_config cuda_graph_config
    custom_tokenizer disable_flashinfer_sampling disable_overlap_scheduler dtype enable_attention_dp enable_autotuner
    enable_chunked_prefill enable_energy_metrics enable_iter_perf_stats enable_iter_req_stats
    enable_layerwise_nvtx_marker enable_lm_head_tp_in_adp enable_lora enable_min_latency enable_tqdm env_overrides
    fail_fast_on_attention_window_too_large force_dynamic_quantization garbage_collection_gen0_threshold
    gather_generation_logits gpus_per_node guided_decoding_backend internal_request_auth_key
    iter_stats_max_iterations kv_cache_config
    kv_connector_config layer_wise_benchmarks_config load_format lora_config max_batch_size max_beam_width
    max_input_len max_num_tokens max_seq_len max_stats_len mm_encoder_only model_kwargs moe_config
    moe_expert_parallel_size moe_tensor_parallel_size num_postprocess_workers num_serve_frontends nvfp4_gemm_config
    orchestrator_type otlp_traces_endpoint peft_cache_config perf_metrics_max_requests pipeline_parallel_size
    post_processor_hook postprocess_tokenizer_dir pp_partition print_iter_log ray_placement_config reasoning_parser
    request_stats_max_iterations return_perf_metrics revision sampler_force_async_worker sampler_type scheduler_config
    skip_tokenizer_init sleep_config sparse_attention_config speculative_config stream_interval tensor_parallel_size
    tokenizer tokenizer_mode tokenizer_revision torch_compile_config trust_remote_code use_cute_dsl_blockscaling_bmm
    use_cute_dsl_blockscaling_mm
"""
OPTIONS = frozenset(_OPTIONS.split())
"""The options in NVIDIA's reference files and recipes. Each release adds some, so an unknown one is only a warning."""


def option_path(flag: str) -> str:
    """Return the dotted path in the options file that an entry of `args` sets."""
    name, dot, rest = flag.partition(".")
    name = name.replace("-", "_")
    return SHORTHANDS.get(name, name) + dot + rest


def _parse_value(value: Any) -> Any:
    """Parse text as JSON if possible. `args` keeps a number as it was typed, and a pasted command has only text."""
    if isinstance(value, str) and not as_mapping(value):
        with contextlib.suppress(ValueError):
            return json.loads(value)
    return as_mapping(value) or value


def nested(args: Mapping[str, Any]) -> dict[str, Any]:
    """Return `args` as the nested mapping that the options file holds."""
    options: dict[str, Any] = {}
    for flag, value in args.items():
        if flag == GRAPHS and value is False:
            options[option_path(flag)] = None
        elif value is not None:
            options = merge.merge(options, merge.nest(option_path(flag), _parse_value(value)), free=True)
    return options


def section(args: Mapping[str, Any], name: str) -> dict[str, Any]:
    """Return one top-level section of the options file, such as `kv_cache_config`."""
    return as_mapping(nested(args).get(name))
