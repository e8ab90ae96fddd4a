"""Check that the job's nodes reach each other on the chosen interface, and name the node that is at fault."""

from __future__ import annotations

import time
from collections.abc import Sequence

from slurm_bench.common.faults import Fault
from slurm_bench.contract.agents import Node
from slurm_bench.contract.plan import BenchmarkPlan, ServePlan, TaskPlan
from slurm_bench.contract.startup import Listen, Peer, Reach, Reached, StopListening
from slurm_bench.node.supervisor.nodes.agents import Agents

_PATIENCE_S = 10
"""How long connections must keep failing before the job gives up."""
_INTERFACE_HINT = "Set `interface` in the cluster file to one on which the nodes reach each other, and check firewalls."


def check_addresses(nodes: Sequence[Node], interface: str | None) -> None:
    """Raise a fault if a node has no address. The node is blamed only if others have one."""
    if without := [node.name for node in nodes if not node.address]:
        headline = f"{without[0]} has no IPv4 address on the interface {interface}."
        is_alone = len(without) < len(nodes)
        hint = "A rerun avoids the node." if is_alone else _INTERFACE_HINT
        raise Fault("fabric", headline, node=without[0], hint=hint, blames_node=is_alone)


def needs_all_pairs(task: TaskPlan) -> bool:
    """Return False if the first node alone connects to the others, as when each worker is whole and on one node."""
    if not isinstance(task, (BenchmarkPlan, ServePlan)):
        return True
    sessions = task.sessions if isinstance(task, BenchmarkPlan) else [task.session]
    servers = (process for session in sessions for process in session.servers)
    return any(each.role in ("prefill", "decode", "service") or each.spans or "." in each.name for each in servers)


def check_connections(agents: Agents, nodes: Sequence[Node], all_pairs: bool) -> None:
    """Have every node connect to every other, and raise a fault if a connection that the job needs keeps failing."""
    listening = (agents.ask(index, Listen(node.name, node.address or "")) for index, node in enumerate(nodes))
    peers = [Peer(node.name, node.address or "", port) for node, port in zip(nodes, agents.results(listening))]
    requests = [Reach([peer for peer in peers if peer.name != node.name], node.fabric.interface) for node in nodes]
    deadline = agents.clock() + _PATIENCE_S
    while True:
        began = time.monotonic()
        replies = agents.results(agents.ask(index, request) for index, request in enumerate(requests))
        if not (fault := judge(nodes, replies, all_pairs)):
            break
        if agents.outages.since(began):
            deadline = agents.clock() + _PATIENCE_S
        if agents.clock() >= deadline:
            raise fault
        agents.pause(1)
    agents.ask_all(StopListening())


def judge(nodes: Sequence[Node], replies: Sequence[Reached], all_pairs: bool) -> Fault | None:
    """Return the fault that the nodes' attempts to reach each other show, if any.

    A failed connection has two ends. One is blamed only if its link is down, or if it reaches none of the others while
    some of those reach each other.
    """
    by_name = {node.name: node for node in nodes}
    errors = {(node.name, peer): error for node, reply in zip(nodes, replies) for peer, error in reply.errors.items()}
    if not (errors if all_pairs else replies[0].errors):
        return None
    broken = {frozenset(pair) for pair in errors}
    down = [node.name for node, reply in zip(nodes, replies) if reply.is_link_down]
    cut_off = [name for name in by_name if sum(name in pair for pair in broken) == len(nodes) - 1]
    culprit = next((suspects[0] for suspects in (down, cut_off) if 0 < len(suspects) < len(nodes)), None)
    (source, target), error = next((pair, error) for pair, error in errors.items() if culprit in (None, *pair))
    address, interface = by_name[target].address, by_name[target].fabric.interface
    evidence = f"{source} cannot connect to {target} at {address} on {interface}: {error}."
    if not culprit:
        return Fault("fabric", f"The nodes do not reach each other. {evidence}", hint=_INTERFACE_HINT)
    problem = f"has no link on {by_name[culprit].fabric.interface}" if culprit in down else "is cut off"
    headline = f"The node {culprit} {problem}. {evidence}"
    return Fault("fabric", headline, node=culprit, hint="A rerun avoids the node.", blames_node=True)
