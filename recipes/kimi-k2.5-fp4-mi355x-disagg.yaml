# From InferenceX's kimik2.5-fp4-mi355x-vllm-disagg, which at 843c6254f is among its deprecated entries. It differs:
# - Workers are packed, so prefill shares a node with a decode worker. They give each worker a node.
# - The image is the release 0.27.1. Theirs is nightly-2afa3f7e95, and Docker Hub deletes old nightlies.
# - VLLM_USE_V1, which this release does not read, is left out.
# - The router is the release 0.1.15, where theirs is a nightly, and it does not retry.
# - Their 1P1D, at concurrency 1 to 4, is left out.
# - The prompts are token ids, where theirs are text, and vLLM runs in development mode so that it can be flushed.
# - Their UCX_* variables, which describe their own fabric, are left to the cluster file.
name: kimi-k2.5-fp4-mi355x-disagg
description: Kimi-K2.5 FP4 on MI355X, vLLM prefill and decode over MoRI, behind vllm-router
deployment:
  model: amd/Kimi-K2.5-MXFP4
  model_prefix: kimik2.5
  hardware: mi355x
  precision: fp4
  engine:
    kind: vllm
    image: vllm/vllm-openai-rocm:v0.27.1
    args:
      trust-remote-code: true
      no-enable-prefix-caching: true
      block-size: 1
      kv-cache-dtype: fp8
      gpu-memory-utilization: 0.9
      max-model-len: 32768
      max-num-seqs: 256
      max-num-batched-tokens: 32768
      mm-encoder-tp-mode: data
    env:
      VLLM_ROCM_USE_AITER: 1
      VLLM_ROCM_USE_AITER_RMSNORM: 1
      VLLM_ROCM_QUICK_REDUCE_QUANTIZATION: INT4
      HSA_NO_SCRATCH_RECLAIM: 1
      MORI_IO_SQ_BACKOFF_TIMEOUT_US: 50000
      MORI_IO_TC_DISABLE: 0
  prefill: {tp: 4}
  decode: {count: 2, tp: 4, args: {all2all-backend: mori_low_latency}}
  transfer: mori
  router: {kind: vllm-router, version: 0.1.15, policy: consistent_hash}
load:
  window: whole  # As the source measures. Remove it for figures without the opening burst and the drain.
  isl: 8192
  osl: 1024
  range_ratio: 0.8
  concurrency: [8, 16, 32, 64, 128, 256, 512]
  warmup: ${{ 2 * concurrency }}
  extra_body: {temperature: 0}
