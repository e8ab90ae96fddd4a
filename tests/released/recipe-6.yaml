name: sixth
deployment:
  model: org/model
  hardware: mi355x
  engine: {kind: vllm, env: {SLURM_BENCH_SIMULATE: "ttft_ms=10,tpot_ms=2"}}
load: {isl: 16, osl: 4, concurrency: 2, requests: 4}
variants:
  sessions: {load.turns: 2}
  whole: {load.window: whole}
  bursts:
    load: {replace: true, isl: 16, osl: 4, rate: 50, burstiness: 0.5, requests: 10}
