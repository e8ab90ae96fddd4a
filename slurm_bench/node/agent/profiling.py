"""Find a worker's profiler traces and reduce them to kernel totals, on the node that wrote them."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from slurm_bench.common import shell
from slurm_bench.common.faults import Fault
from slurm_bench.contract import agents, wire
from slurm_bench.contract.profiling import RankProfile

_PARALLEL_TRACES = 8
"""How many traces are reduced in parallel. The job's GPUs are idle meanwhile."""


def find_traces(request: agents.FindTraces) -> list[str]:
    return sorted(map(str, Path(request.folder).glob(request.pattern)))


def reduce_traces(request: agents.ReduceTraces) -> list[RankProfile]:
    """Return the profile of every rank in the traces. Raise a `Fault` if a trace cannot be read."""

    def reduce_file(path: str) -> list[RankProfile]:
        done = shell.run(shell.own_program("reduce", request.kind, path), None)
        if done.code:
            raise Fault("profile", f"{Path(path).name} cannot be read: {''.join(done.err.splitlines()[-1:])}")
        return wire.decode(list[RankProfile], json.loads(done.out))

    with ThreadPoolExecutor(_PARALLEL_TRACES) as pool:
        return [rank for ranks in pool.map(reduce_file, request.paths) for rank in ranks]
