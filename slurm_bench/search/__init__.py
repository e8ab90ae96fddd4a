"""Search for the load that gives the most throughput within an SLO, such as `ttft_p90_ms <= 2000`.

docs/methods/search.md describes the method. This package reads no clock and no file, so tests run it in virtual time.

The loop
--------
`node/supervisor/searches.py` repeats these steps on warm servers, until there is no next trial:

1. `Searcher.next_trial` picks a *level*, which is a concurrency or a rate, and a kind of trial.
2. The client sends that load. `monitor.watch.Watch` estimates its metrics as it runs, and ends it as soon as it can.
3. The client reports its final `LoadEstimates` in a `ClientProgress`, which its agent forwards to the supervisor. There
   `Clients.send` returns them to the `Measurement`, and `RunningSearch.measure` takes them from it.
4. `Searcher.judge` turns the estimates and the measured metrics into a `Trial`, which joins `Searcher.trials`.

Each choice is computed afresh from the list of trials, so a search can resume from search.json. With several SLOs, the
first one that has not ended picks the load, and all of them learn from the trial.

The three kinds of trial
------------------------
- A *coarse* trial ends at the first rough estimate. It is sent far from the known loads, to find the way cheaply.
- A *verdict* trial ends once it is clear whether the load meets the SLO. It is sent near the predicted crossing.
- A *full* trial is aborted if it clearly breaks the SLO, and otherwise runs until it is complete or precise. It is an
  ordinary point, and only it can be the answer.

Overload, or too many failed requests, aborts a trial of any kind. For users, each trial but the answer is a *probe*.

For example, a search between concurrencies of 1 and 2,048, whose SLO holds up to 64, may send: coarse trials at 45 and
65 to find the crossing; a verdict trial at 65 as the evidence; coarse trials at 130 and 11 to rule out a dip above and
a cliff below; and a full trial at 62 as the answer.

Terms
-----
- The *excess* is the logarithm of a metric over its threshold. It is negative where the SLO is met.
- A trial that meets the SLO is a *pass*, and one that breaks it is a *breach*. The *bracket* lies between the two.
- The *crossing* is the level at which the excess is predicted to be 0.
- The *answer* is the best full trial that met the SLO. The *evidence* is the trial that shows why it is no higher.
- A *dip* is a range of levels that meet the SLO, above a level that breaks it.
- A *cliff* is a sudden rise in latency or fall in throughput, as when the KV cache fills.
- *Throughput* is the metric that the search maximizes, which may also be goodput or tokens per dollar.

The rules
---------
For one SLO, `Strategy.next_step` applies the first of these rules that fits:

1. Nothing has been sent: start from earlier results, from a competitor's level, or midway between the bounds.
2. The last trial lacks a metric of the SLO: repeat it in full, and end as `UNMET` if the metric is still missing.
3. The budget of trials is spent: end as `UNSETTLED`.
4. The lower bound breaks the SLO: look for a dip above it, and end as `UNMET` if there is none.
5. A competing layout is clearly better: look for a dip, and end as `PRUNED` if there is none.
6. Throughput has fallen past a peak: locate the peak, measure the answer there, and end as `AT_PEAK`.
7. The crossing is located, or the upper bound meets the SLO: rule out a dip and a hidden peak, measure the answer, and
   end as `AT_SLO` or `AT_BOUND`.
8. Otherwise: narrow the bracket, with a trial just above the predicted crossing.

The modules, in the order for reading
-------------------------------------
- `searcher` holds the trials, and turns a step into a load that the client can send.
- `strategy` has the rules above.
- `bracket` decides which trials count, finds the levels on each side of the crossing, and predicts the crossing.
- `curves` fits a metric against the level, and `grid` rounds a level to one that can be sent.
- `dips` detects a dip in latency, and proposes levels at which to look for one.
- `peak` detects a peak or a cliff in throughput, and proposes levels at which to look for one.
- `pruning` bounds a layout's throughput from both sides, to compare it with competing layouts.
- `outcomes` builds the final state of a search, with its message.
- `monitor/` runs in the client, and decides when a trial ends.

`contract/search.py` defines the data that they exchange.
"""
