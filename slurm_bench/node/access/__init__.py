"""Require the job's API key in front of programs that cannot require it themselves."""
