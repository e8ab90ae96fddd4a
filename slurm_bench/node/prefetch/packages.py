"""`with-package exactly|if-missing REQUIREMENT WITHOUT CACHE FOLDER COMMAND...` runs a command that needs a package.

This runs under the command's Python, in the engine's container if there is one. If that Python lacks the package, or
with `exactly` has another version, the package is installed once into CACHE and put first on PYTHONPATH. Only the
dependencies that the Python lacks are installed with it, except those in WITHOUT. The version is recorded in FOLDER.
"""

from __future__ import annotations

import json
import os
import platform
import re
import shutil
import sys
import tempfile
from importlib import metadata
from pathlib import Path

from slurm_bench.common import cache_usage, files, locks, shell
from slurm_bench.contract.environment import PACKAGE_MARK
from slurm_bench.contract.ids import digest_of
from slurm_bench.contract.processes import PACKAGE_RECORD, Tool

PIP_INSTALL = ("install", "--quiet", "--disable-pip-version-check", "--retries", "1", "--timeout", "10")


def requirements(tool: Tool, folder: Path) -> list[str]:
    """Return the requirements of the package in `folder`, except its extras and those in `tool.without`."""
    (package,) = metadata.distributions(name=tool.name, path=[str(folder)])
    plain = [line for line in package.requires or () if "extra ==" not in line]
    return [line for line in plain if re.split(r"[^\w.-]", line)[0] not in tool.without.split()]


def _pip(tool: Tool, *arguments: str) -> None:
    env = {**os.environ, "PIP_BREAK_SYSTEM_PACKAGES": "1"}  # No system package is modified.
    done = shell.run([sys.executable, "-m", "pip", *PIP_INSTALL, *arguments], 1800, env=env)
    if done.code:
        sys.exit(f"{PACKAGE_MARK} {tool.requirement}: {done.error_summary[-400:]}")


def _install(tool: Tool, target: Path) -> None:
    """Install the package into `target`, together with the dependencies that this Python lacks."""
    target_options = ("--no-deps", "--no-warn-script-location", "--upgrade", "--target", str(target))
    _pip(tool, *target_options, tool.requirement)
    report = target / "lacking.json"
    _pip(tool, "--dry-run", "--report", str(report), *requirements(tool, target))
    entries = json.loads(report.read_bytes())["install"]
    lacking = [f"{entry['metadata']['name']}=={entry['metadata']['version']}" for entry in entries]
    if lacking:
        # All are installed in one call, because a second call would replace a folder that two packages share.
        _pip(tool, *target_options, tool.requirement, *lacking)
    print(f"slurm-bench: installed {', '.join([tool.requirement, *lacking])}", flush=True)


def _ensure_cached(tool: Tool, cache: Path) -> Path:
    """Return the cache folder that holds the package for this Python environment, after installing it if needed."""
    installed = sorted({f"{package.metadata['Name']} {package.version}" for package in metadata.distributions()})
    env_digest = digest_of([sys.version, platform.machine(), installed])[:16]
    target = files.make_folder(cache / "packages") / f"{tool.name}-{tool.version}-{env_digest}"
    with locks.locked(target.with_name(f"{target.name}.lock")):
        if target.exists():
            cache_usage.record_use(target, cache)
            return target
        partial = Path(tempfile.mkdtemp(prefix=".partial-", dir=target.parent))
        try:
            _install(tool, partial)
            partial.chmod(0o755)
            if not target.exists():  # A lock may not hold across nodes.
                partial.rename(target)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
    return target


def _installed_version(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


def main(argv: list[str]) -> int:
    when, requirement, without, cache, folder, *command = argv
    tool = Tool(requirement.partition("==")[0], requirement, pinned=when == "exactly", without=without)
    version = _installed_version(tool.name)
    if not version or (tool.pinned and version != tool.version):
        version, paths = tool.version, (str(_ensure_cached(tool, Path(cache))), os.environ.get("PYTHONPATH"))
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    if os.environ.get("SLURM_PROCID", "0") == "0":
        files.write_json(Path(folder, PACKAGE_RECORD), {tool.name: version})
    try:
        os.execvp(command[0], command)
    except OSError as error:
        print(f"{command[0]}: not found ({error.strerror})", file=sys.stderr)
        return 127
