"""This package holds the programs that run on the cluster. They use only the standard library of Python 3.9."""
