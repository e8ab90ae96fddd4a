"""Read kernel times from the CSV trace of rocprofv3. One file holds one process."""

import csv
from pathlib import Path

from slurm_bench.contract.profiling import RankProfile
from slurm_bench.node.profiling.totals import Totals


def read(path: Path) -> list[RankProfile]:
    """Return the kernel totals of the file's one rank, or an empty list if the trace has no kernel."""
    kernels = Totals()
    with path.open(encoding="utf-8", errors="replace", newline="") as file:
        for row in csv.DictReader(file):
            kernels.add(row["Kernel_Name"], (int(row["End_Timestamp"]) - int(row["Start_Timestamp"])) / 1000)
    return [kernels.as_rank()] if kernels else []
