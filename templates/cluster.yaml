# Written by `slurm-bench init`. Check it with `slurm-bench doctor`.
{{ settings }}

# What sites often add:
# mounts: [/models:/models:ro]        # Folders that containers can see
# models: {org/name: /models/name}    # Weights that are already on disk
# env: {HF_HOME: /models/hf}          # Variables for every process
# secrets: [HF_TOKEN]                 # Passed from your shell, never stored
# setup: [module load rocm]           # Shell lines that each job runs first
# exclusive: true                     # Share no node with other jobs
# sudo: true                          # If docker or podman needs sudo
# container_root: true                # If the engine writes inside its image
# prefetch_options: {partition: cpu}  # sbatch options for download jobs
# options: {qos: high}                # Further sbatch options
# mail: you@example.com               # One mail when a run ends
# price_per_gpu_hour: 2.50            # Adds costs to plans and results
