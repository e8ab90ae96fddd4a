# Needs: pip install torch 'transformers[serving]' requests pillow
name: smollm2-cpu
description: A real model with no GPU, SmolLM2-135M-Instruct under `transformers serve`
deployment:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  hardware: cpu
  engine:
    kind: custom
    command: transformers serve {model} --device cpu --host {host} --port {port}
load:
  api: chat
  isl: 96
  osl: 16
  concurrency: [1, 2]
  requests: 10
  # This server has no ignore_eos, so the output length is forced through its generation config.
  ignore_eos: false
  extra_body:
    generation_config: '{"min_new_tokens": ${{ osl }} }'
timeouts: {startup: 10m, job: 30m}
