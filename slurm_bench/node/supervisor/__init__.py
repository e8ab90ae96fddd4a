"""The supervisor is the main process of a job: it starts the servers, measures the points and diagnoses faults."""
