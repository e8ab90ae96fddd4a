"""Choose, check and record the files that commands such as `report` write into a run directory."""

import hashlib
import itertools
import os
from collections.abc import Mapping
from pathlib import Path

from slurm_bench.common.run_files import ledger
from slurm_bench.common.run_files.ownership import Ownership
from slurm_bench.contract.paths import MANIFEST
from slurm_bench.errors import InputError


def report_path(folder: Path, suffix: str) -> Path:
    """Return the path for a report: `report.SUFFIX`, or `report-2.SUFFIX` and so on if that name is taken by the user.

    A name is taken if the file, or a chart that would go with it, exists and is not as slurm-bench last wrote it.
    """
    ownership = Ownership(folder)

    def is_free(stem: str) -> bool:
        charts = folder.glob(f"{stem}-chart-[0-9]*.png") if suffix == "md" else ()
        paths = [folder / f"{stem}.{suffix}", *charts]
        return all(ownership.owns(path.name) for path in paths if os.path.lexists(path))

    stems = itertools.chain(["report"], (f"report-{number}" for number in itertools.count(2)))
    return folder / f"{next(filter(is_free, stems))}.{suffix}"


def refuse_to_overwrite_record(path: Path) -> None:
    """Raise `InputError` if a file that the user named for output is a run's manifest, result or log."""
    path = path.resolve()
    root = next((folder for folder in path.parents if os.path.exists(folder / MANIFEST)), None)
    if root is None:
        return
    ownership, name = Ownership(root), str(path.relative_to(root))
    is_a_report = path.parent == root and path.suffix in (".html", ".md", ".png")
    if not is_a_report and ownership.owns(name):
        raise InputError(f"{path} is one of the run's own records, and is not overwritten. Name another file.")


def record(folder: Path, contents: Mapping[Path, bytes]) -> None:
    """Record the checksums of files that are about to be written, so that a later report or `rm` knows them as ours."""
    ledger.add_checksums(folder, {path: hashlib.sha256(content).hexdigest() for path, content in contents.items()})
