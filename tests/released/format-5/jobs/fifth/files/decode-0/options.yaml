{
  "tensor_parallel_size": 8,
  "moe_expert_parallel_size": 8,
  "pipeline_parallel_size": 1,
  "enable_attention_dp": true,
  "cache_transceiver_config": {
    "backend": "UCX"
  },
  "return_perf_metrics": true,
  "kv_cache_config": {
    "dtype": "fp8"
  }
}
