"""Reduce a profiler's trace to the time in each kernel."""
