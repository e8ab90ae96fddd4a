"""Find a router or a client, or install it once into the cluster's cache."""

from __future__ import annotations

import platform
import re
import shutil
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from . import files, shell


class ToolError(Exception):
    pass


def _key(version: str) -> list[int]:
    return [int(part) for part in re.findall(r"\d+", version)[:3]]


def _version(program: Path, package: str, env: Mapping[str, str]) -> str | None:
    """The package's version in the environment that `program` belongs to."""
    for folder in dict.fromkeys(
        (program.parent, program.resolve().parent if program.name != "python3" else program.parent)
    ):
        for info in folder.parent.glob(f"lib*/python*/*-packages/{package.replace('-', '_')}-*.dist-info"):
            return info.name.partition("-")[2].removesuffix(".dist-info")
    if program.name == "python3" and str(program) == shutil.which("python3", path=env.get("PATH")):
        ask = "import sys, importlib.metadata as m; print(m.version(sys.argv[1]))"
        return shell.run([str(program), "-c", ask, package], env=dict(env)).out.strip() or None
    return None


def _install(requirement: str, target: Path, env: Mapping[str, str]) -> None:
    files.make_folder(target.parent)
    with files.locked(target.with_name(target.name + ".lock")):
        if (target / "installed").exists():
            return
        shutil.rmtree(target, ignore_errors=True)
        python = str(target / "bin" / "python3")
        pip = [python, "-m", "pip"]
        if shell.run([sys.executable, "-m", "venv", str(target)], 120).code:  # Debian's Python lacks ensurepip.
            shell.run([sys.executable, "-m", "venv", "--clear", "--without-pip", str(target)], 120)
            pip = [sys.executable, "-m", "pip", "--python", python]
        options = ["--quiet", "--disable-pip-version-check", "--retries", "1", "--timeout", "10"]
        done = shell.run([*pip, "install", *options, requirement], 900, env=dict(env))
        if done.code:
            shutil.rmtree(target, ignore_errors=True)
            raise ToolError(done.complaint[-300:])
        (target / "installed").touch(0o644)


def _named(tool: dict[str, Any], env: Mapping[str, str]) -> dict[str, Any]:
    """The program that the cluster file names."""
    path = shutil.which(str(Path(tool["path"]).expanduser()), path=env.get("PATH"))
    if not path:
        raise ToolError(
            f"The cluster file's `programs` has {tool['path']} for {tool['name']}, and no such program is there.\n"
            "  Correct the path, or remove the entry."
        )
    return {"path": path, "version": _version(Path(path), tool["name"], env)}


def find(
    tool: dict[str, Any], program: str, env: Mapping[str, str], cache: str, install: bool, any_version: bool
) -> dict[str, Any]:
    """The `path` to run as `program`, and its `version`. `any_version` takes another one as a last resort."""
    if tool["path"]:
        return _named(tool, env)
    wanted = tool["requirement"].partition("==")[2]
    runs_as_module = program == "python3" and tool["name"] != program
    others = []
    for folder in filter(None, env.get("PATH", "").split(":")):
        if not (found := shutil.which(program, path=folder)):
            continue
        version = _version(Path(found), tool["name"], env)
        if version is None and runs_as_module:  # A Python without the package.
            continue
        if version is None or version == wanted or (not tool["pinned"] and _key(version) >= _key(tool["minimum"])):
            return {"path": found, "version": version}
        others.append({"path": found, "version": version})
    if not wanted:
        raise ToolError(
            f"{tool['name']} was not found, and it cannot be installed for you.\n"
            "  Put it on PATH, give the client an image, or name its path under `programs` in the cluster file."
        )
    target = Path(cache, "tools", f"{tool['name']}-{wanted}-{platform.machine()}")
    usable = [other for other in others if any_version and _key(other["version"]) >= _key(tool["minimum"])]
    try:
        if not (target / "installed").exists():
            if not install:
                raise ToolError("it is not installed here")
            _install(tool["requirement"], target, env)
    except (ToolError, OSError) as error:
        if usable:
            return usable[0]
        has = f" (PATH has {others[0]['version']})" if others else ""
        raise ToolError(
            f"{tool['name']} {wanted} is not on PATH{has}, and could not be installed: {error}\n"
            f"  Install it, give it an image, or name its path under `programs` in the cluster file."
        ) from None
    return {"path": str(target / "bin" / program), "version": wanted}
