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
"""A word of a shell command, in group 2. Group 1 is `>` if the word is the target of a redirection."""
_SCRIPT_BYTES = 64 << 10
"""How much of a script is searched for the programs and modules that it uses."""
_INSPECT_PYTHON = """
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
"""A program that runs under the server's Python, and imports none of its packages.

It prints that Python's version, the versions of the wanted packages, the install record of every package, and the paths
of code that may have been edited in place: the wanted packages, editable installs, and whatever is on PYTHONPATH. The
standard library and slurm-bench are left out.
"""


def _read_script(path: Path) -> str:
    """Return the start of a script's text, or an empty string for a binary or an unreadable file."""
    if not os.access(path, os.R_OK):
        return ""
    with path.open("rb") as file:
        start = file.read(_SCRIPT_BYTES)
    return start.decode(errors="replace") if start.startswith(b"#!") or path.suffix in (".py", ".sh") else ""


def _is_python_script(path: Path) -> bool:
    return path.suffix == ".py" or "python" in _read_script(path).partition("\n")[0]


def _programs_in(text: str, env: Mapping[str, str]) -> Iterator[Path]:
    """Yield the executables and scripts that a command line or a shell script names, except files that it writes."""
    for is_written, word in _WORD.findall(text.replace("#!", " ")):
        if is_written or word.startswith("-"):
            continue
        path = word if "/" in word else shutil.which(word, path=env.get("PATH")) or ""
        if os.path.isabs(path) and os.path.isfile(path) and (os.access(path, os.X_OK) or word.endswith((".py", ".sh"))):
            yield Path(path)


def _is_interpreter(path: Path) -> bool:
    """Return whether `path` is a Python interpreter. A script named python is one only if it is a pyenv-style shim."""
    return bool(_PYTHON.fullmatch(path.name)) and (path.parent.name == "shims" or not _read_script(path))


def _is_system_program(path: Path) -> bool:
    """Return whether `path` is a system program such as sh, env or mpirun, whose build may differ between nodes."""
    return str(path.parent) in _SYSTEM_FOLDERS and not _is_python_script(path)


def _inspect_env(python: Path, wanted: set[str], scripts: list[Path], env: Mapping[str, str]) -> tuple[list[str], str]:
    """Return the versions of the `wanted` packages, and a fingerprint of the Python environment.

    The folders of `scripts` are searched for the packages too. Raise `OSError` if the environment cannot be read.
    """
    arguments = json.dumps([sorted(wanted), [str(script.parent) for script in scripts]])
    done = shell.run([str(python), "-c", _INSPECT_PYTHON, arguments], 60, env=dict(env), cwd="/")
    try:
        release, versions, records, code = json.loads(done.out.splitlines()[-1])
    except (IndexError, ValueError):
        raise OSError(f"{python} could not list its packages: {done.error_summary}") from None
    edited = [fingerprints.fingerprint_path(Path(path)) for path in code]
    if None in edited:
        raise OSError(f"a package of {python} could not be read")
    return versions, fingerprints.short_digest([release, sorted(fingerprints.hash_files(map(Path, records))), edited])


def _check_paths(script: str, env: Mapping[str, str]) -> None:
    """Raise `OSError` if a shell script starts another by a path that is known only at run time."""
    for line in script.splitlines():
        for is_written, word in _WORD.findall(line.partition("#")[0]):
            is_script = word.endswith((".py", ".sh")) or word.startswith("./")
            if os.path.isabs(word):
                is_found = os.path.exists(word)
            else:
                is_found = "/" not in word and bool(shutil.which(word, path=env.get("PATH")))
            if is_script and not is_written and not is_found:
                raise OSError(f"{word} cannot be found without running the script that names it")


def _collect_programs(text: str, env: Mapping[str, str], programs: dict[Path, str]) -> dict[Path, str]:
    """Add the programs that `text` starts, directly or through scripts, to `programs`, and return that dict.

    Each program maps to the part of its text that may name further programs.
    """
    for path in _programs_in(text, env):
        if path not in programs:
            script = "" if _is_system_program(path) else _read_script(path)
            if _is_python_script(path):
                script = script.partition("\n")[0]  # Only its first line names a program.
            else:
                _check_paths(script, env)
            programs[path] = script
            _collect_programs(script, env, programs)
    return programs


def _fingerprint(executable: Path, command: list[str], packages: Iterable[str], env: Mapping[str, str]) -> str | None:
    started = _collect_programs(" ".join(command), env, {})
    lines, named = [" ".join(command), *started.values()], [executable, *started]
    named += [path.with_name("python3") for path in named if path.parent.name == "shims"]
    pythons = list(dict.fromkeys(filter(_is_interpreter, named)))
    programs = [path for path in dict.fromkeys(named) if not _is_interpreter(path) and not _is_system_program(path)]
    scripts = list(filter(_is_python_script, programs))
    wanted = {*packages, *re.findall(r"-m +(\w+)", "\n".join(lines))}
    wanted.update(name for script in scripts for name in _IMPORT.findall(_read_script(script)))
    environments = [_inspect_env(python, wanted, scripts, env) for python in pythons]
    states = [fingerprints.fingerprint_path(path) for path in (programs if programs or pythons else [executable])]
    if None in states:
        return None
    versions = sorted({version for installed, _ in environments for version in installed})
    return " ".join([*versions, fingerprints.short_digest([states, sorted({digest for _, digest in environments})])])


def identify(command: list[str], packages: Iterable[str], env: Mapping[str, str]) -> str | None:
    """Return the versions of the server's packages and a fingerprint, or None if the server cannot be read here."""
    executable = shutil.which(command[0], path=env.get("PATH"))
    try:
        return _fingerprint(Path(executable), command, packages, env) if executable else None
    except OSError:
        return None
