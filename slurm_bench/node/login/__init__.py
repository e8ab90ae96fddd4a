"""This package serves requests on the login node: it stores runs, manages their jobs and inspects the cluster."""
