"""The cases from which the search's benchmark takes its figures."""

import statistics

import pytest

from tests.helpers.search import cases, curves, virtual


def test_the_curves_that_the_tests_use_are_in_the_tuning_part():
    tuning = {one.curve for one in cases.measured_curves() if not one.is_held_out}
    assert set(curves.MEASURED.values()) <= tuning


@pytest.mark.parametrize("kind", cases.AS_MEASURED)
def test_the_true_metrics_of_a_case_are_what_ordinary_points_measure(kind):
    case = next(case for case in cases.cases_of(cases.measured_curves()[0], draws=1) if case.kind == kind)
    servers = [virtual.Replayed(case.curve, seed=seed) for seed in range(4)]
    points = [virtual.ordinary(case.point, server, 48).figures for server in servers]
    latency_ms, rate = (statistics.fmean(point[name] for point in points) for name in (case.figure, "requests_per_s"))
    assert latency_ms == pytest.approx(case.limit * (1 + case.excess(48)), rel=0.01)
    assert rate == pytest.approx(case.requests_per_s(48), rel=0.01)
