"""The check of the GPUs before a start, in virtual time."""

from concurrent.futures import Future
from dataclasses import replace

import pytest

from slurm_bench.common.faults import Fault
from slurm_bench.contract.agents import Node, NodeGpus
from slurm_bench.contract.processes import Process
from slurm_bench.contract.startup import GpuState, GpuSurvey
from slurm_bench.node.supervisor.startup.gpus import GpuCheck, Problem

NODES = [Node("n1", gpus=NodeGpus(["2", "3"])), Node("n2", gpus=NodeGpus(["2", "3"]))]
WORKERS = [Process(f"worker-{node}", "worker", node, [0, 1], [], {}) for node in (0, 1)]
HEALTHY = GpuSurvey([GpuState(str(number), f"GPU-{number}", 600, 81_920, 0) for number in range(4)])


def with_gpu(number, **changes):
    return GpuSurvey([replace(gpu, **changes) if gpu.number == str(number) else gpu for gpu in HEALTHY.gpus])


class VirtualAgents:
    """The first node is healthy. `survey_at` gives the second node's survey at each time, or None for no answer."""

    def __init__(self, survey_at):
        self.survey_at, self.now, self.asked = survey_at, 0, 0

    def ask(self, node, request):
        self.asked += 1
        reply = Future()
        if survey := self.survey_at(self.now) if node else HEALTHY:
            reply.set_result(survey)
        return reply

    def ask_all(self, request):
        return {node: self.ask(node, request) for node in (0, 1)}

    def clock(self):
        return self.now

    def pause(self, seconds):
        self.now += seconds

    def until(self, condition, timeout):
        self.now += 0 if condition() else timeout

    def gather(self, replies, timeout):
        return {node: reply.result() for node, reply in replies.items() if reply.done()}


def check(survey_at, refuses=True):
    agents = VirtualAgents(survey_at)
    return GpuCheck(agents, "nvidia", refuses), agents


def test_healthy_gpus_cost_no_wait_and_no_reading_beyond_the_early_one():
    gpu_check, agents = check(lambda now: HEALTHY)
    gpu_check.read_early()
    assert (gpu_check.run(NODES, WORKERS), agents.now, agents.asked) == ([], 0, 2)


@pytest.mark.parametrize(
    ("survey", "said"),
    [
        (with_gpu(3, used_mib=71_680), "GPU 3 is not empty (70 of 80 GiB are in use)"),
        (with_gpu(3, used_mib=4096, use_percent=100), "GPU 3 is not empty (4 of 80 GiB are in use)"),
        (with_gpu(2, throttle="hardware power brake"), "GPU 2 is throttled (hardware power brake)"),
        (with_gpu(2, failure="GPU requires reset"), "GPU 2 has failed (GPU requires reset)"),
        (GpuSurvey(HEALTHY.gpus[:3], loss="it fell off"), "a GPU is missing (it fell off)"),
        (GpuSurvey(HEALTHY.gpus[:1]), "only 1 of the 2 GPUs are there"),
    ],
)
def test_a_bad_gpu_is_refused_after_ten_seconds_and_its_node_is_blamed(survey, said):
    gpu_check, agents = check(lambda now: survey)
    with pytest.raises(Fault) as raised:
        gpu_check.run(NODES, WORKERS)
    error = raised.value.to_error()
    assert (error.kind, error.node, error.blames_node, agents.now) == ("node_failure", "n2", True, 10)
    assert raised.value.headline == f"On n2, {said}."


@pytest.mark.parametrize(
    "survey_at",
    [
        lambda now: with_gpu(0, used_mib=71_680, throttle="hardware slowdown"),
        lambda now: GpuSurvey(HEALTHY.gpus[1:], loss="another job's fell off"),
        lambda now: with_gpu(3, throttle="hardware slowdown" if now < 3 else None),
        lambda now: with_gpu(3, used_mib=max(71_680 - 1000 * now, 0)),
        lambda now: GpuSurvey(),
        lambda now: None,
    ],
    ids=["another job's", "another job's is lost", "a passing slowdown", "memory is released", "no tool", "no answer"],
)
def test_a_node_is_not_refused_without_lasting_evidence_against_the_jobs_own_gpus(survey_at):
    assert check(survey_at)[0].run(NODES, WORKERS) == []


@pytest.mark.parametrize(("used_mib", "refuses"), [(4096, True), (71_680, False)], ids=["little", "the user's nodes"])
def test_memory_in_use_is_only_a_warning_if_it_is_little_or_the_nodes_are_the_users(used_mib, refuses):
    (warning,) = check(lambda now: with_gpu(3, used_mib=used_mib), refuses)[0].run(NODES, WORKERS)
    assert "On n2, GPU 3 is not empty" in warning.message


def test_the_jobs_earlier_servers_get_longer_to_leave_the_gpus():
    gpu_check, agents = check(lambda now: with_gpu(3, used_mib=71_680) if 100 <= now < 190 else HEALTHY)
    gpu_check.run(NODES, WORKERS)
    agents.pause(100)
    assert (gpu_check.run(NODES, WORKERS), agents.now) == ([], 190)


def test_every_node_with_a_bad_gpu_is_avoided_at_once(monkeypatch):
    gpu_check, _ = check(lambda now: HEALTHY)
    problems = [Problem(node, "GPU 0 is throttled") for node in ("n1", "n1", "n2")]
    monkeypatch.setattr(gpu_check, "read", lambda nodes, held: problems)
    with pytest.raises(Fault) as raised:
        gpu_check.run(NODES, WORKERS)
    error = raised.value.to_error()
    assert (error.node, error.other_bad_nodes) == ("n1", ["n2"]) and "avoids n1, n2" in error.hint
