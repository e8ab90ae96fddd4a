name: fifth
deployment:
  model: org/model
  model_prefix: m1
  hardware: gb200
  services:
    store: {command: "store --port {port}", flush: /clear}
  engine:
    kind: trtllm
    image: "org/engine:1"
    args: {return_perf_metrics: true, kv_cache_config: {dtype: fp8}}
    files: {store.json: {address: "{store.host}:{store.port}"}}
  prefill: {tp: 4}
  decode: {dp: 8, ep: 8}
  transfer: ucx
load: {isl: 16, osl: 4, concurrency: 1, requests: 2}
