"""Follow the jobs of a run, fetch their files, and cancel them."""
