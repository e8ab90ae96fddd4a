"""`with-package exactly|if-missing REQUIREMENT WITHOUT CACHE FOLDER COMMAND...`: for a Python that may lack a package.

It runs under that Python, in the engine's container if there is one. The package, and only what the Python lacks of
its requirements, is installed once into the cache, and comes first on PYTHONPATH.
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

from slurm_bench.common import files, locks, shell
from slurm_bench.contract.environment import PACKAGE_MARK
from slurm_bench.contract.ids import digest_of
from slurm_bench.contract.processes import PACKAGE_RECORD, Tool

PIP_INSTALL = ("install", "--quiet", "--disable-pip-version-check", "--retries", "1", "--timeout", "10")


def required_by(tool: Tool, folder: Path) -> list[str]:
    """What the package in `folder` asks for, but for its extras and what the tool does without."""
    (package,) = metadata.distributions(name=tool.name, path=[str(folder)])
    plain = [line for line in package.requires or () if "extra ==" not in line]
    return [line for line in plain if re.split(r"[^\w.-]", line)[0] not in tool.without.split()]


def _pip(tool: Tool, *arguments: str) -> None:
    env = {**os.environ, "PIP_BREAK_SYSTEM_PACKAGES": "1"}  # Nothing of the system's is touched.
    done = shell.run([sys.executable, "-m", "pip", *PIP_INSTALL, *arguments], 1800, env=env)
    if done.code:
        sys.exit(f"{PACKAGE_MARK} {tool.requirement}: {done.complaint[-400:]}")


def _install(tool: Tool, target: Path) -> None:
    into = ("--no-deps", "--no-warn-script-location", "--upgrade", "--target", str(target))
    _pip(tool, *into, tool.requirement)
    report = target / "lacking.json"
    _pip(tool, "--dry-run", "--report", str(report), *required_by(tool, target))
    found = (entry["metadata"] for entry in json.loads(report.read_bytes())["install"])
    lacking = [f"{about['name']}=={about['version']}" for about in found]
    if lacking:
        # pip would replace a folder that two packages share, so they come in one call.
        _pip(tool, *into, tool.requirement, *lacking)
    print(f"slurm-bench: installed {', '.join([tool.requirement, *lacking])}", flush=True)


def _in_cache(tool: Tool, cache: Path) -> Path:
    present = sorted({f"{one.metadata['Name']} {one.version}" for one in metadata.distributions()})
    python = digest_of([sys.version, platform.machine(), present])[:16]
    target = files.make_folder(cache / "packages") / f"{tool.name}-{tool.version}-{python}"
    with locks.locked(target.with_name(f"{target.name}.lock")):
        if target.exists():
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


def _own_version(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


def main(argv: list[str]) -> int:
    when, requirement, without, cache, folder, *command = argv
    tool = Tool(requirement.partition("==")[0], requirement, pinned=when == "exactly", without=without)
    version = _own_version(tool.name)
    if not version or (tool.pinned and version != tool.version):
        version, paths = tool.version, (str(_in_cache(tool, Path(cache))), os.environ.get("PYTHONPATH"))
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    if os.environ.get("SLURM_PROCID", "0") == "0":
        files.write_json(Path(folder, PACKAGE_RECORD), {tool.name: version})
    try:
        os.execvp(command[0], command)
    except OSError as error:
        print(f"{command[0]}: not found ({error.strerror})", file=sys.stderr)
        return 127
