"""Estimate the metrics of a trial while it runs, so that the client can end the trial early."""
