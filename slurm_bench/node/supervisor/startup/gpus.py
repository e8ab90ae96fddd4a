"""Check that each GPU that the servers will use is there, empty and not throttled."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future
from typing import NamedTuple

from slurm_bench.common.faults import Fault
from slurm_bench.contract.agents import Node
from slurm_bench.contract.processes import Process
from slurm_bench.contract.results import Caveat
from slurm_bench.contract.startup import GpuState, GpuSurvey, SurveyGpus
from slurm_bench.node.supervisor.nodes.agents import Agents

_EMPTY_MIB, _EMPTY_SHARE = 2048, 0.02
"""A GPU is empty up to the larger of these, because its driver and a site's monitors take some memory."""
_TAKEN_SHARE, _BUSY_PERCENT = 0.1, 50
"""A GPU that is not empty is refused above either of these. The engines leave a tenth of its memory alone."""
_ANSWER_S = 10
"""How long the vendor's tool may take. Its silence is no evidence against a node, so the start then goes on."""
_FIRST_PATIENCE_S = 10
"""How long a problem must last, while no memory is being released, before a node is refused."""
_RESTART_PATIENCE_S = 120
"""The same after the job's own servers have run, as they may leave the GPUs hot and their memory still in use."""
_WARNING_PATIENCE_S = 2
"""The same where the job will only warn."""
_RELEASED_MIB = 256
"""The fall in used memory that shows that a driver is still releasing it."""


class Problem(NamedTuple):
    node: str
    text: str
    """A clause such as `GPU 3 is throttled (hardware slowdown)`."""
    used_mib: float = 0
    is_minor: bool = False
    """True if the servers can run all the same, so that the problem is only a warning."""


def held_positions(processes: Iterable[Process]) -> dict[int, list[int]]:
    """Return, for each node on which the processes hold GPUs, the positions of those among the job's GPUs."""
    held: dict[int, list[int]] = {}
    for node, position in sorted({gpu for process in processes for gpu in process.held_gpus}):
        held.setdefault(node, []).append(position)
    return held


def _ids(node: Node, positions: Sequence[int]) -> list[str]:
    visible = node.gpus.visible
    return [visible[at] for at in positions if at < len(visible)] if visible else list(map(str, positions))


def states_at(node: Node, positions: Sequence[int], survey: GpuSurvey) -> list[GpuState]:
    """Return the state of the job's GPUs at these positions. Other jobs' GPUs on the node are left out."""
    ids = _ids(node, positions)
    return [state for state in survey.gpus if state.number in ids or state.uuid in ids]


def find_problems(node: Node, positions: Sequence[int], survey: GpuSurvey) -> list[Problem]:
    """Return what is wrong with the GPUs at these positions. What the survey does not show counts as healthy."""
    ids, states = _ids(node, positions), states_at(node, positions, survey)
    if any(name.startswith("MIG-") for name in ids):  # The tool lists whole GPUs, which other jobs share.
        return []
    problems = []
    # A job that Slurm gave no GPU by name may be unable to open any, and still get them through Docker.
    if survey.loss and len(states) < len(ids) and (node.gpus.visible or survey.gpus):
        problems.append(Problem(node.name, f"a GPU is missing ({survey.loss})"))
    elif 0 < len(survey.gpus) < len(ids):
        problems.append(Problem(node.name, f"only {len(survey.gpus)} of the {len(ids)} GPUs are there"))
    for state in states:
        gpu, used_mib = f"GPU {state.number}", state.used_mib or 0
        if state.failure:
            problems.append(Problem(node.name, f"{gpu} has failed ({state.failure})"))
        if state.total_mib and used_mib > max(_EMPTY_MIB, _EMPTY_SHARE * state.total_mib):
            in_use = f"{used_mib / 1024:.0f} of {state.total_mib / 1024:.0f} GiB are in use"
            is_minor = used_mib <= _TAKEN_SHARE * state.total_mib and (state.use_percent or 0) < _BUSY_PERCENT
            problems.append(Problem(node.name, f"{gpu} is not empty ({in_use})", used_mib, is_minor))
        if state.throttle:
            problems.append(Problem(node.name, f"{gpu} is throttled ({state.throttle})"))
    return problems


def describe(problems: Sequence[Problem]) -> str:
    """Return one sentence for each node that has problems."""
    sentences = []
    for node in dict.fromkeys(problem.node for problem in problems):
        texts = [problem.text for problem in problems if problem.node == node]
        rest = f", and there are {len(texts) - 2} more such problems" if len(texts) > 3 else ""
        sentences.append(f"On {node}, {', '.join(texts[:2] if rest else texts)}{rest}.")
    return " ".join(sentences)


def _refusal(problems: Sequence[Problem]) -> Fault:
    nodes = list(dict.fromkeys(problem.node for problem in problems))
    hint = f"The servers were not started. A rerun avoids {', '.join(nodes)}. Tell the cluster's administrators."
    return Fault("node_failure", describe(problems), node=nodes[0], hint=hint, other_bad_nodes=nodes[1:])


class GpuCheck:
    """Checks the job's GPUs before each start of its servers."""

    def __init__(self, agents: Agents, vendor: str, refuses: bool) -> None:
        """Nothing is checked for the vendor `none`. Unless `refuses` is set, every problem is only a warning."""
        self._agents = agents
        self._vendor = vendor
        self._refuses = refuses
        self._has_run = False
        self._early_replies: dict[int, Future[GpuSurvey]] = {}

    def read_early(self) -> None:
        """Begin the first reading, so that the vendor's tool runs while the job sets itself up."""
        if self._vendor != "none":
            self._early_replies = self._agents.ask_all(SurveyGpus(self._vendor))

    def read(self, nodes: Sequence[Node], held: Mapping[int, Sequence[int]]) -> list[Problem]:
        if self._vendor == "none":
            return []
        early, self._early_replies = self._early_replies, {}
        replies = {node: early.get(node) or self._agents.ask(node, SurveyGpus(self._vendor)) for node in held}
        self._agents.until(lambda: all(reply.done() for reply in replies.values()), _ANSWER_S)
        surveys = self._agents.gather(replies, 0)
        return [problem for at, survey in surveys.items() for problem in find_problems(nodes[at], held[at], survey)]

    def run(self, nodes: Sequence[Node], processes: Iterable[Process]) -> list[Caveat]:
        """Wait for a passing problem to end. Raise a fault for one that lasts, or return it as a warning."""
        held = held_positions(processes)
        patience_s = _RESTART_PATIENCE_S if self._has_run else _FIRST_PATIENCE_S
        self._has_run = True
        least_mib, since = float("inf"), self._agents.clock()
        while problems := self.read(nodes, held):
            refused = [problem for problem in problems if self._refuses and not problem.is_minor]
            if (used_mib := sum(problem.used_mib for problem in problems)) < least_mib - _RELEASED_MIB:
                least_mib, since = used_mib, self._agents.clock()
            elif self._agents.clock() - since >= (patience_s if refused else _WARNING_PATIENCE_S):
                if refused:
                    raise _refusal(refused)
                return [
                    Caveat("other", f"Before the servers started, a check of the GPUs failed. {describe(problems)}")
                ]
            self._agents.pause(0.5)
        return []
