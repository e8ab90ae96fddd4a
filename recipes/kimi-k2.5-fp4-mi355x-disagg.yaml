# From InferenceX's kimik2.5-fp4-mi355x-vllm-disagg, which is deprecated at commit 843c6254f. Differences:
# - Workers are packed, so prefill shares a node with a decode worker. The source gives each worker a node.
# - The image is vLLM 0.27.1, because Docker Hub deletes old nightlies. The source has nightly-2afa3f7e95.
# - VLLM_USE_V1, which this release does not read, is left out.
# - The router is release 0.1.15 instead of a nightly, and does not retry.
# - The source's 1P1D layout, at concurrency 1 to 4, is left out.
# - The prompts are token ids instead of text. vLLM runs in development mode so that its cache can be flushed.
# - The source's UCX_* variables describe its own fabric, and are left out. Put yours in the cluster file.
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
  window: whole  # As in the source. Remove this to leave the opening burst and the final drain out of the metrics.
  isl: 8192
  osl: 1024
  range_ratio: 0.8
  concurrency: [8, 16, 32, 64, 128, 256, 512]
  warmup: ${{ 2 * concurrency }}
  extra_body: {temperature: 0}
