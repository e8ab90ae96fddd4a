"""This package defines the data that the user's machine and the cluster exchange.

The package is shipped to the cluster with `node/`, so it uses only the standard library of Python 3.9.
"""
