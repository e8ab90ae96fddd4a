name: first
deployment:
  model: org/model
  hardware: mi355x
  engine: {kind: vllm, env: {SLURM_BENCH_SIMULATE: "fault=oom,at=2,once"}}
load: {isl: 16, osl: 4, concurrency: [1, 2], requests: 2, warmup: 0}
