"""Give enroot or Apptainer the folders and the memory limit that the import of an image needs."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

from slurm_bench.common import mounts, shell

_ENOUGH_BYTES = 100 * 10**9
"""Room for the unpacked layers of the largest engine images."""
_LOCAL_FILE_SYSTEMS = ("ext4", "xfs", "btrfs", "zfs", "tmpfs")
"""The file systems that can hold the whiteouts of an image's layers. NFS, Lustre and overlayfs cannot."""
_MEMORY_OPTION = "-mem 1G"
"""By default mksquashfs takes a quarter of the machine's memory, whatever the job's limit is."""
_ENROOT_CONFIGS = (Path("/etc/enroot"), Path("/usr/local/etc/enroot"))
"""Where enroot's configuration is, if it was installed as a package or from its source."""
_ENROOT_DEFAULT_OPTIONS = "-comp lzo -noD"


def _suitability(folder: str) -> tuple[bool, int, bool]:
    """Return a key that is highest for the best place to unpack an image. A tmpfs counts as the job's memory."""
    mount = mounts.find(folder)
    file_system = mount.file_system if mount else ""
    room = min(shutil.disk_usage(folder).free, _ENOUGH_BYTES)
    return file_system in _LOCAL_FILE_SYSTEMS, room, file_system != "tmpfs"


def _enroot_squash_options(env: Mapping[str, str]) -> str | None:
    """Return the site's options for mksquashfs, which a variable would replace, or None if only a shell can tell them.

    Before 4.0, enroot has no `info`, so its configuration is read here.
    """
    settings = [
        shell.run(["enroot", "info"], env=dict(env)).out,
        f"ENROOT_SQUASH_OPTIONS={env.get('ENROOT_SQUASH_OPTIONS', '')}",
    ]
    for folder in _ENROOT_CONFIGS:
        for file in (folder / "enroot.conf", *sorted(folder.glob("enroot.conf.d/*.conf"))):
            with contextlib.suppress(OSError):
                settings.append(file.read_text())
    match = re.search(r"(?m)^\s*ENROOT_SQUASH_OPTIONS[ \t=]+([^#\s=][^#\n]*)", "\n".join(settings))
    options = match[1].strip().strip("\"'") if match else _ENROOT_DEFAULT_OPTIONS
    return options if re.fullmatch(r"[\w\s.,%-]*", options) else None


def _with_memory_limit(options: str) -> str:
    return options if "-mem" in options else f"{options} {_MEMORY_OPTION}".strip()


@contextlib.contextmanager
def prepared(program: str, base_env: Mapping[str, str]) -> Iterator[dict[str, str]]:
    """Yield the environment for one import by `program`, with a private temporary folder that is removed afterwards."""
    candidates = (base_env.get("TMPDIR", ""), "/tmp", "/var/tmp")
    parent = max((path for path in candidates if os.access(path, os.W_OK)), key=_suitability, default=None)
    folder = tempfile.mkdtemp(prefix="slurm-bench-import-", dir=parent)
    try:
        env = {**base_env, "TMPDIR": folder}
        if program == "enroot":
            env["XDG_RUNTIME_DIR"] = folder  # Without it, the stock configuration needs /run/enroot.
            if (options := _enroot_squash_options(env)) is not None:
                env["ENROOT_SQUASH_OPTIONS"] = _with_memory_limit(options)
        else:
            env["APPTAINER_MKSQUASHFS_ARGS"] = _with_memory_limit(env.get("APPTAINER_MKSQUASHFS_ARGS", ""))
        yield env
    finally:
        shutil.rmtree(folder, ignore_errors=True)
