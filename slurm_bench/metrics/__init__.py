"""Define every metric, and compute the metrics and their confidence intervals from per-request records."""
