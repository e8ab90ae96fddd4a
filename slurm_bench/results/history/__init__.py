"""Follow a benchmark across its runs, and find the runs at which a metric changed."""
