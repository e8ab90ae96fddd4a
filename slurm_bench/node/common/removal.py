"""Delete what a run has written. Its folder may have been the user's before, with files that are not the run's."""

from __future__ import annotations

import shutil
from pathlib import Path

from slurm_bench.contract.paths import MANIFEST

_FOLDERS = ("jobs", "points", "code", "inputs", "reruns")
_FILES = (
    "report.html",
    "report.md",
    "report-chart-[0-9]*.png",
    "stop-[0-9]*",
    "simulated-fault",
    ".lock",
    ".submit.lock",
    ".home",
    ".queue-*",
    ".slurm-bench-*",
)


def remove_run(root: Path) -> None:
    """The manifest goes last, so that a removal that fails can be repeated."""
    for name in _FOLDERS:
        if (root / name).exists():
            shutil.rmtree(root / name)
    for pattern in (*_FILES, MANIFEST):
        for path in filter(Path.is_file, root.glob(pattern)):
            path.unlink()
    if not any(root.iterdir()):
        root.rmdir()
