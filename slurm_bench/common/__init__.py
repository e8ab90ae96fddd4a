"""Code that both the user's machine and the cluster run. It uses only the standard library of Python 3.9."""
