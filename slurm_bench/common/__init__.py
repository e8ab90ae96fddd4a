"""This package holds helpers for both the user's machine and the cluster. It needs only Python 3.9."""
