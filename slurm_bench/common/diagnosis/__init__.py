"""Find the cause of a fault in the logs of the processes."""
