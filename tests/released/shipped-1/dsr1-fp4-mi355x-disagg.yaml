# The layouts and flags follow InferenceX's dsr1-fp4-mi355x-sglang-disagg entries, but for one:
# `ep-dispatch-algorithm: fake` is left out, as it makes the output wrong.
name: dsr1-fp4-mi355x-disagg
description: DeepSeek-R1 FP4 on MI355X, SGLang prefill and decode over MoRI; TP8 and DEP8, with and without MTP
deployment:
  model: amd/DeepSeek-R1-0528-MXFP4-v2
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
    env: {SGLANG_USE_AITER: 1, SGLANG_ENABLE_SPEC_V2: 1}
  prefill:
    tp: 8
    args: {mem-fraction-static: 0.8, disable-radix-cache: true, max-running-requests: 128, chunked-prefill-size: 16384}
  decode:
    count: 2
    tp: 8
    args: {mem-fraction-static: 0.85, max-running-requests: 128, cuda-graph-max-bs: 128}
  transfer: mori
  router: {kind: sglang-router, policy: round_robin}
load:
  isl: 8192
  osl: 1024
  concurrency: [4, 16, 64, 128, 256]
accuracy: {task: gsm8k, min: 0.91}  # It should score 0.95 to 0.96.
variants:
  tp8: {}
  tp8-mtp:
    deployment:
      engine: &mtp
        args:
          speculative-algorithm: NEXTN
          speculative-draft-model-path: SGLang/DeepSeek-R1-NextN
          speculative-attention-mode: decode
          speculative-eagle-topk: 1
          speculative-num-steps: 1
          speculative-num-draft-tokens: 2
  dep8:
    deployment: &dep8
      prefill:
        tp: 1
        dp: 8
        ep: 8
        moe: mori
        args:
          moe-dense-tp-size: 1
          enable-dp-lm-head: true
          max-running-requests: 4096
          chunked-prefill-size: 65536  # 8,192 for each rank
          cuda-graph-bs: [1, 2, 3]
      decode:
        count: 1
        tp: 1
        dp: 8
        ep: 8
        moe: mori
        # The batch limits follow from MoRI's buffer, which is sized for the highest concurrency.
        args: {moe-dense-tp-size: 1, enable-dp-lm-head: true, max-running-requests: null, cuda-graph-max-bs: null}
    load: &wide {concurrency: [128, 256, 512]}
  dep8-mtp:
    deployment: {<<: *dep8, engine: *mtp}
    load: *wide
