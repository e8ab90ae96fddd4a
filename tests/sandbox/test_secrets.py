"""A secret in every place where one can be written reaches its process, and nothing else."""

import json
from pathlib import Path

import pytest

from tests.helpers.sandbox.containers import IMAGE, use
from tests.helpers.sandbox.rig import SOURCE, STATE

pytestmark = pytest.mark.needs("containers")

ENGINE = """#!/usr/bin/python3
import glob, json, os, sys
home, host, port, source, files, *flags = sys.argv[1:]
names = ("MY_TOKEN", "SET_TOKEN", "WANDB_API_KEY", "SETUP_TOKEN", "MIRROR", "LISTED")
found = {name: os.environ.get(name) for name in names} | {"flags": flags}
found |= {name: open(f"{files}/{name}").read() for name in ("store.json", "store.yaml")}
print("Starting with", found, flush=True)
found["command lines"] = [open(path).read() for path in glob.glob("/proc/[0-9]*/cmdline") if os.path.exists(path)]
json.dump(found, open(f"{home}/found.json", "w"))
sys.path.insert(0, source)
from slurm_bench.node.simulator.server import main
main([json.dumps(dict(engine="custom", role="worker", gpus=1, host=host, port=port, user_flags=[]))])
"""
EXPORTED = {
    "MY_TOKEN": "planted-env",
    "SET_TOKEN": "planted-set",
    "HF_TOKEN": "planted-args",
    "PASSWORD": 'planted-"json"',
    "SECRET_KEY": "planted-yaml",
    "SETUP_TOKEN": "planted $etup",
    "MIRROR_PASSWORD": "planted-url",
    "WANDB_API_KEY": "planted-cluster",
    "SITE_TOKEN": "planted-site",
    "API_KEY": "planted-body",
}


def with_secrets(user):
    engine = {
        "kind": "custom",
        "image": IMAGE,
        "command": [str(user.program("engine", ENGINE)), str(user.home), "{host}", "{port}", str(SOURCE), "{files}"],
        "args": {"hf-token": "planted-args"},
        "env": {"MY_TOKEN": "planted-env", "MIRROR": "https://me:planted-url@mirror/simple"},
        "files": {"store.json": {"password": 'planted-"json"'}, "store.yaml": "secret_key: planted-yaml\n"},
        "setup": ["set -x", "export SETUP_TOKEN='planted $etup'", 'export COPY="$SETUP_TOKEN"'],
    }
    return {"deployment.engine": engine, "deployment.hardware": None, "load.extra_body": {"api_key": "planted-body"}}


def leaks(folder):
    return [path for path in folder.rglob("*") if path.is_file() and b"planted" in path.read_bytes() + bytes(path)]


@pytest.mark.parametrize("runtime", ["none", "podman"])
def test_a_secret_reaches_its_process_and_no_file_report_export_or_command_line(runtime, login, registry):
    setup = ["set -x", "SITE_TOKEN='planted-site'", 'echo "The site token has ${#SITE_TOKEN} characters."']
    use(login, runtime, env={"WANDB_API_KEY": "planted-cluster"}, setup=setup, secrets=["LISTED"])
    login.env["LISTED"] = "planted-listed"
    run = login.submit(with_secrets(login), options=["--set=deployment.engine.env.SET_TOKEN=planted-set"])
    del login.env["LISTED"]  # Or it would be on the command line of the test's own `env`.
    (row,) = login.results(run)

    found = json.loads((login.home / "found.json").read_text())
    assert [
        line for line in found.pop("command lines") if "planted" in line and "slurm-bench\0submit" not in line
    ] == []
    assert json.loads(found.pop("store.json")) == {"password": 'planted-"json"'}
    assert found == {
        **{name: EXPORTED[name] for name in ("MY_TOKEN", "SET_TOKEN", "WANDB_API_KEY", "SETUP_TOKEN")},
        "MIRROR": "https://me:planted-url@mirror/simple",
        "LISTED": "planted-listed",
        "flags": ["--hf-token", "planted-args"],
        "store.yaml": "secret_key: planted-yaml\n",
    }
    assert "The site token has 12 characters." in (run / "jobs/small/slurm.log").read_text()
    assert not [path for path in Path("/dev/shm").glob("slurm-bench-*/store.*") if b"planted" in path.read_bytes()]

    if runtime == "none":
        refused = login.cli("rerun", run, "*", LISTED="planted-listed")
        assert refused.code == 2 and all(name in refused.err for name in EXPORTED)
        again = {**EXPORTED, "LISTED": "planted-listed"}
        login.cli("rerun", run, "*", "--set=deployment.engine.env.NEW_TOKEN=planted-new", **again).ok()
        login.cli("wait", run).ok()
        assert json.loads((login.home / "found.json").read_text())["MY_TOKEN"] == "planted-env"
        shown = login.python(
            f"run = sb.Run.open({str(run)!r}); sb.report(run); sb.report(run, format='md')\n"
            f"shown = run.recipe({row['id']!r}).to_yaml(), run.results().to_csv(), run.status().to_dict(), run.logs()\n"
            "print(json.dumps(str(shown)))"
        )
        assert "planted" not in shown and "MY_TOKEN: <<secret:MY_TOKEN>>" in shown
    assert "<<secret:SECRET_KEY>>" in (run / "jobs/small/files/worker-0/files/store.yaml").read_text()
    assert leaks(login.home / "slurm-bench") + leaks(login.home / ".local") == []
    assert b"planted" not in (STATE / "log/daemons.log").read_bytes()
