"""What `scripts/check-flags` runs."""
