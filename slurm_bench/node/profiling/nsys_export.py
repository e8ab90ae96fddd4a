"""Read kernel times from the SQLite export of Nsight Systems. One file holds every rank of a node."""

from __future__ import annotations

import contextlib
import gzip
import json
import sqlite3
from collections import defaultdict
from pathlib import Path

from slurm_bench.contract.profiling import RankProfile
from slurm_bench.node.profiling.totals import Totals

_TABLE = "CUPTI_ACTIVITY_KIND_KERNEL"
_KERNELS_QUERY = f"""
    SELECT globalPid, streamId, value, start, "end" FROM {_TABLE} JOIN StringIds ON StringIds.id = demangledName
"""


def read(path: Path) -> list[RankProfile]:
    """Return the kernel totals of each rank, and write the kernels beside the export in Chrome's trace format.

    The second file is for Perfetto, which reads neither the export nor the Nsight report.
    """
    ranks: defaultdict[int, Totals] = defaultdict(Totals)
    with contextlib.closing(sqlite3.connect(f"{path.absolute().as_uri()}?immutable=1", uri=True)) as export:
        if not export.execute("SELECT 1 FROM sqlite_master WHERE name = ?", [_TABLE]).fetchone():
            return []
        with gzip.open(path.with_name("kernels.trace.json.gz"), "wt", compresslevel=1) as chrome_trace:
            chrome_trace.write('{"traceEvents": [')
            for number, (process, stream, name, start_ns, end_ns) in enumerate(export.execute(_KERNELS_QUERY)):
                microseconds = (end_ns - start_ns) / 1000
                ranks[process].add(name, microseconds)
                span = {"pid": process >> 24 & 0xFFFFFF, "tid": stream, "ts": start_ns / 1000, "dur": microseconds}
                separator = "," if number else ""
                chrome_trace.write(separator + json.dumps({"ph": "X", "cat": "kernel", "name": name, **span}))
            chrome_trace.write("]}")
    return [totals.as_rank() for totals in ranks.values()]
