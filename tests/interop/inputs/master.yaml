single:
  image: org/vllm:1
  model: org/Small-Model
  runner: cluster:b200-site
  precision: fp8
  framework: vllm
  scenarios:
    fixed-seq-len:
      - {isl: 8192, osl: 1024, search-space: [{tp: 4, conc-start: 4, conc-end: 12}]}
    agentic-coding:
      - search-space: [{tp: 8, ep: 8, dp-attn: true, kv-offloading: dram, kv-offload-backend: {name: native}, conc-list: [64]}]
split:
  image: org/sglang:1
  model: org/Big-Model
  runner: mi355x-disagg
  precision: fp4
  framework: sglang-disagg
  router: {name: sglang-router, version: "0.3.2"}
  kv-p2p-transfer: mori
  multinode: true
  disagg: true
  scenarios:
    fixed-seq-len:
      - isl: 1024
        osl: 1024
        search-space:
          - spec-decoding: mtp
            conc-list: [16]
            prefill: {num-worker: 1, tp: 8, ep: 8, dp-attn: true, additional-settings: [PREFILL_NODES=1]}
            decode: {num-worker: 1, tp: 8, ep: 8, dp-attn: true, additional-settings: [DECODE_MTP_SIZE=2]}
older:
  image: org/sglang:0
  model: org/Small-Model
  runner: h200
  framework: sglang
  seq-len-configs:
    - {isl: 1024, osl: 1024, search-space: [{tp: 8, conc-start: 4, conc-end: 4}]}
other-engine:
  framework: tilert
  scenarios: {}
broken:
  framework: vllm
  scenarios: {fixed-seq-len: [{isl: 1}]}
