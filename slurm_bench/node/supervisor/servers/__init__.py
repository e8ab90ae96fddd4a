"""Start and stop the servers of a deployment, and diagnose their faults."""
