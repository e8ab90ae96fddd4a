# From InferenceX's dsr1-fp4-mi355x-sglang-disagg and -disagg-mtp entries, at commit 843c6254f. Differences:
# - `ep-dispatch-algorithm: fake` and SGLANG_MORI_MOE_MAX_INPUT_TOKENS are left out: each makes the output wrong.
# - This recipe has two of the source's layouts, 1P2D TP8 and 1P1D DEP8, at some of its concurrencies.
# - slurm-bench chooses prefill's MoRI kernel threshold, and the image's copy of aiter is not put on PYTHONPATH.
# - DEP8's context length is 9220. The source's 9217 leaves SGLang too little room for the longest request.
# - Responses stream incrementally, and the router does not retry.
# - The source sends random text. This recipe sends token ids, or with MTP a real task, so MTP's acceptance differs.
# - GSM8K is scored with slurm-bench's own prompt, gsm8k_reasoning.
name: dsr1-fp4-mi355x-disagg
description: DeepSeek-R1 FP4 on MI355X, SGLang prefill and decode over MoRI; TP8 and DEP8, with and without MTP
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
    count: 2
    tp: 8
    args:
      mem-fraction-static: 0.85
      max-running-requests: 128
      cuda-graph-bs: ${{ range(1, 129) }}
      prefill-round-robin-balance: true
  transfer: mori
  router: {kind: sglang-router, policy: random}
load:
  window: whole  # As in the source. Remove this to leave the opening burst and the final drain out of the metrics.
  isl: 8192
  osl: 1024
  range_ratio: 0.8
  concurrency: [4, 16, 64, 128, 256]
  warmup: ${{ 2 * concurrency }}
  extra_body: {temperature: 0}
accuracy: {task: gsm8k_reasoning, min: 0.91, max_tokens: 16384, tries: 5}  # The source scores 0.95 to 0.96.
variants:
  tp8: {}
  tp8-mtp:
    deployment:
      engine:
        args:
          <<: &mtp
            speculative-algorithm: NEXTN
            speculative-draft-model-path: SGLang/DeepSeek-R1-NextN
            speculative-attention-mode: decode
            speculative-eagle-topk: 1
          speculative-num-steps: ${{ 3 if concurrency < 64 else 2 }}
          speculative-num-draft-tokens: ${{ 4 if concurrency < 64 else 3 }}
    load: {api: chat, content: tasks}  # MTP's acceptance is meaningful only on real text.
  dep8:
    deployment: &dep8
      engine:
        args: &dp
          moe-dense-tp-size: 1
          enable-dp-lm-head: true
          stream-interval: 100
          tokenizer-worker-num: 32
          context-length: 9220
      prefill:
        tp: 1
        dp: 8
        ep: 8
        moe: mori
        args:
          max-running-requests: 512  # The highest concurrency.
          chunked-prefill-size: 65536  # 8,192 for each rank
          max-total-tokens: 131072
          cuda-graph-bs: [1, 2, 3]
          enable-two-batch-overlap: true
        env: {MORI_ENABLE_SDMA: "true"}
      decode:
        count: 1
        tp: 1
        dp: 8
        ep: 8
        moe: mori
        args:
          max-running-requests: null  # slurm-bench derives this from the highest concurrency.
          cuda-graph-bs: ${{ range(1, 513) }}
    load: {concurrency: [128, 256, 512]}
    accuracy: &within-context {max_tokens: 5121}
  dep8-mtp:
    deployment:
      <<: *dep8
      engine:
        args: {<<: [*dp, *mtp], speculative-num-steps: 1, speculative-num-draft-tokens: 2}
    load: {concurrency: [128, 256, 512], api: chat, content: tasks}
    accuracy: *within-context
