import os
import pty
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from slurm_bench.spec.cluster import clusters_folder
from tests.helpers.support import ROOT, bench, cli, copy_source, rehearse


@pytest.mark.slow
def test_bad_input_is_exit_2_and_submits_nothing():
    Path("recipe.yaml").write_text(bench().to_yaml().replace("isl:", "isll:"))
    for arguments in (["submit", "recipe.yaml", "--cluster=local"], ["plan", "missing.yaml"], ["status", "no-run"]):
        done = cli(*arguments, "--json")
        assert (done.code, done.out) == (2, "") and done.err.startswith(arguments[1]), done.err
    assert not Path("runs").exists()


def test_bash_completes_commands_flags_and_names():
    Path("runs/mine").mkdir(parents=True)
    clusters_folder().mkdir(parents=True)
    (clusters_folder() / "site.yaml").touch()
    Path("completion").write_text(cli("completion", "bash").ok().out)
    script = """. ./completion; COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1))
        $(complete -p slurm-bench | sed 's/.*-F //; s/ .*//'); echo "${COMPREPLY[@]}" """
    for words, wanted in (
        (["rer"], "rerun"),
        (["submit", "--reh"], "--rehearse"),
        (["status", "mi"], "mine"),
        (["plan", "smol"], "smollm2-cpu"),
        (["plan", "x", "--cluster", "si"], "site"),
    ):
        assert subprocess.check_output(["bash", "-c", script, "-", "slurm-bench", *words], text=True).split() == [
            wanted
        ]


@pytest.mark.parametrize("no_color", ["", "1"])
@pytest.mark.slow
def test_a_terminal_gets_colour_unless_no_color_is_set(no_color):
    ours, theirs = pty.openpty()
    env = {**os.environ, "TERM": "xterm", "NO_COLOR": no_color}
    subprocess.run([sys.executable, "-m", "slurm_bench", "status", rehearse().path], stdout=theirs, env=env, check=True)
    assert bool(re.search(rb"\x1b\[[\d;]*3\dm", os.read(ours, 65536))) == (not no_color)
    os.close(ours)
    os.close(theirs)


@pytest.mark.parametrize("source", ["wheel", "git"])
@pytest.mark.slow
def test_installed_outside_the_checkout_a_shipped_recipe_runs_by_name(source, tmp_path, monkeypatch):
    copy = tmp_path / "copy"
    copy_source(copy)
    for name in ("setup.cfg", "setup.py", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, copy)
    monkeypatch.delenv("PYTHONPATH")
    pip = [sys.executable, "-m", "pip", "--quiet"]
    if source == "wheel":
        subprocess.run([*pip, "wheel", "--no-deps", copy], check=True)
        wanted = next(tmp_path.glob("*.whl"))
    else:
        commit = "git init -q && git add . && git -c user.name=test -c user.email=test@example.com commit -qm copy"
        subprocess.run(commit, shell=True, cwd=copy, check=True)
        wanted = f"git+file://{copy}"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", "env"], check=True)
    subprocess.run([*pip, "--python=env/bin/python", "install", "--no-deps", wanted], check=True)
    shutil.rmtree(copy)
    packages = next(tmp_path.glob("env/lib/*/site-packages"))
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    short = ["--set=load.isl=64", "--set=load.osl=4", "--set=load.concurrency=2"]
    for command in (
        ["submit", "dsr1-fp8-mi300x", "--cluster=local", "--rehearse", "--wait", "--out=run", *short],
        ["report", "run"],
    ):
        subprocess.run(["env/bin/slurm-bench", *command], check=True)
    assert (packages / "slurm_bench/py.typed").exists() and "SIMULATED" in Path("run/report.html").read_text()


def test_an_ascii_locale_still_gets_its_output():
    assert "caf\\xe9" in cli("plan", "smollm2-cpu", "--set=name=café", PYTHONIOENCODING="ascii").ok().out


def test_a_typo_in_the_path_of_a_secret_is_named():
    Path("recipe.yaml").write_text(bench().to_yaml())
    done = cli("plan", "recipe.yaml", "--cluster=local", "--set=deployment.engine.evn.HF_TOKEN=sesame")
    assert "deployment.engine.evn is not a field" in done.err and "sesame" not in done.err


@pytest.mark.slow
def test_the_points_of_a_rerun_may_follow_its_options():
    run = rehearse({"load.concurrency": [1, 2]})
    done = cli("rerun", run.path, "--set", "load.osl=4", "small-c2", "--wait").ok()
    assert "Rerunning small-c2" in done.err and "small-c1" not in done.err.splitlines()[0]
    assert "unrecognized arguments: --bogus" in cli("rerun", run.path, "--bogus").err
