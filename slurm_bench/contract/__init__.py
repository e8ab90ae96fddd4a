"""The data that this machine and the cluster share. It travels with `node/`, so it needs only Python 3.9."""
