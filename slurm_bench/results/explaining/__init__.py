"""Say what limits each point, from the verdict and the evidence that its job recorded.

The job gathers the evidence in `node/supervisor/measuring/evidence.py`, and judges it with `metrics/bottleneck.py`.
"""
