"""This package talks to the agents on the job's nodes, and waits out outages of a node, the disk or Slurm."""
