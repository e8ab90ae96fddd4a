"""One on each node: its processes, GPUs, network, ports and images."""
