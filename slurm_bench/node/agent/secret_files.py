"""A recipe's file that holds a secret lives in the node's memory, and the run directory only links to it."""

from __future__ import annotations

import os
from pathlib import Path

from slurm_bench.common.faults import Fault
from slurm_bench.contract import agents, secret_references
from slurm_bench.node.agent.family import Family


def write(family: Family, request: agents.WriteSecretFile) -> None:
    path = Path(request.path)
    if not family.make_folder(str(path.parent)):
        hint = f"Check that {path.parent.parent} is writable on the node."
        raise Fault("unknown", f"The private folder {path.parent} cannot be made for a file with a secret.", hint=hint)
    path.write_bytes(os.fsencode(secret_references.fill(request.text, os.environ)))
