"""What `scripts/benchmark` runs. Each function measures one thing and its baseline, and yields lines to print."""
