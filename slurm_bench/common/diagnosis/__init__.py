"""This package finds the cause of a fault in the logs of a job's processes."""
