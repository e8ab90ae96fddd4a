"""This package finds mistakes in a recipe before it is submitted.

`checks.py` raises for what cannot be planned at all. `rejections.py` and `no_effect.py` raise for what an engine would
reject or ignore, and `model_config.py` for what the model rules out. Their errors are only warnings when a stored point
is rerun unchanged, because an earlier release may have run that point.
"""
