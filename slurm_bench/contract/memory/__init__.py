"""This package holds the facts from which `fit` works."""
