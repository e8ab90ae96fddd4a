"""Identify what a session's servers load: their mounts, weights and programs. `--reuse` compares these identities."""

from __future__ import annotations

import os
from collections.abc import Iterable
from concurrent.futures import Future

from slurm_bench.common.faults import Fault
from slurm_bench.contract import agents, events
from slurm_bench.contract.identity import CLUSTER_ID, Dependencies, Identity, merge_identities
from slurm_bench.contract.prefetch import COMMIT
from slurm_bench.contract.processes import Checkout, Process
from slurm_bench.node.identity import dependencies
from slurm_bench.node.supervisor.allocation import Allocation
from slurm_bench.node.supervisor.nodes.agents import Agents, all_done

_TIMEOUT_S = 30
"""How long servers that are ready wait for their identity. Parts that take longer are left unknown."""


def read_mounts(node_agents: Agents, processes: Iterable[Process], must_exist: bool) -> dict[str, Checkout]:
    """Return the state of each path that the processes mount.

    Raise a fault if the nodes hold different commits, or if a path is missing and `must_exist` is true. Call this
    before any container starts, because Docker would create an empty folder in place of a missing one.
    """
    mounts = dict.fromkeys((path, process.node) for process in processes for path in process.mounted)
    replies = [node_agents.ask(node, agents.ReadCheckout(os.path.expanduser(path))) for path, node in mounts]
    checkouts: dict[str, Checkout] = {}
    for (path, node), checkout in zip(mounts, node_agents.results(replies)):
        name = node_agents.names[node]
        if checkout is None and must_exist:
            hint = "Correct `mounts` in the recipe. The left side is a path on the nodes."
            raise Fault("bad_argument", f"{path} is to be mounted, and {name} has no such path.", node=name, hint=hint)
        if checkout and checkouts.setdefault(path, checkout).commit != checkout.commit:
            hint = "Put it on a file system that the nodes share."
            raise Fault("bad_argument", f"The nodes hold different commits in {path}.", node=name, hint=hint)
    return checkouts


class IdentityReading:
    """Reads the servers' identity. It starts when constructed, so that it overlaps with loading the weights."""

    def __init__(self, allocation: Allocation, planned: list[Dependencies]) -> None:
        self._allocation = allocation
        self._planned = planned
        self._cluster = allocation.agents.background(dependencies.cluster_name, not allocation.on_slurm, os.environ)
        self._early_replies = self._ask([group.before_start for group in planned])

    def _ask(self, planned: list[Dependencies]) -> list[Future[Identity]]:
        allocation = self._allocation
        cache, process_folder = str(allocation.cache), allocation.paths.process_folder
        return [
            allocation.agents.ask(node, agents.ReadIdentity(group, cache, str(process_folder(group.process))))
            for group in planned
            for node in group.nodes
        ]

    def finish(self) -> Identity:
        """Return the identity. Call this once the servers are up.

        A part that was not read in time makes the results unfit for reuse.
        """
        replies = [*self._early_replies, *self._ask([group.after_start for group in self._planned])]
        self._allocation.agents.until(lambda: all_done(replies) and self._cluster.done(), _TIMEOUT_S)
        identities = [future.result() for future in replies if future.done() and not future.exception()]
        cluster = self._cluster.result() if self._cluster.done() else None
        identity = merge_identities([*identities, Identity({CLUSTER_ID: cluster})])
        models = [model for group in self._planned for model in group.models if model.follows_main]
        commits = {model.weights.repository: identity.parts.get(model.name) or "" for model in models}
        if loaded := {name: commit for name, commit in commits.items() if COMMIT.fullmatch(commit)}:
            self._allocation.event(events.Revisions(loaded))
        return identity


def revision_warnings(planned: list[Dependencies], identity: Identity | None) -> list[str]:
    """Return a warning for each model that was loaded at another commit than the run has pinned."""
    loaded = identity.parts if identity else {}
    models = {model.name: model for group in planned for model in group.models if model.expected}
    return [
        f"{model.weights.repository} was loaded at {loaded[name]}, and this run is pinned to {model.expected}. "
        "To hold it still with this engine, name a folder for it under `models` in the cluster file."
        for name, model in models.items()
        if loaded.get(name) not in (None, model.expected)
    ]
