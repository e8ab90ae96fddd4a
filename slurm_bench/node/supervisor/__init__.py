"""The main process of a job: it starts the servers, measures the points, and names what went wrong."""
