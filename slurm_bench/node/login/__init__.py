"""What runs on the login node: submit, query, survey and install."""
