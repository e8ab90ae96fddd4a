"""All Python that the README, the manual, the notebooks and the docstrings show passes strict mypy and pyright.

The `python` blocks of one page are one program, and so are a notebook's cells. They may use the names of `GIVEN`
without defining them.
"""

import ast
import json
import re
import subprocess
import sys
import textwrap
from collections import defaultdict
from pathlib import Path

import pytest

from tests.helpers.support import ROOT

pytestmark = pytest.mark.slow
GIVEN = """
import io, json as json, socket as socket
import slurm_bench as sb

__all__ = ["sb", "json", "socket", "bench", "cluster", "deployment", "endpoint", "file", "results", "run"]
bench: sb.Benchmark = sb.Benchmark.from_yaml("")
cluster: sb.Cluster = sb.Cluster()
deployment = bench.deployment
endpoint: sb.Endpoint = cluster.serve(bench)
file = io.StringIO()
run: sb.Run = cluster.submit(bench)
results: sb.Results = run.results()
"""
PRECISE = """
from typing_extensions import assert_type

assert_type(sb.Load(isl="8k", concurrency="16,32").concurrency, tuple[int, ...])
assert_type(sb.Load(concurrency=range(4), duration="5m").duration, float | None)
assert_type(sb.Workers(moe="mori").moe, sb.MoRIMoE | sb.MegaMoE | sb.DeepEP | None)
assert_type(sb.Workers(tp="${{ 2 }}").with_(dp=2).tp, int)
assert_type(sb.Benchmark(name="a", deployment={"model": "m"}, load={"isl": 1}, profile="torch").load, sb.Load)
assert_type(sb.Cluster(ssh="login", time="4h", fabric="none", mounts=["/models"]).ssh, sb.SSH | None)
assert_type(cluster.submit("recipe.yaml"), sb.Run)
assert_type(cluster.submit([bench, "recipe.yaml"]), list[sb.Run])
assert_type(cluster.plan((bench, bench)), list[sb.Plan])
assert_type(sum([results, results], sb.Results()), sb.Results)
assert_type(results.plot().update_layout(title="a").to_html(), str)
assert_type(results.plot_latency().to_html() + results.plot_point().to_html() + sb.history("a").plot().to_html(), str)
"""
WRONG = """
sb.Load(range_ration=0.5)
sb.Load(isl=[1024, 8192])
sb.Load(isl=1.5)
sb.Load(concurrency=[1.5])
sb.Load(duration=[5])
sb.Load(client="aipref")
sb.Load(window="stedy")
sb.Load(1024)
sb.Workers(moe="morri")
sb.Workers(moe=sb.NIXL())
sb.Aggregated(model="m")
sb.Aggregated(model="m", engine="custom")
sb.Cluster(partiton="gpu")
sb.Cluster(exclusive="yes")
bench.load.ils
results.plot().write_html(1)
"""
PYRIGHT = {
    "typeCheckingMode": "strict",
    "extraPaths": [str(ROOT)],
    # A notebook's cell ends in a bare expression, and a page need not use all that is given.
    "reportUnusedExpression": False,
}


def pages():
    for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))):
        if path.parent.name != "reference":  # Its examples are those of the docstrings, and the rest are signatures.
            text, program = path.read_text(), ""
            for block in re.finditer(r"^( *)```python\n(.*?)^\1```$", text, re.MULTILINE | re.DOTALL):
                gap = text.count("\n", 0, block.start(2)) - program.count("\n")
                program += "\n" * gap + textwrap.dedent(block[2])
            yield path.relative_to(ROOT), program


def notebooks():
    for path in sorted(ROOT.glob("docs/**/*.ipynb")):
        cells = [
            "".join(cell["source"]) for cell in json.loads(path.read_text())["cells"] if cell["cell_type"] == "code"
        ]
        yield path.relative_to(ROOT), re.sub(r"^[%!].*", "", "\n" + "\n".join(cells), flags=re.MULTILINE)


def docstrings():
    for path in sorted((ROOT / "slurm_bench").rglob("*.py")):
        if "Example:\n" in (source := path.read_text()):
            for node in ast.walk(ast.parse(source)):
                if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
                    example = textwrap.dedent((ast.get_docstring(node) or "").partition("Example:\n")[2])
                    if "# InputError: " not in example:  # That example shows a mistake.
                        yield f"{path.relative_to(ROOT)}:{getattr(node, 'lineno', 1)}", example and f"\n{example}"


def mypy_errors(output):
    for path, line, message in re.findall(r"^(\S+?):(\d+): error: (.*)", output, re.MULTILINE):
        yield Path(path).name, int(line), message


def pyright_errors(output):
    for found in json.loads(output)["generalDiagnostics"]:
        if found["severity"] == "error":
            yield Path(found["file"]).name, found["range"]["start"]["line"] + 1, found["message"]


@pytest.fixture(scope="module")
def errors(tmp_path_factory):
    """Each checker's errors as (line, message), keyed by where the program is from. Each checker runs once."""
    folder = tmp_path_factory.mktemp("typing")
    programs = {str(origin): text for origin, text in (*pages(), *notebooks(), *docstrings()) if text}
    assert {"README.md", "docs/sweep.ipynb"} < programs.keys()
    programs |= {"PRECISE": PRECISE, "WRONG": WRONG}
    origins = {f"shown_{at}.py": origin for at, origin in enumerate(programs)}
    for name, origin in origins.items():
        (folder / name).write_text(f"from given import *{programs[origin]}\n")
    (folder / "given.py").write_text(GIVEN)
    (folder / "pyrightconfig.json").write_text(json.dumps(PYRIGHT))
    # In the repository mypy has the strict settings of setup.cfg, and the cache of an earlier run.
    commands = {
        "mypy": sorted(folder.glob("*.py")),
        "pyright": ["--outputjson", "--pythonpath", sys.executable, "-p", folder],
    }
    running = {
        checker: subprocess.Popen(
            [sys.executable, "-m", checker, *arguments], cwd=ROOT, stdout=subprocess.PIPE, text=True
        )
        for checker, arguments in commands.items()
    }
    found = {checker: defaultdict(list) for checker in running}
    for checker, parse in (("mypy", mypy_errors), ("pyright", pyright_errors)):
        for name, line, message in parse(running[checker].communicate()[0]):
            found[checker][origins.get(name, name)].append((line, message))
    return found


def test_both_checkers_pass_what_is_shown_and_refuse_each_wrong_spelling(errors):
    for checker, found in errors.items():
        refused = {line for line, _ in found.pop("WRONG", ())}
        problems = [f"{origin}, line {line}: {message}" for origin in found for line, message in found[origin]]
        problems += [
            f"accepts {text}" for line, text in enumerate(WRONG.splitlines(), 1) if text and line not in refused
        ]
        errors[checker] = problems
    assert not any(errors.values()), "\n".join(f"{name}: {each}" for name in errors for each in errors[name])
