"""Every example in a docstring runs. The cluster is the local one, and every job is a short rehearsal."""

import ast
import io
import json
import os
import re
import shutil
import socket
import textwrap
from dataclasses import replace
from pathlib import Path

import pytest

import slurm_bench as sb
from slurm_bench.run.submitting import planning
from slurm_bench.spec.parsing import expand
from tests.helpers import made_up
from tests.helpers.support import ROOT, SPLIT, bench, program, simulate

pytestmark = pytest.mark.slow
RUN = "runs/dsr1-20261225-101500"
DEP8 = {"deployment.decode": {"tp": 1, "dp": 8, "ep": 8}, "load.concurrency": [64, 512]}
BENCH = bench(SPLIT, {"load.concurrency": [64]}, variants={"tp8": {}, "dep8": DEP8})


def examples():
    for path in sorted((ROOT / "slurm_bench").rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
                _, _, example = (ast.get_docstring(node) or "").partition("Example:\n")
                if example:
                    yield pytest.param(textwrap.dedent(example), id=f"{path.stem}.{getattr(node, 'name', '')}")


def shorten_every_job(patch):
    """Make each job a rehearsal, and each load a few short requests."""
    site_for, expand_cases = planning.site_for, expand.expand

    def short_cases(*arguments):
        cases = expand_cases(*arguments)
        short = {"isl": 16, "osl": 4, "requests": 12, "warmup": 0, "window": "steady", "range_ratio": 1}
        return [replace(case, load=case.load.with_(short)) for case in cases]

    patch.setattr(planning, "site_for", lambda cluster, rehearse: site_for(cluster, cluster.is_local))
    patch.setattr(expand, "expand", short_cases)


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    """A home with a cluster file, a finished run and the files that the examples name."""
    home = tmp_path_factory.mktemp("examples")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOME", str(home))
        patch.chdir(home)
        shorten_every_job(patch)
        (folder := home / ".config/slurm-bench/clusters").mkdir(parents=True)
        (folder / "mi355x.yaml").write_text("scheduler: local\n")
        sb.Cluster.load("mi355x").submit(BENCH.with_(max_parallel=2), out=RUN).wait(120, progress=False)
        for copy in ("runs/monday", "runs/yesterday"):
            shutil.copytree(RUN, copy)
        made_up.nights(home / "nightly", 3)
        made_up.made_up("runs/images", made_up.layouts([made_up.OLD, made_up.NEW]))
        made_up.made_up("runs/drafts", bench(variants={"base": {}, "dflash": simulate("tpot_ms=5")}))
        (home / "claims.yaml").write_text("claims: [{metric: output_tokens_per_s, min: 1, isl: 16, osl: 4}]")
        (home / "configs").mkdir()
        master = (ROOT / "tests/interop/inputs/master.yaml").read_text()
        Path("configs/amd-master.yaml").write_text(master.replace("split:", "dsr1-split:", 1))
        shutil.copy(ROOT / "tests/interop/inputs/models.yaml", "models.yaml")
    program(home / "bin", "rocm-smi", "exit 0")
    program(home / "bin", "sinfo", "echo 'gpu*|4|128|1000000|gpu:mi355x:8|infinite|(null)'")
    program(home / "bin", "sbatch", "echo 'sbatch: error: invalid partition specified: gpus' >&2; exit 1")
    for name in ("srun", "squeue", "scontrol", "sacctmgr"):
        program(home / "bin", name, "exit 0")
    return home


@pytest.fixture(scope="module")
def endpoint(workspace):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOME", str(workspace))
        patch.chdir(workspace)
        served = sb.Cluster.load("mi355x").serve(BENCH, only="tp8*", rehearse=True, progress=False)
    with served:
        yield served


@pytest.mark.parametrize("example", list(examples()))
def test_an_example_runs(example, workspace, request, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(workspace))
    monkeypatch.setenv("PATH", f"{workspace}/bin:{os.environ['PATH']}")
    monkeypatch.chdir(workspace)
    shorten_every_job(monkeypatch)
    names = {"sb": sb, "json": json, "socket": socket, "file": io.StringIO(), "cluster": sb.Cluster.load("mi355x")}
    names |= {"bench": BENCH, "deployment": bench().deployment}
    if re.search(r"\b(run|results)\b", example):
        compared = {'by="deployment.engine.image"': "runs/images", "price=": "runs/images", '"dflash"': "runs/drafts"}
        source = next((folder for mark, folder in compared.items() if mark in example), RUN)
        names["run"] = sb.Run.open(shutil.copytree(source, tmp_path / "run"))
        names["results"] = names["run"].results()
    if example.startswith("endpoint.close"):
        names["endpoint"] = names["cluster"].serve(bench(), progress=False)
    elif example.startswith(("endpoint.", "run.shell")):
        names["endpoint"] = request.getfixturevalue("endpoint")
        names["run"] = names["endpoint"].run
    try:
        if raised := re.search(r"# (\w+Error): (.*)", example):
            with pytest.raises(getattr(sb, raised[1]), match=re.escape(raised[2])):
                exec(example, names)
        else:
            exec(example, names)
    finally:
        if "submit(" in example:
            sb.runs()[0].cancel()
