"""This package reduces a profiler's trace to the number of calls and the time of each kernel."""
