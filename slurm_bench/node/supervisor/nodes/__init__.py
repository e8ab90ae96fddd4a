"""Talk to the agents on the job's nodes, and wait out outages of a node, the disk or Slurm."""
