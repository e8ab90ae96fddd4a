"""Mounts, setup lines and wrappers. Those in real containers are in tests/sandbox/test_inside.py."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

import slurm_bench as sb
from tests.helpers.support import SPLIT, STAND_INS, bench, by_name, plan, rehearse

pytestmark = [pytest.mark.slow, pytest.mark.needs("git")]


def git(*words):
    command = ["git", "-C", "home/src", "-c", "user.name=test", "-c", "user.email=test@localhost", *words]
    return subprocess.check_output(command, text=True).strip()


@pytest.fixture
def source():
    Path("home/src/package").mkdir(parents=True)
    Path("home/src/package/kernel.py").write_text("fast = True\n")
    git("init", "--quiet")
    git("add", ".")
    git("commit", "--quiet", "--message=first")
    return Path("home/src/package/kernel.py")


def for_real(engine):
    command = [sys.executable, str(STAND_INS / "habits.py"), "{port}"]
    server = {"deployment": {"hardware": "cpu", "engine": {"kind": "custom", "command": command, **engine}}}
    run = sb.Cluster.load("local").submit(bench(server))
    run.wait(120, progress=False)
    return run.results()[0]


def test_a_patch_is_in_the_id_wherever_it_is_written():
    patches = [{}, {"mounts": "~/a:/a"}, {"setup": "true"}, {"wrapper": "numactl -m 0"}]
    on_engine = [plan({"deployment.engine": patch}).points[0].id for patch in patches]
    assert len(set(on_engine)) == 4
    assert [plan({"deployment.workers": patch}).points[0].id for patch in patches] == on_engine


def test_a_roles_patch_is_laid_over_the_engines_and_reaches_no_router():
    engine = {"mounts": ["~/a:/a", "/b"], "setup": ["one"], "wrapper": "numactl"}
    decode = {"mounts": "/c:/a:ro", "setup": "two", "wrapper": ["taskset", "1"]}
    job = plan(SPLIT, {"deployment.engine": engine, "deployment.decode": decode}, runtime="docker").jobs[0]
    prefill, decode, router = (by_name(job)[name] for name in ("prefill-0", "decode-0", "router-0"))
    assert "<<path:home>>/a:/a" in prefill["launcher"] and prefill["launcher"][-1] == "numactl"
    assert {"/c:/a:ro", "/b:/b"} <= set(decode["launcher"]) and decode["launcher"][-4:-2] == ["taskset", "1"]
    assert "run one one\nrun two two\n" in decode["files"]["setup.sh"]
    assert "/b:/b" not in router["launcher"] and "files" not in router


def test_setup_runs_before_the_wrapper_and_what_it_exports_reaches_the_engine(tmp_path):
    wrapper = ["sh", "-c", f'echo "$GREETING" >{tmp_path}/seen; exec "$@"', "sh"]
    row = for_real({"setup": ["GREETING='a  $b'", "export GREETING", "set -- gone"], "wrapper": wrapper})
    assert row.state == "succeeded" and Path("seen").read_text() == "a  $b\n"


@pytest.mark.parametrize(
    ("line", "code"), [("echo 'RuntimeError: no'; (exit 7)\necho after", 7), ("no-such-program", 127), ("if 'x", 2)]
)
def test_a_setup_line_that_fails_is_quoted_with_its_exit_code(line, code):
    error = for_real({"setup": ["true", line, "touch never"]}).error
    assert error["kind"] == "bad_argument" and "failed in its setup" in error["message"]
    assert f"exit code {code}: {' '.join(line.split())}" in error["message"] and not list(Path().rglob("never"))


def test_a_mount_that_could_not_take_effect_is_refused_before_the_queue():
    with pytest.raises(sb.InputError, match="runs no containers, so /a cannot be mounted at /b"):
        for_real({"mounts": "/a:/b"})
    with pytest.raises(sb.InputError, match="~/gone is to be mounted, and local has no such path"):
        for_real({"mounts": "~/gone"})
    assert "/gone is to be mounted" in for_real({"mounts": "/gone"}).error["message"]


def test_a_result_names_its_commit_and_is_reused_only_for_the_same_code(source):
    patched = {"deployment.engine.mounts": "~/src/package:/package"}

    def reused_from(run):
        again = sb.Cluster.load("local").submit(bench(patched), rehearse=True, reuse=run)
        return again.wait(120, progress=False).points[0].reused, again

    clean = rehearse(patched)
    assert clean.results()[0].provenance["checkouts"] == {
        "~/src/package": {"commit": git("rev-parse", "HEAD"), "dirty": False, "contents": None}
    }
    (source.parent / "__pycache__").mkdir()
    (source.parent / "__pycache__/kernel.pyc").touch()
    assert reused_from(clean)[0]
    source.write_text("fast = False\n")
    was_reused, dirty = reused_from(clean)
    assert not was_reused and "had uncommitted changes" in dirty.results()[0].warnings[0]
    assert list(sb.diff(clean, dirty)) == ["mounts.~/src/package"] and reused_from(dirty)[0]
    source.write_text("fast = None!\n")
    assert not reused_from(dirty)[0]


def test_a_library_that_git_ignores_is_part_of_its_mount(source, caplog):
    Path("home/src/.git/info/exclude").write_text("*.so\n")
    source.with_name("kernel.so").write_text("first build")
    patched = {"deployment.engine.mounts": "~/src/package:/package"}
    first = rehearse(patched)
    source.with_name("kernel.so").write_text("other build")
    second = sb.Cluster.load("local").submit(bench(patched), rehearse=True, reuse=first)
    assert not second.wait(120, progress=False).points[0].reused and "as mounts.~/src/package changed" in caplog.text
    assert list(sb.diff(first, second)) == ["mounts.~/src/package"]


@pytest.mark.parametrize("mounted", ["plain", "plain/patch.py"])
def test_what_is_in_no_repository_is_told_by_its_files(mounted):
    Path("home/plain").mkdir()
    Path("home/plain/patch.py").write_text("a")
    patched = {"deployment.engine.mounts": f"~/{mounted}:/patch"}
    first = rehearse(patched)
    assert json.loads((first.results()[0].folder / "result.json").read_text())["provenance"]["checkouts"]
    local = sb.Cluster.load("local")
    assert local.submit(bench(patched), rehearse=True, reuse=first).status().points[0].reused
    Path("home/plain/patch.py").write_text("ab")
    assert not local.submit(bench(patched), rehearse=True, reuse=first).wait(120, progress=False).points[0].reused
