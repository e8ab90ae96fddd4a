"""This package checks the nodes before the servers start, and ends a start that hangs."""
