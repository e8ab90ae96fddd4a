"""Lists the names, flags, exit codes, JSON keys and defaults of the installed package, one on each line.

At a release, `python -m tests.helpers.interface > tests/released/documented-N.txt` freezes those that the manual shows.
"""

import argparse
import inspect
import json
import re
import shutil
import subprocess
import sys
import tempfile
from collections import ChainMap
from pathlib import Path

import pydantic

import slurm_bench as sb
from slurm_bench.cli import parser
from tests.helpers.support import RELEASED

_COMMANDS = (
    "plan dsr1-fp4-mi355x-disagg --cluster containers.yaml",
    "status run",
    "wait run",
    "results run --attempts",
    "compare run run",
    "list recipes",
    "doctor --cluster local",
    "submit recipe.yaml --cluster local --rehearse --wait --out new",
    "results new",
    "rerun new --wait",
    "list runs",
    "fetch new",
    "cancel new",
)


def _parameters(name, function):
    yield name
    for at, parameter in enumerate(inspect.signature(function).parameters.values()):
        place = f" at {at}" if parameter.kind is not parameter.KEYWORD_ONLY else ""
        required = " required" if parameter.default is parameter.empty else ""
        yield f"{name}({parameter.name}{place}{required})"


def _names():
    for name in sb.__all__:
        thing = getattr(sb, name)
        if not inspect.isclass(thing):
            yield from _parameters(name, thing) if callable(thing) else [name]
            continue
        yield name
        fields = [*getattr(thing, "model_fields", ()), *getattr(thing, "__dataclass_fields__", ())]
        yield from (f"{name}.{field}" for field in fields)
        for member, value in ChainMap(*map(vars, thing.__mro__)).items():
            if not member.startswith("_") and not any(hasattr(base, member) for base in (pydantic.BaseModel, OSError)):
                value = getattr(value, "__func__", value)
                yield from _parameters(f"{name}.{member}", value) if callable(value) else [f"{name}.{member}"]


def _flags(command, prefix):
    for action in command._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, inner in action.choices.items():
                yield from _flags(inner, f"{prefix} {name}")
        else:
            yield from (f"{prefix} {flag}" for flag in action.option_strings or [action.dest.upper()])


def _keys(data, prefix):
    if isinstance(data, list):
        for item in data:
            yield from _keys(item, prefix)
    elif isinstance(data, dict):
        for key, value in data.items():
            if re.fullmatch(r"[a-z_0-9]+", key):  # Any other is a name of the user's, or a variable.
                yield f"{prefix}.{key}"
                yield from _keys(value, f"{prefix}.{key}")


def _json(folder):
    shutil.copytree(RELEASED / "format-1", folder / "run")
    shutil.copy(RELEASED / "recipe-1.yaml", folder / "recipe.yaml")
    (folder / "containers.yaml").write_text("runtime: docker\n")
    for command in _COMMANDS:
        argv = [sys.executable, "-m", "slurm_bench", *command.split(), "--json"]
        done = subprocess.run(argv, cwd=folder, capture_output=True, text=True)
        yield f"{command} exits {done.returncode}"
        yield from _keys(json.loads(done.stdout or "null"), command)
    for path in sorted(folder.glob("new/points/*/*/result.json")):
        yield from _keys(json.loads(path.read_text()), "result.json")


def _defaults():
    for name in sb.__all__:
        for field, about in getattr(getattr(sb, name), "model_fields", {}).items():
            if not about.is_required() and not isinstance(about.default, pydantic.BaseModel):
                yield f"{name}.{field} = {json.dumps(about.default)}"


def lines():
    with tempfile.TemporaryDirectory() as folder:
        return {*_names(), *_flags(parser.build_parser(), "slurm-bench"), *_json(Path(folder)), *_defaults()}


def _shown_in_the_manual():
    """All code in the README, the manual's pages and notebooks, and the examples of the public docstrings."""
    root = Path(sb.__file__).parents[1]
    pages = [path for path in (root / "README.md", *root.glob("docs/**/*.md")) if path.name != "architecture.md"]
    code = [span for path in pages for span in re.findall(r"```.*?```|`[^`\n]+`", path.read_text(), re.DOTALL)]
    code += [path.read_text() for path in root.glob("docs/*.ipynb")]
    sources = "".join(path.read_text() for path in root.glob("slurm_bench/**/*.py"))
    return "\n".join(code + re.findall(r'Example:(.*?)"""', sources, re.DOTALL))


def documented_lines():
    """Every flag is in `--help`, and a changed default would change a rerun of format 1, so those all count."""
    shown = _shown_in_the_manual()
    words, members = set(re.findall(r"\w+", shown)), set(re.findall(r"(?<=[.`])\w+(?=\()|(?<=\.)\w+", shown))
    for line in lines():
        if line.startswith("slurm-bench ") or " = " in line or " exits " in line:
            yield line
        elif (python := re.fullmatch(r"(\w+)(?:\.(\w+))?(?:\((\w+).*\))?", line)) and python[1] in sb.__all__:
            name, member, parameter = python.groups()
            is_field = member in getattr(getattr(sb, name), "model_fields", ())
            if (not member or is_field or member in members) and (not parameter or parameter in words):
                yield line
        elif line.rpartition(".")[2] in words:
            yield line


if __name__ == "__main__":
    print(*sorted(documented_lines()), sep="\n")
