"""Reduce a worker's traces on the node that wrote them, several at a time, as its GPUs are waiting."""

from __future__ import annotations

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from slurm_bench.common import shell
from slurm_bench.common.faults import Fault
from slurm_bench.contract import agents, wire
from slurm_bench.contract.profiling import RankProfile

_AT_ONCE = 8


def traces_in(request: agents.FindTraces) -> list[str]:
    return sorted(map(str, Path(request.folder).glob(request.pattern)))


def reduce(request: agents.ReduceTraces) -> list[RankProfile]:
    def ranks_of(path: str) -> list[RankProfile]:
        done = shell.run(shell.own_program("reduce", request.kind, path), None)
        if done.code:
            raise Fault("profile", f"{Path(path).name} cannot be read: {''.join(done.err.splitlines()[-1:])}")
        return wire.decode(list[RankProfile], json.loads(done.out))

    with ThreadPoolExecutor(_AT_ONCE) as pool:
        return [rank for ranks in pool.map(ranks_of, request.paths) for rank in ranks]
