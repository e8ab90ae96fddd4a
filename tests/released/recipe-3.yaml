name: third
deployment:
  model: org/model
  hardware: mi355x
  engine: {kind: vllm, env: {SLURM_BENCH_SIMULATE: "curve=1:20:4/2:20:5/3:20:60/4:20:70"}}
load: {isl: 16, osl: 16, requests: "${{ 2 * concurrency }}", warmup: 0}
search: {where: tpot_p50_ms <= 30, concurrency: {max: 4}}
