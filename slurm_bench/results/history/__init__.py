"""Follow a benchmark across its runs, and find the runs at which a metric changed.

`time_series` follows each point through the runs, `changepoints` finds where one time series changes, and `history`
collects them for `sb.history`. docs/topics/comparing.md describes the method.
"""
