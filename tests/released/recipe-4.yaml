name: fourth
deployment:
  model: org/model
  hardware: mi355x
  engine: {kind: vllm, image: "org/engine:1", mounts: ["~/src:/src"], setup: ["true"], wrapper: numactl -m 0}
load: {trace: trace-4.jsonl, speed: 2, block_size: 16, warmup: 1}
profile: {steps: 2}
