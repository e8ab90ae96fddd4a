"""Notice another job's download, JIT build or installation in a shared cache. A server waits for it in silence."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Iterator
from pathlib import Path

from slurm_bench.contract.plan import SessionPlan
from slurm_bench.node.identity import setup_env

_BUILD_FOLDERS = ("*", "*/*", "*/cached_ops/*", "*/*/cached_ops", "*/*/cached_ops/*")
_RECENT_S = 720
"""How long a write counts. A build's log grows only file by file, and a killed job's lock lasts for 15 minutes."""


def are_written(session: SessionPlan, cache: Path) -> bool:
    """Return whether a file of some work that the session's servers may wait for has recently been written."""
    installations = cache / "packages", "*.lock.claim/*"
    for folder, pattern in {installations, *_downloads(session, cache), *_builds(session, cache)}:
        with contextlib.suppress(OSError):
            if any(time.time() - file.stat().st_mtime < _RECENT_S for file in folder.glob(pattern)):
                return True
    return False


def _downloads(session: SessionPlan, cache: Path) -> Iterator[tuple[Path, str]]:
    from slurm_bench.node.prefetch import hub  # A start that never pauses need not import urllib.

    for group in session.dependencies:
        for model in group.models:
            yield hub.Repository(model.weights.in_cache(cache), os.environ).folder, "blobs/*.incomplete"


def _builds(session: SessionPlan, cache: Path) -> Iterator[tuple[Path, str]]:
    """Yield where ninja logs FlashInfer's and PyTorch's builds. A container has its JIT cache to itself."""
    for process in session.servers:
        if process.is_worker and not process.image:
            env = {**os.environ, **setup_env.expand_folders(process.env, cache)}
            flashinfer = Path(env.get("FLASHINFER_WORKSPACE_BASE") or Path.home(), ".cache/flashinfer")
            extensions = Path(env.get("TORCH_EXTENSIONS_DIR") or Path.home() / ".cache/torch_extensions")
            for folder in (flashinfer, extensions):  # The depth differs by release, and `**` would list every cubin.
                yield from ((folder, f"{parents}/.ninja_log") for parents in _BUILD_FOLDERS)
