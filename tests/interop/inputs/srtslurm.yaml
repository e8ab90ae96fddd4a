default_account: team
default_partition: gpu
default_time_limit: "01:30:00"
use_segment_sbatch_directive: true
model_paths: {big: /models/big}
containers: {engine: /images/engine.sqsh}
