"""Sample the servers while they start, hold the start to its time limits, and explain a start that hangs."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, wait
from dataclasses import replace

from slurm_bench.common import files
from slurm_bench.common.faults import Fault
from slurm_bench.contract.agents import LatestLines
from slurm_bench.contract.plan import SessionPlan
from slurm_bench.contract.startup import GpuSurvey, Launch, ReadActivity, ReadStacks, SurveyGpus
from slurm_bench.node.supervisor.allocation import Allocation, Launched
from slurm_bench.node.supervisor.startup import gpus, ranks, shared_caches
from slurm_bench.node.supervisor.startup.progress import SAMPLES_PER_STALL, Limits, NodeSample, Sample, StartProgress

_SAMPLE_EVERY_S = 10
_GPU_ANSWER_S = 5
_STACKS_S = 30
_LOG_LINES = 100
_SHOWN_AFTER_S = 60
"""The time without progress after which `status` mentions it."""
_DESCRIBED_SERVERS = 3
"""The number of servers whose ranks a message describes."""
_HINT = "The diagnostics folder has each process's stack. If the servers were in fact working, raise timeouts.{}."


class Hang(Fault):
    """The fault of a start in which nothing moves any more."""


def worker_of(process: str) -> str:
    """Return the worker that a process belongs to. The process `decode-0.1` is the second node of `decode-0`."""
    return process.partition(".")[0]


def _duration(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds < 120 else f"{seconds / 60:.0f} min"


class StartWatch:
    """Watches one start of the servers. It never blocks the supervisor, which calls `check` as it waits."""

    def __init__(self, allocation: Allocation, session: SessionPlan) -> None:
        longest_s = max(session.startup_s, session.longest_startup_s)
        self.limits = Limits(session.startup_stall_s, session.startup_s, longest_s)
        self.interval_s = min(_SAMPLE_EVERY_S, session.startup_stall_s / SAMPLES_PER_STALL)
        self._allocation = allocation
        self._agents = allocation.agents
        self._session = session
        self._processes = {process.name: process for process in session.servers}
        self._watched: Mapping[str, Launch] = {}
        self._sampling: Future[tuple[float, Sample]] | None = None
        self._surveys: dict[int, Future[GpuSurvey]] = {}
        self.begin()

    def begin(self) -> None:
        """Start the clocks anew, as the servers are about to be launched."""
        self._sampled_at = self._agents.clock()
        self._progress = StartProgress(self.limits, self._sampled_at)

    @property
    def left_s(self) -> float:
        """The time until the start's limit, which further progress may extend."""
        return self._progress.deadline - self._agents.clock()

    @property
    def _quiet_s(self) -> float:
        return self._agents.clock() - self._progress.moved_at

    def phase(self, name: str) -> str:
        """Return what `status` shows for a phase of the start."""
        return f"{name}, no progress for {_duration(self._quiet_s)}" if self._quiet_s >= _SHOWN_AFTER_S else name

    def check(self, launched: Mapping[str, Launched], late: Sequence[str], what: str) -> None:
        """Take in a finished sample or begin the next, and raise a fault if the start must end.

        The fault names the first of the `late` processes, with the phrase `what`, such as `was not ready`.
        """
        progress, watched = self._progress, self._choose(launched, late)
        if self._sampling and self._sampling.done():
            sampling, self._sampling = self._sampling, None
            if not sampling.exception():  # A start that cannot be watched goes on.
                progress.observe(*sampling.result())
            if progress.hangs and watched == self._watched:
                raise Hang("startup_timeout", f"{what}, and the start hangs: {self._stillness}", process=late[0])
        if self.left_s <= 0:
            headline = f"{what} after {round(progress.deadline - progress.began, 3):g} s"
            if self._quiet_s >= self.limits.stall_s:
                raise Hang("startup_timeout", f"{headline}: {self._stillness}", process=late[0])
            raise Fault("startup_timeout", headline, process=late[0])
        if not self._sampling and self._agents.clock() - self._sampled_at >= self.interval_s:
            self._sampled_at, self._watched = self._agents.clock(), watched
            self._sampling = self._agents.background(self._sample, self._bystanders(late))

    @property
    def _stillness(self) -> str:
        return f"nothing has moved for {_duration(self._quiet_s)}, and {self._progress.state.text}"

    def _choose(self, launched: Mapping[str, Launched], late: Sequence[str]) -> dict[str, Launch]:
        """Return the servers to watch. While workers start, the ready ones are left out, as they spin when idle."""
        late_workers = {worker_of(name) for name in late if self._processes[name].is_worker}
        return {
            name: Launch(each.child, each.mark, is_step=bool(self._processes[name].wrapper("step")))
            for name, each in launched.items()
            if not (late_workers and self._processes[name].is_worker) or worker_of(name) in late_workers
        }

    def _bystanders(self, late: Sequence[str]) -> set[str]:
        """Return the servers that only wait for the late workers, and whose logs therefore show no progress."""
        if not any(self._processes[name].is_worker for name in late):
            return set()
        others = (process for process in self._session.servers if not process.is_worker)
        return {process.name for process in others if process.role == "router" or process.name not in late}

    def _by_node(self) -> dict[int, dict[str, Launch]]:
        by_node: dict[int, dict[str, Launch]] = {}
        for name, launch in self._watched.items():
            for node in self._processes[name].nodes:
                by_node.setdefault(node, {})[name] = launch
        return by_node

    def _sample(self, bystanders: set[str]) -> tuple[float, Sample]:
        """Ask the nodes what the watched servers do. This runs in a thread of its own."""
        agents, plan, by_node = self._agents, self._allocation.plan, self._by_node()
        held = {} if plan.simulated else gpus.held_positions(self._processes[name] for name in self._watched)
        for node in held:
            if node not in self._surveys or self._surveys[node].done():  # A GPU that hangs may hold up its tool.
                self._surveys[node] = agents.ask(node, SurveyGpus(plan.vendor))
        lines = [agents.ask(node, LatestLines(_LOG_LINES)) for node in by_node]
        replies = {node: agents.ask(node, ReadActivity(servers)) for node, servers in by_node.items()}
        activities = {node: reply.result() for node, reply in replies.items()}
        now = agents.clock()
        wait(self._surveys.values(), _GPU_ANSWER_S)
        nodes = {}
        for node, activity in activities.items():
            survey = self._surveys[node].result() if node in held and self._surveys[node].done() else GpuSurvey()
            states = gpus.states_at(self._allocation.placeholders.nodes[node], held.get(node, ()), survey)
            nodes[agents.names[node]] = NodeSample(activity, states)
        logs = {name: log for reply in lines for name, log in reply.result().items() if name not in bystanders}
        texts = {name: [line.text for line in logs.get(name, ())] for name in self._watched}
        is_quiet = self._quiet_s >= self.limits.stall_s / 4  # Only then is the shared disk worth a look.
        shared_work = is_quiet and shared_caches.are_written(self._session, self._allocation.cache)
        return now, Sample(texts, nodes, shared_work)

    def explain(self, fault: Fault, may_abort: bool) -> Fault:
        """Add to the diagnosed fault of a `Hang` where the ranks stand. With `may_abort`, that may end the servers."""
        replies = {node: self._agents.ask(node, ReadStacks(each, may_abort)) for node, each in self._by_node().items()}
        by_worker: dict[str, list[ranks.Rank]] = {}
        busy = self._progress.busy
        for node, servers in self._agents.gather(replies, _STACKS_S).items():
            host = self._agents.names[node]
            for name, stacks in servers.items():
                found = [ranks.Rank(host, each, each.is_running or (host, each.pid) in busy) for each in stacks]
                by_worker.setdefault(worker_of(name), []).extend(found)
        self._save("\n\n".join(ranks.dump(name, found) for name, found in by_worker.items()))
        details = [f"The last progress was {_duration(self._quiet_s)} ago, when {self._progress.last_progress}."]
        named = worker_of(fault.process or "")
        workers = [worker_of(name) for name in self._watched if self._processes[name].is_worker]
        for name in list(dict.fromkeys([named, *workers]))[:_DESCRIBED_SERVERS]:
            details += ranks.describe(name, by_worker.get(name, ()))
        advice = _HINT.format("startup_stall" if self._progress.hangs else "startup")
        hint = fault.hint or (advice if fault.kind == "startup_timeout" else None)
        return replace(fault, details=list(map(self._allocation.mask.text, details)), hint=hint)

    def _save(self, text: str) -> None:
        with contextlib.suppress(OSError):
            folder = files.make_folder(self._allocation.paths.diagnostics)
            number = len(list(folder.glob("stacks-*"))) + 1
            files.write_bytes(folder / f"stacks-{number}.txt", self._allocation.mask.text(text).encode() + b"\n")
