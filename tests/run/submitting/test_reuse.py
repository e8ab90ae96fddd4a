"""A result records what produced it, `--reuse` verifies that, and the comparisons name what differed."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest

import slurm_bench as sb
from slurm_bench.results.comparison import differences
from slurm_bench.run.submitting import planning, prefetch
from tests.helpers.stand_ins import hub
from tests.helpers.support import STAND_INS, bench, commands_of, flag, program, rehearse

NEWER = "decade" + "0" * 34
ENGINE = f"""
for word; do
    case $last in --port) port=$word;; esac
    last=$word
done
exec {sys.executable} {STAND_INS}/habits.py "$port"
"""
ON_THE_CPU = {"deployment.hardware": "cpu"}


def local(**settings):
    return sb.Cluster.load("local").with_(**settings)


def measure(cluster, *changes, reuse=None):
    run = cluster.submit(bench(ON_THE_CPU, *changes), reuse=reuse)
    run.wait(120, progress=False)
    assert run.results()[0].state == "succeeded", run.results()[0].error
    return run


def parts(run):
    return run.results()[0].provenance["identity"]["parts"]


def reused(run):
    return run.results()[0].reused


def named(old, new):
    """What `diff`, `compare` and `history` say differed, which must be the same."""
    over_time = differences.over_time(old.results()[0], new.results()[0])
    assert list(sb.diff(old, new)) == list(sb.compare(old, new).contests[0].settings) == list(over_time)
    return list(over_time)


@pytest.fixture
def engine(tmp_path, monkeypatch):
    """A stand-in for vLLM, on PATH."""
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:{os.environ['PATH']}")
    return program(tmp_path / "bin", "vllm", ENGINE)


@pytest.fixture
def cluster(tmp_path, engine):
    """The local cluster, with the model in a folder."""
    Path("weights").mkdir()
    Path("weights/model.safetensors").write_text("first")
    return local(models={"org/model": str(tmp_path / "weights")})


@pytest.fixture
def server(monkeypatch):
    with hub.on_loopback() as server:
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        monkeypatch.delenv("HF_HUB_OFFLINE")
        yield server


def cache(commit):
    folder = Path.home() / ".cache/huggingface/hub/models--org--model"
    (folder / "snapshots" / commit).mkdir(parents=True)
    (folder / "refs").mkdir(exist_ok=True)
    (folder / "refs/main").write_text(commit)
    return folder


def append(path, text="\n# another\n"):
    with open(path, "a") as file:
        file.write(text)


@pytest.mark.slow
def test_what_is_unchanged_is_reused_and_keeps_its_identity_from_run_to_run(cluster):
    first = measure(cluster)
    third = measure(cluster, reuse=measure(cluster, reuse=first))
    assert reused(third) and parts(third) == parts(first) and named(first, third) == []
    assert set(parts(first)) == {"weights.org/model", "engine", "cluster.id"}


@pytest.mark.slow
@pytest.mark.parametrize(("file", "path"), [("weights/model.safetensors", "weights.org/model"), ("bin/vllm", "engine")])
def test_what_was_replaced_at_the_same_path_is_measured_again_and_named(cluster, file, path, caplog):
    first = measure(cluster)
    append(file)
    second = measure(cluster, reuse=first)
    assert not reused(second) and f"as {path} changed" in caplog.text and named(first, second) == [path]


@pytest.mark.slow
def test_a_result_of_another_cluster_is_not_reused(cluster, caplog):
    first = measure(cluster)
    second = measure(cluster.with_(name="other"), reuse=first)
    assert not reused(second) and "as cluster.name changed" in caplog.text and named(first, second) == ["cluster.name"]


@pytest.mark.slow
def test_a_result_of_another_cluster_with_the_same_name_is_not_reused(cluster, caplog, monkeypatch):
    first = measure(cluster)
    monkeypatch.setattr("socket.gethostname", lambda: "elsewhere")
    assert not reused(measure(cluster, reuse=first)) and "as cluster.id changed" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("whose", ["cluster", "recipe"])
def test_an_engine_that_setup_lines_put_on_the_path_is_verified_as_is_their_script(cluster, tmp_path, whose, caplog):
    own = program(tmp_path / "own", "vllm", ENGINE)
    Path("env.sh").write_text(f"export PATH={own.parent}:$PATH\n")
    setup = [f". {tmp_path}/env.sh"]
    cluster = cluster.with_(setup=setup) if whose == "cluster" else cluster
    change = {"deployment.engine.setup": setup} if whose == "recipe" else {}
    first = measure(cluster, change)
    assert reused(measure(cluster, change, reuse=first))
    append(own)
    append("env.sh")
    assert not reused(measure(cluster, change, reuse=first))
    assert f"as engine, files.{tmp_path}/env.sh changed" in caplog.text


@pytest.mark.slow
def test_setup_lines_do_not_hide_another_engine_on_the_login_shells_path(cluster, tmp_path, monkeypatch):
    cluster = cluster.with_(setup=["export PATH=/opt/rocm/bin:$PATH"])
    first = measure(cluster)
    program(tmp_path / "newer", "vllm", f"# newer{ENGINE}")
    monkeypatch.setenv("PATH", f"{tmp_path}/newer:{os.environ['PATH']}")
    assert not reused(measure(cluster, reuse=first))


@pytest.mark.slow
def test_weights_that_cannot_be_found_are_not_taken_for_the_same(engine, caplog):
    assert not reused(measure(local(), reuse=measure(local())))
    assert "as weights.org/model could not be verified" in caplog.text


@pytest.mark.slow
def test_an_image_that_cannot_be_looked_at_is_not_taken_for_the_same(cluster, tmp_path, caplog):
    """The stand-in for Apptainer runs the engine on this machine."""
    program(tmp_path / "bin", "apptainer", ENGINE)
    Path("engine.sif").write_text("an image")
    cluster, image = cluster.with_(runtime="apptainer"), {"deployment.engine.image": f"{tmp_path}/engine.sif"}
    first = measure(cluster, image)
    assert reused(measure(cluster, image, reuse=first))
    Path("engine.sif").unlink()
    assert not cluster.submit(bench(ON_THE_CPU, image), reuse=first).wait(120, progress=False).points[0].reused
    assert f"as images.{tmp_path}/engine.sif could not be verified" in caplog.text


@pytest.mark.slow
def test_a_result_without_an_identity_is_measured_again_and_differs_in_none(cluster, caplog):
    first = measure(cluster)
    file = first.results()[0].folder / "result.json"
    stored = json.loads(file.read_text())
    del stored["provenance"]["identity"]
    file.write_text(json.dumps(stored))
    second = measure(cluster, reuse=first)
    assert not reused(second) and "did not record which weights" in caplog.text and named(first, second) == []


@pytest.mark.slow
def test_a_services_mount_is_reused_until_it_changes(caplog):
    Path("home/store").mkdir()
    service = {"deployment.services.store": {"command": ["store", "{port}"], "mounts": ["~/store:/store"]}}
    first = rehearse(service)
    assert local().submit(bench(service), rehearse=True, reuse=first).status().points[0].reused
    Path("home/store/plugin.so").touch()
    assert not local().submit(bench(service), rehearse=True, reuse=first).wait(120, progress=False).points[0].reused
    assert "as mounts.~/store changed" in caplog.text


@pytest.mark.slow
def test_a_rerun_loads_the_pinned_commit_and_a_new_run_the_newer_one(engine, server, caplog):
    first = measure(local())
    assert reused(measure(local(), reuse=first))
    server.main = NEWER
    first.rerun("*").wait(120, progress=False)
    commands = first.results()[0].provenance["commands"]
    assert first.results()[0].attempt == 2 and flag(commands[0], "--revision") == hub.COMMIT
    second = measure(local(), reuse=first)
    assert "as weights.org/model changed" in caplog.text
    assert sb.diff(first, second) == {"weights.org/model": [hub.COMMIT, NEWER]}


@pytest.mark.slow
def test_an_offline_cluster_is_pinned_to_its_cache_without_asking_the_hub(engine, server):
    cache(NEWER)
    run = measure(local(env={"HF_HUB_OFFLINE": "1"}))
    assert flag(commands_of(run.path)["worker-0"], "--revision") == parts(run)["weights.org/model"] == NEWER
    assert server.asked == []


@pytest.mark.slow
def test_a_commit_that_only_the_job_could_learn_is_recorded_and_pins_the_rerun(engine):
    shutil.move(cache(NEWER), "downloaded")
    target = Path.home() / ".cache/huggingface/hub/models--org--model"
    program(engine.parent, "vllm", f"cp -R {Path.cwd()}/downloaded/. {target}{ENGINE}")
    run = measure(local())
    assert parts(run)["weights.org/model"] == NEWER
    run.rerun("*").wait(120, progress=False)
    assert flag(run.results()[0].provenance["commands"][0], "--revision") == NEWER


@pytest.mark.slow
def test_an_engine_that_takes_no_pin_says_when_it_loaded_another_commit(engine, server):
    cache(NEWER)
    run = measure(local(), {"deployment.engine.args.hf-config-path": "org/model"})
    assert f"was loaded at {NEWER}, and this run is pinned to {hub.COMMIT}" in str(run.results()[0].warnings)


def pinned_plan():
    return planning.plan_to_run(bench(ON_THE_CPU), planning.site_for(local(), rehearse=False), (), None)[0]


def test_prefetch_replaces_a_stale_copy_with_the_pinned_commit_and_says_so(server, caplog):
    folder = cache(NEWER)
    assert all(check.ok for check in local().prefetch(bench(ON_THE_CPU)))
    assert (folder / "refs/main").read_text() == hub.COMMIT and "has moved on Hugging Face" in caplog.text


def test_an_older_pin_is_fetched_without_moving_the_caches_branch(server):
    made = pinned_plan()
    folder, server.main = cache(NEWER), NEWER
    prefetch.arrange(made.jobs, made.site, "login")
    assert (folder / "snapshots" / hub.COMMIT / "config.json").exists() and (folder / "refs/main").read_text() == NEWER


def test_a_pin_that_an_offline_cache_lacks_is_refused_with_both_commits(server, monkeypatch):
    made = pinned_plan()
    cache(NEWER)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    (finding,) = prefetch.arrange(made.jobs, made.site, "login").findings
    assert finding.ok is False and f"at {hub.COMMIT}, the cache holds {NEWER}" in finding.detail
