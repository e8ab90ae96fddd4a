"""Measure one point on running servers, and decide whether the measurement is valid."""
