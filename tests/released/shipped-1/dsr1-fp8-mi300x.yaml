# The flags follow InferenceX's dsr1-fp8-mi300x-sglang. Total throughput counts the input too, so long prompts
# reach figures that long answers never do: both shapes are measured, on one server start.
name: dsr1-fp8-mi300x
description: DeepSeek-R1 FP8 on 8 x MI300X with SGLang, with long prompts and with long answers
deployment:
  model: deepseek-ai/DeepSeek-R1-0528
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
  isl: 8192
  osl: 1024
  concurrency: [4, 8, 16, 32, 64]
variants:
  long-prompts: {}
  long-answers:
    load: {isl: 1024, osl: 8192, requests: "${{ 3 * concurrency }}"}
