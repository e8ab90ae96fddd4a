"""Talk to a cluster, locally or over SSH: send requests to its login node, and fetch files from it."""
