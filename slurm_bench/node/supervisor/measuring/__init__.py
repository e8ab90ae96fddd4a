"""This package measures one point on running servers, and decides whether the measurement is valid."""
