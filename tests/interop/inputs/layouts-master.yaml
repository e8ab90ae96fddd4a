wide-experts:
  image: org/vllm:1
  model: org/Big-Model
  runner: gb200
  framework: dynamo-vllm
  multinode: true
  disagg: true
  scenarios:
    fixed-seq-len:
      - isl: 8192
        osl: 1024
        search-space:
          - conc-list: [32, 512]
            prefill: {num-worker: 3, tp: 1, ep: 4, dp-attn: true}
            decode: {num-worker: 1, tp: 16, ep: 16, dp-attn: true}
          - conc-list: [4]
            prefill: {num-worker: 1, tp: 4, pp: 2, ep: 1, dp-attn: false}
            decode: {num-worker: 4, tp: 4, ep: 1, dp-attn: false}
no-decode:
  image: org/sglang:1
  model: org/Big-Model
  runner: h200-multinode
  framework: dynamo-sglang
  multinode: true
  disagg: false
  scenarios:
    fixed-seq-len:
      - isl: 1024
        osl: 1024
        search-space:
          - conc-list: [1, 8]
            prefill: {num-worker: 1, tp: 16, ep: 1, dp-attn: false}
            decode: {num-worker: 0, tp: 16, ep: 1, dp-attn: false}
two-shapes:
  image: org/sglang:1
  model: org/Small-Model
  runner: mi300x
  framework: sglang
  scenarios:
    fixed-seq-len:
      - {isl: 1024, osl: 1024, search-space: [{tp: 2, conc-start: 4, conc-end: 48}, {tp: 8, ep: 8, conc-list: [128]}]}
      - {isl: 8192, osl: 1024, search-space: [{tp: 4, conc-start: 2, conc-end: 8}]}
