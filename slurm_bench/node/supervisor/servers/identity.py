"""Find out what a stage's servers load, while they start."""

from __future__ import annotations

import os
from concurrent.futures import Future

from slurm_bench.contract import agents, events
from slurm_bench.contract.identity import CLUSTER_ID, Dependencies, Identity, combined
from slurm_bench.contract.prefetch import COMMIT
from slurm_bench.node.identity import dependencies
from slurm_bench.node.supervisor.allocation import Allocation
from slurm_bench.node.supervisor.nodes.agents import all_done

_PATIENCE_S = 30
"""How long servers that are ready wait for their identity. After that it is left unknown."""


class IdentityReading:
    """Reading begins as this is made, so that it overlaps with the loading of the weights."""

    def __init__(self, allocation: Allocation, wanted: list[Dependencies]) -> None:
        self._allocation = allocation
        self._wanted = wanted
        self._cluster = allocation.agents.background(dependencies.cluster_name, not allocation.on_slurm, os.environ)
        self._asked = self._ask([one.before_start for one in wanted])

    def _ask(self, wanted: list[Dependencies]) -> list[Future[Identity]]:
        allocation = self._allocation
        cache, folder_of = str(allocation.cache), allocation.paths.files_of
        return [
            allocation.agents.ask(node, agents.ReadIdentity(one, cache, str(folder_of(one.process))))
            for one in wanted
            for node in one.nodes
        ]

    def finish(self) -> Identity:
        """Call this once the servers are ready. A part that was not read in time makes the result unfit for reuse."""
        asked = [*self._asked, *self._ask([one.after_start for one in self._wanted])]
        self._allocation.agents.until(lambda: all_done(asked) and self._cluster.done(), _PATIENCE_S)
        answers = [future.result() for future in asked if future.done() and not future.exception()]
        cluster = self._cluster.result() if self._cluster.done() else None
        found = combined([*answers, Identity({CLUSTER_ID: cluster})])
        models = [model for one in self._wanted for model in one.models if model.follows_main]
        commits = {model.weights.repository: found.parts.get(model.name) or "" for model in models}
        if loaded := {name: commit for name, commit in commits.items() if COMMIT.fullmatch(commit)}:
            self._allocation.event(events.Revisions(loaded))
        return found


def caveats(wanted: list[Dependencies], found: Identity | None) -> list[str]:
    """A warning for each model that was loaded at another commit than the one that the run has pinned."""
    loaded = found.parts if found else {}
    models = {model.name: model for one in wanted for model in one.models if model.expected}
    return [
        f"{model.weights.repository} was loaded at {loaded[name]}, and this run is pinned to {model.expected}. "
        "To hold it still with this engine, name a folder for it under `models` in the cluster file."
        for name, model in models.items()
        if loaded.get(name) not in (None, model.expected)
    ]
