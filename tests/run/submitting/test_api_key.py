"""`api-key` protects the servers, reaches every client, and is written nowhere."""

import shutil

import pytest
import requests

import slurm_bench as sb
from tests.helpers.support import RELEASED, SPLIT, bench, cli, plan, rehearse

pytestmark = pytest.mark.slow

KEY = "open-sesame-4711"
WITH_KEY = {"deployment.engine.args.api-key": KEY}
VLLM_SPLIT = {**SPLIT, "deployment.engine.kind": "vllm"}


def files_with(text, folder):
    return [path for path in folder.rglob("*") if path.is_file() and text.encode() in path.read_bytes()]


@pytest.mark.parametrize(
    "deployment",
    [{}, {"deployment.workers.count": 2}, SPLIT, {**VLLM_SPLIT, "deployment.transfer": "nixl"}],
    ids=["alone", "routed", "sglang-split", "vllm-split"],
)
def test_a_run_with_a_key_succeeds_and_reruns_and_no_file_holds_the_key(deployment, tmp_path):
    run = rehearse(deployment, WITH_KEY)
    run.rerun("*").wait(120, progress=False)
    attempts = run.results(attempts=True)
    assert [row.state for row in attempts] == ["succeeded", "succeeded"]
    assert not [warning for row in attempts for warning in row.warnings if "flush" in warning]
    assert files_with(KEY, tmp_path) == []


def test_the_key_is_in_no_plan_and_no_point_id(tmp_path):
    (tmp_path / "recipe.yaml").write_text(bench(WITH_KEY).to_yaml())
    assert KEY not in cli("plan", "recipe.yaml").ok().out + cli("plan", "recipe.yaml", "--json").ok().out
    assert plan(WITH_KEY).points[0].id == plan({"deployment.engine.args.api-key": True}).points[0].id


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_a_served_deployment_refuses_a_request_without_its_key(engine, monkeypatch):
    monkeypatch.setenv("TEAM_KEY", KEY)
    deployment = bench({"deployment.engine": {"kind": engine, "args": {"api-key": "$TEAM_KEY"}}}).deployment
    with sb.Cluster.load("local").serve(deployment, rehearse=True, progress=False) as endpoint:
        assert endpoint.api_key == KEY and endpoint.chat("Hello", max_tokens=2) == " the the"
        assert requests.post(f"{endpoint.url}/v1/completions", json={"prompt": "Hello"}, timeout=30).status_code == 401


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"deployment.engine.args.api-key": "$NOT_SET"}, "NOT_SET, which is not set"),
        ({"deployment.engine.args.api-key": "two words"}, "with no space"),
        ({**WITH_KEY, "deployment.workers.args.api-key": "another-key"}, "2 different values"),
        ({**VLLM_SPLIT, **WITH_KEY}, "cannot work over MoRI"),
    ],
)
def test_a_key_that_cannot_work_is_refused_before_a_run_is_made(changes, message, tmp_path):
    with pytest.raises(sb.InputError, match=message):
        rehearse(changes)
    assert not list(tmp_path.rglob("manifest.json"))


@pytest.mark.slow
def test_a_rerun_refuses_two_keys_as_a_submission_does():
    run = sb.Run.open(shutil.copytree(RELEASED / "format-2", "run"))
    keys = {"deployment.prefill.args.api-key": "one-key", "deployment.decode.args.api-key": "another-key"}
    with pytest.raises(sb.InputError, match="2 different values"):
        run.rerun("*", set=keys)
