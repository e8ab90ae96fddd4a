"""Fingerprint the weights, programs and mounts that a server loads."""
