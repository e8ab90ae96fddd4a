"""What a stage's workers have mounted."""

from __future__ import annotations

import os
from collections.abc import Iterable

from slurm_bench.common.faults import Fault
from slurm_bench.contract import agents
from slurm_bench.contract.processes import Checkout, Process
from slurm_bench.node.supervisor.nodes.agents import Agents


def read(team: Agents, processes: Iterable[Process], must_exist: bool) -> dict[str, Checkout]:
    """Before any container starts, as Docker would mount a new, empty folder in the place of a missing one."""
    wanted = dict.fromkeys((path, process.node) for process in processes for path in process.mounted)
    asked = [team.ask(node, agents.ReadCheckout(os.path.expanduser(path))) for path, node in wanted]
    found: dict[str, Checkout] = {}
    for (path, node), checkout in zip(wanted, team.results(asked)):
        name = team.names[node]
        if checkout is None and must_exist:
            hint = "Correct `mounts` in the recipe. The left side is a path on the nodes."
            raise Fault("bad_argument", f"{path} is to be mounted, and {name} has no such path.", node=name, hint=hint)
        if checkout and found.setdefault(path, checkout).commit != checkout.commit:
            hint = "Put it on a file system that the nodes share."
            raise Fault("bad_argument", f"The nodes hold different commits in {path}.", node=name, hint=hint)
    return found
