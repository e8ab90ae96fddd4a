"""Whether a start hangs, decided in virtual time for one worker of eight ranks on each node."""

from dataclasses import dataclass, field, replace

import pytest

from slurm_bench.contract.startup import CpuTime, GpuState, NodeActivity, ProcessActivity
from slurm_bench.node.supervisor.startup.progress import Limits, NodeSample, Sample, StartProgress
from slurm_bench.spec.benchmark import Timeouts

STEP_S = 10
MIB = 2**20


@dataclass(frozen=True)
class Doing:
    """What one process does in each second. Every rank has a GPU, and other processes have none."""

    name: str = "python3"
    user: float = 0
    system: float = 0
    main_user: float | None = None
    """The main thread's user time, if another thread uses the rest."""
    children: float = 0
    io: float | None = 0
    minor_faults: float = 0
    major_faults: float = 0
    resident_mib: float = 0
    waits_for_disk: bool = False
    gpu_use: float | None = 0
    gpu_power: float = 120
    gpu_mib: float = 0


ASLEEP = Doing()
IN_A_COLLECTIVE = Doing(user=1, gpu_use=100, gpu_power=150)
IN_A_COLLECTIVE_ACROSS_NODES = Doing(user=1.4, system=0.6, main_user=1, gpu_use=100, gpu_power=150)
IN_NCCLS_BOOTSTRAP = Doing(user=0.3, system=0.7)
IN_AN_MPI_BARRIER = Doing(user=1)
ENGINE_CORE = Doing(user=0.6, system=0.4, gpu_use=None)
"""It yields in a loop while it waits for the ranks."""


@dataclass(frozen=True)
class Phase:
    minutes: float
    nodes: list[list[Doing]]
    line: str | None = None
    """A line that is logged at each step, with the step's number and the time filled in."""
    received: float = 0
    read_from_disk: float = 0
    shared_work: bool = False


def beside_waiting_ranks(doing, waiting=IN_A_COLLECTIVE):
    return [[doing, *[waiting] * 7, ENGINE_CORE]]


def advanced(process, doing):
    main = (doing.user, doing.system) if doing.main_user is None else (doing.main_user, 0)
    return ProcessActivity(
        process.pid,
        doing.name,
        CpuTime(process.cpu.user_s + STEP_S * doing.user, process.cpu.system_s + STEP_S * doing.system),
        CpuTime(process.main_thread.user_s + STEP_S * main[0], process.main_thread.system_s + STEP_S * main[1]),
        process.children_s + STEP_S * doing.children,
        None if doing.io is None else (process.io_bytes or 0) + STEP_S * doing.io,
        process.minor_faults + STEP_S * doing.minor_faults,
        process.major_faults + STEP_S * doing.major_faults,
        process.resident_mib + STEP_S * doing.resident_mib,
        doing.waits_for_disk,
    )


@dataclass
class VirtualNode:
    processes: dict = field(default_factory=dict)
    gpu_mib: dict = field(default_factory=dict)
    received: float = 0
    read_from_disk: float = 0

    def step(self, doings, received=0, read_from_disk=0):
        gpus = []
        for pid, doing in enumerate(doings):
            self.processes[pid] = advanced(self.processes.get(pid, ProcessActivity(pid, doing.name)), doing)
            self.gpu_mib[pid] = self.gpu_mib.get(pid, 0) + STEP_S * doing.gpu_mib
            if doing.gpu_use is not None:
                gpus.append(GpuState(str(pid), None, self.gpu_mib[pid], 80_000, doing.gpu_use, doing.gpu_power, 700))
        self.received += STEP_S * received
        self.read_from_disk += STEP_S * read_from_disk
        seen = [self.processes[pid] for pid in range(len(doings))]
        return NodeSample(NodeActivity({"worker-0": seen}, self.received, self.read_from_disk), gpus)


