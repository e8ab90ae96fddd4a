base:
  schema: 2
  name: newer-agentic
  sweep: {block: [16, 64]}
  resources: {gpu_type: gb300, gpus_per_node: 4}
  engine: {type: vllm, connector: null}
  frontend: {type: vllm-router, args: {policy: consistent_hash, prometheus-port: 18000}}
  roles:
    agg:
      nodes: 1
      workers: 1
      gpus: 2
      args: {served-model-name: org/model, data-parallel-size: 2, enable-expert-parallel: true, block-size: "{block}"}
zip_override_dep2:
  roles: {agg: {args: {max-num-seqs: [32, 128], numa-bind-nodes: [[0, 1]]}}}
  benchmark: {env: {CONC: ["16", "64"]}}
