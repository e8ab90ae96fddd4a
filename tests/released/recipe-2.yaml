name: second
deployment:
  model: org/model
  hardware: mi355x
  engine: {kind: vllm, args: {enable-prefix-caching: false, api-key: true}}
  prefill: {}
  decode: {}
  transfer: nixl
load: {isl: 16, osl: 4, requests: 2, warmup: 0}
