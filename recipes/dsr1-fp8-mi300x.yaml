# From InferenceX's dsr1-fp8-mi300x-sglang, at commit 843c6254f. Differences:
# - The variant long-answers is added. Total throughput includes input tokens, so it is far higher with long prompts
#   than with long outputs. Both are measured on one server start.
# - The prompts are token ids instead of text, and responses stream incrementally.
# - The source sets HSA_NO_SCRATCH_RECLAIM=1 if the GPUs' MEC firmware is older than 177. Add it if yours is.
# - The source also scores GSM8K, in a separate job.
name: dsr1-fp8-mi300x
description: DeepSeek-R1 FP8 on 8 x MI300X with SGLang, with long prompts and with long answers
deployment:
  model: deepseek-ai/DeepSeek-R1-0528
  model_prefix: dsr1
  hardware: mi300x
  precision: fp8
  engine:
    kind: sglang
    image: lmsysorg/sglang:v0.5.12-rocm700-mi30x
    args:
      trust-remote-code: true
      mem-fraction-static: 0.8
      cuda-graph-max-bs: 128
      chunked-prefill-size: 131072
      max-prefill-tokens: 131072
      num-continuous-decode-steps: 4
      kv-cache-dtype: fp8_e4m3
      attention-backend: aiter
      disable-radix-cache: true
    env: {SGLANG_USE_AITER: 1, SGLANG_AITER_MLA_PERSIST: 1}
  workers: {tp: 8}
load:
  window: whole  # As in the source. Remove this to leave the opening burst and the final drain out of the metrics.
  isl: 8192
  osl: 1024
  range_ratio: 0.8
  concurrency: [4, 8, 16, 32, 64]
  warmup: ${{ 2 * concurrency }}
  extra_body: {temperature: 0}
variants:
  long-prompts: {}
  long-answers:
    load: {isl: 1024, osl: 8192, requests: "${{ 3 * concurrency }}"}
