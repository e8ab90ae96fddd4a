"""Reach a login node over SSH, with the user's own OpenSSH settings."""
