"""Plan a benchmark for a cluster, write the submission into the run directory, and queue its jobs."""
