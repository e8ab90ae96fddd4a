# From InferenceX's dsr1-fp4-mi355x-atom, at commit 843c6254f. The source also scores GSM8K, in a separate job.
name: dsr1-fp4-mi355x-atom
description: DeepSeek-R1 MXFP4 on MI355X with ATOM
deployment:
  model: amd/DeepSeek-R1-0528-MXFP4-Preview
  model_prefix: dsr1
  hardware: mi355x
  precision: fp4
  engine:
    kind: atom
    image: rocm/atom:rocm7.2.3_ubuntu24.04_py3.12_pytorch_release_2.10.0_atom20260511
    args: {kv_cache_dtype: fp8, max-model-len: 10240, block-size: 16}
    env: {OMP_NUM_THREADS: 1}
load:
  window: whole  # As in the source. Remove this to leave the opening burst and the final drain out of the metrics.
  isl: 8192
  osl: 1024
  range_ratio: 0.8
  warmup: ${{ 2 * concurrency }}
  extra_body: {temperature: 0}
variants:
  tp4:
    deployment.workers.tp: 4
    load.concurrency: [4, 8, 16, 32, 64, 128, 256]
  tp8:
    deployment.workers.tp: 8
    load.concurrency: 4
