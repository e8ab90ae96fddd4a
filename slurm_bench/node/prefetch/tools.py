"""Find a router or a client, or install it once into the cluster's cache."""

from __future__ import annotations

import platform
import re
import shutil
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

from slurm_bench.common import files, locks, shell
from slurm_bench.contract import secret_references
from slurm_bench.contract.processes import FoundTool, Tool, ToolSearch


class ToolError(Exception):
    def __init__(self, problem: str, fix: str = "") -> None:
        super().__init__(f"{problem}\n  {fix}" if fix else problem)
        self.problem = problem
        self.fix = fix


class ForeignTool(ToolError):
    """It is for another architecture than this machine's."""


def _key(version: str) -> list[int]:
    return [int(part) for part in re.findall(r"\d+", version)[:3]]


def _version(program: Path, package: str, env: Mapping[str, str]) -> str | None:
    """The package's version in the environment that `program` belongs to."""
    linked = program if program.name == "python3" else program.resolve()
    for folder in dict.fromkeys((program.parent, linked.parent)):
        for info in folder.parent.glob(f"lib*/python*/*-packages/{package.replace('-', '_')}-*.dist-info"):
            return info.name.partition("-")[2].removesuffix(".dist-info")
    if program.name == "python3" and str(program) == shutil.which("python3", path=env.get("PATH")):
        ask = "import sys, importlib.metadata as m; print(m.version(sys.argv[1]))"
        return shell.run([str(program), "-c", ask, package], env=dict(env)).out.strip() or None
    return None


def _python_for(tool: Tool, env: Mapping[str, str]) -> str:
    versions = (tool.pythons or "").split()
    if not versions or "{}.{}".format(*sys.version_info) in versions:
        return sys.executable
    for version in versions:
        if found := shutil.which(f"python{version}", path=env.get("PATH")):
            return found
    raise ToolError(f"it needs Python {versions[-1]} to {versions[0]}, and PATH has none")


def _fill(tool: Tool, target: Path, pip: list[str], env: Mapping[str, str]) -> None:
    from slurm_bench.node.prefetch import packages  # Every poll would pay for importing importlib.metadata.

    def install(*arguments: str) -> None:
        done = shell.run([*pip, *packages.PIP_INSTALL, *arguments], 900, env=dict(env))
        if done.code:
            raise ToolError(done.complaint[-300:])

    if not tool.without:
        return install(tool.requirement)
    install("--no-deps", tool.requirement)
    install("--no-warn-conflicts", *packages.required_by(tool, next(target.glob("lib/python*/site-packages"))))


def _install(tool: Tool, target: Path, env: Mapping[str, str]) -> None:
    base = _python_for(tool, env)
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
            _fill(tool, target, pip, env)
        except ToolError:
            shutil.rmtree(target, ignore_errors=True)
            raise
        (target / "installed").touch(0o644)


def _named(tool: Tool, named: str, env: Mapping[str, str]) -> FoundTool:
    """The program that the cluster file names."""
    path = shutil.which(str(Path(named).expanduser()), path=env.get("PATH"))
    if not path:
        raise ToolError(
            f"The cluster file's `programs` has {named} for {tool.name}, and no such program is there.",
            "Correct the path, or remove the entry.",
        )
    return FoundTool(path, _version(Path(path), tool.name, env))


def _on_path(search: ToolSearch, env: Mapping[str, str]) -> Iterator[FoundTool]:
    runs_as_module = search.program == "python3" and search.tool.name != search.program
    for folder in filter(None, env.get("PATH", "").split(":")):
        if path := shutil.which(search.program, path=folder):
            version = _version(Path(path), search.tool.name, env)
            if version or not runs_as_module:  # Else it is a Python without the package.
                yield FoundTool(path, version)


def _is_recent(found: FoundTool, tool: Tool) -> bool:
    return _key(found.version or "") >= _key(tool.minimum)


def _is_foreign(search: ToolSearch) -> bool:
    return search.machine not in (None, platform.machine())


def _in_cache(search: ToolSearch, cache: str, env: Mapping[str, str]) -> FoundTool:
    tool = search.tool
    target = Path(cache, "tools", f"{tool.name}-{tool.version}-{search.machine or platform.machine()}")
    if not (target / "installed").exists():
        if _is_foreign(search):
            raise ForeignTool(f"{tool.name} is not yet installed for the nodes, which are {search.machine}.")
        if not search.install:
            raise ToolError("it is not installed here")
        _install(tool, target, env)
    return FoundTool(str(target / "bin" / search.program), tool.version)


def find(search: ToolSearch, cache: str, base_env: Mapping[str, str]) -> FoundTool:
    tool = search.tool
    env = {**base_env, **secret_references.filled(search.env, base_env)}
    if tool.path:
        return _named(tool, tool.path, env)
    if _is_foreign(search):
        return _in_cache(search, cache, env)
    others = []
    for found in _on_path(search, env):
        if found.version in (None, tool.version) or (not tool.pinned and _is_recent(found, tool)):
            return found
        others.append(found)
    if not tool.version:
        raise ToolError(
            f"{tool.name} was not found, and it cannot be installed for you.",
            "Put it on PATH, give it an image, or name its path under `programs` in the cluster file.",
        )
    try:
        return _in_cache(search, cache, env)
    except (ToolError, OSError) as error:
        if usable := [other for other in others if tool.any_version and _is_recent(other, tool)]:
            return usable[0]
        has = f" (PATH has {others[0].version})" if others else ""
        raise ToolError(
            f"{tool.name} {tool.version} is not on PATH{has}, and could not be installed: {error}",
            "Install it, give it an image, or name its path under `programs` in the cluster file.",
        ) from None
