"""Reach a cluster, here or over SSH: submit, query, cancel, and bring files back."""
