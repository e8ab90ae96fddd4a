"""This package records the workers' kernels with a profiler while a point is measured."""
