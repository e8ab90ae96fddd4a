"""Identify a server that runs outside a container: its executables and scripts, and what its Python would import."""

from __future__ import annotations

import json
import os
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from slurm_bench.common import shell
from slurm_bench.node.identity import fingerprints

_SYSTEM_FOLDERS = ("/bin", "/sbin", "/usr/bin", "/usr/sbin")
_PYTHON = re.compile(r"python[\d.]*")
_IMPORT = re.compile(r"^\s*(?:from|import) +(\w+)", re.MULTILINE)
_WORD = re.compile(r"(>?) *([^\s\"'=;&|()<>]+)")
_SCRIPT_BYTES = 64 << 10
_PROBE = """
import glob, importlib.util, json, os, sys
from importlib import metadata
wanted, script_folders = json.loads(sys.argv[1])
sys.path[:] = [os.path.abspath(path) for path in sys.path if path]
records = [file for path in sys.path for file in glob.glob(glob.escape(path) + "/*.dist-info/RECORD")]
def is_ours(name):
    return name.startswith("slurm_bench")
records = [file for file in records if not is_ours(os.path.basename(os.path.dirname(file)))]
names, versions = set(wanted), []
for folder in map(os.path.dirname, records):
    package = metadata.Distribution.at(folder)
    name, _, version = os.path.basename(folder)[: -len(".dist-info")].partition("-")
    if name in wanted:
        versions.append(name + " " + version)
    if json.loads(package.read_text("direct_url.json") or "{}").get("dir_info", {}).get("editable"):
        names.update((package.read_text("top_level.txt") or name).split())
for path in filter(os.path.isabs, os.environ.get("PYTHONPATH", "").split(":")):
    for pattern in ("*.py", "*.so", "*/__init__.py"):
        for file in glob.glob(glob.escape(path) + "/" + pattern):
            names.add(os.path.relpath(file, path).split("/")[0].split(".")[0])
sys.path[:0] = script_folders
standard, code = os.path.dirname(os.__file__), []
for name in sorted(name for name in names if name.isidentifier() and name != "__main__" and not is_ours(name)):
    spec = importlib.util.find_spec(name)
    for place in (spec.submodule_search_locations or [spec.origin or ""]) if spec else []:
        if os.path.isabs(place) and os.path.exists(place) and ("-packages/" in place or not place.startswith(standard)):
            code.append(place)
print(json.dumps([list(sys.version_info[:2]), sorted(set(versions)), records, code]))
"""
"""Runs under the server's own Python, and imports none of its packages. It prints that Python's version, the versions
of the wanted packages, the install record of every package, and where the code lies that may have been edited in
place: the wanted packages, editable installs, and whatever is on PYTHONPATH. The standard library and slurm-bench are
left out.
"""


def _script(path: Path) -> str:
    """The start of a script's text, or nothing for a binary."""
    if not os.access(path, os.R_OK):
        return ""
    with path.open("rb") as file:
        start = file.read(_SCRIPT_BYTES)
    return start.decode(errors="replace") if start.startswith(b"#!") or path.suffix in (".py", ".sh") else ""


def _is_python_script(path: Path) -> bool:
    return path.suffix == ".py" or "python" in _script(path).partition("\n")[0]


def _programs_in(text: str, env: Mapping[str, str]) -> Iterator[Path]:
    """The executables and scripts that a command line or a shell script names, apart from files that it writes."""
    for is_written, word in _WORD.findall(text.replace("#!", " ")):
        if is_written or word.startswith("-"):
            continue
        path = word if "/" in word else shutil.which(word, path=env.get("PATH")) or ""
        if os.path.isabs(path) and os.path.isfile(path) and (os.access(path, os.X_OK) or word.endswith((".py", ".sh"))):
            yield Path(path)


def _is_interpreter(path: Path) -> bool:
    """A script of that name is something else, unless it is a shim of pyenv or its like."""
    return bool(_PYTHON.fullmatch(path.name)) and (path.parent.name == "shims" or not _script(path))


def _is_the_systems(path: Path) -> bool:
    """True for sh, env, mpirun and the like, whose builds may differ between the login node and the others."""
    return str(path.parent) in _SYSTEM_FOLDERS and not _is_python_script(path)


def _of_python(python: Path, packages: set[str], scripts: list[Path], env: Mapping[str, str]) -> tuple[list[str], str]:
    """The versions of these packages, and a fingerprint of the environment. Raises `OSError` if it cannot be read."""
    question = json.dumps([sorted(packages), [str(script.parent) for script in scripts]])
    done = shell.run([str(python), "-c", _PROBE, question], 60, env=dict(env), cwd="/")
    try:
        release, versions, records, code = json.loads(done.out.splitlines()[-1])
    except (IndexError, ValueError):
        raise OSError(f"{python} could not list its packages: {done.complaint}") from None
    edited = [fingerprints.of_path(Path(place)) for place in code]
    if None in edited:
        raise OSError(f"a package of {python} could not be read")
    return versions, fingerprints.short([release, sorted(fingerprints.states_of(map(Path, records))), edited])


def _check_paths(script: str, env: Mapping[str, str]) -> None:
    """Raises `OSError` if a shell script starts another by a path that is known only while it runs."""
    for line in script.splitlines():
        for is_written, word in _WORD.findall(line.partition("#")[0]):
            is_script = word.endswith((".py", ".sh")) or word.startswith("./")
            is_found = (
                os.path.exists(word)
                if os.path.isabs(word)
                else "/" not in word and shutil.which(word, path=env.get("PATH"))
            )
            if is_script and not is_written and not is_found:
                raise OSError(f"{word} cannot be found without running the script that names it")


def _followed(text: str, env: Mapping[str, str], found: dict[Path, str]) -> dict[Path, str]:
    """Add the programs that `text` starts to `found`, each with the text in which it names further programs."""
    for path in _programs_in(text, env):
        if path not in found:
            script = "" if _is_the_systems(path) else _script(path)
            if _is_python_script(path):
                script = script.partition("\n")[0]  # Only its first line names a program.
            else:
                _check_paths(script, env)
            found[path] = script
            _followed(found[path], env, found)
    return found


def _fingerprint(first: Path, command: list[str], packages: Iterable[str], env: Mapping[str, str]) -> str | None:
    started = _followed(" ".join(command), env, {})
    lines, named = [" ".join(command), *started.values()], [first, *started]
    named += [path.with_name("python3") for path in named if path.parent.name == "shims"]
    pythons = list(dict.fromkeys(filter(_is_interpreter, named)))
    own = [path for path in dict.fromkeys(named) if not _is_interpreter(path) and not _is_the_systems(path)]
    scripts = list(filter(_is_python_script, own))
    wanted = {*packages, *re.findall(r"-m +(\w+)", "\n".join(lines))}
    wanted.update(name for script in scripts for name in _IMPORT.findall(_script(script)))
    environments = [_of_python(python, wanted, scripts, env) for python in pythons]
    states = [fingerprints.of_path(path) for path in (own if own or pythons else [first])]
    if None in states:
        return None
    versions = sorted({version for found, _ in environments for version in found})
    return " ".join([*versions, fingerprints.short([states, sorted({digest for _, digest in environments})])])


def identify(command: list[str], packages: Iterable[str], env: Mapping[str, str]) -> str | None:
    """The versions of the server's packages and a fingerprint, or None if this machine cannot read the server."""
    first = shutil.which(command[0], path=env.get("PATH"))
    try:
        return _fingerprint(Path(first), command, packages, env) if first else None
    except OSError:
        return None
