# Based on a user's report: speculative decoding wins at low concurrency, but loses at high concurrency because the draft
# model shrinks the KV cache. `slurm-bench compare RUN` finds the crossover. Differences from the report:
# - Chunked prefill is on. The report turns it off, which vLLM refuses with max-num-batched-tokens below max-model-len.
# - The report sends aiperf's synthetic text. Here each prompt ends in a real task, so that acceptance is realistic.
# vLLM downloads this model's chat vocabulary. For offline nodes, see "gpt-oss" in docs/topics/compatibility.md.
name: gpt-oss-120b-h100-dflash
description: gpt-oss-120b on 2 x H100 with vLLM, with and without DFlash speculative decoding
deployment:
  model: openai/gpt-oss-120b
  model_prefix: gptoss
  hardware: h100
  precision: fp4
  engine:
    kind: vllm
    image: vllm/vllm-openai:v0.27.1
    args:
      max-num-seqs: 256
      max-num-batched-tokens: 32768
      max-model-len: 131072
      gpu-memory-utilization: 0.75
      attention-backend: TRITON_ATTN
      enable-prefix-caching: true
      enable-auto-tool-choice: true
      tool-call-parser: openai
      reasoning-parser: openai_gptoss
      override-generation-config: {temperature: 0.6, top_p: 0.9, repetition_penalty: 1.025}
  workers: {tp: 2}
load:
  window: whole  # As in the report.
  content: tasks
  api: chat
  isl: 5000
  osl: 1000
  # As in the report, answers may end early. Past the end of a turn, vLLM fails or withholds this model's tokens.
  ignore_eos: false
  tolerance: {output_tokens: 1}
  requests: 1000
  goodput: {ttft_ms: 200}
  concurrency: ${{ range(10, 100, 10) + range(100, 501, 100) }}
variants:
  base: {}
  dflash:
    deployment:
      engine:
        args:
          speculative-config: {method: dflash, model: z-lab/gpt-oss-120b-DFlash, num_speculative_tokens: 5}
