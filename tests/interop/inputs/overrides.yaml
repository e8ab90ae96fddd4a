base:
  name: overrides
  model: {path: "hf:org/model", container: "org/sglang:1", precision: fp8}
  resources: {gpu_type: b200, gpus_per_node: 8, prefill_nodes: 1, prefill_workers: 1, decode_nodes: 1, decode_workers: 1}
  backend:
    sglang_config:
      prefill: {tp-size: 8, page-size: 64, disaggregation-mode: prefill, disaggregation-transfer-backend: nixl}
      decode: {tp-size: 8, page-size: 64, disaggregation-mode: decode, disaggregation-transfer-backend: nixl}
  benchmark: {type: sa-bench, isl: 1024, osl: 1024, concurrencies: "2"}
zip_override_wide:
  resources: {decode_nodes: [1, 2], decode_workers: [1, 2]}
  benchmark: {concurrencies: [4x8, "16"]}
override_dep:
  backend:
    sglang_config:
      decode: {dp-size: 8, ep-size: 8, enable-dp-attention: true}
