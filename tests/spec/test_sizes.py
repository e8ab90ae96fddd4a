"""Every size that a user can type has a limit, and the work of planning grows in proportion to the size."""

import cProfile
import pstats

import pytest

import slurm_bench as sb
from tests.helpers.support import SPLIT, plan

HUGE = 10**9
SEARCH = {"load.concurrency": None, "search.where": "ttft_p90_ms <= 2000"}
SMALL_SPLIT = {**SPLIT, **SEARCH, "deployment.prefill.tp": 1, "deployment.decode.tp": 1}


def values(count):
    return [f"${{{{ range(1, {count + 1}) }}}}"]


def services(count):
    return {f"s{number}": {"command": "store"} for number in range(count)}


@pytest.mark.parametrize(
    ("changes", "field", "limit"),
    [
        ({**SMALL_SPLIT, "search.gpus": 225}, "search.gpus", "50,000"),
        ({**SMALL_SPLIT, "search.gpus": 4096}, "search.gpus", "50,000"),
        ({"sweep": {"deployment.workers.count": values(2000)}}, "sweep", "50,000"),
        ({"sweep": {"deployment.engine.args.x": values(10_001)}}, "sweep", "10,000"),
        ({"sweep": {"load.isl": values(1000), "load.osl": values(1000)}}, "sweep", "100,000"),
        ({"deployment.workers.count": HUGE}, "deployment.workers.count", "2,048"),
        ({"deployment.workers.tp": HUGE}, "deployment.workers.count", "2,048"),
        ({"deployment.hardware": "cpu", "deployment.workers.dp": HUGE}, "deployment.workers.count", "32,768"),
        ({"deployment.services": services(101)}, "deployment.services", "100"),
        ({"load": {"concurrency": HUGE, "requests": None}}, "load.concurrency", "100,000"),
        ({"load.repeats": HUGE}, "load.repeats", "1,000"),
        ({"load.starts": HUGE}, "load.starts", "1,000"),
        ({"load.client": {"kind": "builtin", "processes": HUGE}}, "load.client.processes", "1,024"),
    ],
)
def test_a_size_past_its_limit_is_refused_with_the_setting_and_the_limit(changes, field, limit):
    with pytest.raises(sb.InputError, match=rf"{field} .*the limit is {limit}\."):
        plan(changes)


def calls_to_plan(changes):
    """The work is counted in function calls, which do not depend on the machine's load."""
    with cProfile.Profile() as profile:
        plan(changes)
    return pstats.Stats(profile).total_calls


@pytest.mark.parametrize(
    "of_size",
    [
        lambda size: {**SPLIT, "deployment.decode.count": size},
        lambda size: {"sweep": {"deployment.engine.args.x": values(size)}},
        lambda size: {"load.starts": size},
        lambda size: {
            "load.concurrency": None,
            "variants": {"search": {"search.where": "ttft_p90_ms <= 2000"}, "fixed": {"load.concurrency": 2}},
            "sweep": {"load.isl": values(size)},
        },
    ],
    ids=["workers", "jobs", "starts", "searches beside points"],
)
def test_four_times_the_size_takes_about_four_times_the_work(of_size):
    plan(of_size(2))
    assert calls_to_plan(of_size(60)) < 4.4 * calls_to_plan(of_size(15))
