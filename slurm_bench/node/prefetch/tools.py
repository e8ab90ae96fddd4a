"""Find a tool, such as a router or a client, or install it once into the cluster's cache."""

from __future__ import annotations

import platform
import re
import shutil
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

from slurm_bench.common import cache_usage, files, locks, shell
from slurm_bench.contract import secret_references
from slurm_bench.contract.processes import FoundTool, Tool, ToolSearch


class ToolError(Exception):
    """A tool was not found and could not be installed."""

    def __init__(self, problem: str, fix: str = "") -> None:
        super().__init__(f"{problem}\n  {fix}" if fix else problem)
        self.problem = problem
        self.fix = fix


class ForeignTool(ToolError):
    """The tool is not in the cache, and cannot be installed here because the nodes have another CPU architecture."""


def _version_key(version: str) -> list[int]:
    return [int(part) for part in re.findall(r"\d+", version)[:3]]


def _installed_version(program: Path, package: str, env: Mapping[str, str]) -> str | None:
    """Return the version of `package` in the Python environment that `program` belongs to, if it is installed there."""
    linked = program if program.name == "python3" else program.resolve()
    for folder in dict.fromkeys((program.parent, linked.parent)):
        for info in folder.parent.glob(f"lib*/python*/*-packages/{package.replace('-', '_')}-*.dist-info"):
            return info.name.partition("-")[2].removesuffix(".dist-info")
    if program.name == "python3" and str(program) == shutil.which("python3", path=env.get("PATH")):
        script = "import sys, importlib.metadata as m; print(m.version(sys.argv[1]))"
        return shell.run([str(program), "-c", script, package], env=dict(env)).out.strip() or None
    return None


def _choose_python(tool: Tool, env: Mapping[str, str]) -> str:
    """Return a Python interpreter that the tool supports. Raise `ToolError` if there is none."""
    versions = (tool.pythons or "").split()
    if not versions or "{}.{}".format(*sys.version_info) in versions:
        return sys.executable
    for version in versions:
        if found := shutil.which(f"python{version}", path=env.get("PATH")):
            return found
    raise ToolError(f"it needs Python {versions[-1]} to {versions[0]}, and PATH has none")


def _pip_install(tool: Tool, target: Path, pip: list[str], env: Mapping[str, str]) -> None:
    """Install the tool into the virtual environment `target`, leaving out the dependencies in `tool.without`."""
    from slurm_bench.node.prefetch import packages  # Deferred: every poll would import importlib.metadata.

    def install(*arguments: str) -> None:
        done = shell.run([*pip, *packages.PIP_INSTALL, *arguments], 900, env=dict(env))
        if done.code:
            raise ToolError(done.error_summary[-300:])

    if not tool.without:
        return install(tool.requirement)
    install("--no-deps", tool.requirement)
    install("--no-warn-conflicts", *packages.requirements(tool, next(target.glob("lib/python*/site-packages"))))


def _install(tool: Tool, target: Path, env: Mapping[str, str]) -> None:
    """Create a virtual environment with the tool at `target`, unless another process has done so."""
    base = _choose_python(tool, env)
    files.make_folder(target.parent)
    with locks.locked(target.with_name(target.name + ".lock")):
        if (target / "installed").exists():
            return
        shutil.rmtree(target, ignore_errors=True)
        python = str(target / "bin" / "python3")
        pip = [python, "-m", "pip"]
        if shell.run([base, "-m", "venv", str(target)], 120).code:  # Debian's Python lacks ensurepip.
            shell.run([base, "-m", "venv", "--clear", "--without-pip", str(target)], 120)
            pip = [base, "-m", "pip", "--python", python]
        try:
            _pip_install(tool, target, pip, env)
        except ToolError:
            shutil.rmtree(target, ignore_errors=True)
            raise
        (target / "installed").touch(0o644)


def _find_configured(tool: Tool, configured: str, env: Mapping[str, str]) -> FoundTool:
    """Return the program that the cluster file's `programs` names for the tool."""
    path = shutil.which(str(Path(configured).expanduser()), path=env.get("PATH"))
    if not path:
        raise ToolError(
            f"The cluster file's `programs` has {configured} for {tool.name}, and no such program is there.",
            "Correct the path, or remove the entry.",
        )
    return FoundTool(path, _installed_version(Path(path), tool.name, env))


def _find_on_path(search: ToolSearch, env: Mapping[str, str]) -> Iterator[FoundTool]:
    """Yield every installation of the tool on PATH, in order."""
    runs_as_module = search.program == "python3" and search.tool.name != search.program
    for folder in filter(None, env.get("PATH", "").split(":")):
        if path := shutil.which(search.program, path=folder):
            version = _installed_version(Path(path), search.tool.name, env)
            if version or not runs_as_module:  # Skip a Python that does not have the package.
                yield FoundTool(path, version)


def _meets_minimum(found: FoundTool, tool: Tool) -> bool:
    return _version_key(found.version or "") >= _version_key(tool.minimum)


def _is_foreign(search: ToolSearch) -> bool:
    """Return whether the nodes have another CPU architecture than this machine."""
    return search.machine not in (None, platform.machine())


def _find_in_cache(search: ToolSearch, cache: str, env: Mapping[str, str]) -> FoundTool:
    """Return the tool from the cache, after installing it there if that is needed and allowed."""
    tool = search.tool
    target = Path(cache, "tools", f"{tool.name}-{tool.version}-{search.machine or platform.machine()}")
    if not (target / "installed").exists():
        if _is_foreign(search):
            raise ForeignTool(f"{tool.name} is not yet installed for the nodes, which are {search.machine}.")
        if not search.install:
            raise ToolError("it is not installed here")
        _install(tool, target, env)
    cache_usage.record_use(target, Path(cache))
    return FoundTool(str(target / "bin" / search.program), tool.version)


def find(search: ToolSearch, cache: str, base_env: Mapping[str, str]) -> FoundTool:
    """Return the tool from the cluster file's `programs`, from PATH or from the cache, in that order of preference.

    `base_env` is this machine's environment, to which the search's variables are added. Raise `ToolError` on failure.
    """
    tool = search.tool
    env = {**base_env, **secret_references.fill_variables(search.env, base_env)}
    if tool.path:
        return _find_configured(tool, tool.path, env)
    if _is_foreign(search):
        return _find_in_cache(search, cache, env)
    other_versions = []
    for found in _find_on_path(search, env):
        if found.version in (None, tool.version) or (not tool.pinned and _meets_minimum(found, tool)):
            return found
        other_versions.append(found)
    if not tool.version:
        raise ToolError(
            f"{tool.name} was not found, and it cannot be installed for you.",
            "Put it on PATH, give it an image, or name its path under `programs` in the cluster file.",
        )
    try:
        return _find_in_cache(search, cache, env)
    except (ToolError, OSError) as error:
        if usable := [other for other in other_versions if tool.any_version and _meets_minimum(other, tool)]:
            return usable[0]
        path_note = f" (PATH has {other_versions[0].version})" if other_versions else ""
        raise ToolError(
            f"{tool.name} {tool.version} is not on PATH{path_note}, and could not be installed: {error}",
            "Install it, give it an image, or name its path under `programs` in the cluster file.",
        ) from None
