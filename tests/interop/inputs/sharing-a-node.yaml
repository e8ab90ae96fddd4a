name: sharing-a-node
model: {path: "hf:org/model", container: "org/vllm:1"}
resources:
  {gpu_type: h100, gpus_per_node: 8, prefill_nodes: 1, prefill_workers: 2, gpus_per_prefill: 2, decode_nodes: 0,
   decode_workers: 1, gpus_per_decode: 4}
backend:
  type: vllm
  vllm_config:
    prefill: {tensor-parallel-size: 2, enable-prefix-caching: false, block-size: 64}
    decode: {data-parallel-size: 4, enable-expert-parallel: true, block-size: 64, compilation-config: '{"mode": 3}'}
benchmark: {type: sa-bench, isl: 1024, osl: 128, concurrencies: 16x64}
