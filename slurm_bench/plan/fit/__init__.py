"""This package tells whether each role of a plan fits its GPUs, from facts that the caller has read on the cluster.

`sources.py` lists what must be read. `estimate.py` computes one role's figures and the lower bound on which a refusal
rests, `layouts.py` finds the smallest layouts that fit, and `roles.py` puts those together as a `Fit`.
"""
