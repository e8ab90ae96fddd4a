"""Download weights, container images and tools into the cluster's cache."""
