# Based on ctx1_gen3_tep8_batch16 and ctx7_gen1_dep32_batch16 in srt-slurm's recipes/trtllm/gb300-fp4/8k1k/stp
# (commit c88ef731), which InferenceX runs as dsr1-fp4-gb300-dynamo-trt. Differences:
# - etcd and NATS run on the first node. The source gives them a node of their own.
# - The prompts are token ids. The source sends text.
# - TLLM_OVERRIDE_LAYER_NUM is left out. The source sets it to the model's full depth, which has no effect.
# A worker across nodes needs `runtime: pyxis`, and a Slurm with PMIx.
# This Dynamo contacts Hugging Face even for a cached model. On offline nodes, list the model in the cluster's `models`.
name: dsr1-fp4-gb300-trtllm-dynamo
description: DeepSeek-R1 NVFP4 on GB300 with TensorRT-LLM behind Dynamo, for low latency and for throughput
deployment:
  model: nvidia/DeepSeek-R1-0528-NVFP4-v2
  model_prefix: dsr1
  hardware: gb300
  precision: fp4
  engine:
    kind: trtllm
    image: nvcr.io/nvidia/ai-dynamo/tensorrtllm-runtime:0.8.1.post2
    wrapper: numactl -m 0,1
    args:
      print_iter_log: true
      kv_cache_config: {enable_block_reuse: false, dtype: fp8}
      moe_config: {backend: TRTLLM}
      nvfp4_gemm_config: {allowed_backends: [cutlass, cublaslt, cutedsl, cuda_core]}
      cache_transceiver_config: {max_tokens_in_buffer: 16384}
    env:
      TRTLLM_SERVER_DISABLE_GC: 1
      TRTLLM_WORKER_DISABLE_GC: 1
      TRTLLM_ENABLE_PDL: 1
      NCCL_GRAPH_MIXING_SUPPORT: 0
  router: {kind: dynamo, request_plane: nats}
  transfer: ucx
  prefill:
    dp: 2
    ep: 2
    args:
      max_batch_size: 2
      max_num_tokens: 16640
      max_seq_len: 8232
      cuda_graph_config: null
      disable_overlap_scheduler: true
      kv_cache_config: {free_gpu_memory_fraction: 0.6}
  decode:
    args:
      max_batch_size: 16
      max_num_tokens: 16
      max_seq_len: 9256
      enable_lm_head_tp_in_adp: false
      cuda_graph_config: {enable_padding: true, batch_sizes: [1, 2, 4, 8, 16]}
      moe_config: {use_low_precision_moe_combine: true}
      stream_interval: 100
      num_postprocess_workers: 4
load:
  window: whole  # As in the source. Remove this to leave the opening burst and the final drain out of the metrics.
  isl: 8192
  osl: 1024
  range_ratio: 0.8
  warmup: ${{ 2 * concurrency }}
variants:
  tep8:
    deployment.decode:
      count: 3
      tp: 8
      ep: 8
      args: {allreduce_strategy: MNNVL, kv_cache_config: {free_gpu_memory_fraction: 0.9}}
    load.concurrency: 72
  dep32:
    deployment.prefill.count: 7
    deployment.decode:
      dp: 32
      ep: 32
      args: {moe_config: {backend: CUTEDSL}, kv_cache_config: {free_gpu_memory_fraction: 0.75}}
    load.concurrency: 666
