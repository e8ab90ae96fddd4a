name: spanning
model: {path: "hf:org/model", container: "org/sglang:1"}
resources: {gpu_type: gb200, gpus_per_node: 4, agg_nodes: 2, agg_workers: 1}
backend:
  sglang_config:
    aggregated: {tensor-parallel-size: 8, attention-data-parallel-size: 4, mem_fraction_static: 0.7, enable-mixed-chunk: false}
benchmark: {type: sa-bench, isl: 2048, osl: 256, concurrencies: [8, 24]}
