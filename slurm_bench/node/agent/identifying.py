"""Read, on this node, the identity of what a server loads."""

from __future__ import annotations

import os
from pathlib import Path

from slurm_bench.contract import agents
from slurm_bench.contract.identity import Identity
from slurm_bench.node.identity import dependencies, setup_env


def read(request: agents.ReadIdentity) -> Identity:
    wanted, cache = request.dependencies, Path(request.cache)
    own = setup_env.filled(wanted.env, cache)
    of_recipe = setup_env.exported(Path(request.folder)) if wanted.program and wanted.program.has_setup else {}
    changed = setup_env.changes(os.environ, own, of_recipe)
    env = setup_env.with_changes({**os.environ, **setup_env.at_login(os.environ), **own}, changed)
    parts = dependencies.Reader(cache, env, asks_the_hub=False).read(wanted)
    return Identity(parts, {wanted.process: changed} if changed else {})
