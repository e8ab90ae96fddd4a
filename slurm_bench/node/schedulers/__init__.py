"""Queue, query and cancel jobs: with sbatch, inside an existing allocation, or on the local machine."""
