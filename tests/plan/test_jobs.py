"""A job's resources, its task, its wrappers, and its rehearsal."""

import math
from itertools import pairwise

import pytest

import slurm_bench as sb
from slurm_bench.contract.plan import PrefetchPlan, PreflightPlan
from slurm_bench.contract.prefetch import Needs
from slurm_bench.plan.prefetch import prefetch_job
from slurm_bench.plan.preflight import preflight_job
from tests.helpers.support import SPLIT, bench, plan

WRAPPED = {
    "deployment.hardware": "h200",
    "deployment.engine": {"setup": ["echo ready"], "wrapper": ["numactl", "--localalloc"]},
    "profile": "nsys",
}


@pytest.mark.parametrize(
    ("cluster", "seconds"),
    [({"time": "2h"}, 7200), ({"options": {"time": "1-00:30"}}, 88200), ({"options": {"time": None}}, math.inf)],
)
def test_the_time_limit_is_the_one_that_slurm_is_given(cluster, seconds):
    assert plan(**cluster).jobs[0].resources.time_limit_s == seconds


def test_wrappers_nest_from_the_step_to_the_modules_whenever_they_were_added():
    (worker,) = plan(WRAPPED, runtime="pyxis").jobs[0].sessions[0].servers
    marks = ["srun", "--no-container-entrypoint", "start-engine.sh", "setup.sh", "numactl", "nsys", "with-modules.sh"]
    words = [word.rpartition("/")[2] for word in worker.launcher]
    assert [word for word in words if word in marks] == marks


def test_doctor_checks_the_flags_inside_every_wrapper_but_the_profiler():
    planned = plan(WRAPPED, runtime="pyxis")
    task = preflight_job(planned.jobs, planned.site).for_node().task
    assert isinstance(task, PreflightPlan)
    assert "numactl" in task.parsers[0].launcher and "nsys" not in task.parsers[0].launcher


def test_a_prefetch_job_has_no_servers_and_no_gpus():
    job = prefetch_job("prefetch", Needs(), plan(SPLIT, exclusive=True).jobs)
    assert job.for_node().task == PrefetchPlan(Needs())
    assert (job.nodes, job.gpus_held, job.points) == (1, 0, [])


def test_a_rehearsal_keeps_the_workers_commands_and_asks_for_no_gpu():
    real, rehearsed = (sb.Cluster().plan(bench(SPLIT), rehearse=rehearse).jobs[0] for rehearse in (False, True))
    real_workers, simulated = ([one for one in job.task.processes if one.is_worker] for job in (real, rehearsed))
    assert [worker.argv for worker in simulated] == [worker.argv for worker in real_workers]
    assert {wrapper.kind for worker in simulated for wrapper in worker.wrappers} == {"simulator"}
    assert (real.resources.gpus_held, rehearsed.resources.gpus_held, rehearsed.gpus_held) == (24, 0, 24)


def test_a_container_mounts_each_folder_once():
    (worker,) = plan(runtime="docker").jobs[0].sessions[0].servers
    mounts = [word for flag, word in pairwise(worker.launcher) if flag == "--volume"]
    assert len(mounts) == len(set(mounts)) > 1
