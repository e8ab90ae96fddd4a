"""Compare two runs, or the series of one run, and give each change with its noise. See also docs/topics/comparing.md.

Side A is the baseline, and side B is compared with it. `compare.compare` takes these steps:

1. `series` chooses the *series pairs*. A series is the points of one run that differ only in their lengths and load.
2. `matching` finds each point's *partner* in the other series: the point with the same workload and load level, or the
   search's answer for the same SLO. `judging` chooses the metrics by which the two are judged.
3. `point_comparison` computes the change between two partners and names a winner, as a `PointComparison`. The change's
   noise comes from `noise`, which has the statistics, and `start_noise`, which estimates the part due to server starts.
4. `series_comparison` collects the point comparisons of one series pair, workload and metric into a `SeriesComparison`,
   which is one table of the output. `findings` writes its sentences, and `differences` lists the settings that differ.
5. With `--at`, `iso` also compares each series pair at an equal interactivity or latency, as an `IsoComparison`.
6. `coverage` lists what succeeded in A and cannot be judged in B. With `--fail-on`, `gate` lists the regressions.
7. If nothing could be compared, `compare.explain_mismatch` says why.

Step 3 names the winner at one load. `iso` and `gate` decide for themselves, from the same noise.

`Comparison.to_dict` prints the result dataclasses field by field, so their field names are public JSON keys. In JSON,
series comparisons are `contests`, point comparisons are `pairs`, iso comparisons are `levels`, and the title of a
workload is `shape`. The report, the history and `best` use the same modules, so a change here also reaches them.
"""
