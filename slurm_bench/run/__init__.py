"""This layer covers the life of a run: its directory, its submission, the tracking of its jobs, and its reruns."""
