"""All that runs on the cluster. It uses the standard library of Python 3.9 and nothing else."""
