"""The evidence, from pages that the real engines sent and from gauges that lag as theirs do."""

import pytest

from slurm_bench.metrics import bottleneck, compute
from slurm_bench.metrics.records import record
from slurm_bench.metrics.tally import Tally
from slurm_bench.node.supervisor.measuring import engine_metrics, evidence
from slurm_bench.node.supervisor.measuring.readings import Readings
from slurm_bench.stack.engines import all_diagnostics
from tests.helpers.engines import recordings
from tests.helpers.support import plan, planned_load

NAMES = all_diagnostics().metric_names


def gathered(readings, ttft_s=0.5, in_flight=1):
    """The evidence of ten waves of requests that decode for a second each."""
    tally = Tally()
    for number in range(10 * in_flight):
        tally.add(record(number // in_flight * (ttft_s + 1), ttft_s, ttft_s + 1, 8, 20))
    metrics = compute.compute_metrics(tally, in_flight)
    return evidence.gather(tally, planned_load(window="whole"), readings, metrics, {})


@pytest.mark.parametrize(("name", "times_transfer"), [("vllm-nixl", False), ("sglang-mooncake", True)])
def test_a_real_prefill_workers_times_are_read(name, times_transfer):
    recording = recordings.read(name)
    first, last = (
        {worker: engine_metrics.parse(page, NAMES) for worker, page in recording[when].items()}
        for when in ("before", "after")
    )
    during = [{"source": worker, "time": 1, **sample} for worker, sample in last.items()]
    found = gathered(Readings({worker: worker.partition("-")[0] for worker in last}, first, last, during, 0))
    (prefill,) = found.of_role("prefill")
    assert 0 <= prefill.queue_s <= prefill.prefill_s and 0.01 < prefill.prefill_s < 5
    assert (prefill.transfer_s is not None, found.reserves_early) == (times_transfer, times_transfer)


def test_a_batch_limit_is_found_although_the_gauge_never_shows_the_requests_that_were_just_admitted():
    gauges = {"running": 1, "queued": 6, "kv_use": 0.06, "batch_limit": 3}
    during = [{"source": "worker-0", "time": at, **gauges, "gauges_by_rank": {"0": gauges}} for at in range(30)]
    found = gathered(Readings({"worker-0": "worker"}, {}, {}, during, 0), ttft_s=2, in_flight=9)
    assert found.workers[0].total("running") == pytest.approx(3)
    assert bottleneck.judge(found).bottleneck == "batch_limit"


@pytest.mark.parametrize(
    ("engine", "flag", "limits"), [("vllm", "max-num-seqs", {"worker-0": 16}), ("sglang", "max-running-requests", {})]
)
def test_a_flag_gives_the_batch_limit_only_if_it_is_that_of_one_dp_rank(engine, flag, limits):
    (job,) = plan({"deployment.engine.kind": engine, f"deployment.engine.args.{flag}": 16}).jobs
    session = job.for_node().task.sessions[0]
    workers = {process.name: process for process in session.servers}
    assert evidence.batch_limits(workers, session.diagnostics.metric_names) == limits
