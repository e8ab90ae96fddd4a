# The flags follow InferenceX's vLLM MoRI entry for this model.
name: kimi-k2.5-fp4-mi355x-disagg
description: Kimi-K2.5 FP4 on MI355X, vLLM prefill and decode over MoRI, behind vllm-router
deployment:
  model: amd/Kimi-K2.5-MXFP4
  hardware: mi355x
  precision: fp4
  engine:
    kind: vllm
    image: vllm/vllm-openai-rocm:nightly-2afa3f7e950264bb179d030c23a1ed1f46558fd9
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
      VLLM_ENGINE_READY_TIMEOUT_S: 3600
  prefill: {tp: 8}
  decode: {count: 2, tp: 8}
  transfer: mori
  router: {kind: vllm-router, version: 0.1.15, policy: consistent_hash}
load:
  isl: 8192
  osl: 1024
  concurrency: [8, 32, 128, 512]
