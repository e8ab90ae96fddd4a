"""Estimate the metrics of a trial while it runs, so that the client can end the trial early.

The client shows `watch.Watch` a snapshot of every request (`snapshots`) at short intervals. `estimates` turns those
into latency statistics with standard errors, `projection` derives the other metrics, and `watch` decides when to end.

A *wave* is as many requests as run together: the concurrency, or at a rate the usual number in flight.
"""
