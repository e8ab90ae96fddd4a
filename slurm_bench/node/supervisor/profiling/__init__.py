"""Record the workers' kernels while a point is measured."""
