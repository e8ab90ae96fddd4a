import ast
import inspect
import re
import subprocess
import sys
import zipfile
from collections import Counter

import pytest

import slurm_bench as sb
from slurm_bench.cluster import code
from slurm_bench.contract import environment
from slurm_bench.node.simulator.settings import OPTIONS
from tests.helpers.support import ROOT, bench, rehearse, tool

PACKAGE = ROOT / "slurm_bench"
LAYERS = [
    *("contract", "common", "metrics", "search", "spec", "stack", "plan", "node"),
    *("cluster", "run", "results", "interop", "api", "cli"),
]
NODE_PROGRAMS = {
    "access": [],
    "prefetch": [],
    "identity": ["prefetch"],
    "read_ahead": ["prefetch"],
    "profiling": [],
    "client": [],
    "simulator": ["access"],
    "schedulers": ["identity"],
    "login": ["prefetch", "identity", "schedulers"],
    "agent": ["prefetch", "identity"],
    "supervisor": ["prefetch", "identity", "client"],
}
"""Each folder of node/, and the others there that it may import."""


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def imported_by(folder):
    return {name for path in (PACKAGE / folder).rglob("*.py") for name in imports(path)}


def folders_below(package, names):
    return {name.removeprefix(f"{package}.").partition(".")[0] for name in names if name.startswith(f"{package}.")}


@pytest.mark.parametrize("layer", LAYERS[:-1])
def test_a_layer_never_imports_a_later_one(layer):
    later = {*LAYERS[LAYERS.index(layer) + 1 :], *sb.__all__}
    assert later & folders_below("slurm_bench", imported_by(layer)) == set()
    assert "slurm_bench" not in imported_by(layer)


@pytest.mark.parametrize("layer", sorted(set(LAYERS) - {"node"}))
def test_outside_the_node_only_a_connection_imports_it_to_answer_as_the_login_node(layer):
    assert folders_below("slurm_bench.node", imported_by(layer)) == ({"login"} if layer == "cluster" else set())


@pytest.mark.parametrize("program", NODE_PROGRAMS)
def test_a_program_of_the_node_imports_only_the_folders_listed_for_it(program):
    assert folders_below("slurm_bench.node", imported_by(f"node/{program}")) <= {program, *NODE_PROGRAMS[program]}


def test_no_folder_is_a_flat_list_of_25_files():
    sizes = Counter(path.parent for path in PACKAGE.rglob("*.py"))
    assert [folder for folder, files in sizes.items() if files >= 25] == []


@pytest.mark.parametrize("folder", code.RUN_ON_THE_CLUSTER)
def test_what_runs_on_the_cluster_imports_only_the_standard_library_and_what_travels_with_it(folder):
    ours = tuple(f"slurm_bench.{name}." for name in code.RUN_ON_THE_CLUSTER)
    for path in (PACKAGE / folder).rglob("*.py"):
        foreign = {name.partition(".")[0] for name in imports(path) if not name.startswith(ours)}
        assert foreign <= sys.stdlib_module_names | ({"dynamo"} if path.name == "dynamo.py" else set()), path


@pytest.mark.slow
@pytest.mark.needs("python39")
def test_node_runs_a_job_on_a_bare_python_39(tmp_path):
    python = tool("python3.9/bin/python3.9")
    (archive := tmp_path / "node.pyz").write_bytes(code.archive())
    names = zipfile.ZipFile(archive).namelist()
    modules = [name.removesuffix(".py").replace("/", ".") for name in names if "__" not in name]
    script = f"import sys; sys.path.append({str(archive)!r}); import {', '.join(modules)}"
    subprocess.run([python, "-I", "-S", "-c", script], check=True)
    (result,) = rehearse(cluster={"python": str(python)}).results()
    assert result.state == "succeeded" and "python3.9" in result.provenance["commands"][0]["launcher"][0]


def test_only_the_adapter_imports_submitits_insides():
    def reaches_in(path):
        return any(name.startswith("submitit") and name != "submitit.Executor" for name in imports(path))

    users = {path.name for path in PACKAGE.rglob("*.py") if reaches_in(path)}
    assert users == {"submitit_adapter.py"}


def test_no_code_is_packed():
    for path in PACKAGE.rglob("*.py"):
        assert "fmt: skip" not in path.read_text(), path
        for outer in (node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.IfExp)):
            assert sum(isinstance(node, ast.IfExp) for node in ast.walk(outer)) == 1, f"{path}:{outer.lineno}"


def test_the_node_names_no_engine_and_no_router():
    """Comments may. The clients that come with an engine are known by their own names."""
    for folder in ("contract", "common", "node/login", "node/prefetch", "node/agent", "node/supervisor"):
        for path in (PACKAGE / folder).rglob("*.py"):
            tree = ast.parse(path.read_text())
            comments = {id(node.value) for node in ast.walk(tree) if isinstance(node, ast.Expr)}
            texts = [
                node.value for node in ast.walk(tree) if isinstance(node, ast.Constant) and id(node) not in comments
            ]
            assert not re.search("vllm|sglang|trtllm|dynamo", str(texts), re.IGNORECASE), path


def test_the_job_script_says_what_the_contract_expects_of_a_failed_setup():
    script = sb.Cluster().plan(bench()).jobs[0].script
    assert environment.SETUP_MARK in script and f"exit {environment.EXIT_SETUP}" in script


def test_importing_the_package_loads_nothing_heavy_and_writes_nothing(tmp_path):
    script = "import sys, slurm_bench, slurm_bench.cli.main; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert not {"pydantic", "yaml", "rich", "paramiko", "pandas", "submitit"} & set(loaded)
    assert [path.name for path in tmp_path.rglob("*")] == ["home"]


@pytest.mark.parametrize("name", sorted(set(sb.__all__) - {"__version__"}))
def test_every_public_object_has_a_docstring_with_an_example(name):
    assert "Example:" in inspect.getdoc(getattr(sb, name))


def test_the_manual_names_every_option_of_the_simulator():
    assert set(OPTIONS) <= set(re.findall(r"\w+", (ROOT / "docs/topics/rehearsal.md").read_text()))


def modules_with_tests():
    return list((ROOT / "tests").rglob("test_*.py"))


def test_the_folders_of_the_tests_mirror_those_of_the_package():
    """The tests on the sandbox, on real engines and of the manual run the whole product, and have a folder each."""
    folders = {path.parent.relative_to(ROOT / "tests") for path in modules_with_tests()}
    assert {str(folder) for folder in folders if not (PACKAGE / folder).is_dir()} <= {"sandbox", "engines", "manual"}


def test_what_tests_share_is_in_the_helpers_folder():
    shared = {name for path in modules_with_tests() for name in imports(path) if name.startswith("tests.")}
    assert [name for name in shared if not name.startswith("tests.helpers.")] == []


def test_no_test_waits_by_sleeping():
    def sleeps(path):
        nodes = ast.walk(ast.parse(path.read_text()))
        return any(isinstance(node, ast.Attribute) and node.attr == "sleep" for node in nodes)

    assert list(filter(sleeps, modules_with_tests())) == []


def test_only_the_rehearsal_changes_the_processes_of_a_planned_job():
    builders = [*(PACKAGE / "plan/processes").glob("*.py"), *(PACKAGE / "stack").rglob("*.py")]
    assert [path for path in builders if re.search(r"\.(rehearse|simulated)\b", path.read_text())] == []
