"""A package beside a Python that lacks it, with real pip and wheels of our own."""

import json
import subprocess
import sys
import zipfile

import pytest

from slurm_bench.contract.environment import PACKAGE_MARK


def wheel(folder, name, version, requires=()):
    info = f"{name}-{version}.dist-info"
    about = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
    with zipfile.ZipFile(folder / f"{name}-{version}-py3-none-any.whl", "w") as file:
        file.writestr(f"{name}.py", f"VERSION = {version!r}")
        file.writestr(f"{info}/METADATA", about + "".join(f"Requires-Dist: {line}\n" for line in requires))
        file.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        file.writestr(f"{info}/RECORD", "")


@pytest.fixture
def with_package(tmp_path, monkeypatch):
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))

    def run(when, requirement, code):
        before = [
            sys.executable,
            "-m",
            "slurm_bench.node.main",
            "with-package",
            when,
            requirement,
            "planner",
            "cache",
            ".",
        ]
        return subprocess.run([*before, sys.executable, "-c", code], capture_output=True, text=True)

    return run


@pytest.mark.slow
def test_only_what_the_python_lacks_is_installed_and_only_once(tmp_path, with_package):
    wheel(tmp_path, "front", "1.0", ["pytest", "helper", "planner==9", "gpu; extra == 'gpu'"])
    wheel(tmp_path, "helper", "2.0")
    look = "import front, helper; print(front.VERSION, helper.VERSION)"
    assert with_package("if-missing", "front==1.0", look).stdout.endswith("front==1.0, helper==2.0\n1.0 2.0\n")
    assert with_package("if-missing", "front==1.0", look).stdout == "1.0 2.0\n"
    assert json.loads((tmp_path / "package.json").read_text()) == {"front": "1.0"}


def test_the_pythons_own_release_is_taken_unless_another_is_pinned(tmp_path, with_package):
    assert with_package("if-missing", "pytest==0.1", "").returncode == 0
    assert json.loads((tmp_path / "package.json").read_text()) == {"pytest": pytest.__version__}
    refused = with_package("exactly", "pytest==0.1", "")
    assert refused.returncode == 1 and refused.stderr.startswith(f"{PACKAGE_MARK} pytest==0.1")
    assert [path.suffix for path in (tmp_path / "cache/packages").iterdir()] == [".lock"]
