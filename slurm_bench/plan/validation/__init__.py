"""Find mistakes in a recipe before it is submitted.

`checks.py` refuses what cannot be planned at all. `rejections.py` and `no_effect.py` refuse what an engine would reject
or ignore. Those two only warn when a stored point is rerun unchanged, because an earlier release may have run it.
"""
