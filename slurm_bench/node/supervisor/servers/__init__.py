"""This package starts and stops the servers of a deployment, and diagnoses their faults."""