def ended_at(*phases, **timeouts):
    """Return the minute at which the start is ended, or None if it outlasts all phases."""
    limits = Timeouts(**timeouts)
    progress = StartProgress(Limits(limits.startup_stall, limits.startup, limits.longest_startup), began=0)
    nodes, log, now = [VirtualNode(), VirtualNode()], [], 0
    for phase in phases:
        for _ in range(round(phase.minutes * 60 / STEP_S)):
            now += STEP_S
            if phase.line:
                log.append(phase.line.format(n=now // STEP_S, time=f"{now // 3600}:{now // 60 % 60:02}:{now % 60:02}"))
            traffic = phase.received, phase.read_from_disk
            samples = {f"n{at}": nodes[at].step(doings, *traffic) for at, doings in enumerate(phase.nodes)}
            progress.observe(now, Sample({"worker-0": log[-3:]}, samples, phase.shared_work))
            if progress.hangs or now >= progress.deadline:
                return round(now / 60)
    return None


PROGRESS = {
    "nvcc builds a kernel": Doing("cicc", user=1),
    "hipcc builds a kernel": Doing("clang-19", user=1),
    "weights are read": Doing(system=0.02, io=30 * MIB),
    "mapped weights are paged in": Doing(system=0.01, major_faults=40),
    "a process of root fills its memory": Doing(system=0.01, io=None, resident_mib=20),
    "CUDA graphs are captured": replace(IN_A_COLLECTIVE, gpu_mib=2),
}
POSSIBLE_WORK = {
    "a rank computes": Doing(user=1, minor_faults=1),
    "a rank computes in memory that it has": Doing(user=1),
    "a rank computes beside a thread that polls": Doing(user=1.4, system=0.6, main_user=1),
    "a rank converts weights": Doing(user=0.5, system=0.5, minor_faults=50_000),
    "NFS answers slowly": Doing(waits_for_disk=True),
    "a download trickles": Doing(io=50_000),
    "short-lived programs run": Doing(children=1),
    "kernels are tuned": Doing(user=1, gpu_use=100, gpu_power=600),
    "small kernels are tuned": Doing(user=0.8, system=0.2, gpu_use=40),
}
WAITING = [IN_A_COLLECTIVE, IN_A_COLLECTIVE_ACROSS_NODES, IN_NCCLS_BOOTSTRAP, ASLEEP, Doing(gpu_use=100)]


@pytest.mark.parametrize("work", PROGRESS)
def test_one_silent_rank_that_makes_progress_keeps_the_start_alive_beyond_an_hour(work):
    assert ended_at(Phase(75, beside_waiting_ranks(PROGRESS[work]))) is None


@pytest.mark.parametrize("waiting", WAITING)
@pytest.mark.parametrize("work", POSSIBLE_WORK)
def test_what_may_be_work_is_not_taken_for_a_hang_however_the_other_ranks_wait(work, waiting):
    assert ended_at(Phase(30, beside_waiting_ranks(POSSIBLE_WORK[work], waiting))) is None


def test_cold_weights_and_then_a_silent_build_fit_the_default_limits():
    weights, build = PROGRESS["weights are read"], POSSIBLE_WORK["a rank computes"]
    assert ended_at(Phase(45, beside_waiting_ranks(weights)), Phase(30, beside_waiting_ranks(build))) is None


def test_ranks_may_wait_for_as_long_as_another_node_works():
    assert ended_at(Phase(45, [[IN_A_COLLECTIVE] * 8, [PROGRESS["weights are read"]] * 8])) is None


def test_a_wait_for_the_disk_that_few_samples_catch_is_no_hang():
    caught, missed = Phase(1 / 6, [[Doing(waits_for_disk=True)]]), Phase(1, [[ASLEEP]])
    assert ended_at(*[caught, missed] * 40) is None


@pytest.mark.parametrize(
    "phase",
    [
        Phase(45, [[ASLEEP], []]),
        Phase(45, [[ASLEEP]], shared_work=True),
        Phase(45, [[ASLEEP]], line="[aiter] waiting for baton release at /jit/build/lock_module_moe"),
        Phase(45, [[IN_NCCLS_BOOTSTRAP]], received=100 * MIB),
        Phase(75, [[ASLEEP]], line="Loading safetensors checkpoint shards: {n}/900 [{time}<10:00, 10.0s/it]"),
    ],
    ids=["out of sight", "another job's download", "another job's build", "a stream", "a progress bar"],
)
def test_work_that_the_processes_do_not_show_is_no_hang(phase):
    assert ended_at(phase) is None


@pytest.mark.parametrize("traffic", ["received", "read_from_disk"])
@pytest.mark.parametrize(("io", "minute"), [(None, None), (0, 5)])
def test_the_nodes_traffic_counts_for_an_idle_process_only_if_its_own_reads_are_hidden(traffic, io, minute):
    assert ended_at(Phase(45, [[Doing(io=io)]], **{traffic: 100 * MIB})) == minute


@pytest.mark.parametrize(
    ("nodes", "minutes"),
    [
        ([[ASLEEP] * 8], 5),
        (beside_waiting_ranks(ASLEEP), 10),
        (beside_waiting_ranks(ASLEEP, IN_AN_MPI_BARRIER), 35),
        (beside_waiting_ranks(IN_A_COLLECTIVE), 10),
        (beside_waiting_ranks(ASLEEP, IN_NCCLS_BOOTSTRAP), 10),
        ([[IN_A_COLLECTIVE_ACROSS_NODES] * 8, *beside_waiting_ranks(ASLEEP, IN_A_COLLECTIVE_ACROSS_NODES)], 10),
    ],
    ids=["all sleep", "one misses a collective", "MPI", "all in a collective", "one never connects", "on two nodes"],
)
def test_a_hang_ends_minutes_after_the_last_progress(nodes, minutes):
    loading = Phase(20, [[PROGRESS["weights are read"]] * 8] * len(nodes))
    assert ended_at(loading, Phase(60, nodes)) == 20 + minutes


@pytest.mark.parametrize(
    "line",
    [
        "INFO 05-01 {time} [utils.py:1] Waiting for 1 local, 0 remote core engine proc(s) to start.",
        "INFO 05-01 {time} [shm_broadcast.py:1] No available shared memory broadcast block found in {n}0 seconds.",
        '[2026-05-01 {time}] INFO: 127.0.0.1:4{n} - "GET /health HTTP/1.1" 503 Service Unavailable',
        "[W501 {time}.123 socket.cpp:1] [c10d] The client socket failed to connect, attempt {n}",
        "[2026-05-01 {time}] Keys: 0, Clients: 0",
    ],
)
def test_a_log_that_only_repeats_itself_is_no_progress(line):
    assert ended_at(Phase(60, [[ASLEEP]], line)) == 5


def test_a_single_stir_delays_the_end_by_under_two_minutes():
    stir = Phase(1 / 6, [[Doing(waits_for_disk=True)]])
    assert ended_at(Phase(4, [[ASLEEP]]), stir, Phase(60, [[ASLEEP]])) == 7


@pytest.mark.parametrize(("startup", "minute"), [("1h", 70), ("2h", 130), ("30m", 30)])
def test_what_only_looks_like_work_ends_at_the_startup_limit(startup, minute):
    loading = Phase(10, [[PROGRESS["weights are read"]]])
    computing = Phase(200, [[POSSIBLE_WORK["a rank computes"]]])
    assert ended_at(loading, computing, startup=startup) == minute


@pytest.mark.parametrize(("startup", "minute"), [("1h", 180), ("2h", 180), ("4h", 240), ("30m", 30)])
def test_endless_progress_has_a_limit_too(startup, minute):
    assert ended_at(Phase(300, [[PROGRESS["weights are read"]]]), startup=startup) == minute


def test_one_sample_after_a_long_gap_is_no_hang():
    progress, node = StartProgress(Limits(300, 3600, 3600), began=0), VirtualNode()
    for now in (10, 1000):
        progress.observe(now, Sample({}, {"n1": node.step([ASLEEP])}))
    assert not progress.hangs
