"""Which ranks of a start that hangs are named as behind."""

from slurm_bench.contract.startup import ProcessStack
from slurm_bench.node.supervisor.startup.ranks import Rank, describe

REDUCING = ["all_reduce (comm.py:10)", "warm_up (runner.py:5)"]
LOCKED = ["acquire (filelock/_api.py:3)"]


def rank(number, frames=(), is_busy=True, node="n1", **fields):
    fields = {"title": f"VLLM::Worker_TP{number}", "is_python": True, **fields}
    return Rank(node, ProcessStack(100 + number, 2, frames=list(frames), **fields), is_busy)


def test_a_rank_that_sleeps_is_behind_those_that_busy_wait_and_their_parents_are_left_out():
    parents = [
        Rank("n1", ProcessStack(1, 0, "vllm", True), False),
        Rank("n1", ProcessStack(2, 1, "VLLM::EngineCore", True), True),
    ]
    assert describe("decode-0", [*parents, rank(0, REDUCING), rank(1, LOCKED, is_busy=False, node="n2")]) == [
        "Behind in decode-0: VLLM::Worker_TP1 on n2, asleep in acquire (filelock/_api.py:3).",
        "Waiting in decode-0: VLLM::Worker_TP0 on n1, busy in all_reduce (comm.py:10) < warm_up (runner.py:5).",
    ]


def test_among_ranks_that_all_sleep_the_one_apart_from_the_majority_is_behind():
    ranks = [rank(number, LOCKED if number == 5 else REDUCING, is_busy=False) for number in range(8)]
    behind, waiting = describe("worker-0", ranks)
    assert behind.startswith("Behind in worker-0: VLLM::Worker_TP5 on n1,") and " and 3 more, asleep" in waiting


def test_a_rank_that_hangs_before_it_sets_its_title_is_behind_and_helpers_are_no_ranks():
    tree = [
        (1, 0, "python3"),
        (2, 1, "resource_tracker"),
        (3, 1, "VLLM::APIServer_0"),
        (4, 1, "VLLM::EngineCore_DP0"),
        (5, 1, "VLLM::EngineCore_DP1"),
        (6, 4, "VLLM::Worker"),
        (7, 6, "python3"),
        (8, 5, "python3"),
    ]
    processes = [Rank("n1", ProcessStack(*each, True, frames=[f"f{each[0]}"]), False) for each in tree]
    assert describe("worker-0", processes) == [
        "Behind in worker-0: python3 (pid 8) on n1, asleep in f8.",
        "Waiting in worker-0: VLLM::Worker on n1, asleep in f6.",
    ]


def test_no_rank_is_called_behind_without_evidence():
    lines = describe("worker-0", [rank(0, REDUCING), rank(1, LOCKED)])
    assert [line.partition(":")[0] for line in lines] == ["In worker-0", "In worker-0"]


def test_a_task_without_a_title_or_a_python_stack_is_named_by_slurms_rank_and_the_kernels_function():
    task = rank(3, is_busy=False, title="python3", task=11, waiting_in="futex_wait")
    assert describe("worker-0", [task]) == ["In worker-0: rank 11 (pid 103) on n1, asleep in the kernel's futex_wait."]
