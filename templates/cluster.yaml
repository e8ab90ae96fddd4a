# Written by `slurm-bench init`. Check it with `slurm-bench doctor --cluster NAME`.
{{ settings }}

# What sites often add:
# mounts: [/models:/models:ro]
# models: {deepseek-ai/DeepSeek-R1-0528: /models/DeepSeek-R1-0528}
# env: {HF_HOME: /models/hf}
# secrets: [HF_TOKEN]
# setup: [module load rocm]
# sudo: true
# container_root: true
# prefetch_options: {partition: cpu}
# options: {qos: high}
# price_per_gpu_hour: 2.50
