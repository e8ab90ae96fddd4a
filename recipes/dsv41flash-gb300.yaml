# The 14 points of InferenceX's dsv41flash vLLM gb300-fp4-mtp agentic recipe, at commit 1a37262d1. Differences:
# - The image is vLLM 0.35.0, because Docker Hub deletes old nightlies. The source has nightly-36768d1bfd (before 0.31).
# - Draft tokens are really verified. The source's launcher fixes the acceptance length, which makes the output wrong.
# - The client is the released aiperf. The source's fork adds a warm-up for each stream, and caps a trace's idle gaps.
# - vLLM runs in development mode, so that its cache can be flushed.
name: dsv41flash-gb300
description: DeepSeek-V4.1-Flash on GB300 with vLLM under the AgentX traces; TP4, TP2, and DEP2 with MegaMoE
deployment:
  model: deepseek-ai/DeepSeek-V4.1-Flash
  model_prefix: dsv41flash
  hardware: gb300
  precision: fp4
  engine:
    kind: vllm
    image: vllm/vllm-openai:v0.35.0
    args:
      language-model-only: true
      tokenizer-mode: deepseek_v41
      tool-call-parser: deepseek_v41
      reasoning-parser: deepseek_v41
      enable-auto-tool-choice: true
      disable-uvicorn-access-log: true
      kv-cache-dtype: fp8
      max-model-len: 1048576
      max-num-seqs: ${{ max(8, 2 * concurrency) }}
      max-num-batched-tokens: ${{ 2048 if concurrency <= 4 else 8192 }}
      kernel-config: {enable_flashinfer_autotune: false}
      engram-config: {cpu_offload: true}
      attention-config: {backend: FLASHINFER_MLA_SPARSE_DSV41, indexer_kv_dtype: mxfp4, indexer_sparse_logits: true}
      speculative-config:
        method: dspark
        num_speculative_tokens: 5
        draft_sample_method: probabilistic
        rejection_sample_method: block
        enable_adaptive_verification: false
      # Multiples of 6: a token and its 5 drafts. Only DEP2 reaches concurrency 128, where memory is short.
      compilation-config:
        mode: VLLM_COMPILE
        cudagraph_mode: FULL_AND_PIECEWISE
        cudagraph_capture_sizes: >-
          ${{ [6, 12, 18, 24, 30, 36, 48, 60, 72, 96, 120, 144, 192, 240, 288, 384, 480, 576, 768, 1020, 1536, 2046]
          + ([3072, 4092, 6144, 8190] if 4 < concurrency < 128 else []) }}
      max-cudagraph-capture-size: ${{ 8190 if 4 < concurrency < 128 else 2046 }}
    env: {VLLM_USE_V2_MODEL_RUNNER: 1, VLLM_USE_RUST_FRONTEND: 1}
load:
  client:
    kind: aiperf
    scenario: agentx
    args:
      trajectory-start-min-ratio: 0.25
      trajectory-start-max-ratio: 0.75
      failed-request-threshold: 0.1
      num-dataset-entries: 393
      warmup-grace-period: 1800
  api: chat
  duration: 1h
  seed: 42
  tolerance: {failed_requests: 0.1}
timeouts: {startup: 2h, job: 5h}
variants:
  tp4:
    deployment:
      workers: {tp: 4, args: {engram-config: {use_thp: true}}}
    load: {concurrency: [1, 4, 8, 16]}
  tp2:
    deployment:
      workers: {tp: 2, args: {engram-config: {use_thp: true}}}
    load: {concurrency: [2, 4, 8, 16, 32]}
  dep2:
    deployment:
      workers:
        dp: 2
        ep: 2
        moe: megamoe
        args:
          max-num-seqs: ${{ concurrency }}
          attention-config: {backend: FLASHMLA_MEGA_ATTN_DSV41}
          engram-config: {embedding_across_dp: true}
      router: {kind: vllm-router, version: 0.1.14, policy: consistent_hash, request_timeout: 4h}
    load: {concurrency: [16, 32, 48, 64, 128]}
