"""This package builds the command, the environment and the wrappers of every process that a job starts."""
