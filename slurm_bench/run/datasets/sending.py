"""A large data set goes to the cluster once, into its cache, and each run there has a link to it."""

from __future__ import annotations

import base64
import logging
from pathlib import Path

from slurm_bench.cluster.connection import connect
from slurm_bench.contract import login
from slurm_bench.run.store.directory import RunDirectory
from slurm_bench.spec.cluster import ClusterSpec

log = logging.getLogger("slurm_bench")
_SMALL_BYTES = 1 << 20
"""Such a one travels with the submission, and costs no round trip."""
_PIECE_BYTES = 16 << 20


def send_large(run: RunDirectory, cluster: ClusterSpec, home: str) -> tuple[list[Path], dict[str, str]]:
    """Returns the small data sets, and the links to make to the others."""
    connection = connect(cluster)
    if connection.is_here(home, run.path):
        return [], {}
    every = sorted(run.paths.inputs.glob("[0-9a-f]" * 64 + ".jsonl"))
    large = [path for path in every if path.stat().st_size > _SMALL_BYTES]
    links = {str(path.relative_to(run.path)): _send(path, cluster) for path in large}
    return [path for path in every if path not in large], links


def _send(path: Path, cluster: ClusterSpec) -> str:
    """A transfer that was cut short goes on from where it stopped."""
    size = path.stat().st_size

    def upload(offset: int, piece: bytes) -> login.Uploaded:
        data = base64.b64encode(piece).decode()
        return connect(cluster).call(login.Upload(cluster.workdir, path.name, size, offset, data))

    held = upload(0, b"")
    if held.size < size:
        log.warning("Sending a data set to the cluster, once: %s MB.", f"{(size - held.size) / 1e6:,.0f}")
    with path.open("rb") as file:
        while held.size < size:
            file.seek(held.size)
            held = upload(held.size, file.read(_PIECE_BYTES))
    return held.path
