"""No GPU is held for a download."""

import json
import platform
from pathlib import Path

import pytest

from tests.helpers.sandbox.containers import engine, seen, submit, use
from tests.helpers.sandbox.rig import slurm
from tests.helpers.stand_ins import hub
from tests.helpers.support import events, eventually, tool

pytestmark = pytest.mark.needs("containers", "wheels")

NO_JOB_WITHOUT_GPUS = """
case $* in --version) exec /usr/bin/sbatch "$@";; *--test-only*) script=$(cat);; *) script=$(cat job.sbatch);; esac
case $script in *--gres=*) ;; *) printf 'sbatch: error: QOSMinGRES\\n' >&2; exit 1; esac
echo "$script" | exec /usr/bin/sbatch "$@"
"""
READS_THE_ADDRESS = """
for word; do
    case $last in --host) host=$word;; --port) port=$word;; esac
    last=$word
done
"""


@pytest.fixture
def user(login):
    """Of a cluster with pyxis, and a model hub on the login host."""
    login.write("hub.py", Path(hub.__file__).read_text())
    serving = login.start("/usr/bin/python3", "hub.py", "10.78.0.1")
    login.env["HF_ENDPOINT"] = serving.stdout.readline().strip()
    use(login, "pyxis")
    return login


def with_model(user, model="org/model"):
    """A stand-in for vLLM."""
    command = " ".join(engine(user)["deployment.engine"]["command"]).format(host="$host", port="$port")
    user.program("vllm", f"{READS_THE_ADDRESS}exec {command}")
    return {"deployment.model": model}


def weights_in(user):
    snapshot = user.home / f"slurm-bench/cache/huggingface/hub/models--org--model/snapshots/{hub.COMMIT}"
    return {path.name: path.read_bytes() for path in snapshot.glob("*")}


def test_submit_fetches_in_a_job_without_gpus_which_the_gpu_job_waits_for(user):
    (user.home / "hold").touch()
    run = user.submit(with_model(user), options=())
    eventually(lambda: "fetching model org/model" in user.cli("status", run).out)
    rows = slurm("squeue", "--noheader", "--sort=i", "--format=%T %b %r").splitlines()
    assert rows == ["RUNNING N/A None", "PENDING gres:gpu:1 Dependency"]
    (user.home / "hold").unlink()
    user.results(run)
    assert weights_in(user) == hub.WANTED and len(seen(user)) == 1
    assert (user.home / "imports").read_text() == "docker://org/engine:1 gpus=\n"


def test_prefetch_fills_the_cache_once_so_that_submit_queues_nothing_more(user):
    recipe = user.recipe(with_model(user))
    for said in ("downloaded into", "in the cache"):
        checks = user.cli("prefetch", recipe, "--cluster=site", "--json").ok().json["checks"]
        assert [check["name"] for check in checks] == ["image org/engine:1", "model org/model"]
        assert said in checks[1]["detail"]
    assert user.cli("submit", recipe, "--cluster=site", "--json").ok().json["prefetch"] == []


def test_a_model_that_does_not_exist_is_refused_before_the_queue(user):
    done = user.cli("submit", user.recipe(with_model(user, "org/modle")), "--cluster=site")
    assert done.code == 3 and "has no org/modle" in done.err and not slurm("squeue", "--noheader")


def test_an_image_that_cannot_be_fetched_fails_its_own_points_without_a_gpu_and_a_rerun_supersedes_them(user):
    run = submit(user, variants={"good": {}, "bad": {"deployment.engine.image": "org/missing:1"}})
    good, bad = user.cli("wait", run, "--json").json["points"]
    assert (good["state"], bad["state"], bad["error"]["kind"]) == ("succeeded", "failed", "image")
    assert "no GPU was held" in bad["error"]["message"] and not events(run, "started", job="bad")
    user.cli("rerun", run, "--set=deployment.engine.image=org/found:1", "--wait").ok()


def test_where_a_job_must_have_gpus_the_login_node_fetches_and_one_line_names_the_setting(user):
    user.program("sbatch", NO_JOB_WITHOUT_GPUS)
    recipe = user.recipe(with_model(user))
    (line,) = [line for line in user.cli("doctor", "--cluster=site").ok().out.splitlines() if "QOSMinGRES" in line]
    assert "prefetch" in line
    done = user.cli("submit", recipe, "--cluster=site", "--wait", "--json").ok()
    assert "`prefetch_on: login`" in done.err and done.json["prefetch"] == [] and weights_in(user) == hub.WANTED
    use(user, "pyxis", prefetch_on="login")
    assert "QOSMinGRES" not in user.cli("doctor", "--cluster=site").ok().out


def test_a_tool_is_installed_on_a_node_where_the_login_node_has_another_architecture(login):
    other = {"x86_64": "arm64", "aarch64": "amd64"}[platform.machine()]
    env = {"PATH": "/usr/bin:/bin", "PIP_NO_INDEX": 1, "PIP_FIND_LINKS": str(tool("wheels/.complete").parent)}
    login.cluster(env=env, hardware="other", hardware_types={"other": {"vendor": "amd", "cpu": other}})
    run = login.submit({"deployment.workers.count": 2})
    login.results(run)
    (installed,) = json.loads((run / "jobs/prefetch/checks.json").read_text())
    assert "/cache/tools/vllm-router-0.1.15" in installed["detail"]
    (began,), (ended,) = events(run, "started", job="prefetch"), events(run, "ended", job="prefetch")
    (mark,) = login.home.glob("slurm-bench/cache/tools/*/installed")
    assert began["time"] < mark.stat().st_mtime < ended["time"] < events(run, "started", job="small")[0]["time"]
