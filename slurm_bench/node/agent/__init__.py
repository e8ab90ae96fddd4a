"""The agent runs on each node of a job, and manages that node's processes, GPUs, ports and images."""
