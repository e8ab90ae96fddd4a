# Splits 32 GPUs between prefill and decode in every possible way, and searches each split for its best concurrency.
# The server settings are those of the variant tp8 in dsr1-fp4-mi355x-disagg, which names their source.
name: dsr1-fp4-mi355x-search
description: DeepSeek-R1 FP4 on 32 MI355X; the prefill:decode split and the concurrency that serve the most within a limit
deployment:
  model: amd/DeepSeek-R1-0528-MXFP4-v2
  model_prefix: dsr1
  hardware: mi355x
  precision: fp4
  engine:
    kind: sglang
    image: lmsysorg/sglang-rocm:v0.5.12-rocm720-mi35x-20260519
    args:
      trust-remote-code: true
      kv-cache-dtype: fp8_e4m3
      attention-backend: aiter
      load-balance-method: round_robin
      watchdog-timeout: 3600
      decode-log-interval: 1000
      log-level: warning
    env:
      SGLANG_USE_AITER: 1
      SGLANG_ENABLE_SPEC_V2: 1
      SGLANG_ENABLE_OVERLAP_PLAN_STREAM: 0
      SGLANG_DISAGGREGATION_NUM_PRE_ALLOCATE_REQS: 32
      SGLANG_HEALTH_CHECK_TIMEOUT: 600
      SGLANG_MORI_DISPATCH_DTYPE: auto
      SGLANG_LOG_MS: "true"
      MORI_IO_SQ_BACKOFF_TIMEOUT_US: 50000
      MORI_IO_TC_DISABLE: 0
      MORI_APP_LOG_LEVEL: WARNING
      AITER_LOG_LEVEL: ERROR
      # Against an abort while graphs are captured, on ROCm 7.2.0.
      TORCH_NCCL_BLOCKING_WAIT: 1
      NCCL_BLOCKING_WAIT: 1
  prefill:
    tp: 8
    args:
      mem-fraction-static: 0.8
      disable-radix-cache: true
      max-running-requests: 128
      chunked-prefill-size: 16384
      cuda-graph-bs: ${{ range(1, 129) }}
  decode:
    tp: 8
    args:
      mem-fraction-static: 0.85
      max-running-requests: 128
      cuda-graph-bs: ${{ range(1, 129) }}
      prefill-round-robin-balance: true
  transfer: mori
  router: {kind: sglang-router, policy: random}
load:
  isl: 8192
  osl: 1024
  range_ratio: 0.8
  extra_body: {temperature: 0}
search:
  where: ttft_p90_ms <= 2000 and interactivity_p90_tokens_per_s >= 50
  concurrency: {min: 4, max: 384}  # Three decode workers run 128 requests each.
  gpus: 32
accuracy: {task: gsm8k_reasoning, min: 0.91, max_tokens: 16384, tries: 5}
