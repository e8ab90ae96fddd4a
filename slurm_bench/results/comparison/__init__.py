"""Compare two runs or two series, with the noise of each difference."""
