"""The properties that the table states are those that the metrics have."""

import pytest

from slurm_bench.metrics.compute import add_derived, combine_repeats, compute_metrics
from slurm_bench.metrics.records import record
from slurm_bench.metrics.table import METRICS, TELEMETRY
from slurm_bench.metrics.tally import Tally


def measured(slowdown=1, gpus=8, price=20, power=5000, output_tokens=40, goodput=True):
    """The metrics of twelve requests in a row."""
    tally = Tally({"ttft_ms": 1000} if goodput else None)
    for number in range(12):
        tally.add(record(number * slowdown, 0.1 * slowdown, (0.5 + number / 100) * slowdown, 60, output_tokens))
    return add_derived(compute_metrics(tally, 1) | dict.fromkeys(TELEMETRY) | {"gpu_power_w": power}, gpus, price)


def test_the_table_has_exactly_the_metrics_that_are_computed():
    assert measured().keys() == METRICS.keys()


@pytest.mark.parametrize("name", [name for name, metric in METRICS.items() if metric.derived_from])
def test_a_derived_metric_moves_with_its_source(name):
    metric, fast, slow = METRICS[name], measured(), measured(slowdown=2)
    change = slow[metric.derived_from] / fast[metric.derived_from]
    assert slow[name] / fast[name] == pytest.approx(1 / change if metric.is_inverse else change)


@pytest.mark.parametrize(
    ("needs", "without"),
    [
        ("gpus", {"gpus": 0}),
        ("price", {"price": None}),
        ("power", {"power": None}),
        ("goodput", {"goodput": False}),
        ("two_tokens", {"output_tokens": 1}),
    ],
)
def test_the_metrics_that_need_something_are_those_that_are_missing_without_it(needs, without):
    every = {name for name, value in measured().items() if value is not None and name not in TELEMETRY}
    missing = {name for name in every if measured(**without)[name] is None}
    assert missing == {name for name in every if METRICS[name].needs == needs} != set()


def test_repeats_add_their_counts_up_and_average_the_rest():
    one, (both, _) = measured(), combine_repeats([measured(), measured()])
    assert (both["requests"], both["output_tokens"], both["ttft_p50_ms"]) == (24, 960, one["ttft_p50_ms"])
